"""Attention with FlashAttention-2's signatures."""

from typing import Any

from torch import Tensor

from fa_configs.config import KernelConfig
from fa_kernels.dispatch import execute
from fa_kernels.planning.call import Options
from fa_kernels.planning.forward import plan_forward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    config: KernelConfig | None = None,
) -> Any:
    if dropout_p:
        raise NotImplementedError("dropout_p must be 0")
    tensors = {"q": q, "k": k, "v": v}
    if alibi_slopes is not None:
        tensors["alibi_slopes"] = alibi_slopes.float()
    if sinks is not None:
        tensors["sinks"] = sinks.float()
    lse = return_lse or return_attn_probs
    options = Options(softmax_scale, causal, *window_size, softcap, lse, config)
    done = execute(plan_forward, tensors, options)
    if return_attn_probs:
        return done["o"], done["lse"], None
    return (done["o"], done["lse"]) if lse else done["o"]
