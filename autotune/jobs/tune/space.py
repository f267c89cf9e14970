"""A space for `tune`: what to run, its knobs, and how a run is judged. See docs/tune.md."""

import os
import random
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from numbers import Real
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import InvalidInput
from autotune.jobs.timing.readings import Reading, as_number
from autotune.jobs.timing.runs import WALL
from autotune.jobs.tune.constraints import EITHER, FALSE, constraint
from autotune.jobs.tune.knobs import Knob, knobs_from
from autotune.specs.hardware.topology import Topology
from autotune.specs.inputs.files import AnyPath, read_bytes, read_yaml, search_space_path
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import choice, reject_unknown
from autotune.specs.settings.criteria import Tolerance, amount_from, direction_from, tolerance_from
from autotune.specs.settings.threads import variable_name
from autotune.specs.settings.tune import SpaceKeys
from autotune.trials.command import as_text
from autotune.tuning.problem import Direction, Settings
from autotune.tuning.racing.race import MOST_DRAWS, Box, Grid

OPTION_KEYS = tuple(declared(SpaceKeys, Tolerance))
SPACE_KEYS = ("command", "knobs", *OPTION_KEYS)
_READING_KEYS = ("regex", "json", "column", "stream", "file", "decimal")
_WALL_NAMES = ("wall", "wall-time", "wall_time", "time", WALL)
SHIPPED = ("llama2c", "matrixmultiply", "t5")


@dataclass(frozen=True, kw_only=True)
class Guard:
    """A setting counts only if its result is as good as the reference setting's."""

    name: str  # of the figure that each run records
    reading: Reading
    tolerance: float | None = None  # None asks for the very same value
    relative: bool = False  # whether the tolerance is a share of the reference
    direction: str | None = None  # where given, a move this way is always allowed
    expected: Any = None  # takes the place of the reference setting's value

    def refusal(self, value: Any, reference: Any) -> str | None:
        number, wanted = as_number(value), as_number(reference)
        if self.tolerance is None:
            if self.reading.whole:
                return None if value == reference else f"its {self.name} changed"
            same = value == reference or (number is not None and number == wanted)
            return None if same else f"{self.name} is {value!r:.60}, not {reference!r:.60}"
        if number is None or wanted is None:
            return f"{self.name} is not a number: {value if number is None else reference!r:.60}"
        allowed = self.tolerance * (abs(wanted) if self.relative else 1)
        better = {"maximize": number > wanted, "minimize": number < wanted}.get(
            self.direction or ""
        )
        if better or round(abs(number - wanted), 12) <= round(allowed, 12):
            return None
        return f"{self.name} is {number:g}, more than {allowed:g} from {wanted:g}"


@dataclass(frozen=True, kw_only=True)
class KnobSpace:
    knobs: dict[str, Knob]
    grid: Grid
    first: Settings  # the default, or else the first setting that the constraints allow
    default: Settings | None
    by: str | None
    metric: str
    reading: Reading | None  # None for wall time
    direction: Direction
    tolerance: float
    guard: Guard | None
    # For a command. Each word may hold placeholders.
    command: list[str]
    env: dict[str, str | None]
    setup: list[list[str]]
    before_each: list[list[str]]

    def lists(self, settings: Settings) -> bool:
        """False only for a default with a value of its own, such as an unset variable."""
        return all(settings[name] in knob.values for name, knob in self.knobs.items())

    def reference_for(self, settings: Settings) -> Settings:
        """The setting whose result a guard holds `settings` to."""
        if self.by is None:
            return self.first
        ours = self.first | {self.by: settings[self.by]}
        alike = (s for s in self.grid.listed or () if s[self.by] == settings[self.by])
        return ours if self.default or self.grid.allows(ours) else next(alike, ours)


