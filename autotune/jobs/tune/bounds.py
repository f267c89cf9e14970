"""Interval arithmetic on a constraint, to rule out many settings without trying each.

A bound is a least and a greatest value. That of a condition is (0, 0), (1, 1) or, where it may go
either way, (0, 1). None stands for a value about which nothing is known.
"""

import ast
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

Bound = tuple[float, float]
Arithmetic = Mapping[type, Callable[[float, float], float]]
FALSE, TRUE, EITHER = (0.0, 0.0), (1.0, 1.0), (0.0, 1.0)


def truth(bound: Bound | None) -> Bound:
    if bound is None:
        return EITHER
    return FALSE if bound == FALSE else EITHER if bound[0] <= 0 <= bound[1] else TRUE


def combined(node: ast.expr, parts: Sequence[Bound | None], arithmetic: Arithmetic) -> Bound | None:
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
            return _computed(sign, known[0], known[1], arithmetic[type(sign)])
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
