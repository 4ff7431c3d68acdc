"""Writes a program out as `Program<true>`, whose interface is in csrc/attention/program.cuh."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from fa_kernels.programs.derivative import ONE, ZERO, derivative
from fa_kernels.programs.expression import INTEGERS, KEY, QUERY, SCORE, Node, nodes_of
from fa_kernels.programs.factors import Factored, factored
from fa_kernels.programs.flatness import LAST, flat_along
from fa_kernels.programs.program import Program
from fa_kernels.programs.unrolling import (
    ALL_COLUMNS,
    columns_per_trip,
    is_inlined,
    is_long_operation,
    is_short_when_flat,
    is_worth_packing,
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


def may_be_flat(program: Program) -> bool:
    """In the forward pass."""
    return _flatness(program, KEY) is not None


def learns_from_score(program: Program) -> bool:
    unknown = {SCORE, _find_matrix(program, program.score)}
    return any(unknown & {*nodes_of(*load.args, by)} for load, by in learnt_loads(program).items())


def write_program(program: Program, *, backward: bool = False) -> str:
    score, mask = program.score, program.mask
    parts = factored(SCORE if score is None else score)
    partials = learnt_loads(program) if backward else {}
    score_matrix, mask_matrix = (_find_matrix(program, root) for root in (score, mask))
    column = QUERY if backward else KEY
    flat = _flatness(program, column)
    constants = {
        "bool kScores": score is not None,
        "bool kMasks": mask is not None,
        "bool kHasDerivative": backward and has_derivative(program),
        "int kGradients": len(partials),
        "bool kLearnsEachScore": all({QUERY, KEY} <= {*load.args} for load in partials),
        "bool kLearnsFromScore": backward and learns_from_score(program),
        "int kScoreEntryBytes": _entry_bytes(program, score_matrix),
        "int kMaskEntryBytes": _entry_bytes(program, mask_matrix),
        "int kScoreColumns": columns_per_trip(score),
        "int kMaskColumns": columns_per_trip(mask),
        "bool kMayBeFlat": flat is not None,
        "bool kInlined": is_inlined(score) and is_inlined(mask),
        "bool kMayPackMask": is_worth_packing(mask),
        "float kScoreFactor": parts.inner,
        "float kLogitFactor": parts.outer,
    }
    lines = [f"static constexpr {name} = {str(x).lower()};" for name, x in constants.items()]

    if score is None:
        lines.append("struct Terms {};")
    else:
        lines += _score_functions(program, parts, partials, column)
    if flat is not None:
        body = _Body(program)
        lines += body.function("bool is_flat", "Position at, int last", body.name(flat))
    if mask is not None:
        body = _Body(program, mask_matrix, is_inlined(mask))
        lines += body.function("bool shows", "Position at, u16 entry", body.name(mask))
    for name, matrix in (("score_matrix", score_matrix), ("mask_matrix", mask_matrix)):
        if matrix is not None:
            body = _Body(program)
            lines += body.function(f"Matrix {name}", "Position at", body.matrix(matrix))
    members = "".join(f"  {line}\n" for line in lines)
    return (
        '#include "attention/program_library.cuh"\n\n'
        f"template <>\nstruct fa::Program<true> {{\n{members}}};\n"
    )


def _score_functions(
    program: Program, parts: Factored, partials: dict[Node, Node], column: Node
) -> list[str]:
    """The last stages come first, since they decide which terms the earlier ones must leave."""
    terms: dict[Node, str] = {}
    inlined, matrix = is_inlined(program.score), _find_matrix(program, program.score)

    def stage_of(node: Node) -> int:
        # Terms reach a function that is not inlined through memory, so it gets only the position.
        if "score" in node.inputs or not (inlined or node.op == "input"):
            return 2
        return int(column.value in node.inputs)

    def body_of(stage: int) -> _Body:
        def given(node: Node) -> str | None:
            if node is parts.scaled:
                return "score"
            if node.op == "constant" or stage_of(node) >= stage:
                return None
            return "terms." + terms.setdefault(node, f"t{len(terms)}")

        return _Body(program, matrix, inlined or stage < 2, given)

    body, parameters = body_of(2), "const Terms& terms, float score"
    slope = parts.slope if column is QUERY else ONE
    lines = body.function(
        "Logit score", parameters, f"{{{body.name(parts.core)}, {body.name(slope)}}}"
    )
    if partials:
        body = body_of(2)
        for i, (load, by) in enumerate(partials.items()):
            # The derivative may be NaN where a score is hidden.
            term = "d_logit" if by is ONE else f"d_logit == 0 ? 0 : d_logit * {body.name(by)}"
            body.lines.append(f"sums[{i}].add({body.gradient_address(load)}, {term});")
        lines += body.function("void learn", f"{parameters}, float d_logit, auto* sums")
    for stage, name, entry in ((1, "column", "u16 entry, "), (0, "row", "")):
        body = body_of(stage)
        for node in [node for node in terms if stage_of(node) == stage]:
            body.lines.append(f"terms.{terms[node]} = {body.name(node)};")
        lines += body.function(f"void add_{name}_terms", f"Position at, {entry}Terms& terms")
    members = (f"  {_cpp_type(node)} {name};" for node, name in terms.items())
    return ["", "struct Terms {", *members, "};", *lines]


def _flatness(program: Program, column: Node) -> Node | None:
    score = program.score
    if score is None or not (is_inlined(score) and is_inlined(program.mask)):
        return None
    has_use = is_short_when_flat(score) and _find_matrix(program, score) is None
    return flat_along(score, column) if has_use else None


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
    """A function's statements, one for each node. `given` names those that come from outside."""

    def __init__(
        self,
        program: Program,
        matrix: Node | None = None,
        inlined: bool = True,
        given: Callable[[Node], str | None] = {LAST: "last"}.get,
    ) -> None:
        self._program, self._matrix, self._words = program, matrix, words_of(program)
        self._inlined, self._given = inlined, given
        self._names: dict[Node, str] = {}
        self.lines = ["const i64* words = problem.program_words;"]

    def function(self, head: str, parameters: str, result: str = "") -> list[str]:
        kind = "FA_DEVICE" if self._inlined else "FA_NOT_INLINED"
        lines = [*self.lines, f"return {result};"] if result else self.lines
        signature = f"static {kind} {head}(const Problem& problem, {parameters}) {{"
        return ["", signature, *(f"  {line}" for line in lines), "}"]

    def name(self, root: Node) -> str:
        for node in nodes_of(root, skip=self._is_named):
            value = self._value(node)
            self._names[node] = name = f"x{len(self._names)}"
            self.lines.append(f"const {_cpp_type(node)} {name} = {value};")
        return self._names[root]

    def _is_named(self, node: Node) -> bool:
        if node not in self._names and (name := self._given(node)):
            self._names[node] = name
        return node in self._names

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
