"""Turns an attention implementation and its inputs into the one call that is checked and timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fa_kernels
from fa_bench.measure.inputs import Inputs
from fa_bench.measure.kernels import Kernel, Route, is_plain
from fa_bench.measure.own_function import OwnFunction, OwnFunctionError, reporting_errors
from fa_bench.measure.results import Role
from fa_configs.enums import Pass

Forward = Callable[[], Tensor]
Call = Callable[[], tuple[Tensor, ...]]  # gives (out,), or (dq, dk, dv) if there is a backward


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    bind: Callable[[Inputs], Call]
    # Surrounds binding and calling. It is apart so that its cost does not count as host time.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    config: str | None = None  # of one of our kernels


def our_contender(kernel: Kernel, config: str | None = None) -> Contender:
    context = fa_kernels.batch_invariant if kernel.route is Route.INVARIANT else nullcontext
    return Contender(kernel.name, Role.KERNEL, partial(_bind_kernel, kernel), context, config)


def with_autograd(forward: Forward, inputs: Inputs) -> Call:
    """The workload's pass of a differentiable forward call."""
    leaves = (inputs.q, inputs.k, inputs.v)
    if inputs.workload.pass_ is Pass.FORWARD:
        return lambda: (forward(),)
    if inputs.workload.pass_ is Pass.BOTH:
        return lambda: torch.autograd.grad(forward(), leaves, inputs.d_out)
    out = forward()
    return lambda: torch.autograd.grad(out, leaves, inputs.d_out, retain_graph=True)


def flash_forward(library: Any, inputs: Inputs, varlen: bool = False, **options: Any) -> Forward:
    """The call into a library that has FlashAttention-2's functions, as ours does.

    With `varlen`, a cache is read by flash_attn_varlen_func.
    """
    workload, q, k, v = inputs.workload, inputs.q, inputs.k, inputs.v
    options |= inputs.descale_keywords | {"causal": workload.causal}
    if workload.has_window:
        options.setdefault("window_size", workload.window)
    if workload.deterministic:
        options["deterministic"] = True
    if inputs.paged_cache:
        k, v, options["block_table"] = inputs.paged_cache
    if workload.decode and not varlen:
        return _with_kvcache(library, inputs, k, v, options)
    if workload.lengths is None:
        return partial(library.flash_attn_func, q, k, v, **options)
    options |= {"cu_seqlens_q": inputs.table(inputs.query_offsets), "max_seqlen_q": workload.seq_q}
    options |= {"cu_seqlens_k": inputs.table(inputs.key_offsets), "max_seqlen_k": workload.seq_k}
    return partial(library.flash_attn_varlen_func, q, k, v, **options)


def _with_kvcache(
    library: Any, inputs: Inputs, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Forward:
    workload, q = inputs.workload, inputs.q
    lengths = inputs.table([keys for _, keys in workload.sequences])
    attend = partial(library.flash_attn_with_kvcache, cache_seqlens=lengths, **options)
    if workload.query_lengths is None:
        return partial(attend, q, k, v)
    if len(set(workload.query_lengths)) > 1:
        offsets = inputs.table(inputs.query_offsets)
        return partial(attend, q, k, v, cu_seqlens_q=offsets, max_seqlen_q=workload.seq_q)
    return lambda: attend(q.unflatten(0, (workload.batch, -1)), k, v).flatten(0, 1)


def _bind_kernel(kernel: Kernel, inputs: Inputs) -> Call:
    if kernel.own is not None:
        return _bind_own_function(kernel.own, inputs)
    config = kernel.config
    if config is not None and is_plain(inputs.workload) and not inputs.descales:
        q, k, v = inputs.q, inputs.k, inputs.v
        return lambda: (fa_kernels.forward(config, q, k, v, version=kernel.version),)
    forward = flash_forward(fa_kernels, inputs, kernel.route is Route.VARLEN, config=config)
    return with_autograd(forward, inputs)


def _bind_own_function(own: OwnFunction, shared: Inputs) -> Call:
    """On copies, so that a function that writes to its arguments spoils no other contender."""
    shared = shared.in_16_bits
    q, k, v = (
        x.detach().clone().requires_grad_(x.requires_grad) for x in (shared.q, shared.k, shared.v)
    )
    attend = partial(own.function, q, k, v, **own.options(shared.workload))
    shape = (*q.shape[:-1], v.shape[-1])

    def forward() -> Tensor:
        with reporting_errors():
            result = attend()
        out = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(out, Tensor) or (out.shape, out.dtype) != (shape, q.dtype):
            found = f"{tuple(out.shape)} {out.dtype}" if isinstance(out, Tensor) else repr(out)[:80]
            raise OwnFunctionError(f"it must return a tensor {shape} {q.dtype}, not {found}")
        if q.requires_grad and not out.requires_grad:
            raise OwnFunctionError("its result has no gradient: wrap it in an autograd.Function")
        return out

    return with_autograd(forward, replace(shared, q=q, k=k, v=v))
