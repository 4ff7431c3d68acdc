"""The mask function. It runs once per forward pass and kind of layer, and builds no matrix."""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask

from fa_kernels.huggingface import layouts
from fa_kernels.huggingface.layouts import Layout
from fa_kernels.huggingface.padding import Batch, choose_layout
from fa_kernels.huggingface.patterns import (
    MaskFunction,
    document_offsets,
    may_be_packed,
    read_window,
)
from fa_kernels.huggingface.refusals import unsupported

_OWN_MASKING = "models that compute with the attention mask themselves"


@dataclass(frozen=True)
class Mask:
    """What each layer receives as its `attention_mask`."""

    layout: Layout
    sizes: tuple[int, int, int] | None  # batch, queries, keys; None if any will do

    ndim: ClassVar[int] = 4  # how models tell a finished mask from a padding mask

    # A model that takes this for a tensor has attention code that we cannot replace.
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise unsupported(_OWN_MASKING)

    def __getitem__(self, _: Any) -> NoReturn:
        raise unsupported(_OWN_MASKING)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name!r}: {unsupported(_OWN_MASKING)}")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Mask:
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead for a static cache
        return attention_mask
    window = read_window(mask_function, options)
    sizes = (batch_size, q_length, kv_length)
    has_no_past = isinstance(q_offset, int) and q_offset == 0 and q_length == kv_length
    if attention_mask is None and has_no_past and may_be_packed(mask_function, window, options):
        offsets = document_offsets(mask_function, batch_size, q_length, device)
        return Mask(layouts.Packed(window, offsets, offsets), sizes)
    if attention_mask is None and window.is_open:
        return Mask(layouts.Dense(window), None)

    real_keys = _real_keys(attention_mask, batch_size, kv_length, kv_offset)
    batch = Batch(window, *sizes, q_offset - kv_offset, real_keys, device)
    if not (window.is_causal or batch.ends_together):
        raise unsupported("a two-sided sliding window over keys that outnumber the queries")
    return Mask(choose_layout(batch), sizes)


def _real_keys(mask: Tensor | None, batch_size: int, length: int, offset: int) -> Tensor | None:
    if mask is not None and (mask.ndim != 2 or mask.shape[0] != batch_size):
        raise ValueError(
            f"attention_mask must have the shape ({batch_size}, tokens), not {tuple(mask.shape)}"
        )
    mask = prepare_padding_mask(mask, length, offset)
    return None if mask is None else mask[:, offset : offset + length]
