"""Typed expressions of one score. Equal expressions are the same object.

Every floating-point type is computed as float32. An integer has PyTorch's type, and also bounds,
which often show that 32 bits are enough or that it is never negative.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Union

MAX_POSITION = 1 << 24  # of any of the four indices; it keeps their usual arithmetic in 32 bits

Bounds = tuple[int, int]
Operand = Union["Node", bool, int, float]

INTEGERS: dict[str, Bounds] = {
    "bool": (0, 1),
    "uint8": (0, 255),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPARISONS = ("lt", "le", "eq", "ne")


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    dtype: str  # "float", or one of INTEGERS
    args: tuple["Node", ...] = ()
    value: Any = None  # of a constant; the name of an input; the number of a loaded tensor
    bounds: Bounds = (0, 0)
    wraps: bool = False  # the exact result may not fit the type
    inputs: frozenset[str] = frozenset()  # those that it depends on

    def __add__(self, other: Operand) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return call("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Node":
        return call("divide", other, self)

    def __neg__(self) -> "Node":
        return self * -1 if self.dtype == "float" else 0 - self

    def __lt__(self, other: Operand) -> "Node":
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return apply("lt", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.value == number


@functools.lru_cache(1 << 16, typed=True)
def make(op: str, dtype: str, args: tuple[Node, ...] = (), value: Any = None) -> Node:
    inputs = frozenset([value] if op == "input" else ()).union(*(arg.inputs for arg in args))
    if dtype == "float":
        return Node(op, dtype, args, value, inputs=inputs)
    low, high = limits = INTEGERS[dtype]
    exact = _bounds(op, value, [arg.bounds for arg in args if arg.dtype != "float"]) or limits
    wraps = exact[0] < low or exact[1] > high
    return Node(op, dtype, args, value, limits if wraps else exact, wraps, inputs)


def _corners(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
    results = [function(*pair) for pair in itertools.product(a, b)]
    return min(results), max(results)


def _bounds(op: str, value: Any, args: list[Bounds]) -> Bounds | None:
    match op, args:
        case "constant", _:
            return int(value), int(value)
        case "input", _:
            return 0, 2 * MAX_POSITION  # tiles overhang the end
        case "cast", [a]:
            return a
        case "where", [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
        case "add" | "sub" | "mul", [a, b]:
            return _corners(getattr(operator, op), a, b)
        case "minimum" | "maximum", [a, b]:
            return _corners(min if op == "minimum" else max, a, b)
        case "abs", [a]:
            return 0, max(-a[0], a[1])
        case "floor_divide", [a, b] if b[0] > 0:
            return _corners(operator.floordiv, a, b)
        case "floor_divide" | "trunc_divide", [a, _]:
            return -max(-a[0], a[1]), max(-a[0], a[1])
        case "floor_remainder", [_, b] if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
        case "floor_remainder" | "trunc_remainder", [_, b]:
            return -max(-b[0], b[1], 1) + 1, max(-b[0], b[1], 1) - 1
        case "and" | "or" | "xor", [a, b] if a[0] >= 0 and b[0] >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        case "shift_right", [a, _]:
            return min(a[0], 0), max(a[1], 0)
    return None


def index(name: str) -> Node:
    return make("input", "int64", (), name)


SCORE = make("input", "float", (), "score")
BATCH, HEAD, QUERY, KEY = INDICES = tuple(map(index, ("batch", "head", "query", "key")))


def as_node(x: Operand) -> Node:
    if isinstance(x, Node):
        return x
    if not isinstance(x, bool | int | float):
        raise TypeError(f"it needs a number, not {x!r}")
    return make("constant", {bool: "bool", int: "int64", float: "float"}[type(x)], (), x)


def cast(x: Operand, dtype: str) -> Node:
    node = as_node(x)
    if node.dtype == dtype:
        return node
    if dtype == "bool":
        return apply("ne", node, 0)
    if node.op == "constant" and dtype == "float":
        return as_node(float(node.value))
    return make("cast", dtype, (node,))


def common_type(*operands: Operand) -> str:
    """As in PyTorch, a Python number counts only if it is of a higher kind than the tensors."""
    kinds = {as_node(x).dtype for x in operands}
    if "float" in kinds:
        return "float"
    tensors = {x.dtype for x in operands if isinstance(x, Node)} - {"bool"} or kinds
    if tensors == {"uint8", "int8"}:
        return "int16"
    return max(tensors, key=list(INTEGERS).index)


def apply(op: str, a: Operand, b: Operand) -> Node:
    """An operation of two operands, in their common type."""
    dtype = common_type(a, b)
    x, y = cast(a, dtype), cast(b, dtype)
    if op in COMPARISONS:
        return make(op, "bool", (x, y))
    if dtype == "bool" and op in ("add", "mul"):
        op = "or" if op == "add" else "and"
    neutral = {"add": 0, "mul": 1} | ({"and": 1, "or": 0} if dtype == "bool" else {})
    if op in neutral and (x.equals(neutral[op]) or y.equals(neutral[op])):
        return y if x.equals(neutral[op]) else x
    return make(op, dtype, (x, y))


def call(function: str, *operands: Operand) -> Node:
    """A function of floats."""
    return make(function, "float", tuple(cast(x, "float") for x in operands))


def where(condition: Operand, a: Operand, b: Operand) -> Node:
    dtype = common_type(a, b)
    x, y = cast(a, dtype), cast(b, dtype)
    return x if x is y else make("where", dtype, (cast(condition, "bool"), x, y))


def load(tensor: int, dtype: str, indices: tuple[Node, ...]) -> Node:
    return make("load", "float" if dtype in FLOATS else dtype, indices, tensor)


def nodes_of(*roots: Node | None, skip: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Each once, and after its arguments. Those of a skipped node are not searched."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots) if root is not None]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen and not skip(node):
            seen.add(node)
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
