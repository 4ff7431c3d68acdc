"""Turns the public functions' arguments into plain values. planning/checks.py does the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fa_configs.config import KernelConfig
from fa_kernels.dispatch import Tensors
from fa_kernels.planning.call import public_name

_AUTOCAST = ("q", "k", "v")
_AUTOCAST_WITH_CACHE = ("q", "new_k", "new_v", "rotary_cos", "rotary_sin")


def require_tensors(tensors: Mapping[str, object], *, kv_cache: bool = False) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{public_name(name, kv_cache)} must be a tensor, not {type(tensor).__name__}"
            )


def require_config(config: object) -> None:
    if not isinstance(config, KernelConfig):
        raise TypeError(
            f"config must be a kernel config from fa_configs, not {config!r}; "
            f"fa_configs.parse_kernel_name_into_config reads one from its name"
        )


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p > 0:
        raise NotImplementedError(f"dropout is not supported: dropout_p must be 0, not {dropout_p}")
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, not {dropout_p}")


def score_options(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float
) -> tuple[float | None, bool, int, int, float]:
    """The first fields of `Options`. Plans are cached by them, so none may stay a tensor."""
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise ValueError(f"window_size must be (left, right), not {window_size!r}") from None
    scale = None if softmax_scale is None else float(softmax_scale)
    return scale, bool(causal), int(left), int(right), float(softcap)


def add_modifiers(tensors: Tensors, alibi_slopes: Any, sinks: Any) -> None:
    """Kernels read both in float32, but a model may keep them in its own type."""
    if alibi_slopes is None and sinks is None:
        return
    for name, values in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if values is not None:
            tensors[name] = values.float() if isinstance(values, Tensor) else values


def autocast(tensors: Tensors, *, kv_cache: bool) -> Tensors:
    """Casts as PyTorch's own attention does. A cache is written in place, so it is left alone."""
    device = tensors["q"].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tensors | {
        name: tensors[name].to(dtype)
        for name in (_AUTOCAST_WITH_CACHE if kv_cache else _AUTOCAST)
        if name in tensors and tensors[name].dtype in (torch.float32, torch.float16, torch.bfloat16)
    }
