"""PyTorch's operations by name, with their parameters' names, in terms of expressions."""

import functools
import math
from collections.abc import Callable
from typing import Any

from fa_kernels.programs.expression import (
    FLOATS,
    INTEGERS,
    Node,
    Operand,
    apply,
    as_node,
    call,
    cast,
    common_type,
    make,
    where,
)

LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt"),
    *("sin", "cos", "tan", "atan", "atan2", "tanh", "erf", "sigmoid"),
)
ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}


def _is_float(*operands: Operand) -> bool:
    return common_type(*operands) == "float"


def _binary(op: str) -> Callable[..., Node]:
    return lambda input, other: apply(op, input, other)


def _bitwise(op: str, input: Operand, other: Operand) -> Node:
    if _is_float(input, other):
        raise TypeError("it needs integers or booleans, not floats")
    return apply(op, input, other)


def _logical(op: str, input: Operand, other: Operand) -> Node:
    return apply(op, cast(input, "bool"), cast(other, "bool"))


def _subtract(input: Operand, other: Operand, alpha: Operand = 1) -> Node:
    if "bool" in (as_node(input).dtype, as_node(other).dtype):
        raise TypeError("PyTorch does not subtract booleans")
    return apply("sub", input, other if alpha == 1 else apply("mul", other, alpha))


def _fmod(input: Operand, other: Operand) -> Node:
    is_float = _is_float(input, other)
    return call("fmod", input, other) if is_float else apply("trunc_remainder", input, other)


def _remainder(input: Operand, other: Operand) -> Node:
    if not _is_float(input, other):
        return apply("floor_remainder", input, other)
    rest = _fmod(input, other)
    has_other_sign = apply("and", apply("ne", rest, 0), apply("ne", rest < 0, as_node(other) < 0))
    return where(has_other_sign, rest + other, rest)


