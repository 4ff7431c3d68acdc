"""Attention as its formula, in plain PyTorch, and the rule by which kernels are held to it.

Nothing here is used to compute a caller's result. It is all differentiable.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_kernels import features
from fa_kernels.planning.shapes import FP8, output_dtype

MAX_SCORES = 1 << 26  # held at once; more queries than that go in chunks
OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3


# The released fields keep their places. Those of later features follow.
_FIELDS = {
    **dict.fromkeys(("softmax_scale", "causal", "window_size", "softcap", "alibi_slopes", "sinks")),
    "top_left": False,  # masks line up the first query and key, not the last
    **features.KEYWORDS,
    "window_size": (-1, -1),
    "first_sequence": 0,  # the number that dropout knows the batch's first sequence by
}
_Options: Any = dataclasses.make_dataclass(
    "_Options", [(name, Any, default) for name, default in _FIELDS.items()], frozen=True
)


@dataclasses.dataclass(frozen=True)
class Formula(_Options):  # type: ignore[misc]
    """The options of `flash_attn_func` that change the result. Each feature brings its part."""

    def logits(self, q: Tensor, k: Tensor, positions: Tensor) -> Tensor:
        """(batch, heads, queries, keys), and -inf where hidden. Inputs have their heads second."""
        scale = q.shape[-1] ** -0.5 if self.softmax_scale is None else self.softmax_scale
        logits: Tensor = (q * scale) @ k.mT
        places = positions[:, None], torch.arange(k.shape[2], device=k.device)
        for feature in features.FEATURES:
            logits = feature.modify(self, logits, *places)
        for feature in features.FEATURES:
            if (hidden := feature.hides(self, *places)) is not None:
                logits = logits.masked_fill(hidden, -math.inf)
        return logits

    def weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The softmax and the log-sum-exp. A row that sees nothing gets 0 and -inf."""
        keys, never = logits.shape[-1], logits.new_full((*logits.shape[:-1], 1), -math.inf)
        extras = (feature.extra_logit(self) for feature in features.FEATURES)
        columns = [x.to(never)[:, None, None].expand_as(never) for x in extras if x is not None]
        logits = torch.cat([logits, never, *columns], dim=-1)
        blind = logits.isneginf().all(dim=-1, keepdim=True)
        logits = logits.masked_fill(blind, 0)
        lse = logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(dim=-1)
        weights = logits.softmax(dim=-1).masked_fill(blind, 0)
        return weights[..., :keys], lse.masked_fill(blind[..., 0], -math.inf)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, dtype: torch.dtype = torch.float64, **options: Any
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, computed in `dtype`. `options` are those of `Formula`.

    float64 gives the reference, and q's own type gives "plain PyTorch attention". For FP8, that is
    bfloat16 attention whose weights are rounded to FP8.
    """
    formula = Formula(**options)
    (batch, seq_q, heads, _), (seq_k, kv_heads) = q.shape, k.shape[1:3]
    for feature in features.FEATURES:
        q, k, v = (feature.prepare(formula, *named) for named in zip("qkv", (q, k, v), strict=True))
    wide = output_dtype(dtype)
    q = q.to(wide).transpose(1, 2)
    k, v = (x.to(wide).transpose(1, 2).repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    count, shift = (
        functools.partial(torch.arange, device=q.device),
        0 if formula.top_left else seq_k - seq_q,
    )
    positions, keys = count(seq_q) + shift, count(seq_k)
    indices = count(batch).view(-1, 1, 1, 1) + formula.first_sequence, count(heads).view(-1, 1, 1)
    chunk = max(MAX_SCORES // max(batch * heads * seq_k, 1), 1)
    outs, lses = [], []
    for queries, places in zip(q.split(chunk, dim=2), positions.split(chunk), strict=True):
        weights, lse = formula.weights(formula.logits(queries, k, places))
        for feature in features.FEATURES:
            weights = feature.reweigh(formula, weights, *indices, places[:, None] - shift, keys)
        outs.append(rounded_weights(weights, dtype) @ v)
        lses.append(lse)
    return torch.cat(outs, dim=2).transpose(1, 2), torch.cat(lses, dim=2)


def rounded_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """As attention in `dtype` multiplies them. In FP8, the largest of each row counts as 256."""
    if dtype != FP8 or not weights.numel():
        return weights
    unit = weights.amax(dim=-1, keepdim=True).float().clamp(min=1e-30) / 256
    return ((weights / unit).to(FP8).float() * unit).to(weights.dtype)


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | Sequence[int],
    cu_seqlens_k: Tensor | Sequence[int],
    *,
    dtype: torch.dtype = torch.float64,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`attention` on each sequence of a ragged batch. Rows outside them all get 0 and -inf.

    The batch ends where either table of offsets first decreases.
    """
    out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=output_dtype(dtype))
    lse_dtype = torch.promote_types(out.dtype, torch.float32)
    lse = q.new_full((q.shape[1], q.shape[0]), -math.inf, dtype=lse_dtype)
    tables = {name: x for name, x in options.items() if isinstance(x, Tensor) and x.dim() == 2}
    spans = zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True)
    for index, (queries, keys) in enumerate(spans):
        if queries.stop < queries.start or keys.stop < keys.start:
            break
        options |= {name: table[index, None] for name, table in tables.items()}
        options["first_sequence"] = index
        part = attention(q[None, queries], k[None, keys], v[None, keys], dtype=dtype, **options)
        out[queries], lse[:, queries] = part[0][0], part[1][0]
    return out, lse


def _spans(offsets: Tensor | Sequence[int]) -> list[slice]:
    return [slice(*span) for span in itertools.pairwise(torch.as_tensor(offsets).tolist())]


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """Largest absolute errors against the float64 reference."""

    error: float
    plain_error: float
    allowed_error: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed_error  # false for NaN


def rounding_steps(q_dtype: torch.dtype) -> int:
    """FP8 kernels round a row's largest weight too, and their tensor cores cut terms off."""
    return 2 if q_dtype == FP8 else 1


def accuracy(
    result: Tensor, exact: Tensor, plain: Tensor, factor: int = OUTPUT_FACTOR, steps: int = 1
) -> Accuracy:
    """The accuracy rule: `factor` times plain attention's error, plus `steps` rounding steps."""
    if result.shape != exact.shape:
        raise ValueError(f"the result has the shape {result.shape}, the reference {exact.shape}")
    # Where plain attention overflows it excuses nothing.
    plain_error = _largest((plain.double() - exact).nan_to_num(nan=0, posinf=0, neginf=0))
    limits = torch.finfo(result.dtype)
    rounding_step = limits.eps * max(_largest(exact), limits.smallest_normal)
    error = _largest(result.double() - exact)
    return Accuracy(error, plain_error, factor * plain_error + steps * rounding_step)


def output_accuracy(out: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Accuracy:
    """The accuracy of a dense call's output. Slice the batch or the heads first to save time."""
    with torch.no_grad():
        exact, plain = (attention(q, k, v, dtype=t, **options)[0] for t in (torch.float64, q.dtype))
        return accuracy(out, exact, plain, steps=rounding_steps(q.dtype))


def _largest(values: Tensor) -> float:
    return values.detach().abs().max().item() if values.numel() else 0.0
