"""Turn declared settings into flags, and name the arguments that several commands share.

A flag's value goes to the API as text under its own name, and is checked there. So a flag, a
keyword argument and a table's cell accept the same values and get the same messages.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

import typer

from autotune.api.groups import RARE, STUDY, Group
from autotune.specs.inputs.settings import Setting

_MOST_GROUPS_SHOWN_WHOLE = 5
_Command = TypeVar("_Command", bound=Callable[..., Any])


def with_flags(*groups: Group, only: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Adds the groups' settings to a command, which takes them in `**values` (None if not given).

    A setting that several groups declare stands in the first.
    """

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        found = {n: p for n, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        rare = []
        for group in groups:
            for name, each in group.settings.items():
                if each.flag and name not in found and (name in only or not only):
                    hidden = name in RARE and len(groups) > _MOST_GROUPS_SHOWN_WHOLE
                    found[name] = _parameter(each, group.title, hidden)
                    rare += [f"--{name.replace('_', '-')}"] * hidden
        if rare:
            epilog = f"More flags, which --help-all describes: {' '.join(rare)}"
            command.epilog = epilog  # type: ignore[attr-defined]
        command.__signature__ = signature.replace(parameters=[*found.values()])  # type: ignore[attr-defined]
        command.__annotations__ = {name: p.annotation for name, p in found.items()}
        return command

    return decorate


def option(setting: Setting, panel: str | None = None, hidden: bool = False) -> Any:
    flag = setting.name.replace("_", "-")
    return typer.Option(
        f"--{flag}/--no-{flag}" if setting.switch else f"--{flag}",
        metavar=None if setting.switch else setting.placeholder,
        help=setting.description,
        rich_help_panel=panel,
        hidden=hidden,
    )


def _parameter(setting: Setting, panel: str, hidden: bool) -> inspect.Parameter:
    text: Any = list[str] if setting.repeats else bool if setting.switch else str
    annotation = Annotated[text | None, option(setting, panel, hidden)]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="Its name, or its journal file.")]
Storage = Annotated[str | None, option(STUDY.settings["storage"])]
UserCommand = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND...]", help="Your own program, to run in each trial."),
]
