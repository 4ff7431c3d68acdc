"""Refuses, in the user's terms, the derivatives that the kernels do not compute."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fa_kernels.runtime.torch_internals import has_tangent, is_under_func_grad

NO_CACHE_GRADIENTS = (
    "gradients through a KV cache or block_table are not supported: train with flash_attn_func, "
    "or with flash_attn_varlen_func on keys that are not paged"
)
_REMEDY = "use PyTorch's scaled_dot_product_attention with the MATH backend for this"


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"fa_kernels does not support {what}: {_REMEDY}")


def refuse_tangents(arguments: Iterable[object]) -> None:
    """Kernels see only a dual tensor's value, so its tangent would be taken for zero."""
    if any(isinstance(x, Tensor) and has_tangent(x) for x in arguments):
        raise unsupported("forward mode AD (torch.func.jvp, jacfwd, dual tensors)")


def under_func_grad(arguments: Iterable[object]) -> bool:
    tensors = (x for x in arguments if isinstance(x, Tensor))
    return torch.is_grad_enabled() and any(map(is_under_func_grad, tensors))


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise unsupported("second derivatives (a backward pass through attention's gradients)")
