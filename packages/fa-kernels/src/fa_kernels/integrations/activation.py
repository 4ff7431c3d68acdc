"""Sends every call of PyTorch's `scaled_dot_product_attention` in the process to our kernels."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fa_kernels import __version__
from fa_kernels.api.sdpa import like_sdpa
from fa_kernels.integrations.declining import reason_to_decline
from fa_kernels.runtime import torch_internals
from fa_kernels.runtime.backend import is_emulating

_active: list["Activation"] = []  # the newest is last
_hooks = contextlib.ExitStack()


@dataclass(eq=False)
class Activation(contextlib.AbstractContextManager["Activation"]):
    """What `activate` returns. Leaving it as a context manager removes it.

    Attributes:
        served: How many calls our kernels took. A compiled graph counts while it is traced.
        declined: How many went to PyTorch, by reason.
    """

    strict: bool
    served: int = 0
    declined: Counter[str] = field(default_factory=Counter)

    def remove(self) -> None:
        """Gives PyTorch its attention back, unless another activation is still in place."""
        if self in _active:
            _active.remove(self)
            _rehook()

    def __exit__(self, *_: object) -> None:
        self.remove()


def activate(*, strict: bool = False) -> Activation:
    """Runs PyTorch's `scaled_dot_product_attention` on our kernels, wherever it is called from.

    That includes `nn.MultiheadAttention` (but not with `need_weights=True`), the transformer
    layers and compiled graphs, which are compiled again.

    Args:
        strict: Raise `NotImplementedError` for a call that we decline. Otherwise PyTorch runs it,
            with one warning for each reason.
    """
    _active.append(activation := Activation(strict))
    _rehook()
    return activation


def _rehook() -> None:
    _hooks.close()
    if _active:
        _hooks.enter_context(torch_internals.sdpa_replaced(_attend))
        # The fast path is one fused operator, which never calls scaled_dot_product_attention.
        mha = torch.backends.mha
        _hooks.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # The compiler's caches cannot see who serves the operator, so their keys must say it.
        tag = f"fa_kernels-{__version__}-strict{_active[-1].strict:d}-emulated{is_emulating():d}"
        _hooks.enter_context(torch_internals.compile_caches_tagged(tag))
    torch.compiler.reset()


def _attend(pytorch: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    reason, detail = reason_to_decline(*arguments, **keywords), ""
    if reason is None:
        try:
            out = like_sdpa(*arguments, **keywords)
        except (NotImplementedError, TypeError, ValueError) as error:
            # Messages hold sizes, and would make a new reason of each.
            reason, detail = "arguments that the kernels do not take", f" ({error})"
        else:
            if not torch.compiler.is_dynamo_compiling():  # it would compile again for each count
                for activation in _active:
                    activation.served += 1
            return out
    if arguments[0].is_meta:
        return _only_shapes(pytorch, *arguments, **keywords)
    return _decline(reason, detail, functools.partial(pytorch, *arguments, **keywords))


def _only_shapes(pytorch: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """Meta tensors count for nothing. Under `inference_mode`, DTensor sends some to learn how to
    shard the call. It must see our operator then, or it would gather the heads as for the formula.
    """
    with contextlib.suppress(TypeError, ValueError):
        return like_sdpa(*arguments, **keywords)
    return pytorch(*arguments, **keywords)


def _decline(reason: str, detail: str, pytorch: Callable[[], Tensor]) -> Tensor:
    if _active and _active[-1].strict:
        _record(reason)
        raise NotImplementedError(
            f"fa_kernels.activate(strict=True) cannot serve this call: {reason}{detail}"
        )
    out = pytorch()  # first, so that a call that is simply wrong gets PyTorch's error alone
    if _record(reason):
        message = f"fa_kernels leaves such calls to PyTorch's attention: {reason}{detail}"
        warnings.warn(message, stacklevel=4)
    return out


def _record(reason: str) -> bool:
    """Whether the reason is new."""
    if torch.compiler.is_dynamo_compiling():
        return False
    for activation in _active:
        activation.declined[reason] += 1
    return any(activation.declined[reason] == 1 for activation in _active)
