"""Holds a result to the accuracy rule on a sample of heads and rows, so that it is quick."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fa_bench.measure.inputs import Inputs
from fa_kernels import reference
from fa_kernels.reference import Accuracy

SAMPLED_ROWS = 256  # of each sampled head in a forward check; a backward check needs them all


@dataclass(frozen=True)
class _Head:
    """One KV head of one sequence, with the query heads that read it."""

    sequence: int
    kv_heads: slice
    query_heads: slice
    rows: Tensor


class Checker:
    """Computes the reference once, for any number of results.

    It takes the first head, the last and one drawn at random, or all with `every_head`. `modify`
    changes logits, given the sequence, the first query head and the rows that they are of.
    """

    def __init__(
        self,
        inputs: Inputs,
        every_head: bool = False,
        modify: Callable[[Tensor, int, int, Tensor], Tensor] | None = None,
    ) -> None:
        self._inputs, self._modify = inputs, modify
        self._heads = _sample(inputs, every_head)
        self._exact, self._plain = (
            _join([self._expected(head, dtype) for head in self._heads])
            for dtype in (torch.float64, inputs.q.dtype)
        )

    def check(self, results: Sequence[Tensor]) -> Accuracy:
        """The accuracy of the worst of `results`: (out,) or (dq, dk, dv)."""
        results = [result.detach() for result in results]
        factor = reference.OUTPUT_FACTOR if len(results) == 1 else reference.GRADIENT_FACTOR
        sampled = _join([self._pick(head, results) for head in self._heads])
        parts = zip(sampled, self._exact, self._plain, strict=True)
        worst = max(
            (self._judge(*part, factor) for part in parts),
            key=lambda each: each.error / each.allowed_error,
        )
        # Outputs start as NaN, so this finds an unwritten element outside the sample too.
        finite = all(math.isfinite(extreme) for x in results for extreme in x.aminmax())
        return worst if finite else replace(worst, error=math.nan)

    def _judge(self, result: Tensor, exact: Tensor, plain: Tensor, factor: int) -> Accuracy:
        steps = reference.rounding_steps(self._inputs.q.dtype)
        return reference.accuracy(result, exact, plain, factor, steps)

    def _pick(self, head: _Head, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The head's part of a tensor shaped like Q, then of any shaped like K, heads first."""
        inputs = self._inputs
        first = inputs.sequence(tensors[0].detach(), head.sequence, inputs.query_offsets)
        others = (
            inputs.sequence(x.detach(), head.sequence, inputs.key_offsets) for x in tensors[1:]
        )
        parts = [first[head.rows, head.query_heads], *(x[:, head.kv_heads] for x in others)]
        return [part.transpose(0, 1) for part in parts]

    def _expected(self, head: _Head, dtype: torch.dtype) -> list[Tensor]:
        inputs, workload = self._inputs, self._inputs.workload
        formula = reference.Formula(causal=workload.causal, window_size=workload.window)
        picked = zip("qkv", self._pick(head, (inputs.q, inputs.k, inputs.v)), strict=True)
        wide = torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype
        q, k, v = leaves = [x.to(wide) * inputs.descales.get(name, 1) for name, x in picked]
        queries, keys = workload.sequences[head.sequence]
        positions = head.rows + keys - queries

        def attend(rows: slice) -> Tensor:
            logits = formula.logits(q[None, :, rows], k[None], positions[rows])
            if self._modify:
                logits = self._modify(
                    logits, head.sequence, head.query_heads.start, head.rows[rows]
                )
            return reference.rounded_weights(formula.weights(logits)[0][0], dtype) @ v

        step = max(reference.MAX_SCORES // (len(q) * k.shape[1]), 1)
        chunks = [slice(start, start + step) for start in range(0, len(positions), step)]
        if inputs.d_out is None:
            return [torch.cat([attend(rows) for rows in chunks], dim=1)]

        d_out = self._pick(head, [inputs.d_out])[0].to(dtype)
        # Summed in float64, or the chunks' roundings would loosen the rule.
        totals = [torch.zeros_like(x.requires_grad_(), dtype=torch.float64) for x in leaves]
        for rows in chunks:
            # Autograd's own thread has no CUDA context yet, which cuBLAS would warn of.
            with torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(attend(rows), leaves, d_out[:, rows])
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient
        return [total.to(dtype) for total in totals]


def poison(results: Sequence[Tensor]) -> None:
    """Fills them with NaN, so that an element that the next call does not write shows."""
    for result in results:
        result.detach().fill_(math.nan)


def problem_with(accuracy: Accuracy) -> str | None:
    if accuracy.passed:
        return None
    if math.isnan(accuracy.error):
        return "its result holds NaN or infinity, or was not written everywhere"
    return f"its error is {accuracy.error:.2e} and {accuracy.allowed_error:.2e} is allowed"


def _sample(inputs: Inputs, every_head: bool) -> list[_Head]:
    workload, draw = inputs.workload, random.Random(0)
    lengths = [queries for queries, _ in workload.sequences]
    places = [
        (s, h) for s, length in enumerate(lengths) if length for h in range(workload.kv_heads)
    ]
    if not every_head:
        places = sorted({places[0], draw.choice(places), places[-1]})
    group = workload.heads // workload.kv_heads
    heads = []
    for sequence, head in places:
        rows: Sequence[int] = range(lengths[sequence])
        if inputs.d_out is None and not every_head and len(rows) > SAMPLED_ROWS:
            rows = [rows[0], *draw.sample(rows[1:-1], SAMPLED_ROWS - 2), rows[-1]]
        query_heads = slice(head * group, (head + 1) * group)
        indices = torch.tensor(rows, device=inputs.q.device)
        heads.append(_Head(sequence, slice(head, head + 1), query_heads, indices))
    return heads


def _join(by_head: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """One flat tensor for each result."""
    return [torch.cat([x.flatten() for x in parts]) for parts in zip(*by_head, strict=True)]
