"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

from fa_kernels.api.arguments import with_dropout
from fa_kernels.api.attn_mask import aligns_top_left, is_causal_bias, mask_program
from fa_kernels.autograd.routing import attend, require_tensors
from fa_kernels.planning.scalars import scalar
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.options import new_options


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | None = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function for tensors of shape (..., heads, seq, d).

    As there, `is_causal` lines up the first query with the first key, and leading axes broadcast.
    """
    return like_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, False)


def like_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | None = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out_like_q: bool = True,
) -> Tensor:
    """The same, with the output laid out as the query is. Programs rely on PyTorch doing that."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        require_tensors({"query": query, "key": key, "value": value})
    q, k, v = query.shape, key.shape, value.shape
    is_plain = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if is_plain := is_plain and (q[1] == k[1] or (enable_gqa and q[1] > 1)):
        leading: tuple[int, ...] = (q[0],)
        tensors = {"q": query, "k": key, "v": value}
    elif query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError(
            "nested tensors must be (batch, heads, seq, d), with as many heads in query as in key "
            f"or enable_gqa=True; these are {tuple(q)}, {tuple(k)} and {tuple(v)}"
        )
    elif min(ranks := [len(q), len(k), len(v)]) < 2:
        raise ValueError(f"query, key and value need two axes or more, but they have {ranks}")
    else:
        leading, tensors = _broadcast([query, key, value], enable_gqa)

    is_causal, top_left, program = scalar("is_causal", is_causal, bool, False), True, None
    if attn_mask is not None and is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("a CausalBias does not go with is_causal=True")
        is_causal, top_left = True, aligns_top_left(attn_mask, q[-2], k[-2])
    elif attn_mask is not None:
        shape = (*leading, tensors["q"].shape[1], q[-2], k[-2])
        program, captured = mask_program(
            attn_mask, shape[max(len(q), len(k), len(v)) == 2 :], is_causal
        )
        tensors |= captured
        is_causal = False
    options = new_options(
        softmax_scale=scalar("scale", scale, float, None),
        causal=is_causal,
        dropout_p=with_dropout(tensors, dropout_p),
        program=program,
        top_left=top_left,
        heads_first=True,
        out_heads_first=True,
        out_like_q=out_like_q,
    )
    out: Tensor = attend(tensors, options)
    if is_plain:
        return out
    out = out.reshape(*leading, *out.shape[1:])
    return out[0] if max(ranks) == 2 else out


def _broadcast(qkv: list[Tensor], enable_gqa: bool) -> tuple[tuple[int, ...], Tensors]:
    """The axes before the heads, and the tensors with those made into one batch axis."""
    shapes = [tuple(tensor.shape) for tensor in qkv]
    qkv = [tensor[None] if tensor.dim() == 2 else tensor for tensor in qkv]
    try:
        leading = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in qkv))
        (kv_heads,) = torch.broadcast_shapes(qkv[1].shape[-3:-2], qkv[2].shape[-3:-2])
    except RuntimeError:
        raise ValueError(f"query, key and value do not broadcast: {shapes}") from None
    heads = kv_heads if qkv[0].shape[-3] == 1 else qkv[0].shape[-3]
    if not enable_gqa and kv_heads != heads and kv_heads != 1:
        raise ValueError(f"query has {heads} heads and key {kv_heads}: pass enable_gqa=True")
    batch = math.prod(leading)
    return leading, {
        name: tensor.expand(*leading, count, -1, -1).reshape(batch, count, *tensor.shape[-2:])
        for name, tensor, count in zip("qkv", qkv, (heads, kv_heads, kv_heads), strict=True)
    }
