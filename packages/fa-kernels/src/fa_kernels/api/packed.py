"""FlashAttention-2's functions for q, k and v in one tensor, whose gradient is one tensor too."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from fa_kernels.api.attention import flash_attn_func, flash_attn_varlen_func
from fa_kernels.autograd.packing import pack_gradients, unpack
from fa_kernels.autograd.routing import require_tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _with_options_of(unpacked: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Spells out `*options` and `**keywords`, for `help` and for libraries that look."""
    options = [p for p in inspect.signature(unpacked).parameters.values() if p.default != p.empty]

    def decorate(function: Any) -> Any:
        *own, _, _ = inspect.signature(function).parameters.values()
        function.__signature__ = inspect.Signature([*own, *options])
        return function

    return decorate


@_with_options_of(flash_attn_func)
def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` for qkv of shape (batch, seq, 3, heads, d)."""
    return _attend(flash_attn_func, (), "qkv", qkv, ("batch", "seq"), options, keywords)


@_with_options_of(flash_attn_func)
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` for kv of shape (batch, seq_k, 2, kv_heads, d)."""
    return _attend(flash_attn_func, (q,), "kv", kv, ("batch", "seq_k"), options, keywords)


@_with_options_of(flash_attn_varlen_func)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | None, *options: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` for qkv of shape (total, 3, heads, d)."""
    rest = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options
    return _attend(flash_attn_varlen_func, (), "qkv", qkv, ("total",), rest, keywords)


@_with_options_of(flash_attn_varlen_func)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    *options: Any,
    **keywords: Any,
) -> Any:
    """`flash_attn_varlen_func` for kv of shape (total_k, 2, kv_heads, d)."""
    rest = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options
    return _attend(flash_attn_varlen_func, (q,), "kv", kv, ("total_k",), rest, keywords)


def _attend(
    function: Callable[..., Any],
    before: tuple[Tensor, ...],
    names: str,
    packed: Tensor,
    outer_axes: tuple[str, ...],
    after: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    """`packed` holds one tensor for each letter of `names`."""
    require_tensors({names: packed})
    if packed.dim() != len(outer_axes) + 3 or packed.shape[-3] != len(names):
        raise ValueError(
            f"{names} must have the shape ({', '.join(outer_axes)}, {len(names)}, heads, d), "
            f"not {tuple(packed.shape)}"
        )
    result = function(*before, *unpack(packed), *after, **keywords)
    pack_gradients(result[0] if isinstance(result, tuple) else result, names)
    return result
