"""Which keys a query may see, padding aside.

transformers says so with a function of (row, head, query, key), and with the arguments that it
built that function from. Evaluating it everywhere would cost a (queries, keys) matrix.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from fa_kernels.huggingface.layouts import Window
from fa_kernels.huggingface.refusals import unsupported

MaskFunction = Callable[..., Any]

_INTERSECTION = masking_utils.and_masks().__code__  # shared by all that `and_masks` returns


def read_window(mask_function: MaskFunction, options: dict[str, Any]) -> Window:
    if mask_function is masking_utils.causal_mask_function:
        return Window(right=0)
    if mask_function is masking_utils.bidirectional_mask_function:
        return Window()
    # `use_vmap` marks a function that is partly the caller's own.
    if options.get("use_vmap") or getattr(mask_function, "__code__", None) is not _INTERSECTION:
        raise unsupported("mask overlays (or_mask_function, and_mask_function, block_sequence_ids)")
    size = options.get("local_size")
    if size is None:  # causal, within documents
        return Window(right=0)
    if size == getattr(options.get("config"), "attention_chunk_size", None):
        raise unsupported("chunked attention (attention_chunk_size)")
    is_bidirectional = "allow_is_bidirectional_skip" in options
    return Window(size, size) if is_bidirectional else Window(size - 1, 0)


def may_be_packed(mask_function: MaskFunction, window: Window, options: dict[str, Any]) -> bool:
    """transformers withdraws its leave to skip a causal mask when `position_ids` start over."""
    plain = mask_function is masking_utils.causal_mask_function
    return window.is_causal and not plain and not options.get("allow_is_causal_skip", True)


def document_offsets(
    mask_function: MaskFunction, batch_size: int, length: int, device: torch.device | str
) -> Tensor:
    """A document starts at each token that may not see the one before it."""
    rows = torch.arange(batch_size, device=device)[:, None]
    tokens = torch.arange(length, device=device).expand(batch_size, -1)
    continues = mask_function(rows, 0, tokens[:, 1:], tokens[:, :-1])
    starts = pad(~continues, (1, 0), value=True).flatten()
    return pad(starts, (0, 1), value=True).nonzero().flatten().int()
