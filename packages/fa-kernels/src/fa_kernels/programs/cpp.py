"""Writes a program out as `Program<true>`, whose interface is in csrc/attention/program.cuh."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from fa_kernels.programs.derivative import ONE, ZERO, derivative
from fa_kernels.programs.expression import INTEGERS, KEY, QUERY, SCORE, Node, nodes_of
from fa_kernels.programs.factors import factored
from fa_kernels.programs.flatness import LAST, flat_along
from fa_kernels.programs.program import Program
from fa_kernels.programs.unrolling import (
    ALL_COLUMNS,
    columns_per_trip,
    is_inlined,
    is_long_operation,
    is_short_when_flat,
)

_STORED = {"bool": "u8", "uint8": "u8", "int8": "signed char", "int16": "short", "int32": "int"}
_STORED |= {"int64": "i64", "float16": "u16", "bfloat16": "u16", "float32": "float"}
_STORED |= {"float64": "double"}
_ENTRY_BYTES = {"bool": 1, "uint8": 1, "float16": 2, "bfloat16": 2}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_DIVISIONS = {"floor_divide": "/", "trunc_divide": "/"}
_DIVISIONS |= {"floor_remainder": "%", "trunc_remainder": "%"}
_FORMS = {
    "where": "{0} ? {1} : {2}",
    "minimum": "{1} < {0} ? {1} : {0}",
    "maximum": "{1} > {0} ? {1} : {0}",
    "cast": "{0}",
    "detach": "{0}",
    "divide": "{0} / {1}",
    "sigmoid": "1 / (1 + expf(-{0}))",
    "round_to_float16": "round_to<fp16>({0})",
    "round_to_bfloat16": "round_to<bf16>({0})",
}
# A score is inexact anyway, so what depends on it may use the GPU's approximations. What depends
# only on positions may be rounded to an index or compared, and gets C's precise functions.
_FAST_FORMS = {
    "divide": "{0} * ptx::reciprocal({1})",
    "exp": "ptx::exp2({0} * kLog2E)",
    "exp2": "ptx::exp2({0})",
    "log": "ptx::log2({0}) * kLn2",
    "log2": "ptx::log2({0})",
    "tanh": "ptx::tanh({0})",
    "sigmoid": "ptx::reciprocal(1 + ptx::exp2({0} * -kLog2E))",
}


class Words(NamedTuple):
    """Where a tensor is described in `Problem::program_words`."""

    address: int
    gradient: int  # the address of that: contiguous float32
    sizes: int  # the first of them
    strides: int  # in bytes


def words_of(program: Program) -> list[Words]:
    ranks = [tensor.rank for tensor in program.tensors]
    starts = itertools.accumulate((2 + 2 * rank for rank in ranks), initial=0)
    return [Words(at, at + 1, at + 2, at + 2 + rank) for at, rank in zip(starts, ranks)]  # noqa: B905


def learnt_loads(program: Program) -> dict[Node, Node]:
    """Each load from a tensor that gets a gradient, and the score's derivative by it."""
    score = program.score
    if score is None:
        return {}
    loads = (n for n in nodes_of(score) if n.op == "load" and n.value in program.learnt)
    return {load: by for load in loads if (by := derivative(score, load)) is not ZERO}


def has_derivative(program: Program) -> bool:
    return program.score is not None and factored(program.score).slope is not ONE


def reads_matrix(program: Program) -> bool:
    """Whether the score has a bias that is loaded a block ahead."""
    return _find_matrix(program, program.score) is not None


def learns_from_score(program: Program) -> bool:
    unknown = {SCORE, _find_matrix(program, program.score)}
    return any(unknown & {*nodes_of(*load.args, by)} for load, by in learnt_loads(program).items())


