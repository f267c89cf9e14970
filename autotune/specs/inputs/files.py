"""Read and write users' files, turning every failure into one clear message."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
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
WEB_PAGE = (b"<!doctype html", b"<html")  # how one begins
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


def check_output(
    path: AnyPath, inputs: Iterable[AnyPath | None] = (), *, begins: tuple[bytes, ...] = ()
) -> None:
    """Refuses to replace one of `inputs`, under any name, or a file of another kind.

    A file of the output's own kind starts with one of `begins`, which are in lower case.
    """
    target = os.path.expanduser(path)
    if not os.path.isfile(target):
        return
    sources = (os.path.expanduser(source) for source in inputs if source)
    if any(os.path.exists(source) and os.path.samefile(source, target) for source in sources):
        raise InvalidInput(f"{path} is an input, and would be replaced. Name another output.")
    if begins:
        with writing(path) as there, there.open("rb") as file:
            start = file.read(1024).lstrip().lower()
        if start and not start.startswith(begins):
            raise InvalidInput(
                f"{path} is a file of another kind, and would be replaced. Name another output."
            )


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
    with writing(path) as target:
        target.write_text(text, encoding="utf-8", newline="\n")
    return target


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
