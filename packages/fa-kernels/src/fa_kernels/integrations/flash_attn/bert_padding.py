"""`flash_attn.bert_padding`: between a padded batch and its tokens, end to end."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The rows that `indices` does not name are 0."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: (total, ...) becomes (batch, seqlen, ...)."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens of (batch, seq, ...) that either mask marks.

    Returns:
        The tokens, their indices in the flattened batch, the sequences' offsets, the longest
        sequence, and how many tokens of each `attention_mask` marks.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_unpad(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row holds several sequences from its start. The mask lists their lengths, then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def _unpad(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(pad(lengths, (1, 0)).max())
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, longest
