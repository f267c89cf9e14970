"""Constraints between knobs, such as `threads * workers <= cpus`.

They are written as Python expressions, but only parsed by it: this module computes them, and knows
nothing but knobs, literals, arithmetic, comparisons and logic.

Interval arithmetic rules out many settings without trying each. A bound is a least and a greatest
value. That of a condition is (0, 0), (1, 1) or, where it may go either way, (0, 1). None stands for
a value about which nothing is known.
"""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.timing.readings import as_number
from autotune.specs.inputs.values import suggestion
from autotune.tuning.racing.race import Box

MAX_LENGTH = 500
_Values = Mapping[str, Any]
_Computed = Callable[[_Values], Any]

_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_ORDERINGS: dict[type, Callable[[float, float], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"min": min, "max": max, "abs": abs}
_CONSTANTS = {"true": True, "false": False, "null": None}
Bound = tuple[float, float]
FALSE, TRUE, EITHER = (0.0, 0.0), (1.0, 1.0), (0.0, 1.0)


@dataclass(frozen=True)
class Constraint:
    text: str
    knobs: list[str]  # those that it names
    _computed: _Computed
    _bounded: Callable[[Box], Bound | None]

    def __call__(self, values: _Values) -> bool:
        try:
            return bool(self._computed(values))
        except (ZeroDivisionError, OverflowError):
            return False
        except TypeError as error:
            raise InvalidInput(
                f"The constraint `{self.text}` cannot be computed: {error}."
            ) from None

    def over(self, box: Box) -> Bound:
        """Whether it holds for all, some or none of these values."""
        return truth(self._bounded(box))


def constraint(text: str, names: Collection[str]) -> Constraint:
    if len(text) > MAX_LENGTH:
        raise InvalidInput(f"A constraint may have {MAX_LENGTH} characters: {text[:40]}...")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        computed, bounded = _compiled(tree, names), _bounded(tree, names)
    except InvalidInput as error:
        raise InvalidInput(f"The constraint `{text}`: {error}") from None
    except (SyntaxError, ValueError, RecursionError):
        raise InvalidInput(
            f"The constraint `{text}` is not an expression like `threads * workers <= cpus`."
        ) from None
    return Constraint(text, _named(tree, names), computed, bounded)


def _named(node: ast.expr, names: Collection[str]) -> list[str]:
    words = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    return [name for name in names if name in words]


def _bounded(node: ast.expr, names: Collection[str]) -> Callable[[Box], Bound | None]:
    """A part whose knobs have one value each is computed, and any other is bounded."""
    operands: list[ast.expr] = []
    match node:
        case ast.Name(id=name) if name in names:
            return lambda box: _extent(box[name])
        case ast.Constant(value=constant):
            extent = _extent([constant])
            return lambda box: extent
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[right]):
            operands = [node.left, *getattr(right, "elts", [right])]
        case ast.Call():
            operands = node.args
        case ast.UnaryOp() | ast.BoolOp() | ast.BinOp() | ast.Compare():
            operands = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
    parts = [_bounded(operand, names) for operand in operands]
    own, computed = _named(node, names), _compiled(node, names)

    def bounded(box: Box) -> Bound | None:
        if any(len(box[name]) > 1 for name in own):
            return combined(node, [part(box) for part in parts])
        try:
            return _extent([computed({name: box[name][0] for name in own})])
        except (ArithmeticError, TypeError):
            return None

    return bounded


def _extent(values: Sequence[Any]) -> Bound | None:
    if not set(map(type, values)) <= {int, float, bool}:
        return None
    try:
        return _number(min(values)), _number(max(values))
    except TypeError:
        return None


def _compiled(node: ast.expr, names: Collection[str]) -> _Computed:
    def each(*nodes: ast.expr) -> list[_Computed]:
        return [_compiled(inner, names) for inner in nodes]

    match node:
        case ast.Name(id=name) if name in names:
            return lambda values: values[name]
        case ast.Name(id=name) if name in _CONSTANTS:
            return lambda values: _CONSTANTS[name]
        case ast.Name(id=name):
            raise InvalidInput(f"{name} is no knob; text needs quotes. {suggestion(name, names)}")
        case ast.Constant(value=constant):
            return lambda values: constant
        case ast.UnaryOp(op=ast.Not() | ast.USub() as sign, operand=operand):
            (inner,) = each(operand)
            negates = isinstance(sign, ast.Not)
            return lambda values: not inner(values) if negates else -_number(inner(values))
        case ast.BoolOp(op=joint, values=operands):
            parts, join = each(*operands), all if isinstance(joint, ast.And) else any
            return lambda values: join(part(values) for part in parts)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
            (first, second), apply = each(left, right), _ARITHMETIC[type(sign)]
            return lambda values: apply(_number(first(values)), _number(second(values)))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            parts = each(*arguments)
            return lambda values: _FUNCTIONS[name](*(_number(part(values)) for part in parts))
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            parts = each(*items)
            return lambda values: [part(values) for part in parts]
        case ast.Compare(left=left, ops=signs, comparators=rights):
            parts = each(left, *rights)
            return lambda values: all(
                _compare(sign, parts[n](values), parts[n + 1](values))
                for n, sign in enumerate(signs)
            )
    raise InvalidInput(
        f"`{ast.unparse(node)}` is not allowed. Use knobs, numbers, quoted text, arithmetic, "
        "comparisons, in, and, or, not, min, max and abs."
    )


