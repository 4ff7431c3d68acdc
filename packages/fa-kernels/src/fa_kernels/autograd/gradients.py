"""The autograd rule of attention, shared by the operator and by plain eager calls."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_kernels.autograd.derivatives import NO_CACHE_GRADIENTS
from fa_kernels.planning.backward import BackwardPlanner
from fa_kernels.planning.dispatch import plan_for, run
from fa_kernels.planning.shapes import Tensors
from fa_kernels.problem.call import reads_cache
from fa_kernels.problem.options import Options
from fa_kernels.runtime.torch_internals import is_batched_gradient

# Gives the gradients, each by the name of its tensor.
BackwardPass = Callable[[Tensors, Options], Tensors]


def run_backward(tensors: Tensors, options: Options, into: Tensors | None = None) -> Tensors:
    """`into` has tensors for some of the gradients, which the kernels must be able to address."""
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    plan = plan_for(BackwardPlanner, tensors, options)
    outputs = plan.outputs
    if into:
        given = {f"d_{name}": x.zero_() if plan.zero_outputs else x for name, x in into.items()}
        rest = {name: output for name, output in outputs.items() if name not in given}
        plan, tensors = dataclasses.replace(plan, outputs=rest), tensors | given
    results = run(plan, tensors, options)
    return {name.removeprefix("d_"): results[name] for name in outputs}


def save(ctx: Any, tensors: Tensors, options: Options, out: Tensor, lse: Tensor) -> None:
    ctx.save_for_backward(*tensors.values(), out, lse)
    ctx.call = (*tensors, "o", "lse"), options
    ctx.set_materialize_grads(False)  # most callers never use the log-sum-exp


def differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, backward_pass: BackwardPass
) -> Tensors:
    names, options = ctx.call
    tensors = dict(zip(names, ctx.saved_tensors, strict=True))
    if reads_cache(tensors, options):
        raise NotImplementedError(NO_CACHE_GRADIENTS)
    tensors["d_o"] = d_out = torch.zeros_like(tensors["o"]) if d_out is None else d_out
    if d_lse is not None:
        tensors["d_lse"] = d_lse
    if is_batched_gradient(d_out) or (d_lse is not None and is_batched_gradient(d_lse)):
        raise NotImplementedError(
            "fa_kernels does not support batched gradients (is_grads_batched=True, "
            "vectorize=True): use torch.vmap over the backward pass, or torch.func.jacrev"
        )
    return backward_pass(tensors, options)
