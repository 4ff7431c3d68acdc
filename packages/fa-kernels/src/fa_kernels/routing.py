"""Sends a call straight to its kernels if it can, and else through an operator.

An operator alone costs more host time than everything else in a call put together.
"""

from typing import Any

import torch
from torch import Tensor

from fa_kernels import operators
from fa_kernels.arguments import autocast, require_config, require_tensors
from fa_kernels.dispatch import Tensors, execute
from fa_kernels.planning.call import Options
from fa_kernels.planning.forward import plan_forward

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def attend(tensors: Tensors, options: Options) -> Any:
    """The output, or if `options` ask for it the output and the log-sum-exp."""
    if options.config is not None:
        require_config(options.config)
    if _needs_operator(tensors):
        out, lse = _through_operator(tensors, options)
        return (out, lse) if options.return_lse else out
    results = execute(plan_forward, tensors, options)
    return (results["o"], results["lse"]) if options.return_lse else results["o"]


def _needs_operator(tensors: Tensors) -> bool:
    if (
        torch.compiler.is_compiling()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()  # type: ignore[attr-defined]
    ):
        return True
    records_gradients = torch.is_grad_enabled()
    for tensor in tensors.values():
        if type(tensor) not in _PLAIN_TYPES or (records_gradients and tensor.requires_grad):
            return True
    return tensors["q"].is_meta


def _through_operator(tensors: Tensors, options: Options) -> Any:
    require_tensors(tensors, kv_cache=options.kv_cache)
    tensors = autocast(tensors, kv_cache=options.kv_cache)
    if not options.kv_cache:
        return operators.attention(*operators.ATTENTION.flatten(tensors, options))
    with torch.no_grad():
        results = operators.attention_with_kvcache(*operators.KV_CACHE.flatten(tensors, options))
    learnt = [tensor for tensor in tensors.values() if tensor.requires_grad]
    if learnt and torch.is_grad_enabled():
        return _RefuseGradients.apply(*results, *learnt)
    return results


class _RefuseGradients(torch.autograd.Function):
    """Decoding outside `no_grad` is common and harmless, so only a backward pass is refused."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return out.clone(), lse.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(
            "gradients through a KV cache are not supported: use flash_attn_func to train, and "
            "torch.no_grad() around flash_attn_with_kvcache"
        )
