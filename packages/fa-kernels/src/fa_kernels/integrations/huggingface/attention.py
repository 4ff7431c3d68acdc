"""The attention function, which every layer calls."""

import math
from typing import Any

import torch
from torch import Tensor

from fa_kernels.api.arguments import with_dropout, with_optional
from fa_kernels.api.attn_mask import check_mask, read_entry
from fa_kernels.integrations.huggingface.layouts import Dense, Layout, Packed, Programmed, Spans
from fa_kernels.integrations.huggingface.masks import Mask
from fa_kernels.integrations.huggingface.patterns import Window
from fa_kernels.integrations.huggingface.refusals import unsupported
from fa_kernels.programs.tracer import Value, trace

# Models pass all sorts of arguments down. These are the others that would change the result.
_REFUSED = ("head_mask", "block_indices", "sinks")
_RARE = frozenset({*_REFUSED, "output_attentions", "position_bias", "indices", "cu_seq_lens_q"})


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, seq, d) tensors. Returns (batch, seq, heads, d), and no weights."""
    # Small models are bound by the host's time, so the usual call runs few lines of Python.
    device_type = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        # The rotary embedding leaves keys in float32, so even a cache must be cast.
        dtype = torch.get_autocast_dtype(device_type)
        query, key, value = [x if x.dtype == dtype else x.to(dtype) for x in (query, key, value)]
    tensors = {"q": query, "k": key, "v": value}

    # As in eager attention, a mask overrules `is_causal` and `sliding_window`.
    layout: Layout | None = None
    if isinstance(attention_mask, Mask):
        layout = attention_mask.layout
        if not attention_mask.fits_any_shape:
            batch, _, seq_q, _ = query.shape
            if attention_mask.shape != (shape := (batch, 1, seq_q, key.shape[2])):
                raise ValueError(
                    f"attention_mask was made for (batch, 1, queries, keys) = "
                    f"{attention_mask.shape}, but this layer has {shape}"
                )
    elif attention_mask is None:
        layout = Dense(_window_without_mask(module, given))
    if layout is None or dropout or not _RARE.isdisjoint(given):
        layout = _layout_for_layer(layout, attention_mask, query, key, dropout, given)

    options: dict[str, Any] = {"softmax_scale": scaling}
    if softcap:
        options["softcap"] = softcap
    if s_aux is not None:
        with_optional(tensors, ("sinks", s_aux))
    if dropout:
        options["dropout_p"] = with_dropout(tensors, dropout)
    if given.get("deterministic") and torch.is_grad_enabled():
        options["deterministic"] = True
    return layout.attend(tensors, options), None


def _window_without_mask(module: torch.nn.Module, given: dict[str, Any]) -> Window:
    is_causal = given.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    size = given.get("sliding_window") or 0
    left, right = size if isinstance(size, tuple) else (size - 1, size - 1)
    return Window(left, 0 if is_causal else right)


def _layout_for_layer(
    layout: Layout | None,
    mask: Mask | Tensor | None,
    query: Tensor,
    key: Tensor,
    dropout: float,
    given: dict[str, Any],
) -> Layout:
    """`layout` is that of the mask alone. A tensor has none."""
    if given.get("output_attentions"):
        raise unsupported("output_attentions", sdpa_would_do=False)
    for name in _REFUSED:
        if given.get(name) is not None:
            raise unsupported(name, sdpa_would_do=name == "block_indices")
    matrices: dict[str, Any] = {"attention_mask": mask} if layout is None else {}
    if given.get("position_bias") is not None:
        matrices["position_bias"] = given["position_bias"]
    if given.get("indices") is not None:
        window = layout.window if isinstance(layout, Dense) else Window()
        matrices["indices"] = _chosen_keys(given["indices"], key.shape[2], window)

    if given.get("cu_seq_lens_q") is not None:  # as DataCollatorWithFlattening can pass
        within = layout.window if isinstance(layout, Dense) else None
        if isinstance(mask, Mask) and mask.is_window:
            within = mask.pattern.window
        if within is None or matrices:
            raise unsupported("cu_seq_lens_q together with padding, a bias or a static cache")
        return Packed(within, given["cu_seq_lens_q"].int(), given["cu_seq_lens_k"].int())
    if layout is not None and not matrices and not (dropout and isinstance(layout, Spans)):
        return layout
    shape = (*query.shape[:3], key.shape[2])
    checked = [check_mask(name, matrix, shape) for name, matrix in matrices.items()]
    return _compile(layout, mask, checked, query.device)


def _chosen_keys(indices: Tensor, seq_k: int, window: Window) -> Tensor:
    """Sparse attention names the keys of each query, as (batch, queries, n)."""
    batch, seq_q, _ = indices.shape
    chosen = indices.new_zeros((batch, seq_q, seq_k), dtype=torch.bool)
    chosen = chosen.scatter(-1, indices.long(), True)[:, None]
    chosen = chosen if window.left < 0 else chosen.triu(seq_k - seq_q - window.left)
    return chosen if window.right < 0 else chosen.tril(seq_k - seq_q + window.right)


def _compile(layout: Layout | None, mask: Any, matrices: list[Tensor], device: Any) -> Programmed:
    """Boolean matrices hide keys, and the others are added."""
    mod = mask.as_mod() if isinstance(mask, Mask) and not isinstance(layout, Dense) else None
    biases = [matrix for matrix in matrices if matrix.is_floating_point()]
    hiders = [matrix for matrix in matrices if matrix is mask or not matrix.is_floating_point()]

    window = layout.window if isinstance(layout, Dense) and not hiders else Window()

    def biased(score: Any, *position: Value) -> Any:
        for bias in biases:
            score = score + read_entry(bias, position)
        return score

    def shows(*position: Value) -> Any:
        shown = True if mod is None else mod(*position)
        for matrix in hiders:
            entry: Any = read_entry(matrix, position)
            shown = (entry != -math.inf if matrix.is_floating_point() else entry) & shown
        return shown

    program = trace(device, biased if biases else None, shows if mod or hiders else None)
    return Programmed(*program, window)