def _compare(sign: ast.cmpop, left: Any, right: Any) -> bool:
    if type(sign) in _ORDERINGS:
        return _ORDERINGS[type(sign)](_number(left), _number(right))
    if isinstance(sign, ast.In | ast.NotIn):
        inside = left in right if isinstance(right, str) else any(_same(left, r) for r in right)
        return inside == isinstance(sign, ast.In)
    return _same(left, right) == isinstance(sign, ast.Eq | ast.Is)


def _same(left: Any, right: Any) -> bool:
    """A knob keeps the spelling `1e-3` or `0.50` for its program, and is that number here."""
    if isinstance(left, str) != isinstance(right, str) and as_number(left) is not None:
        return as_number(left) == as_number(right)
    return bool(left == right)


def _number(value: Any) -> float:
    """Floats throughout, so that no power or product can grow without bound."""
    number = float(value) if isinstance(value, bool) else as_number(value)
    if number is None:
        raise TypeError(f"{value!r} is not a number")
    return number


def truth(bound: Bound | None) -> Bound:
    if bound is None:
        return EITHER
    return FALSE if bound == FALSE else EITHER if bound[0] <= 0 <= bound[1] else TRUE


def combined(node: ast.expr, parts: Sequence[Bound | None]) -> Bound | None:
    """The bound of `node`, given those of its operands."""
    known = [part for part in parts if part is not None]
    match node:
        case ast.UnaryOp(op=ast.Not()):
            return _negated(truth(parts[0]))
        case ast.BoolOp(op=joint):
            return _across(min if isinstance(joint, ast.And) else max, list(map(truth, parts)))
        case ast.Compare(ops=[ast.In() | ast.NotIn() as sign]):
            inside = _across(max, [FALSE, *(_compared(ast.Eq(), parts[0], p) for p in parts[1:])])
            return inside if isinstance(sign, ast.In) else _negated(inside)
        case ast.Compare(ops=signs):
            return _across(min, [_compared(s, *parts[n : n + 2]) for n, s in enumerate(signs)])
        case _ if not known or len(known) < len(parts):
            return None
        case ast.UnaryOp():
            return -known[0][1], -known[0][0]
        case ast.BinOp(op=sign):
            return _computed(sign, known[0], known[1], _ARITHMETIC[type(sign)])
        case ast.Call(func=ast.Name(id="abs")):
            low, high = known[0]
            return max(low, -high, 0), max(-low, high)
        case ast.Call(func=ast.Name(id=name)):
            return _across(min if name == "min" else max, known)
    return None


def _across(pick: Callable[..., float], bounds: Sequence[Bound]) -> Bound:
    return pick(low for low, _ in bounds), pick(high for _, high in bounds)


def _negated(condition: Bound) -> Bound:
    return 1 - condition[1], 1 - condition[0]


def _compared(sign: ast.cmpop, left: Bound | None, right: Bound | None) -> Bound:
    if left is None or right is None:
        return EITHER
    match sign:
        case ast.Lt():
            return left[1] < right[0], left[0] < right[1]
        case ast.Gt():
            return _compared(ast.Lt(), right, left)
        case ast.LtE():
            return _negated(_compared(ast.Lt(), right, left))
        case ast.GtE():
            return _negated(_compared(ast.Lt(), left, right))
        case ast.Eq():
            overlap = left[0] <= right[1] and right[0] <= left[1]
            return len({*left, *right}) == 1, overlap
        case ast.NotEq():
            return _negated(_compared(ast.Eq(), left, right))
    return EITHER


def _computed(
    sign: ast.operator, left: Bound, right: Bound, apply: Callable[[float, float], float]
) -> Bound | None:
    """Between its poles each operation is monotonic in each operand, so the corners bound it."""
    if isinstance(sign, ast.Div | ast.FloorDiv | ast.Mod) and right[0] <= 0 <= right[1]:
        return None
    if isinstance(sign, ast.Pow) and left[0] <= 0:
        return None
    try:
        if isinstance(sign, ast.Mod) and len({a // b for a in left for b in right}) > 1:
            return min(right[0], 0), max(right[1], 0)
        corners = list(itertools.starmap(apply, itertools.product(left, right)))
    except OverflowError:
        return None
    return (min(corners), max(corners)) if all(map(math.isfinite, corners)) else None
