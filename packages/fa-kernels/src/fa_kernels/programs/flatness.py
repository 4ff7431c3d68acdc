"""Finds where a score_mod treats a whole row of a fragment alike.

A relative position is usually clamped or put in buckets, so that far from the diagonal neighbouring
scores all read one entry of a table. Interval arithmetic proves that at run time, from the two ends
of the row. The kernels then give all its scores the first one's position, and the compiler does the
work that depends on the position only once.
"""

import functools
import itertools
from typing import NamedTuple

from fa_kernels.programs.expression import (
    COMPARISONS,
    Node,
    apply,
    as_node,
    index,
    make,
    nodes_of,
    where,
)

LAST = index("last")  # the row runs from a position's own query or key up to this one
NEVER, ALWAYS = as_node(False), as_node(True)

# In each operand, while the others stay fixed. So the extremes lie at the corners.
_MONOTONIC = {"add", "sub", "mul", "minimum", "maximum", "lt", "le", "cast", "sqrt"}
_MONOTONIC |= {"exp", "exp2", "log", "log2", "log1p", "floor", "ceil", "trunc", "rint"}
_MONOTONIC_IN_FIRST = {"divide", "floor_divide", "trunc_divide", "shift_right"}
# These may give one result for a whole range. No gradient passes through them.
_STEPS = {"minimum", "maximum", "floor_divide", "trunc_divide", "shift_right", "and", "or"}
_STEPS |= set(COMPARISONS)
_LIMIT = 2**30  # within it nothing overflows, and no float is infinite or NaN


class _Span(NamedTuple):
    """Where `holds`, all of a node's values along the row lie from `low` to `high`."""

    low: Node
    high: Node
    holds: Node = ALWAYS

    @property
    def is_single(self) -> Node:
        return _all(self.holds, apply("eq", self.low, self.high))


def flat_along(score: Node, axis: Node) -> Node | None:
    """The condition that `axis` has no effect up to LAST. None if that is never or always so."""
    spans: dict[Node, _Span | None] = {}
    flat: dict[Node, Node] = {}
    for node in nodes_of(score):
        if node is axis:
            spans[node], flat[node] = _Span(axis, LAST), NEVER
        elif axis.value not in node.inputs:
            spans[node], flat[node] = None if "score" in node.inputs else _hull([node]), ALWAYS
        else:
            spans[node] = span = _span(node, [spans[arg] for arg in node.args])
            flat[node] = _all(*(flat[arg] for arg in node.args))
            if span and node.dtype != "float" and _has_steps(node):
                flat[node] = _any(flat[node], span.is_single)
            elif node.op == "where" and (chooses := spans[node.args[0]]):
                chosen = where(chooses.low, flat[node.args[1]], flat[node.args[2]])
                flat[node] = _any(flat[node], _all(chooses.is_single, chosen))
    return None if flat[score] in (NEVER, ALWAYS) else flat[score]


def _has_steps(node: Node) -> bool:
    return node.op in _STEPS or (node.op == "cast" and node.args[0].dtype == "float")


def _span(node: Node, given: list[_Span | None]) -> _Span | None:
    if node.op in ("and", "or") and node.dtype == "bool" and any(given):
        given = [span or _Span(NEVER, ALWAYS) for span in given]
    args = [span for span in given if span]
    if len(args) < len(given):
        return None
    holds = _all(*(span.holds for span in args))
    if node.op in ("eq", "ne") and node.args[0].dtype != "bool":
        a, b = args
        apart = _any(a.high < b.low, b.high < a.low)
        if node.op == "ne":
            return _Span(apart, ALWAYS, holds)
        return _Span(NEVER, apply("eq", apart, False), holds)
    if node.op == "abs" and not node.wraps:
        low, high, _ = args[0]
        nearest = apply("maximum", apply("maximum", low, -high), 0)
        return _hull([nearest, apply("maximum", high, -low)], holds)
    if not _is_monotonic(node, args):
        return None
    ends = (dict.fromkeys((span.low, span.high)) for span in args)
    corners = [make(node.op, node.dtype, corner) for corner in itertools.product(*ends)]
    return None if any(corner.wraps for corner in corners) else _hull(corners, holds)


def _is_monotonic(node: Node, args: list[_Span]) -> bool:
    if node.op == "cast" and node.args[0].dtype == "float":
        return node.dtype in ("int32", "int64")
    if node.op in _MONOTONIC_IN_FIRST:
        return args[1].low is args[1].high
    return node.op in _MONOTONIC or all(arg.dtype == "bool" for arg in node.args)


def _hull(values: list[Node], holds: Node = ALWAYS) -> _Span:
    ends = []
    for value in values:
        if value.dtype == "float" or max(-value.bounds[0], value.bounds[1]) > _LIMIT:
            holds = _all(holds, value > -_LIMIT, value < _LIMIT)
            if value.dtype != "float":  # which gives it bounds
                value = apply("minimum", apply("maximum", value, -_LIMIT), _LIMIT)
        ends.append(value)
    low, high = (functools.reduce(functools.partial(apply, op), ends) for op in _EXTREMES)
    return _Span(low, high, holds)


_EXTREMES = ("minimum", "maximum")


def _all(*conditions: Node) -> Node:
    return _joined("and", NEVER, conditions)


def _any(*conditions: Node) -> Node:
    return _joined("or", ALWAYS, conditions)


def _joined(op: str, decisive: Node, conditions: tuple[Node, ...]) -> Node:
    if decisive in conditions:
        return decisive
    return functools.reduce(functools.partial(apply, op), dict.fromkeys(conditions))
