"""Write the typed signatures and the reference of settings from the settings' declarations.

Run `python .ci/generate.py` after changing a declaration. With `--check` it only compares.
"""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import MISSING
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

REPO = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPO))

from autotune.api.groups import COMMANDS, CONFIGS, Group  # noqa: E402
from autotune.specs.inputs.columns import IGNORED_KEYS  # noqa: E402
from autotune.specs.inputs.settings import Setting, declared  # noqa: E402
from autotune.specs.settings.training import Software  # noqa: E402

COMMAND = "python .ci/generate.py"
SIGNATURES, REFERENCE = "autotune/api/signatures.py", "docs/settings.md"
# These stand in the functions' own signatures, so a TypedDict may not repeat them.
OWN_ARGUMENTS = {"threads": {"engine"}, "estimate": {"profile"}}
DERIVED = ("estimate", "suggest")  # these take settings that a search takes too
UNLESS_SET = ("instance", "network", "nvlink_domain")  # a config leaves these out
Types = dict[str, str]  # each key's annotation


def stored_type(kind: Any) -> str:
    """Returns the type of a value as it stands in a config."""
    if get_origin(kind) is Literal:
        return f"Literal{list(get_args(kind))}"
    if get_origin(kind) is tuple:
        return f"list[{stored_type(get_args(kind)[0])}]"
    return kind.__name__ if kind in (int, float, bool, Any) else "str"  # a path or a GPU is named


def config_type(setting: Setting) -> str:
    return stored_type(setting.kind) + " | None" * (NoneType in get_args(setting.annotation))


def keyword_type(setting: Setting, group: Group) -> str:
    """Any text passes, as it does for a flag, and None means that the setting is not given."""
    if setting.accepts:
        many = f" | Iterable[{setting.accepts}]" * (setting.name in group.compared)
        text = f"{setting.accepts}{many} | None"
        return repr(text) if "Base" in text else text  # Optuna is slow to import
    if get_origin(setting.kind) is os.PathLike:
        return "AnyPath | None"
    one = stored_type(get_args(setting.kind)[0] if setting.is_list else setting.kind)
    if setting.choices:
        one = "int" if isinstance(setting.choices[0], int) else f"Literal{[*setting.choices]}"
    if setting.is_list or group.takes_list(setting):
        return f"Several[{one}]"
    return "str | None" if one == "str" else f"One[{one}]"


def keywords(command: str) -> list[tuple[str, Types]]:
    """Returns the command's keywords by group. One that several groups declare is in the first."""
    seen, found = {"model", *OWN_ARGUMENTS.get(command, ())}, []
    for group in COMMANDS[command]:
        types = {k: keyword_type(s, group) for k, s in group.settings.items() if k not in seen}
        seen |= types.keys()
        found.append((f"{group.title}Settings", types))
    if command in CONFIGS:
        found.append(("IgnoredKeys", dict.fromkeys(IGNORED_KEYS, "object")))
    return found


def config_keys(command: str) -> list[tuple[str, Types]]:
    """Returns the keys of the command's answer by class. A job's own classes get no name."""
    found = []
    for owner in CONFIGS[command]:
        name = (
            ""
            if owner.__module__.startswith("autotune.specs.settings")
            else f"{owner.__name__}Keys"
        )
        types = {key: config_type(each) for key, each in declared(owner).items()}
        found.append(
            (name, types | {k: f"NotRequired[{types[k]}]" for k in types.keys() & UNLESS_SET})
        )
    return [*found, ("", {"profile": "NotRequired[str]"})]


