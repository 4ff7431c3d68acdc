"""How far a program's loops are unrolled. The time to compile grows faster than the code does."""

from fa_kernels.programs.expression import Node, nodes_of

ALL_COLUMNS = 0  # as in attention/column_loop.cuh
# In instructions for one score. They keep a kernel to a few seconds of NVRTC.
MAX_UNROLLED = 20
MAX_TRIP = 240  # times the columns of one trip
MAX_UNPACKED = 6
MAX_INLINED = 200  # a kernel has up to eight copies of even a one-column loop

# Roughly, in instructions. Everything else takes one.
_PRECISE = {"divide": 10, "sqrt": 10, "exp": 8, "exp2": 4, "sigmoid": 18, "tanh": 16, "log": 24}
_PRECISE |= {"log2": 24}
_ALWAYS_PRECISE = dict.fromkeys(("expm1", "log1p", "atan", "erf", "integer_power"), 30)
_ALWAYS_PRECISE |= dict.fromkeys(("sin", "cos", "tan", "atan2", "pow", "fmod"), 100)
_DIVISIONS = ("floor_divide", "trunc_divide", "floor_remainder", "trunc_remainder")


def columns_per_trip(root: Node | None) -> int:
    cost = _total(root)
    if cost <= MAX_UNROLLED:
        return ALL_COLUMNS
    return next((n for n in (8, 4, 2) if n * cost <= MAX_TRIP), 1)


def is_inlined(root: Node | None) -> bool:
    return _total(root) <= MAX_INLINED


def is_worth_packing(mask: Node | None) -> bool:
    """Whether to evaluate it is much slower than to load and test a bit."""
    return _total(mask) > MAX_UNPACKED


def is_long_operation(node: Node) -> bool:
    return _instructions(node) >= 30


def is_short_when_flat(root: Node) -> bool:
    """A flat fragment is always unrolled, and only what depends on the score is then repeated."""
    return sum(_cost(n) for n in nodes_of(root) if "score" in n.inputs) <= MAX_UNROLLED


def _total(root: Node | None) -> float:
    return sum(map(_cost, nodes_of(root)))


def _cost(node: Node) -> float:
    """What several scores share is computed once, but the compiler must first find that out."""
    if not node.args:
        return 0
    if "score" in node.inputs or {"query", "key"} <= node.inputs:
        return _instructions(node)
    return _instructions(node) / (2 if node.inputs & {"query", "key"} else 8)


def _instructions(node: Node) -> int:
    if node.op == "load":
        return 3 + 2 * sum(bool(index.inputs & {"query", "key"}) for index in node.args)
    if node.op in _PRECISE:
        return 2 if "score" in node.inputs and node.op != "sqrt" else _PRECISE[node.op]
    words = 2 if any(max(-n.bounds[0], n.bounds[1]) >= 2**31 for n in (node, *node.args)) else 1
    if node.op in _DIVISIONS:
        return words * (4 if node.args[1].op == "constant" else 30)
    return _ALWAYS_PRECISE.get(node.op, words)
