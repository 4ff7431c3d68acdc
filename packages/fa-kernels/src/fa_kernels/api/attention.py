"""Attention over dense batches, ragged ones and KV caches, with FlashAttention-2's signatures."""

from typing import Any

from torch import Tensor

from fa_configs.config import KernelConfig
from fa_kernels.api.arguments import (
    Window,
    length_hint,
    same_lengths,
    takes_every_feature,
    window_bounds,
    with_dropout,
    with_optional,
)
from fa_kernels.autograd.routing import attend, attend_into
from fa_kernels.planning.scalars import scalar
from fa_kernels.problem.options import new_options


@takes_every_feature
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float | None = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    config: KernelConfig | None = None,
    attention_chunk: int | None = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """softmax(scale q k^T) v, for float16 or bfloat16 tensors of shape (batch, seq, heads, d).

    Masks align at the bottom right: query i has the position p = i + seq_k - seq_q.

    Args:
        q, k, v: k and v may have fewer heads, if their number divides q's.
        dropout_p: The chance that a weight is dropped. The others grow to make up for that.
        softmax_scale: d ** -0.5 by default.
        causal: A query sees the keys up to p.
        window_size: It sees the keys from p - left to p + right. A negative bound is none.
        softcap: Above 0, a scaled score s becomes softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). Adds -slope * |p - j| to the score of key j.
        deterministic: Gradients are the same to the bit on every run. Outputs always are.
        return_attn_probs: Return (out, lse, None).
        sinks: (heads,). One more logit for each row, in the softmax's denominator only.
        return_lse: Return (out, lse). The log-sum-exp is float32, (batch, heads, seq_q).
        config: The forward or the backward kernel to run, in place of the tuned or default one.
        attention_chunk: Above 0, a query sees only the keys j with j // chunk == p // chunk.
        q_descale, k_descale, v_descale: (batch, kv_heads). A float8_e4m3fn tensor stands for its
            values times these. k and v may have that type, and on Hopper q too, which makes the
            output bfloat16. FP8 has no gradients.

    Returns:
        (batch, seq_q, heads, d_value). A row that sees no key gives 0, and a log-sum-exp of -inf.
    """
    tensors = with_optional(
        {"q": q, "k": k, "v": v},
        ("alibi_slopes", alibi_slopes),
        ("sinks", sinks),
        ("q_descale", q_descale),
        ("k_descale", k_descale),
        ("v_descale", v_descale),
    )
    left, right = window_bounds(window_size)
    options = new_options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_left=left,
        window_right=right,
        softcap=softcap,
        attention_chunk=attention_chunk,
        config=config,
        dropout_p=with_dropout(tensors, dropout_p),
        deterministic=deterministic,
        return_lse=return_lse or scalar("return_attn_probs", return_attn_probs, bool, False),
    )
    result = attend(tensors, options)
    return (*result, None) if return_attn_probs else result


