"""A drop-in for `torch.nn.attention.flex_attention.flex_attention`."""

from collections.abc import Mapping
from operator import index
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from fa_kernels.autograd.routing import attend, require_tensors
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.options import new_options
from fa_kernels.problem.params import BLOCK_MASK
from fa_kernels.programs.tracer import Mod, trace


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """PyTorch's function for tensors of shape (batch, heads, seq, d). It needs no torch.compile.

    Args:
        score_mod: From (scaled score, batch, head, query, key), the logit. It may index tensors
            that it captures, and those get gradients if they require them.
        block_mask: PyTorch's. Only its lists of key blocks and its mask_mod are read.
        kernel_options: "config" is a kernel config, as in `flash_attn_func`. The other entries tune
            PyTorch's kernels and never change a result, so they have no effect.
        return_aux: Return (out, AuxOutput). It may ask for the log-sum-exp, but not for max_scores.
    """
    tensors = _inputs(query, key, value, enable_gqa)
    if not (score_mod is None or callable(score_mod)):
        raise TypeError(f"score_mod must be a function or None, not {type(score_mod).__name__}")
    _require_type("kernel_options", kernel_options, Mapping, "a Mapping")
    _require_type("return_aux", return_aux, AuxRequest, "an AuxRequest")
    _require_type("block_mask", block_mask, BlockMask, "a BlockMask")
    if return_aux is not None:
        if return_lse:
            raise ValueError("pass return_aux or return_lse, not both")
        if return_aux.max_scores:
            raise NotImplementedError("max_scores is not supported: the kernels seldom take one")
        return_lse = return_aux.lse

    program = None
    if block_mask is not None:
        tensors |= _lists(block_mask, query.shape[2], key.shape[2])
        size = index(block_mask.BLOCK_SIZE[0]), index(block_mask.BLOCK_SIZE[1])
        program, captured = trace(query.device, score_mod, block_mask.mask_mod, size)
        tensors |= captured
    elif score_mod is not None:
        program, captured = trace(query.device, score_mod, None)
        tensors |= captured
    options = new_options(
        softmax_scale=scale,
        program=program,
        return_lse=return_lse,
        config=kernel_options.get("config") if kernel_options else None,
        heads_first=True,
        out_heads_first=True,
    )
    result = attend(tensors, options)
    if return_aux is None:
        return result
    out, lse = result if return_lse else (result, None)
    return out, AuxOutput(lse=lse)


def _require_type(name: str, value: object, kind: Any, words: str) -> None:
    if not (value is None or isinstance(value, kind)):
        raise TypeError(f"{name} must be {words} or None, not {type(value).__name__}")


def _inputs(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Tensors:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        require_tensors({"query": query, "key": key, "value": value})
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        raise ValueError(
            "query, key and value must have the shape (batch, heads, seq, d), "
            f"not {tuple(q)}, {tuple(k)} and {tuple(v)}"
        )
    if q[1] != k[1] and not enable_gqa:
        raise ValueError(f"query has {q[1]} heads and key {k[1]}: pass enable_gqa=True")
    if q[0] != k[0] and k[0] == v[0] == 1:
        key, value = key.expand(q[0], -1, -1, -1), value.expand(q[0], -1, -1, -1)
    return {"q": query, "k": key, "v": value}


def _lists(block_mask: BlockMask, seq_q: int, seq_k: int) -> Tensors:
    if (lengths := tuple(block_mask.seq_lengths)) != (seq_q, seq_k):
        raise ValueError(
            f"block_mask was made for {lengths[0]} queries and {lengths[1]} keys, "
            f"but the call has {seq_q} and {seq_k}"
        )
    names = BLOCK_MASK if block_mask.full_kv_num_blocks is not None else BLOCK_MASK[:2]
    lists = {name: getattr(block_mask, name) for name in names}
    if missing := 3 - block_mask.kv_num_blocks.dim():
        return {name: tensor[(None,) * missing] for name, tensor in lists.items()}
    return lists
