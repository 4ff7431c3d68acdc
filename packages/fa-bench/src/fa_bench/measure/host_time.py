"""How long an eager call takes to return, beside PyTorch's SDPA on FlashAttention-2."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fa_kernels
from fa_bench.measure.accuracy import Checker, problem_with
from fa_bench.measure.building import build_all
from fa_bench.measure.device import Gpu
from fa_bench.measure.eager import WARMUP_ROUNDS, Side, race_eagerly
from fa_bench.measure.inputs import Inputs, random_inputs
from fa_bench.measure.kernels import Kernel
from fa_bench.measure.results import REFERENCE_NAMES, Results, Role
from fa_configs.workload import Workload

CALLS_IN_A_TURN = 20  # a few launches each; a CUDA stream queues about a thousand

_Call = Callable[[], Any]
_unseen_lengths = itertools.count(129)  # one for the process, as the library's caches are


def time_host(gpu: Gpu, workloads: Sequence[Workload], rounds: int, results: Results) -> None:
    """Adds a race for each of `suites.HOST_CALLS`."""
    steps = [_decoding(each, 1024) for each in workloads if "append" in str(each.name)]
    build_all({each: [Kernel()] for each in (*workloads, *steps)}, gpu.target)
    for workload in workloads:
        name, inputs = str(workload.name), random_inputs(workload, gpu.device)
        context = partial(_context, gpu.device, autocast="autocast" in name)
        theirs = _calls(scaled_dot_product_attention, inputs)
        if "append" in name:
            ours, problem = _appending(gpu, workload, rounds, new_int=name == "append_new_int")
        else:
            ours = _calls(fa_kernels.scaled_dot_product_attention, inputs)
            with context():
                problem = _check_sdpa(inputs)
        if problem:
            results.failures.append(f"default is wrong on {workload}: {problem}")
            continue
        sides = [
            Side(REFERENCE_NAMES["v2"], Role.REFERENCE, context, theirs),
            Side("default", Role.KERNEL, context, ours),
        ]
        results.measurements += race_eagerly(gpu, workload, sides, rounds, CALLS_IN_A_TURN)


def _context(device: torch.device, autocast: bool) -> AbstractContextManager[Any]:
    stack = ExitStack()
    stack.enter_context(sdpa_kernel(SDPBackend.FLASH_ATTENTION))
    stack.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=autocast))
    return stack


def _sdpa_call(attend: Callable[..., Tensor], inputs: Inputs) -> _Call:
    """On contiguous (batch, heads, seq, d) tensors, made here so that no view is timed."""
    q, k, v = (x.detach().transpose(1, 2).contiguous() for x in (inputs.q, inputs.k, inputs.v))
    if inputs.d_out is None:
        return partial(attend, q, k, v)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    d_out = inputs.d_out.transpose(1, 2).contiguous()
    return lambda: torch.autograd.grad(attend(q, k, v), leaves, d_out)


def _calls(attend: Callable[..., Tensor], inputs: Inputs) -> Callable[[], _Call]:
    """With a new length the strides of K and V are new too, as in a cache that is concatenated."""

    def with_new_length() -> _Call:
        workload = replace(inputs.workload, seq_k=next(_unseen_lengths))
        return _sdpa_call(attend, random_inputs(workload, inputs.q.device))

    same = _sdpa_call(attend, inputs)
    return with_new_length if inputs.workload.name == "new_length" else lambda: same


def _decoding(workload: Workload, capacity: int) -> Workload:
    return replace(workload, seq_q=1, seq_k=capacity, decode=True)


def _appending(
    gpu: Gpu, workload: Workload, rounds: int, new_int: bool
) -> tuple[Callable[[], _Call], str | None]:
    """One token, appended to a cache; and what is wrong with the result, if anything."""
    capacity = next(_unseen_lengths) + (WARMUP_ROUNDS + rounds) * CALLS_IN_A_TURN + 2
    cache = random_inputs(_decoding(workload, capacity), gpu.device)
    checker, new_k, new_v = Checker(cache), cache.k[:, -1:].clone(), cache.v[:, -1:].clone()
    cache.k[:, -1] = cache.v[:, -1] = 0  # for the checked call to put back

    def call_at(length: int | Tensor) -> _Call:
        tensors = (cache.q, cache.k, cache.v, new_k, new_v)
        return partial(fa_kernels.flash_attn_with_kvcache, *tensors, cache_seqlens=length)

    last = call_at(capacity - 1 if new_int else cache.table([capacity - 1]))
    problem = problem_with(checker.check([last()]))
    return (lambda: call_at(next(_unseen_lengths)) if new_int else last), problem


def _check_sdpa(inputs: Inputs) -> str | None:
    found = _sdpa_call(fa_kernels.scaled_dot_product_attention, inputs)()
    tensors = [found] if isinstance(found, Tensor) else found
    with torch.autocast(inputs.q.device.type, enabled=False):
        return problem_with(Checker(inputs).check([each.transpose(1, 2) for each in tensors]))