def write_program(program: Program, *, backward: bool = False) -> str:
    score, mask = program.score, program.mask
    parts = factored(SCORE if score is None else score)
    slope = parts.slope if backward else ONE
    partials = learnt_loads(program) if backward else {}
    score_matrix, mask_matrix = (_find_matrix(program, root) for root in (score, mask))
    flat = None
    if score is not None and is_inlined(score) and is_short_when_flat(score):
        flat = flat_along(score, QUERY if backward else KEY)
    constants = {
        "bool kScores": score is not None,
        "bool kMasks": mask is not None,
        "bool kHasDerivative": slope is not ONE,
        "int kGradients": len(partials),
        "bool kLearnsEachScore": all({QUERY, KEY} <= {*load.args} for load in partials),
        "bool kLearnsFromScore": backward and learns_from_score(program),
        "int kScoreEntryBytes": _entry_bytes(program, score_matrix),
        "int kMaskEntryBytes": _entry_bytes(program, mask_matrix),
        "int kScoreColumns": columns_per_trip(score),
        "int kMaskColumns": columns_per_trip(mask),
        "bool kMayBeFlat": flat is not None,
        "float kScoreFactor": parts.inner,
        "float kLogitFactor": parts.outer,
    }
    lines = [f"static constexpr {name} = {str(x).lower()};" for name, x in constants.items()]

    if score is not None:
        body = _Body(program, score_matrix, parts.scaled, is_inlined(score))
        body.lines.append(f"return {{{body.name(parts.core)}, {body.name(slope)}}};")
        lines += body.function("Logit score", ", float score, u16 entry")
    if flat is not None:
        body = _Body(program, None)
        body.lines.append(f"return {body.name(flat)};")
        lines += body.function("bool is_flat", ", int last")
    if partials:
        body = _Body(program, score_matrix, parts.scaled, is_inlined(score))
        for i, (load, by) in enumerate(partials.items()):
            # The derivative may be NaN where a score is hidden.
            term = "d_logit" if by is ONE else f"d_logit == 0 ? 0 : d_logit * {body.name(by)}"
            body.lines.append(f"sums[{i}].add({body.gradient_address(load)}, {term});")
        parameters = ", float score, u16 entry, float d_logit, Sum* sums"
        lines += [
            "template <class Sum>",
            *body.function("void learn", parameters),
        ]
    if mask is not None:
        body = _Body(program, mask_matrix, inlined=is_inlined(mask))
        body.lines.append(f"return {body.name(mask)};")
        lines += body.function("bool shows", ", u16 entry")
    for name, matrix in (("score_matrix", score_matrix), ("mask_matrix", mask_matrix)):
        if matrix is not None:
            body = _Body(program, None)
            body.lines.append(f"return {body.matrix(matrix)};")
            lines += body.function(f"Matrix {name}", "")
    members = "".join(f"  {line}\n" for line in lines)
    return (
        '#include "attention/program_library.cuh"\n\n'
        f"template <>\nstruct fa::Program<true> {{\n{members}}};\n"
    )


def _find_matrix(program: Program, root: Node | None) -> Node | None:
    """The first load of tensor[..., query, key] that whole fragments can make together."""
    if columns_per_trip(root) != ALL_COLUMNS:
        return None  # the entries are in registers, which a loop cannot index
    for node in nodes_of(root):
        if node.op == "load" and node.args[-2:] == (QUERY, KEY):
            tensor = program.tensors[node.value]
            is_fixed = all(index.inputs <= {"batch", "head"} for index in node.args[:-2])
            if is_fixed and tensor.is_matrix and tensor.dtype in _ENTRY_BYTES:
                return node
    return None


def _entry_bytes(program: Program, matrix: Node | None) -> int:
    return 0 if matrix is None else _ENTRY_BYTES[program.tensors[matrix.value].dtype]


def _cpp_type(*nodes: Node) -> str:
    """The narrowest that holds all their values."""
    if nodes[0].dtype in ("float", "bool"):
        return nodes[0].dtype
    low, high = INTEGERS["int32"]
    return "int" if all(low <= n.bounds[0] and n.bounds[1] <= high for n in nodes) else "i64"


def _literal(node: Node) -> str:
    value = node.value
    if node.dtype != "float":
        return f"{int(value) % 2**64}ull" if abs(value) >= 2**31 else str(int(value))
    if math.isnan(value):
        return "ptx::infinity() * 0"
    return "-" * (value < 0) + "ptx::infinity()" if math.isinf(value) else repr(value)


