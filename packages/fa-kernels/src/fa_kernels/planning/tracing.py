"""Runs a Hopper kernel with the trait `trace`, and reads what its consumer warps recorded."""

import itertools
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from fa_configs.identity import KernelIdentity, parse_symbol
from fa_kernels.planning import dispatch
from fa_kernels.planning.backward import BackwardPlanner
from fa_kernels.planning.forward import ForwardPlanner, ForwardPlannerWithLse
from fa_kernels.planning.planner import Planner
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.options import Options

# These and `Phase` mirror arch/sm90/trace.cuh.
_MAX_WARPS, _MAX_MARKS, _PHASE_BITS = 16, 4096, 3
_CLOCK_PERIOD = 1 << (32 - _PHASE_BITS)


class Phase(IntEnum):
    WAIT_FOR_DATA = 1
    WAIT_FOR_TURN = 2
    MULTIPLY = 3
    SOFTMAX = 4
    STORE = 5
    DONE = 6


class Span(NamedTuple):
    phase: Phase
    start: int  # cycles since the first warp began
    end: int


class Trace(NamedTuple):
    kernel: KernelIdentity
    warps: list[list[Span]]  # the consumer warps of one CTA
    is_whole: bool  # or the marks ran out before the CTA ended
    outputs: Tensors


def trace(tensors: Tensors, **options: Any) -> Trace:
    """Traces the forward kernel or, if `tensors` has "d_o", the backward one.

    `tensors` are "q", "k", "v" and any others by their public names; `options` are of `Options`.
    """
    settings = Options(**options)
    marks = tensors["q"].new_zeros(_MAX_MARKS, _MAX_WARPS, dtype=torch.int32)
    kind: type[Planner] = ForwardPlanner
    if "d_o" in tensors:
        inputs = {name: tensor for name, tensor in tensors.items() if name != "d_o"}
        forward = dispatch.execute(ForwardPlannerWithLse, inputs, settings)
        kind, tensors = BackwardPlanner, {**tensors, "o": forward["o"], "lse": forward["lse"]}
    tensors = tensors | {"trace": marks}  # which turns the trait on
    plan = dispatch.plan_for(kind, tensors, settings)
    traced = [each.kernel.source.symbol for each in plan.launches if hasattr(each.params, "trace")]
    if not traced:
        raise ValueError("only Hopper kernels are traced, and this call launches none")
    results = dispatch.run(plan, tensors, settings)
    kernel, outputs = parse_symbol(traced[0]), {name: results[name] for name in plan.outputs}
    rows = [made for row in marks.T.tolist() if (made := list(filter(None, row)))]
    is_whole = all(len(row) < _MAX_MARKS for row in rows)  # the last row takes what overflows
    return Trace(kernel, spans_of([row[: _MAX_MARKS - 1] for row in rows]), is_whole, outputs)


def spans_of(rows: list[list[int]]) -> list[list[Span]]:
    """From each warp's marks. Neighbouring spans of one phase become one."""

    def cycles_between(earlier: int, later: int) -> int:
        return ((later >> _PHASE_BITS) - (earlier >> _PHASE_BITS)) % _CLOCK_PERIOD

    firsts = [row[0] for row in rows]
    origin = min(firsts, key=lambda a: max(cycles_between(a, b) for b in firsts), default=0)
    warps = []
    for row in rows:
        changes = [next(marks) for _, marks in itertools.groupby(row, _phase)]
        times = itertools.accumulate(map(cycles_between, [origin, *changes], changes))
        pairs = zip(changes, itertools.pairwise(times), strict=False)
        warps.append([Span(_phase(mark), start, end) for mark, (start, end) in pairs])
    return warps


def _phase(mark: int) -> Phase:
    return Phase(mark % (1 << _PHASE_BITS))