def space_from(given: Mapping[str, Any], topology: Topology, *, for_function: bool) -> KnobSpace:
    reject_unknown(given, SPACE_KEYS, "key")
    knobs = knobs_from(given.get("knobs"))
    grid = _grid(given.get("constraints"), knobs, topology)
    default = _default(given.get("default"), knobs)
    first = {name: knob.values[0] for name, knob in knobs.items()}
    if not grid.allows(first):
        first = next(iter(grid.listed or grid.shuffled(random.Random(0))), {})
    if not first and grid.listed is None:
        raise InvalidInput(
            "The space is too large to go through, and the constraints allow none of "
            f"{MOST_DRAWS:,} random settings. List fewer values, or write the constraints as text "
            "with + - * / and comparisons, which can be solved."
        )
    if not first:
        raise InvalidInput("The constraints allow no setting. Loosen one, or add values.")
    metric, reading = _metric(given.get("metric"), for_function)
    if given.get("direction") is None and reading is not None and not for_function:
        raise InvalidInput(f"Is more of {metric} better? Give a direction: maximize or minimize.")
    by = given.get("by")
    guard = _guard(given.get("guard"), for_function)
    if guard and guard.name == metric:
        raise InvalidInput(f"The metric and the guard are both named {metric}. Rename one.")
    return KnobSpace(
        knobs=knobs,
        grid=grid,
        first=default or first,
        default=default,
        by=None if by is None else choice("knob in `by`", by, knobs),
        metric=metric,
        reading=reading,
        direction=direction_from(given.get("direction") or "minimize"),
        tolerance=tolerance_from(given.get("tolerance")),
        guard=guard,
        command=[] if for_function else _words("command", given.get("command")),
        env=_env(given.get("env")),
        setup=[] if for_function else _commands("setup", given.get("setup")),
        before_each=[] if for_function else _commands("before_each", given.get("before_each")),
    )


def _grid(given: Any, knobs: Mapping[str, Knob], topology: Topology) -> Grid:
    machine = {"cpus": topology.usable, "cores": min(len(topology.cores), topology.usable)}
    spelt = {name.replace("-", "_"): name for name in knobs}  # a dash would be a minus
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    functions = [rule for rule in listed if callable(rule)]
    if wrong := [rule for rule in listed if not (callable(rule) or isinstance(rule, str))]:
        raise InvalidInput(f"A constraint must be an expression or a function: {wrong[0]!r:.60}")
    written = [constraint(rule, [*spelt, *machine]) for rule in listed if not callable(rule)]

    def allows(settings: Settings) -> bool:
        if written:
            values = machine | {word: settings[name] for word, name in spelt.items()}
            if not all(rule(values) for rule in written):
                return False
        try:
            return all(function(dict(settings)) for function in functions)
        except Exception as error:
            raise InvalidInput(f"A constraint raised {error!r} for {settings}.") from error

    def undecided(box: Box) -> list[str] | None:
        """Those of the open constraint that is nearest to being decided."""
        values: dict[str, Sequence[Any]] = {name: [count] for name, count in machine.items()}
        values |= {word: box[name] for word, name in spelt.items()}
        verdicts = [(rule.over(values), rule.knobs) for rule in written]
        if any(verdict == FALSE for verdict, _ in verdicts):
            return None
        choices = (
            [spelt[word] for word in words if len(values[word]) > 1]
            for verdict, words in verdicts
            if verdict == EITHER
        )
        return min(filter(None, choices), key=lambda ns: prod(len(box[n]) for n in ns), default=[])

    return Grid({name: knob.values for name, knob in knobs.items()}, allows, undecided)


def _default(given: Any, knobs: Mapping[str, Knob]) -> Settings | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise InvalidInput("default must give values to knobs, as in {threads: 1}.")
    reject_unknown(given, knobs, "knob in `default`")
    return {
        name: knob.value_like(name, given[name]) if name in given else knob.values[0]
        for name, knob in knobs.items()
    }


def _reading(what: str, given: Mapping[str, Any], others: Sequence[str]) -> Reading:
    reject_unknown(given, ("name", *_READING_KEYS, *others), f"key of the {what}")
    for key, value in given.items():
        if not isinstance(value, str | Real | os.PathLike | None):
            raise InvalidInput(f"The {what}'s {key} must be text or a number, not {value!r:.60}.")
    ways: dict[str, Any] = {k: as_text(given[k]) for k in _READING_KEYS if given.get(k) is not None}
    for key, choices in (("stream", ("stdout", "stderr")), ("decimal", ("point", "comma"))):
        if key in ways:
            ways[key] = choice(key, ways[key], choices)
    return Reading(**ways, numeric=what == "metric" or bool({"tolerance", "direction"} & {*given}))


def _name(given: Mapping[str, Any], otherwise: str) -> str:
    return as_text(given.get("name") or given.get("column") or given.get("json") or otherwise)