class _Body:
    """A function's statements, one for each node."""

    def __init__(
        self, program: Program, matrix: Node | None, score: Node = SCORE, inlined: bool = True
    ) -> None:
        self._inlined = inlined
        self._program, self._matrix, self._words = program, matrix, words_of(program)
        self._names: dict[Node, str] = {SCORE: "", score: "score", LAST: "last"}
        self.lines = ["const i64* words = problem.program_words;"]

    def function(self, head: str, parameters: str) -> list[str]:
        kind = "FA_DEVICE" if self._inlined else "FA_NOT_INLINED"
        signature = f"static {kind} {head}(const Problem& problem, Position at{parameters}) {{"
        return ["", signature, *(f"  {line}" for line in self.lines), "}"]

    def name(self, root: Node) -> str:
        for node in nodes_of(root):
            if node not in self._names:
                value = self._value(node)
                self._names[node] = name = f"x{len(self._names)}"
                self.lines.append(f"const {_cpp_type(node)} {name} = {value};")
        return self._names[root]

    def matrix(self, load: Node) -> str:
        words, last = self._words[load.value], len(load.args) - 1
        fields = (words.strides + last - 1, words.sizes + last - 1, words.sizes + last)
        return (
            f"{{{self._address(load, last - 1)}, {', '.join(f'int(words[{i}])' for i in fields)}}}"
        )

    def gradient_address(self, load: Node) -> str:
        words, steps, stride = self._words[load.value], "", "u64(4)"
        for axis in reversed(range(len(load.args))):
            steps = f" + {self._index(load, axis)} * ({stride}){steps}"
            stride += f" * u32(words[{words.sizes + axis}])"
        return f"reinterpret_cast<float*>(words[{words.gradient}]{steps})"

    def _index(self, load: Node, axis: int) -> str:
        index, size = load.args[axis], self._words[load.value].sizes + axis
        return f"within<{str(index.bounds[0] < 0).lower()}>({self.name(index)}, words[{size}])"

    def _address(self, load: Node, axes: int) -> str:
        words = self._words[load.value]
        strides = [f"words[{words.strides + i}]" for i in range(len(load.args))]
        strides[-1:] = [f"u64(u32({last}))" for last in strides[-1:]]  # one instruction, not two
        steps = (f" + {self._index(load, i)} * {strides[i]}" for i in range(axes))
        return f"reinterpret_cast<const char*>(words[{words.address}]){''.join(steps)}"

    def _load(self, node: Node) -> str:
        dtype = self._program.tensors[node.value].dtype
        stored = "entry"
        if node is not self._matrix:
            stored = f"load_at<{_STORED[dtype]}>({self._address(node, len(node.args))})"
        return f"widen_{dtype}({stored})" if _STORED[dtype] == "u16" else stored

    def _value(self, node: Node) -> str:
        if node.op == "input":
            return f"at.{node.value}"
        if node.op == "constant":
            return _literal(node)
        if node.op == "load":
            return self._load(node)
        args = [self._names[arg] for arg in node.args]

        def call(function: str) -> str:
            if not self._inlined and is_long_operation(node):
                function = f"outlined<{function}>"
            return f"{function}({', '.join(args)})"

        if node.dtype not in ("float", "bool"):
            return f"({_STORED[node.dtype]})({_integer(node, args, call)})"
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(args)
        if node.op in ("minimum", "maximum") and node.dtype == "float":  # either may be NaN
            return f"{args[1]} != {args[1]} ? {args[1]} : {_FORMS[node.op].format(*args)}"
        if node.op == "abs":
            return f"ptx::abs({args[0]})"
        if "score" in node.inputs and node.op in _FAST_FORMS:
            is_by_constant = node.op == "divide" and node.args[1].op == "constant"
            return ("{0} * (1 / {1})" if is_by_constant else _FAST_FORMS[node.op]).format(*args)
        return _FORMS[node.op].format(*args) if node.op in _FORMS else call(f"{node.op}f")


def _integer(node: Node, args: list[str], call: Callable[[str], str]) -> str:
    op, wide = node.op, "u64" if node.wraps else _cpp_type(node, *node.args)
    if op in _INFIX:
        return f"{wide}({args[0]}) {_INFIX[op]} {wide}({args[1]})"
    if op == "abs":
        return f"{args[0]} < 0 ? 0 - {wide}({args[0]}) : {args[0]}"
    if op in _DIVISIONS:
        signed, (a, b) = _cpp_type(*node.args), node.args
        if a.bounds[0] >= 0 and b.bounds[0] > 0:  # with a constant divisor, a shift or a product
            unsigned = "u32" if signed == "int" else "u64"
            return f"{unsigned}({args[0]}) {_DIVISIONS[op]} {unsigned}({args[1]})"
        return call(f"{op}<{'i64' if wide == 'i64' else signed}>")
    return _FORMS[op].format(*args) if op in _FORMS else call(op)
