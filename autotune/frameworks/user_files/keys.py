"""What a tool's keys mean in our settings, and what they must hold to give a config's."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.sections import Raw, Value

Config = Mapping[str, Any]
Raws = Mapping[str, Raw]  # all that the user wrote for one tool
Found = dict[str, Any]  # our settings, and those of a tool's own from which ours follow

AUTO = "auto"  # another file gives the value, so it is neither read nor replaced
_TRUTHS = dict.fromkeys(("true", "yes", "y", "t", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "n", "f", "off", "0", "none", ""), False)


class NotACount(ValueError):
    """A key that takes a whole number holds something else."""


@dataclass(frozen=True)
class Key:
    names: str  # its spellings, with spaces between; it is added under the first that suits a file
    setting: str
    # Returns None where the value says nothing, and raises ValueError where we do not model it.
    read: Callable[[Raw], Any]
    write: Callable[[Config, Raws], Value] | None = None
    usual: Value = None  # what its absence means, so that this value is not added
    otherwise: Any = None  # what it says where `read` gives None, unless another key says more
    adds: bool = True  # whether it may be added to a file that lacks it
    serves: str = ""  # further settings on whose change it is written again
    when: Callable[[Raws], object] = lambda raws: True  # whether the tool heeds it

    def name_in(self, raws: Raws) -> str | None:
        return next((name for name in self.names.split() if name in raws), None)


@dataclass(frozen=True)
class Link:
    """A key whose value is another document, or the path of one."""

    names: str
    tool: "Tool | None" = None  # None where it holds more keys of the same tool
    prefix: str = ""  # under which those keys stand
    presets: Collection[str] = ()  # values that name no file, but a config that ships with the tool


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool:
    title: str
    keys: tuple[Key, ...]  # of two that give one setting, the later counts
    marks: str = "(?!)"  # matches the keys by which a file or a command is known to be this tool's
    unmodelled: str = "(?!)"  # matches keys that bear on memory or speed, and that we do not model
    unplanned: str = "(?!)"  # matches keys that make it a kind of job which cannot be planned
    # For a program that may have keys of its own: those that seem to give each of these settings.
    suspects: Mapping[str, str] = field(default_factory=dict)
    links: tuple[Link, ...] = ()
    defaults: Config = field(default_factory=dict)
    kind: Literal["search", "inference"] | None = "search"  # None for one that serves both
    # What a search may change beside the batch and the sharding, which every tool leaves to it.
    varies: tuple[str, ...] = ()
    limits: Callable[[Found], Config] = lambda found: {}  # the only values that it can express
    # Works out our settings from the tool's own. Returns what the user should be told.
    settle: Callable[[Found], list[str]] = lambda found: []
    view: Callable[[Config], Config] = lambda config: {}  # the reverse of `settle`
    # Further settings of its own that a change from the first settings to the second calls for.
    needs: Callable[[Config, Config], Config] = lambda old, new: {}
    # What the user must know of a change from the first settings to the second.
    cautions: Callable[[Config, Config], tuple[str, ...]] = lambda old, new: ()
    switches: bool = False  # whether a true flag takes no value
    separator: str = "_"  # between the words of a key's name

    def written(self, values: Config, *settings: str) -> dict[str, Any]:
        """Returns the keys that give these settings in a new file, as in an export."""
        return {
            key.names.split()[0].replace("_", self.separator): key.write(values, {})
            for key in self.keys
            if key.setting in settings and key.write and key.adds and key.when({})
        }


def unplanned(what: str) -> InvalidInput:
    return InvalidInput(
        f"{what} cannot be planned. Measure it through its own command, with no baseline, as in: "
        "autotune search --gpus 8 --micro-batch 1,2,4 -- COMMAND --batch {micro_batch}"
    )


def word(raw: Raw) -> str:
    return (raw if isinstance(raw, str) else " ".join(raw)).strip()


def words(raw: Raw) -> list[str]:
    return word(raw).strip("[]").replace(",", " ").replace("'", " ").replace('"', " ").split()


def truth(raw: Raw) -> bool:
    if (found := _TRUTHS.get(word(raw).lower())) is None:
        raise ValueError(raw)
    return found


def is_on(raws: Raws, names: str) -> bool:
    """Returns whether any of these keys is there, with a value that does not mean false."""
    return any(_TRUTHS.get(word(raws.get(name, "")).lower(), True) for name in names.split())


def whole_number(raw: Raw) -> int:
    with suppress(ValueError):
        if 0 <= (number := float(word(raw))) <= 2**40 and number == int(number):
            return int(number)
    raise NotACount(raw)


def positive(raw: Raw) -> int | None:
    """Tools write 0 or -1 for a size that they are to choose themselves."""
    return None if word(raw) == "-1" else whole_number(raw) or None


def count(names: str, setting: str, **more: Any) -> Key:
    return Key(names, setting, positive, lambda config, raws: config.get(setting), **more)


def text(names: str, setting: str, **more: Any) -> Key:
    return Key(names, setting, lambda raw: word(raw) or None, **more)


def switch(names: str, setting: str, *means: Any, **more: Any) -> Key:
    """A key that gives the first of `means` when true, and has to be true for any of them."""
    means = means or (True,)
    return Key(
        names,
        setting,
        lambda raw: means[0] if truth(raw) else None,
        lambda config, raws: config.get(setting) in means,
        more.pop("usual", False),
        **more,
    )


def flag(names: str, setting: str, **more: Any) -> Key:
    """A key that gives a setting which is true or false."""
    return switch(names, setting, otherwise=False, **more)


def choice(names: str, setting: str, meanings: Mapping[str, Any], **more: Any) -> Key:
    """A key whose words have these meanings. One that says nothing is written for any other."""
    folded = {spelling.lower(): meaning for spelling, meaning in meanings.items()}

    def read(raw: Raw) -> Any:
        if (spelling := word(raw).lower()) not in folded:
            raise ValueError(raw)
        return folded[spelling]

    def write(config: Config, raws: Raws) -> Value:
        present = word(raws.get(key.name_in(raws) or "", "")).lower()
        spellings = sorted(meanings, key=lambda spelling: spelling.lower() != present)
        wanted = (config.get(setting), None)
        return next((s for each in wanted for s in spellings if meanings[s] == each), None)

    key = Key(names, setting, read, write, **more)
    return key


def presets(name: str, meanings: Mapping[str, Config], plain: Config | None = None) -> list[Key]:
    """A key that may name a config which ships with the tool. `plain` is what its absence means."""

    def write(config: Config, raws: Raws) -> Value:
        old = word(raws.get(name, ""))
        if old and old not in meanings:
            return old  # it is a file
        choices = [(old, meanings.get(old)), (None, plain), *meanings.items()]
        fits = (
            each
            for each, meaning in choices
            if meaning and {"offload": "none", **meaning}.items() <= config.items()
        )
        return next(fits, old or None)

    def reading(setting: str) -> Key:
        return Key(name, setting, lambda raw: meanings.get(word(raw), {}).get(setting))

    settings = dict.fromkeys(each for meaning in meanings.values() for each in meaning)
    return [
        *(reading(setting) for setting in settings if setting != "accumulation"),
        Key(
            name,
            "preset",
            lambda raw: word(raw) if word(raw) in meanings else None,
            write,
            adds=plain is not None,
            serves="zero offload",
        ),
    ]


def companion(
    names: str, serves: str, stays: Callable[[Config], object], *, adds: bool = False
) -> Key:
    """A key that says nothing to us, and that the tool refuses in some layouts."""

    def write(config: Config, raws: Raws) -> Value:
        return raws.get(key.name_in(raws) or "", True) if stays(config) else None

    key = Key(names, "", lambda raw: None, write, serves=serves, adds=adds)
    return key
