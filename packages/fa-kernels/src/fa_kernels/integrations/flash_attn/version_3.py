"""`flash_attn_interface`: FlashAttention-3's functions, with its order of arguments.

The private ones run one pass each, as ring attention needs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_kernels.api import attention, packed
from fa_kernels.api.arguments import Window
from fa_kernels.api.merge import merge_attention
from fa_kernels.autograd.routing import attend
from fa_kernels.integrations.flash_attn import adapting
from fa_kernels.integrations.flash_attn.adapting import adapts, call_of, refuse
from fa_kernels.integrations.flash_attn.latent import attend_with_qv

_TUNING = ("pack_gqa", "sm_margin")
_OF_A_CACHE = (
    *("k_new", "v_new", "cu_seqlens_k_new", "page_table", "kv_batch_idx", "leftpad_k"),
    *("rotary_cos", "rotary_sin", "seqlens_rotary", "scheduler_metadata"),
)


def _attend_packed(qkv: Tensor, num_heads_q: int | None = None, **given: Any) -> Any:
    if qkv.dim() != 4:
        return packed.flash_attn_qkvpacked_func(qkv, **given)
    if num_heads_q is None or (rest := qkv.shape[2] - num_heads_q) <= 0 or rest % 2:
        raise ValueError(f"num_heads_q={num_heads_q} does not divide qkv, {tuple(qkv.shape)}")
    return attention.flash_attn_func(*qkv.split([num_heads_q, rest // 2, rest // 2], 2), **given)


def _attend_to_cache(qv: Tensor | None = None, **given: Any) -> Any:
    tensors = [given.pop(name, None) for name in ("q", "k_cache", "v_cache", "k", "v")]
    function = partial(attention.flash_attn_with_kvcache, **given)
    result = function(*tensors) if qv is None else attend_with_qv(function, qv, *tensors)
    return (*result, None, None) if given["return_softmax_lse"] else result


@adapts(lambda **given: attend(*call_of(**given)), lacks=["qv", *_TUNING])
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """With `return_attn_probs`, (out, lse). Unlike ours, it has `num_splits`."""


@adapts(attention.flash_attn_varlen_func, lacks=["qv", *_TUNING])
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """With `return_attn_probs`, (out, lse)."""


@adapts(_attend_packed, lacks=["sm_margin"])
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, seq, 3, heads, d), or (batch, seq, num_heads_q + 2 kv_heads, d)."""


@adapts(_attend_to_cache, ["rotary_seqlens", "scheduler_metadata", *_TUNING], ["cu_seqlens_k_new"])
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """The output, or (out, lse, None, None). The last two would be the splits' buffers."""
    if k is not None and cu_seqlens_k_new is not cu_seqlens_q:  # comparing would wait for the GPU
        raise NotImplementedError(
            "cu_seqlens_k_new is not supported by fa_kernels, unless it is cu_seqlens_q itself"
        )
    if qv is not None:
        if rotary_cos is not None:
            raise NotImplementedError("rotary_cos is not supported by fa_kernels together with qv")
        refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The parts are (splits, batch, seq, heads, d) and (splits, batch, seq, heads)."""
    merged, lse = merge_attention(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(*_: Any, **__: Any) -> None:
    """There is none to prepare: each call shares out its work on the GPU."""


@adapts(adapting.forward_pass, lacks=["qv", *_OF_A_CACHE, *_TUNING], ignores=["rotary_interleaved"])
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """(out, lse, None, None), of a dense or a ragged batch. A cache has the public function."""
    if cu_seqlens_q is None:
        refuse(cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k)


@adapts(adapting.backward_pass, lacks=["sm_margin"], ignores=["max_seqlen_q", "max_seqlen_k"])
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # spelt as there
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Any:
    """Writes dq, dk and dv."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        refuse(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        refuse(seqused_q=sequed_q, seqused_k=sequed_k)
