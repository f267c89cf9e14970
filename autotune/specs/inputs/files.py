"""Read and write users' files, turning every failure into one clear message.

A file is written whole or not at all. `write_text` is for our own folders. `write_outputs` is for
files that a user may edit: it replaces one only if it wrote it, and nobody has changed it since.
The digests that show this are in the cache, so no folder of the user's gains a file.
"""

import gzip
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import AnyPath, choice, suggestion

if TYPE_CHECKING:
    from pydantic import BaseModel

_T = TypeVar("_T")
_Schema = TypeVar("_Schema", bound="BaseModel")

MAX_FILE_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**18  # PyYAML reads about a megabyte in three seconds
_MOST_CACHED = 500  # entries of each kind
_PACKAGE = Path(__file__).parents[2]


def read_bytes(path: AnyPath, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > max_bytes:
        raise InvalidInput(f"{path} is over the limit of {max_bytes / 2**10:,.0f} KiB.")
    return content


def read_text(path: AnyPath) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(
            f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from None


def read_json(path: AnyPath) -> Any:
    content = read_bytes(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}.") from None


def read_yaml(path: AnyPath) -> Any:
    import yaml

    from autotune.specs.inputs.yaml_loader import UniqueKeyLoader

    content = read_bytes(path, MAX_YAML_BYTES)
    try:
        return yaml.load(content, UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InvalidInput(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise InvalidInput(f"{path} is not text ({error.reason}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid YAML: {error}.") from None


def read_settings(
    path: AnyPath, known: Collection[str], check: Callable[[str, Any], _T]
) -> dict[str, _T]:
    """A YAML file of `setting: values` lines. A setting may be spelt as its flag is."""
    data = read_yaml(path)
    if not isinstance(data, dict):
        raise InvalidInput(f"{path} must map settings to their values, as in `tp: [1, 2]`.")
    try:
        keys = [choice("setting", key, known) for key in data]
        if len(set(keys)) < len(keys):
            raise InvalidInput(f"{max(keys, key=keys.count)} is given twice.")
        return {key: check(key, value) for key, value in zip(keys, data.values(), strict=True)}
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def validated(schema: type[_Schema], data: Any, where: AnyPath) -> _Schema:
    """`data` as a pydantic model, or an error that names the first wrong key."""
    from pydantic import ValidationError

    if not isinstance(data, dict):
        raise InvalidInput(f"{where} must hold `key: value` lines, but holds {data!r:.60}.")
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            hint = suggestion(key, schema.model_fields) if len(first["loc"]) == 1 else ""
            raise InvalidInput(f"{where}: unknown key {key!r}. {hint}".strip()) from None
        message = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise InvalidInput(f"{where}: {key + ': ' if key else ''}{message}.") from None


@contextmanager
def writing(path: AnyPath) -> Iterator[Path]:
    """Makes the folder for `path`, and reports a failure to write there as bad input."""
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield target
    except FileExistsError as error:
        raise InvalidInput(f"Cannot write {path}: {error.filename} is not a folder.") from None
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from None


def write_text(path: AnyPath, text: str) -> Path:
    return _write_all({path: text.encode()})[0]


def _write_all(contents: Mapping[Any, bytes]) -> list[Path]:
    """Writes each file beside its place, and moves them in only once all are whole."""
    drafts: dict[Any, Path] = {}
    try:
        for path, content in contents.items():
            with writing(path):
                target = _real(path)
                if target.exists() and not target.is_file():
                    raise InvalidInput(f"Cannot write {path}: it is a folder or a device.")
                drafts[path] = target.with_name(f".autotune-{secrets.token_hex(6)}")
                with drafts[path].open("xb") as file:
                    if target.exists():
                        shutil.copymode(target, drafts[path])
                    file.write(content)
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(_real(path))
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
    return [Path(path).expanduser() for path in contents]


def write_outputs(texts: Mapping[Any, str], inputs: Iterable[AnyPath | None] = ()) -> list[Path]:
    """Writes all the files, by their paths, or none if `check_output` refuses one."""
    inputs, contents = list(inputs), {path: text.encode() for path, text in texts.items()}
    for path, content in contents.items():
        check_output(path, inputs, content)
    paths = _write_all(contents)
    for path in paths:
        _note(path, "written")
    return paths


def check_output(
    path: AnyPath, inputs: Iterable[AnyPath | None] = (), content: bytes | None = None
) -> None:
    """Refuses to replace one of `inputs`, under any name, or a file that is not as we left it.

    Nothing is lost where the file is empty, or already holds `content`.
    """
    if not os.path.isfile(target := _real(path)):
        return
    if any(is_same_file(source, target) for source in inputs):
        raise InvalidInput(f"{path} is an input, and would be replaced. Name another output.")
    if _digest(target) in (hashlib.sha256(each).hexdigest() for each in (b"", content or b"")):
        return
    if _is_noted(target, "kept"):
        raise InvalidInput(
            f"A stored study uses {path}, so it is not replaced. Name another output."
        )
    if not _is_noted(target, "written"):
        raise InvalidInput(
            f"{path} is already there, and differs from anything that autotune wrote there. "
            "Move it, or name another output."
        )


def keep_unchanged(path: AnyPath) -> None:
    """Notes that a stored answer names this file, so that no output replaces it."""
    _note(path, "kept")


def allow_update(path: AnyPath) -> None:
    """Lets an output replace this file, which the user has asked to have updated in place."""
    _note(path, "written")


def is_same_file(one: AnyPath | None, other: AnyPath) -> bool:
    with suppress(OSError, ValueError):
        return bool(one) and os.path.samefile(_real(one or ""), _real(other))
    return False


def _real(path: AnyPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _digest(path: AnyPath) -> str:
    with writing(path) as target, target.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _note_file(path: AnyPath, kind: str) -> Path:
    return cache_folder(kind) / hashlib.sha256(os.fsencode(_real(path))).hexdigest()[:32]


def _note(path: AnyPath, kind: str) -> None:
    with suppress(InvalidInput):
        write_text(_note_file(path, kind), _digest(path))


def _is_noted(path: AnyPath, kind: str) -> bool:
    with suppress(OSError):
        return _note_file(path, kind).read_bytes() == _digest(path).encode()
    return False


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autotune" / kind


def read_cache(kind: str, key: str, parse: Callable[[Any], _T]) -> _T | None:
    """Returns None for an entry that is absent or damaged. gzip's checksum finds a changed byte."""
    with suppress(Exception):  # whatever is wrong with it, the entry is made again
        content = (cache_folder(kind) / f"{key}.json.gz").read_bytes()
        return parse(json.loads(gzip.decompress(content)))
    return None


def write_cache(kind: str, key: str, data: Any) -> None:
    folder = cache_folder(kind)
    with suppress(InvalidInput, OSError):  # without a cache it is only slower
        _write_all({folder / f"{key}.json.gz": gzip.compress(json.dumps(data).encode(), 1)})
        for old in sorted(folder.glob("*.json.gz"), key=os.path.getmtime)[:-_MOST_CACHED]:
            old.unlink()


@cache
def package_data(package: str, name: str) -> Any:
    """A YAML file of ours, such as `package_data("costs", "site.yaml")`. Do not change it."""
    import yaml

    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    return yaml.load((_PACKAGE / package / name).read_bytes(), loader)


def search_space_path(name: str) -> Path:
    """A shipped search space. A wheel holds them in the package, a checkout beside it."""
    in_wheel = _PACKAGE / "search_spaces"
    return (in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "search_spaces") / name


@cache
def tool_names(kind: str) -> tuple[str, ...]:
    """Returns the tools whose folders hold a profile of this kind: `framework` or `engine`."""
    files = _PACKAGE.glob(f"frameworks/*/{kind}.yaml")
    return tuple(sorted(file.parent.name.replace("_", "-") for file in files))


def tool_profiles(kind: str) -> dict[str, Any]:
    return {
        name: package_data(f"frameworks/{name.replace('-', '_')}", f"{kind}.yaml")
        for name in tool_names(kind)
    }