@takes_every_feature
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float | None = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    config: KernelConfig | None = None,
    attention_chunk: int | None = 0,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    num_splits: int = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences of different lengths, packed end to end.

    Args:
        q, k, v: (total, heads, d). The log-sum-exp is (heads, total_q).
        cu_seqlens_q, cu_seqlens_k: int32, (batch + 1,). Sequence b has the rows from entry b up
            to entry b + 1. Query rows outside every sequence give 0 and -inf.
        max_seqlen_q, max_seqlen_k: The longest sequence. The kernels go by the offsets, so a
            wrong value can change only the speed and the rounding.
        block_table: int32, (batch, max_pages). k and v are then (pages, page_size, kv_heads, d),
            and there are no gradients.
        seqused_q, seqused_k: int32, (batch,). Only so many of a sequence's rows count. With
            seqused_k, cu_seqlens_k may be None. k and v are then a cache, with no gradients:
            pages, or (batch, capacity, kv_heads, d).
        out: Takes the output, and is returned in its place.
        num_splits: The most CTAs that may share one tile's keys. 0 chooses.
    """
    if cu_seqlens_k is None and seqused_k is None:
        raise TypeError("cu_seqlens_k must be a tensor, unless seqused_k gives the lengths")
    if block_table is not None and seqused_k is not None:
        cu_seqlens_k = None  # with pages it gives only lengths, and servers pass a dummy
    tensors = with_optional(
        {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q},
        ("cu_seqlens_k", cu_seqlens_k),
        ("seqused_q", seqused_q),
        ("seqused_k", seqused_k),
        ("block_table", block_table),
        ("alibi_slopes", alibi_slopes),
        ("sinks", sinks),
        ("q_descale", q_descale),
        ("k_descale", k_descale),
        ("v_descale", v_descale),
    )
    left, right = window_bounds(window_size)
    options = new_options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_left=left,
        window_right=right,
        softcap=softcap,
        attention_chunk=attention_chunk,
        config=config,
        dropout_p=with_dropout(tensors, dropout_p),
        deterministic=deterministic,
        return_lse=return_lse or scalar("return_attn_probs", return_attn_probs, bool, False),
        num_splits=num_splits,
        max_seqlen_q=length_hint("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=length_hint("max_seqlen_k", max_seqlen_k),
    )
    result = attend(tensors, options) if out is None else attend_into(out, tensors, options)
    return (*result, None) if return_attn_probs else result


@takes_every_feature
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    config: KernelConfig | None = None,
    attention_chunk: int | None = 0,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Writes `k` and `v` into the cache, then attends to it. The host never waits for the GPU.

    There are no gradients. Options that are not listed are those of `flash_attn_func`.

    Args:
        q: (batch, seq_q, heads, d).
        k_cache, v_cache: (cache_batch, capacity, kv_heads, d), or with `block_table`
            (pages, page_size, kv_heads, d).
        k, v: (batch, seq_new, kv_heads, d), written in place from row `cache_seqlens` on.
        rotary_cos, rotary_sin: (positions, rotary_dim / 2). New key i is turned to the position
            cache_seqlens + i. So is query i under a mask; without one, all take cache_seqlens.
        cache_seqlens: Rows in use before this call, padding included: an int, or int32 (batch,).
            None is the whole cache. It is not advanced.
        cache_batch_idx: int32, (batch,). The cache's sequence for each of q's.
        cache_leftpad: int32, (batch,). Rows to skip at the start of each sequence.
        block_table: int32, (batch, max_pages). The pages of each sequence, in order.
        rotary_interleaved: Columns pair up as (0, 1), (2, 3), ..., and not as (i, i + half).
        num_splits: How many CTAs share one sequence's keys. 0 chooses.
        return_softmax_lse: Return (out, lse).
        cu_seqlens_q, max_seqlen_q: Ragged queries, as in `flash_attn_varlen_func`. q, and k and v
            if given, are then (total_q, heads, d), and num_splits is an upper bound.
    """
    cache_length: int | None = None
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_length, cache_seqlens = scalar("cache_seqlens", cache_seqlens, int, None), None
    if cu_seqlens_q is not None and cache_length is not None:
        cache_seqlens, cache_length = same_lengths(cache_length, cu_seqlens_q), None
    tensors = with_optional(
        {"q": q, "k": k_cache, "v": v_cache},
        ("new_k", k),
        ("new_v", v),
        ("rotary_cos", rotary_cos),
        ("rotary_sin", rotary_sin),
        ("cu_seqlens_q", cu_seqlens_q),
        ("cache_seqlens", cache_seqlens),
        ("cache_batch_idx", cache_batch_idx),
        ("cache_leftpad", cache_leftpad),
        ("block_table", block_table),
        ("alibi_slopes", alibi_slopes),
        ("sinks", sinks),
        ("q_descale", q_descale),
        ("k_descale", k_descale),
        ("v_descale", v_descale),
    )
    left, right = window_bounds(window_size)
    options = new_options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_left=left,
        window_right=right,
        softcap=softcap,
        attention_chunk=attention_chunk,
        config=config,
        return_lse=scalar("return_softmax_lse", return_softmax_lse, bool, False),
        kv_cache=True,
        cache_length=cache_length,
        max_seqlen_q=0 if cu_seqlens_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        rotary_interleaved=rotary_interleaved,
        num_splits=num_splits,
    )
    return attend(tensors, options)
