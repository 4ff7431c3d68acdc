"""`flash_attn` and `flash_attn.flash_attn_interface`. Our public functions have their signatures.

The private ones run one pass each. Ring attention calls them, and merges the parts itself.
"""

from typing import Any

from torch import Tensor

from fa_kernels.api import attention, packed
from fa_kernels.integrations.flash_attn.adapting import adapts, backward_pass, counted, forward_pass

flash_attn_func = counted(attention.flash_attn_func)
flash_attn_varlen_func = counted(attention.flash_attn_varlen_func)
flash_attn_with_kvcache = counted(attention.flash_attn_with_kvcache)
flash_attn_qkvpacked_func = counted(packed.flash_attn_qkvpacked_func)
flash_attn_kvpacked_func = counted(packed.flash_attn_kvpacked_func)
flash_attn_varlen_qkvpacked_func = counted(packed.flash_attn_varlen_qkvpacked_func)
flash_attn_varlen_kvpacked_func = counted(packed.flash_attn_varlen_kvpacked_func)


@adapts(forward_pass, ignores=["return_softmax"])
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
) -> Any:
    """(out, lse, None, rng_state)."""


@adapts(forward_pass, lacks=["leftpad_k"], ignores=["return_softmax", "zero_tensors"])
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Any:
    """Rows outside every sequence are always zeroed, which is what `zero_tensors` asks for."""


@adapts(backward_pass)
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
) -> Any:
    """Writes dq, dk and dv."""


@adapts(backward_pass, ignores=["max_seqlen_q", "max_seqlen_k", "zero_tensors"])
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Any:
    """Writes dq, dk and dv."""


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