def _divide(input: Operand, other: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return call("divide", input, other)
    if not _is_float(input, other):
        return apply(
            {"floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], input, other
        )
    if rounding_mode == "trunc":
        return call("trunc", call("divide", input, other))
    return call("rint", (input - _remainder(input, other)) / other)


def _power(input: Operand, exponent: Operand) -> Node:
    if not isinstance(exponent, Node) and exponent in (1, 2, 3, 4):
        return functools.reduce(
            Node.__mul__, [cast(input, common_type(input, exponent))] * int(exponent)
        )
    is_float = _is_float(input, exponent)
    return call("pow", input, exponent) if is_float else apply("integer_power", input, exponent)


def _clamp(input: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """Unlike maximum and minimum, it passes the whole gradient at its bounds."""
    if min is not None:
        input = where(input < min, min, input) if _is_float(input) else apply("maximum", input, min)
    if max is not None:
        input = where(input > max, max, input) if _is_float(input) else apply("minimum", input, max)
    return input


def _to(input: Operand, dtype: str | None = None, **_: Any) -> Node:
    if dtype in ("float16", "bfloat16"):
        return call(f"round_to_{dtype}", input)
    if dtype is not None and dtype not in (*FLOATS, *INTEGERS):
        raise TypeError(f"it cannot convert to {dtype}")
    return as_node(input) if dtype is None else cast(input, "float" if dtype in FLOATS else dtype)


def _full_like(input: Node, fill_value: Operand, dtype: str | None = None, **_: Any) -> Node:
    dtype = dtype or input.dtype.replace("float", "float32")
    return _to(bool(fill_value) if dtype == "bool" else fill_value, dtype)


def _new_full(input: Node, size: list[int], fill_value: Operand, **options: Any) -> Node:
    if math.prod(size) != 1:
        raise TypeError("it can make only a single number")
    return _full_like(input, fill_value, **options)


def _abs(input: Node) -> Node:
    return make("abs", input.dtype, (input,))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input)
        return 0.5 * input * (1 + call("tanh", inner))
    return 0.5 * input * (1 + call("erf", input * math.sqrt(0.5)))


def _softplus(input: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = input * beta
    return where(scaled > threshold, input, call("log1p", call("exp", scaled)) / beta)


def _log_add_exp(input: Operand, other: Operand) -> Node:
    a, b = cast(input, "float"), cast(other, "float")
    gap = where(apply("eq", a, b), 0.0, _abs(a - b))  # both may be infinite
    return apply("maximum", a, b) + call("log1p", call("exp", -gap))


def _nan_to_num(
    input: Node, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Node:
    if not _is_float(input):
        return input
    result = where(apply("ne", input, input), nan or 0.0, input)
    for sign, given in ((1, posinf), (-1, neginf)):
        replacement = sign * _LARGEST_FLOAT if given is None else given
        result = where(apply("eq", input, sign * math.inf), replacement, result)
    return result


def _elu(input: Node, alpha: float = 1.0, inplace: bool = False) -> Node:
    return where(input > 0, input, alpha * call("expm1", input))


def _leaky_relu(input: Node, negative_slope: float = 0.01, inplace: bool = False) -> Node:
    return where(input > 0, input, input * negative_slope)


def _hardtanh(input: Node, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Node:
    return where(input > min_val, where(input < max_val, input, max_val), min_val)


def _other_side(x: Node) -> Node:
    """Of a right triangle whose longest side is 1."""
    return call("sqrt", (1 - x) * (1 + x))


def _round(function: str, input: Node) -> Node:
    return call(function, input) if _is_float(input) else input


_LARGEST_FLOAT = 3.4028234663852886e38
_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
_CASTS |= {"long": "int64", "int": "int32", "short": "int16", "byte": "uint8", "bool": "bool"}

OPERATIONS: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(call, name) for name in LIBRARY},
    **{name: functools.partial(_round, function) for name, function in ROUNDINGS.items()},
    **{name: functools.partial(_to, dtype=dtype) for name, dtype in _CASTS.items()},
    **{op: _binary(op) for op in ("mul", "lt", "le", "eq", "ne", "minimum", "maximum")},
    **{f"bitwise_{op}": functools.partial(_bitwise, op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": functools.partial(_logical, op) for op in ("and", "or", "xor")},
    "bitwise_left_shift": functools.partial(_bitwise, "shift_left"),
    "bitwise_right_shift": functools.partial(_bitwise, "shift_right"),
    "bitwise_not": lambda x: _bitwise("xor", x, True if x.dtype == "bool" else -1),
    "logical_not": lambda input: apply("eq", input, False),
    "gt": lambda input, other: apply("lt", other, input),
    "ge": lambda input, other: apply("le", other, input),
    "add": lambda a, other, alpha=1: apply("add", a, other if alpha == 1 else other * alpha),
    "sub": _subtract,
    "neg": Node.__neg__,
    "abs": _abs,
    "sign": lambda x: cast(where(x > 0, 1, where(x < 0, -1, 0)), x.dtype),
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / call("sqrt", input),
    "log10": lambda input: call("log", input) * math.log10(math.e),
    "relu": lambda input, inplace=False: where(apply("le", input, 0), 0, input),
    "silu": lambda input, inplace=False: input * call("sigmoid", input),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-input),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "hardtanh": _hardtanh,
    "softsign": lambda input: input / (1 + _abs(input)),
    "mish": lambda input, inplace=False: input * call("tanh", _softplus(input)),
    "sinh": lambda input: (call("expm1", input) - call("expm1", -input)) * 0.5,
    "cosh": lambda input: (call("exp", input) + call("exp", -input)) * 0.5,
    "asin": lambda input: call("atan2", input, _other_side(input)),
    "acos": lambda input: call("atan2", _other_side(input), input),
    "hypot": lambda input, other: call("sqrt", input * input + other * other),
    "logaddexp": _log_add_exp,
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "addcmul": lambda input, tensor1, tensor2, value=1: input + tensor1 * tensor2 * value,
    "frac": lambda input: input - _round("trunc", input),
    "nan_to_num": _nan_to_num,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, cast(value, input.dtype), input),
    "isnan": lambda input: apply("ne", input, input),
    "isinf": lambda input: apply("eq", _abs(input), math.inf),
    "isfinite": lambda input: _abs(input) < math.inf,
    "to": _to,
    "type_as": lambda input, other: cast(input, other.dtype),
    "detach": lambda input: call("detach", input) if _is_float(input) else input,
    "clone": lambda input: input,
    "squeeze": lambda input, dim=0: input,
    "unsqueeze": lambda input, dim: input,
    "full_like": _full_like,
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    "new_full": _new_full,
    "new_zeros": functools.partial(_new_full, fill_value=0),
    "new_ones": functools.partial(_new_full, fill_value=1),
}
_ALIASES = {"min": "minimum", "max": "maximum", "clip": "clamp", "true_divide": "div"}
_ALIASES |= {"multiply": "mul", "subtract": "sub", "divide": "div", "negative": "neg"}
_ALIASES |= {"absolute": "abs", "greater": "gt", "less": "lt", "not_equal": "ne"}
_ALIASES |= {"greater_equal": "ge", "less_equal": "le", "contiguous": "clone", "pos": "clone"}
_ALIASES |= {"sgn": "sign", "special_expit": "sigmoid", "special_erf": "erf", "arctan": "atan"}
OPERATIONS |= {alias: OPERATIONS[name] for alias, name in _ALIASES.items()}
