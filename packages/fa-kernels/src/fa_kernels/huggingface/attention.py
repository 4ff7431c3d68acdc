"""The attention function, which every layer calls."""

from typing import Any

import torch
from torch import Tensor

from fa_kernels.arguments import autocast
from fa_kernels.huggingface import layouts
from fa_kernels.huggingface.layouts import Layout, Window
from fa_kernels.huggingface.masks import Mask
from fa_kernels.huggingface.refusals import unsupported

# Models pass all sorts of arguments down. These are the others that would change the result.
_REFUSED = ("position_bias", "head_mask", "indices", "block_indices")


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
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, seq, d) tensors. Returns (batch, seq, heads, d), and no weights."""
    _refuse_options(dropout, options)
    # Under autocast the rotary embedding leaves keys in float32, so even a cache must be cast.
    tensors = autocast({"q": query, "k": key, "v": value}, kv_cache=False)
    q, k, v = (x.transpose(1, 2) for x in tensors.values())
    if attention_mask is None:
        layout: Layout = layouts.Dense(_window_without_mask(module, options))
    else:
        layout = _layout_of(attention_mask, (*q.shape[:2], k.shape[1]))
    if options.get("cu_seq_lens_q") is not None:
        layout = _with_offsets(layout, options["cu_seq_lens_q"], options["cu_seq_lens_k"])
    scores = {"softmax_scale": scaling, "softcap": softcap or 0.0, "sinks": s_aux}
    if options.get("deterministic") and torch.is_grad_enabled():
        scores["deterministic"] = True
    return layout.attend(q, k, v, **scores), None


def _refuse_options(dropout: float, options: dict[str, Any]) -> None:
    if dropout:
        raise unsupported(f"attention dropout ({dropout} here; it can be set to 0 in the config)")
    if options.get("output_attentions"):
        raise unsupported("output_attentions")
    for name in _REFUSED:
        if options.get(name) is not None:
            raise unsupported(name)


def _layout_of(mask: Mask | Tensor, sizes: tuple[int, ...]) -> Layout:
    """As in eager attention, a mask overrules `is_causal` and `sliding_window`."""
    if not isinstance(mask, Mask):
        raise unsupported(f"a custom {len(mask.shape)}-D attention_mask")
    if mask.sizes is not None and mask.sizes != sizes:
        raise ValueError(
            f"attention_mask was made for (batch, queries, keys) = {mask.sizes}, "
            f"but this layer has {sizes}"
        )
    return mask.layout


def _window_without_mask(module: torch.nn.Module, options: dict[str, Any]) -> Window:
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    reach = (options.get("sliding_window") or 0) - 1
    return Window(reach, 0 if is_causal else reach)


def _with_offsets(layout: Layout, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Layout:
    """The caller has said where the sequences are, as DataCollatorWithFlattening can."""
    if not isinstance(layout, layouts.Dense | layouts.Packed):
        raise unsupported("cu_seq_lens_q together with padding or a static cache")
    return layouts.Packed(layout.window, cu_seqlens_q.int(), cu_seqlens_k.int())
