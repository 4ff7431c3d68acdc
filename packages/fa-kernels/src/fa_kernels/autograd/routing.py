"""Sends a call straight to its kernels if it can, and else through an operator.

An operator alone costs more host time than everything else in a call put together.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fa_kernels.autograd import gradients, invariance, operators
from fa_kernels.autograd.jagged import attend_jagged
from fa_kernels.autograd.padding import Attend, attend_padded, needs_padding
from fa_kernels.autograd.sharded import attend_sharded, is_sharded
from fa_kernels.planning.checks import UnpaddedHeadSizeError
from fa_kernels.planning.dispatch import plan_for, run
from fa_kernels.planning.forward import ForwardPlanner, ForwardPlannerWithLse
from fa_kernels.planning.planner import dense_like
from fa_kernels.planning.scalars import parse
from fa_kernels.planning.shapes import Tensors, public_name
from fa_kernels.problem.call import reads_cache
from fa_kernels.problem.options import Options, replace
from fa_kernels.runtime.torch_internals import bare_apply, is_any_autocast_enabled, is_watched

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_AUTOCAST = ("q", "k", "v")
_AUTOCAST_WITH_CACHE = ("q", "new_k", "new_v", "rotary_cos", "rotary_sin")
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def attend(tensors: Tensors, options: Options) -> Any:
    """The output, or if `options` ask for it the output and the log-sum-exp."""
    if invariance.open_blocks:
        options = replace(options, batch_invariant=True)
    if watched := _needs_operator(tensors):
        require_tensors({public_name(name, options): tensor for name, tensor in tensors.items()})
        options = parse(options)
        if (adapter := _adapter_for(tensors)) is not None:
            return adapter(attend, tensors, options)
    if watched or is_any_autocast_enabled():
        _autocast(tensors, _AUTOCAST_WITH_CACHE if options.kv_cache else _AUTOCAST)
    forward = _forward_by_operator if watched else _forward

    try:
        if not _needs_gradients(tensors):
            return forward(tensors, options)
        if not watched and not PLAIN_TYPES.isdisjoint(map(type, options)):
            options = parse(options)  # inside `_record`, none would seem to need a gradient
        if reads_cache(tensors, options):
            return _without_gradients(forward, tensors, options)
        if watched:
            return forward(tensors, options)
        return _record(tensors, options, *tensors.values())
    except UnpaddedHeadSizeError:
        pass
    return attend_padded(attend, tensors, options)


def _adapter_for(tensors: Tensors) -> Callable[[Attend, Tensors, Options], Any] | None:
    """What turns the call into one that the operators take, if it is not one yet."""
    if any(x.is_nested for x in tensors.values()):
        return attend_jagged
    if any(is_sharded(x) for x in tensors.values()):
        return attend_sharded
    return attend_padded if needs_padding(tensors) else None


def _without_gradients(forward: Attend, tensors: Tensors, options: Options) -> Any:
    with torch.no_grad():
        result = forward(tensors, options)
    out, lse = result if options.return_lse else (result, None)
    learnt = [tensor for tensor in tensors.values() if tensor.requires_grad]
    pair = _RefuseGradients.apply(out, lse, *learnt)  # type: ignore[no-untyped-call]
    return pair if options.return_lse else pair[0]


def attend_into(out: Tensor, tensors: Tensors, options: Options) -> Any:
    """Kernels write `out` themselves, unless a tracer or autograd has to see that as a copy."""
    require_tensors({"out": out})
    with_out = tensors | {"o": out}
    is_seen = _needs_operator(with_out) or _needs_gradients(with_out)
    result = attend(tensors if is_seen else with_out, options)
    if is_seen:
        found = result[0] if options.return_lse else result
        if (out.shape, out.dtype, out.device) != (found.shape, found.dtype, found.device):
            raise ValueError(
                f"out must be {found.dtype} of shape {tuple(found.shape)} on {found.device}, "
                f"not {out.dtype} of shape {tuple(out.shape)} on {out.device}"
            )
        out.copy_(found)
    return (out, result[1]) if options.return_lse else out


def require_tensors(tensors: Mapping[str, object]) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")


def _needs_operator(tensors: Tensors) -> bool:
    if is_watched():
        return True
    for tensor in tensors.values():  # several times faster than any()
        if type(tensor) not in PLAIN_TYPES:
            return True
    return tensors["q"].is_meta


def _needs_gradients(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors.values():
            if tensor.requires_grad:
                return True
    return False


def _autocast(tensors: Tensors, names: tuple[str, ...]) -> None:
    """Casts as PyTorch's own attention does. A cache is written in place, so it is left alone."""
    device = "cuda" if tensors["q"].is_cuda else tensors["q"].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        for name in names:
            if name in tensors and (given := tensors[name].dtype) != dtype and given in _CASTABLE:
                tensors[name] = tensors[name].to(dtype)


