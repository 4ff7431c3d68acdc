"""`flash_attn.layers.rotary`, in plain PyTorch. It computes in float32 and rounds once."""

from typing import Any

import torch
from torch import Tensor


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of columns (a, b) into (-b, a)."""
    a, b = _pairs(x, interleaved)
    return _joined(-b, a, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """x is (..., seq, heads, d). cos and sin are (..., seq, rotary_dim / 2)."""
    columns = 2 * cos.shape[-1]
    if columns > x.shape[-1]:
        raise ValueError(f"cos covers {columns} columns, but the head size is {x.shape[-1]}")
    wide = x[..., :columns].to(torch.promote_types(x.dtype, torch.float32))
    (a, b), cos, sin = _pairs(wide, interleaved), cos.unsqueeze(-2), sin.unsqueeze(-2)
    turned = _joined(a * cos - b * sin, a * sin + b * cos, interleaved).to(x.dtype)
    return turned if columns == x.shape[-1] else torch.cat([turned, x[..., columns:]], dim=-1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns token i of each sequence to the position i + seqlen_offsets.

    Args:
        x: (batch, seq, heads, d), or with `cu_seqlens` (total, heads, d).
        cos, sin: (positions, rotary_dim / 2).
        seqlen_offsets: An int, or (batch,).
        max_seqlen: The longest sequence, which is checked against the positions.
    """
    longest = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    needed = longest + (0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    if needed > len(cos):
        raise ValueError(f"cos has {len(cos)} positions, but a sequence reaches {needed}")
    if cu_seqlens is not None:
        rows: Any = _ragged_positions(len(x), cu_seqlens, seqlen_offsets)
    elif isinstance(seqlen_offsets, Tensor):
        rows = seqlen_offsets[:, None] + torch.arange(longest, device=x.device)
    else:
        rows = slice(seqlen_offsets, needed)
    out = apply_rotary_emb_torch(x, cos[rows], sin[rows], interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """That of `flash_attn.ops.triton.rotary`. `conjugate` turns the other way."""
    sin = -sin if conjugate else sin
    positions = seqlen_offsets, cu_seqlens, max_seqlen
    return apply_rotary_emb(x, cos, sin, interleaved, inplace, *positions)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in (batch, seq, 3, heads, d), or in (batch, seq, heads + 2 kv_heads, d)."""
    if qkv.dim() == 5:
        q_part: Any = 0
        k_part: Any = 1
    elif num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(f"num_heads_q={num_heads_q} does not divide qkv, {tuple(qkv.shape)}")
    else:
        q_part, k_part = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(qkv[:, :, q_part], cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(qkv[:, :, k_part], cos_k, sin_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turns k in (batch, seq, 2, kv_heads, d)."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and turns q and k in place. With `scale_base` it is xPos.

    Models read its private attributes, so they have FlashAttention's names.
    """

    inv_freq: Tensor
    _cos_cached: Any
    _sin_cached: Any

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base = scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        inverse: Tensor = self.base ** -(self._even_columns(device) / self.dim)
        return inverse

    def _even_columns(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        cos = self._cos_cached
        if (
            cos is not None
            and seqlen <= self._seq_len_cached
            and (cos.device, cos.dtype) == (device, dtype)
            and not (self.training and cos.is_inference())
        ):
            return
        # A model that was cast to 16 bits has rounded the buffer, too coarsely for late positions.
        is_exact = self.inv_freq.dtype == torch.float32
        inv_freq = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        cos, sin = (positions * inv_freq).cos(), (positions * inv_freq).sin()
        if self.scale_base is not None:
            decay = (self._even_columns(device) / self.dim + 0.4) / 1.4
            scale = decay ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (cos / scale).to(dtype),
                (sin / scale).to(dtype),
            )
            cos, sin = cos * scale, sin * scale
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, `qkv` is q alone. `max_seqlen` sizes the tables for a tensor of offsets."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("the first call with a tensor for seqlen_offset needs max_seqlen")
        of_q: Any = self._cos_cached, self._sin_cached
        of_k: Any = of_q if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        (cos, sin), (cos_k, sin_k), interleaved = of_q, of_k, self.interleaved
        if kv is None:
            tables = cos, sin, cos_k, sin_k
            return apply_rotary_emb_qkv_(qkv, *tables, interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, interleaved, seqlen_offset)


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)


def _joined(a: Tensor, b: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([a, b], dim=-1 if interleaved else -2).flatten(-2)


def _ragged_positions(total: int, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    """Rows outside every sequence take the position 0."""
    rows = torch.arange(total, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    owners = torch.bucketize(rows, cu_seqlens[1:-1].contiguous(), right=True)
    starts = (cu_seqlens[:-1] - offsets)[owners]
    return torch.where((rows >= cu_seqlens[0]) & (rows < cu_seqlens[-1]), rows - starts, 0)