def _metric(given: Any, for_function: bool) -> tuple[str, Reading | None]:
    if for_function:
        if not isinstance(given, str | None):
            raise InvalidInput('For a function, metric is a key of what it returns, or "wall".')
        return (WALL, None) if given == "wall" else (given or "value", Reading())
    if given is None or (isinstance(given, str) and given.lower() in _WALL_NAMES):
        return WALL, None
    if isinstance(given, str) and "(" in given:
        given = {"regex": given}
    if not isinstance(given, Mapping) or (reading := _reading("metric", given, ())).whole:
        raise InvalidInput(
            "metric must be `wall`, or say where its value is: {regex: 'tok/s: (\\S+)'}, "
            "{json: results.speed} or {column: Throughput}."
        )
    return _name(given, "metric"), reading


def _guard(given: Any, for_function: bool) -> Guard | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        named = for_function and isinstance(given, str)
        name = given if named else choice("guard", given, ("output",))
        return Guard(name=name, reading=Reading())
    reading = _reading("guard", given, ("tolerance", "direction", "expected"))
    tolerance, relative = None, False
    if given.get("tolerance") is not None:
        tolerance, relative = amount_from("the guard's tolerance", given["tolerance"])
    direction = given.get("direction") and direction_from(given["direction"])
    if direction and tolerance is None:
        tolerance = 0.0
    if reading.whole and not for_function and (tolerance is not None or "expected" in given):
        raise InvalidInput("The guard needs a regex, json or column that finds its number.")
    return Guard(
        name=_name(given, "output" if reading.whole else "guard"),
        reading=reading,
        tolerance=tolerance,
        relative=relative,
        direction=direction,
        expected=given.get("expected"),
    )


def _env(given: Any) -> dict[str, str | None]:
    if not isinstance(given, Mapping | None):
        raise InvalidInput("env must give variables their values, as in {MODE: '{mode}'}.")
    return {variable_name(k): None if v is None else _word(v) for k, v in (given or {}).items()}


def _word(given: Any) -> str:
    if isinstance(given, Mapping) and list(given.values()) == [None]:
        return f"{{{next(iter(given))}}}"  # YAML reads an unquoted {threads} as a mapping
    if not isinstance(given, str | Real | os.PathLike | None):
        raise InvalidInput(f"{given!r:.60} is not one word of a command. Put it in quotes.")
    return as_text(given)


def _words(name: str, given: Any) -> list[str]:
    """A line is split before its placeholders are filled, so that a value is never split."""
    if isinstance(given, str):
        try:
            given = shlex.split(given)
        except ValueError as error:
            raise InvalidInput(f"{name} cannot be split into words: {error}.") from None
        if operators := [word for word in given if word in ("|", "&&", "||", ";", ">", "<")]:
            raise InvalidInput(
                f"{name} is not run by a shell, so {operators[0]} would be an argument. "
                "Put the line in a script, or write the command as a list."
            )
    if not isinstance(given, list | tuple) or not given:
        raise InvalidInput(
            f"Give {name} as a line or a list of words, as in [./run, '{{threads}}']."
        )
    return [_word(word) for word in given]


def _commands(name: str, given: Any) -> list[list[str]]:
    """One command, or a list of them: of lists, or of lines that each hold a space."""
    if not given:
        return []
    several = isinstance(given, list | tuple) and (
        any(isinstance(each, list | tuple) for each in given)
        or (isinstance(given[0], str) and " " in given[0] and all(" " in str(e) for e in given))
    )
    return [_words(name, each) for each in (given if several else [given])]


def as_typed(text: str) -> Any:
    """A number or boolean only if a program would get the same text back.

    YAML would turn Python 3.10 into 3.1, `off` into false and 010 into 8.
    """
    for value in (True, False):
        if text == as_text(value):
            return value
    for kind in (int, float):
        try:
            if str(kind(text)) == text and text not in ("nan", "inf", "-inf"):
                return kind(text)
        except ValueError:
            continue
    return text


class _AsTypedLoader(yaml.SafeLoader):
    pass


for _kind in ("bool", "int", "float", "timestamp"):
    _AsTypedLoader.add_constructor(
        f"tag:yaml.org,2002:{_kind}", lambda loader, node: as_typed(node.value)
    )


def read_space(name: AnyPath) -> tuple[dict[str, Any], Path]:
    """The file's keys, and its path. A shipped space goes by its bare name."""
    path = Path(name).expanduser()
    if os.fspath(name) in SHIPPED and not path.is_file():
        path = search_space_path(f"{name}.yaml")
    if not isinstance(read_yaml(path), dict):  # which also names any syntax error
        raise InvalidInput(f"{name} must hold `key: value` lines, such as command and knobs.")
    document = yaml.load(read_bytes(path), _AsTypedLoader)
    return {str(key).lower(): value for key, value in document.items()}, path