def _forward(tensors: Tensors, options: Options) -> Any:
    results = run(plan_for(ForwardPlanner, tensors, options), tensors, options)
    return (results["o"], results["lse"]) if options.return_lse else results["o"]


def _forward_by_operator(tensors: Tensors, options: Options) -> Any:
    call = _sequence_first(tensors, options)
    if options.kv_cache:
        out, lse = operators.attention_with_kvcache(*operators.KV_CACHE.flatten(*call))
    else:
        out, lse = operators.attention(*operators.ATTENTION.flatten(*call))
    out = out.transpose(1, 2) if options.out_heads_first else out
    if options.out_like_q:  # a compiler folds this copy into whatever reads it
        out = dense_like(out, tensors["q"])
    return (out, lse) if options.return_lse else out


def _sequence_first(tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
    """The operators know only this layout."""
    names = ["q", "k", "v"] * options.heads_first + ["o", "d_o"] * options.out_heads_first
    views = {name: x.transpose(1, 2) if name in names else x for name, x in tensors.items()}
    return views, replace(options, heads_first=False, out_heads_first=False, out_like_q=False)


def backward_needs_operator(tensors: Tensors) -> bool:
    # The operator refuses a second derivative, which the kernels alone would take for zero.
    return _needs_operator(tensors) or _needs_gradients(tensors)


def backward_pass(tensors: Tensors, options: Options) -> Tensors:
    if not backward_needs_operator(tensors):
        return gradients.run_backward(tensors, options)
    found = operators.gradients_by_name(*_sequence_first(tensors, options))
    turned = ("q", "k", "v") if options.heads_first else ()
    return {name: x.transpose(1, 2) if name in turned else x for name, x in found.items()}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensors: Tensors, options: Options, *_: Tensor) -> Any:
        plan = plan_for(ForwardPlannerWithLse, tensors, options)
        results = run(plan, tensors, options)
        out, lse = results["o"], results["lse"]
        # The planner's options are parsed, so no later change to a tensor among them shows.
        gradients.save(ctx, tensors, plan.planner.call.options, out, lse)
        ctx.backward_pass = backward_pass  # the packed functions put in their own
        return (out, lse) if options.return_lse else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        found = gradients.differentiate(ctx, d_out, d_lse, ctx.backward_pass)
        return None, None, *map(found.get, ctx.call[0][:-2])


_record = bare_apply(_Attention)


class _RefuseGradients(torch.autograd.Function):
    """Decoding outside `no_grad` is common and harmless, so only a backward pass is refused."""

    @staticmethod
    def forward(out: Tensor, lse: Tensor | None, *inputs: Tensor) -> Any:
        return out.clone(), None if lse is None else lse.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = [tensor.shape for tensor in inputs[2:]]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor | None) -> Any:
        never = operators.refuse_gradients(d_out)
        return None, None, *(never.expand(shape) for shape in ctx.shapes)
