"""What the public functions do to their arguments. The planners check the rest."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fa_kernels import features
from fa_kernels.autograd.routing import require_tensors
from fa_kernels.planning.scalars import scalar
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.call import MAX_INDEX

Window = tuple[int | None, int | None] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])

_AS_FLOAT32 = {name for name, tensor in features.TENSORS.items() if tensor.dtype == "float32"}


def takes_every_feature(function: _Function) -> _Function:
    """Fails at import if a feature was declared but not offered."""
    if (
        missing := features.KEYWORDS.keys()
        - features.FOR_TRAINING
        - inspect.signature(function).parameters.keys()
    ):
        raise TypeError(f"{function.__name__} lacks the arguments {sorted(missing)}")
    return function


def with_optional(tensors: Tensors, *optional: tuple[str, Any]) -> Tensors:
    """Adds those that are given. A model may keep in its own type what kernels read in float32."""
    for name, tensor in optional:  # pairs take half the host time of keywords
        if tensor is not None:
            is_cast = name in _AS_FLOAT32 and isinstance(tensor, Tensor)
            tensors[name] = tensor.float() if is_cast else tensor
    return tensors


def window_bounds(window_size: Window) -> tuple[int | None, int | None]:
    try:
        left, right = (None, None) if window_size is None else window_size
    except (TypeError, ValueError):
        raise ValueError(f"window_size must be (left, right), not {window_size!r}") from None
    return left, right


def length_hint(name: str, value: Any) -> Any:
    """Reading a tensor would make the host wait for the GPU, which a hint is not worth."""
    return 0 if isinstance(value, Tensor) else scalar(name, value, int, 0)


def same_lengths(length: int, cu_seqlens_q: Tensor) -> Tensor:
    """A table for `cache_seqlens`. Ragged appends end at different rows, even from one start."""
    require_tensors({"cu_seqlens_q": cu_seqlens_q})
    if not 0 <= length <= MAX_INDEX:
        raise ValueError(f"cache_seqlens must be from 0 to {MAX_INDEX:,}, but it is {length}")
    return cu_seqlens_q.new_full((max(cu_seqlens_q.numel() - 1, 0),), length)


def with_dropout(tensors: Tensors, dropout_p: float | None) -> float:
    """Returns the probability. If that needs a seed, it draws one from torch's generator."""
    probability: float = scalar("dropout_p", dropout_p, float, 0.0)
    if probability > 0 and isinstance(q := tensors["q"], Tensor):
        tensors["dropout_seed"] = torch.randint(2**62, (), device=q.device)
    return probability