def typed_dicts(
    wanted: dict[str, list[tuple[str, Types]]], option: str, extra_bases: dict[str, str]
) -> Iterable[str]:
    """Yields a class for each group that several of `wanted` share, and then each of those."""
    uses = Counter((name, *types.items()) for groups in wanted.values() for name, types in groups)
    shared: dict[str, Types] = {}
    for (name, *items), count in uses.items():
        if count > 1 and name.isidentifier():
            shared.setdefault(name, dict(items))
    for name, types in shared.items():
        yield class_text(name, f"TypedDict{option}", types)
    for name, groups in wanted.items():
        bases = [base for base, types in groups if shared.get(base) == types]
        own: Types = {}
        for base, types in groups:
            for key, kind in types.items() if base not in bases else ():
                own[key] = kind if own.get(key, kind) == kind else f"{own[key]} | {kind}"
        bases += [extra_bases[name]] if name in extra_bases else []
        yield class_text(name, ", ".join(bases) + option, own)


def class_text(name: str, bases: str, types: Types) -> str:
    return f"class {name}({bases}):\n" + "".join(f"    {k}: {t}\n" for k, t in types.items())


def signatures() -> str:
    settings = {f"{command.title()}Settings": keywords(command) for command in COMMANDS}
    configs = {
        "SearchConfig": [*config_keys("search"), ("", {"evidence": "SearchEvidence"})],
        "InferenceConfig": [*config_keys("inference"), ("", {"evidence": "InferenceEvidence"})],
        # It has the keys of training or those of serving, so a type checker is told of both.
        "Estimate": config_keys("estimate"),
    }
    source = f'''"""The keywords and the configs of the public functions. Do not edit this file.

`{COMMAND}` writes it from the settings' declarations.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypeAlias, TypedDict, TypeVar

from autotune.api.evidence import EstimateFigures, InferenceEvidence, SearchEvidence
from autotune.specs.inputs.values import AnyPath

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler
    from optuna.storages import BaseStorage

_T = TypeVar("_T")
One: TypeAlias = _T | str | None  # text is read as a flag's is; None means not given
Several: TypeAlias = _T | Iterable[_T | str] | str | None

'''
    source += "\n".join(typed_dicts(settings, ", total=False", {}))
    source += "\n".join(typed_dicts(configs, "", {"Estimate": "EstimateFigures"}))
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", SIGNATURES]
    return subprocess.check_output(ruff, input=source, text=True, cwd=REPO)


def entry(each: Setting, group: Group) -> str:
    # What a search chooses has no default, and neither has what follows from other settings.
    unset = group.pinned or any(each.default is none for none in (MISSING, None, ()))
    default = ",".join(map(str, each.default)) if type(each.default) is tuple else each.default
    stated = unset or "Default:" in each.description
    suffix = "" if stated else f" Default: {str(default).lower()}."
    return f"- `{each.name}`{'' if each.flag else ' (no flag)'}: {each.description}{suffix}"


def reference() -> str:
    parts = [
        "# Settings",
        f"<!-- `{COMMAND}` writes this page from the settings' declarations. -->",
        "A flag, a keyword, a config key and a table's column are the same word:\n"
        "`--micro-batch 2` is `micro_batch=2`. A setting with no flag is given in Python or in a\n"
        "file. `estimate` takes the model, the hardware, a job, and one value for each setting of\n"
        "its layout.",
    ]
    searches = {name: groups for name, groups in COMMANDS.items() if name not in DERIVED}
    sections: dict[tuple[str, str], list[str]] = {}  # by title and by the commands that take them
    for group in dict.fromkeys(group for groups in searches.values() for group in groups):
        users = ", ".join(f"`{name}`" for name, groups in searches.items() if group in groups)
        # A layout inherits its software, which has a section of its own.
        inherited = () if group.classes == (Software,) else declared(Software)
        own = (each for name, each in group.settings.items() if name not in inherited)
        sections.setdefault((group.title, users), []).extend(entry(each, group) for each in own)
    for (title, users), entries in sections.items():
        parts += [f"## {title}", f"For {users}.", "\n".join(entries)]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    for name, text in ((SIGNATURES, signatures()), (REFERENCE, reference())):
        if "--check" not in sys.argv:
            (REPO / name).write_text(text, encoding="utf-8", newline="\n")
        elif (REPO / name).read_text(encoding="utf-8") != text:
            sys.exit(f"{name} is behind the declarations. Run: {COMMAND}")


if __name__ == "__main__":
    main()
