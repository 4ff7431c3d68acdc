"""Races calls with masks, biases and dropout."""

import multiprocessing
import os
import random
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from itertools import groupby
from multiprocessing.synchronize import Barrier, Lock
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fa_kernels
from fa_bench.measure import device, timing
from fa_bench.measure.accuracy import Checker, problem_with
from fa_bench.measure.contenders import Call, Contender, with_autograd
from fa_bench.measure.device import Gpu
from fa_bench.measure.eager import Side, race_eagerly
from fa_bench.measure.host_time import CALLS_IN_A_TURN
from fa_bench.measure.inputs import Inputs, random_inputs
from fa_bench.measure.mask_suite import BUILT_IN, MOD_CALLS, PEERS
from fa_bench.measure.masked_calls import Variant, causal, variant_of
from fa_bench.measure.references import references_for
from fa_bench.measure.results import Measurement, Regime, Results, Role, Sample
from fa_configs.config import KernelConfig
from fa_configs.workload import Workload
from fa_kernels.reference import Accuracy

MAX_BIAS = 0.05  # of a result under dropout, along the result without
WORKER_BYTES = 5 << 30  # of GPU memory, most of it for the check

# In a worker, shared with the others.
_all_compiled: Barrier
_turn: Lock


class DropoutChecker(Checker):
    """Each library draws its own decisions, so a result can only be held to their statistics.

    It must be the exact result plus noise, with about p / (1 - p) of that one's energy. Rows
    count about equally, or under a causal mask the first few would decide, on a few draws.
    """

    def __init__(self, inputs: Inputs, probability: float) -> None:
        super().__init__(inputs)
        self._noise = probability / (1 - probability)

    def _judge(self, result: Tensor, exact: Tensor, plain: Tensor, factor: int) -> Accuracy:
        result, exact = (x.double().view(-1, self._inputs.workload.d_head) for x in (result, exact))
        sizes = exact.norm(dim=1, keepdim=True)
        sizes = sizes + sizes.median()  # some rows are 0
        noise, exact = ((result - exact) / sizes).flatten(), (exact / sizes).flatten()
        energy = exact.square().sum()
        is_noisy = 0.5 < noise.square().sum() / energy / self._noise < 2
        bias = abs((noise @ exact / energy).item())
        return Accuracy(bias if is_noisy else 1.0, 0.0, MAX_BIAS)


def time_masks(
    gpu: Gpu,
    workloads: Sequence[Workload],
    configs: Sequence[KernelConfig],
    settings: timing.Settings,
    results: Results,
) -> None:
    """Every case compiles kernels of its own, FlexAttention's for many seconds. So each gets a
    process, and once all have compiled, they take turns on the GPU."""
    cases = [list(passes) for _, passes in groupby(workloads, lambda each: each.name)]
    if (workers := min(worker_count(gpu), len(cases))) <= 1:
        for workload in workloads:
            torch.compiler.reset()  # every mod compiles anew, and Dynamo limits recompilations
            _race(gpu, *_prepare(gpu, workload, configs, settings), settings, results)
        return
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(cases), workers):
        group = cases[first : first + workers]
        shared = context.Barrier(len(group)), context.Lock()
        others = set(multiprocessing.active_children())
        with ProcessPoolExecutor(len(group), context, _join, shared) as pool:
            jobs = [pool.submit(_work, device.open_gpu, configs, settings, each) for each in group]
            try:
                for job in jobs:
                    job.result()
            except BaseException:  # an interrupt too, which must not wait for the other cases
                for worker in set(multiprocessing.active_children()) - others:
                    worker.terminate()
                raise
            finally:
                for theirs in (job.result() for job in jobs if job.done() and not job.exception()):
                    results.measurements += theirs.measurements
                    results.refusals += theirs.refusals
                    results.failures += theirs.failures


def worker_count(gpu: Gpu) -> int:
    return min(len(os.sched_getaffinity(0)), gpu.memory_bytes // WORKER_BYTES)


def _join(all_compiled: Barrier, turn: Lock) -> None:
    global _all_compiled, _turn
    _all_compiled, _turn = all_compiled, turn
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each starts a pool of its own


def _work(
    open_gpu: Callable[[], AbstractContextManager[Gpu]],
    configs: Sequence[KernelConfig],
    settings: timing.Settings,
    workloads: Sequence[Workload],
) -> Results:
    results = Results()
    with ExitStack() as stack:
        try:
            gpu = stack.enter_context(open_gpu())
            prepared = [_prepare(gpu, each, configs, settings) for each in workloads]
            for variant, lineup in prepared:
                _compile(gpu, variant.workload, lineup)
        finally:
            _all_compiled.wait()
        with _turn:
            for variant, lineup in prepared:
                _race(gpu, variant, lineup, settings, results)
    return results


def _prepare(
    gpu: Gpu, workload: Workload, configs: Sequence[KernelConfig], settings: timing.Settings
) -> tuple[Variant, list[Contender]]:
    variant = variant_of(workload, gpu.device)
    return variant, _peers(variant, settings.references) + _ours(variant, configs)


def _compile(gpu: Gpu, workload: Workload, lineup: Sequence[Contender]) -> None:
    """The race meets any error again, and reports it."""
    inputs = random_inputs(workload, gpu.device)
    for contender in lineup:
        with suppress(Exception), timing.without_warnings(), contender.context():
            contender.bind(inputs)()
            gpu.synchronize()


def _race(
    gpu: Gpu,
    variant: Variant,
    lineup: Sequence[Contender],
    settings: timing.Settings,
    results: Results,
) -> None:
    checker: Any = partial(Checker, modify=variant.modify)
    if variant.dropout_p:
        checker = partial(DropoutChecker, probability=variant.dropout_p)
    timing.time_workload(gpu, variant.workload, lineup, settings, results, checker)


def _peers(variant: Variant, keys: Collection[str] | None) -> list[Contender]:
    def bind(inputs: Inputs) -> Call:
        if not (variant.mask_mod or variant.score_mod):
            return variant.bind(scaled_dot_product_attention, inputs)
        return variant.bind(torch.compile(flex_attention, fullgraph=True, dynamic=False), inputs)

    wanted = [key for key in PEERS[str(variant.workload.name)] if keys is None or key in keys]
    peers = references_for(variant.workload, wanted)
    return [Contender(peer.name, peer.role, bind, peer.context) for peer in peers]


def _ours(variant: Variant, configs: Sequence[KernelConfig]) -> list[Contender]:
    if not (variant.mask_mod or variant.score_mod):
        sdpa = fa_kernels.scaled_dot_product_attention
        return [Contender("default", Role.KERNEL, partial(variant.bind, sdpa))]

    def with_config(name: str, config: KernelConfig | None) -> Contender:
        attend = partial(fa_kernels.flex_attention, kernel_options={"config": config})
        return Contender(name, Role.KERNEL, partial(variant.bind, attend))

    def built_in(inputs: Inputs) -> Call:
        qkv = inputs.q, inputs.k, inputs.v
        return with_autograd(partial(fa_kernels.flash_attn_func, *qkv, causal=True), inputs)

    ours = [with_config("default", None), *(with_config(str(each), each) for each in configs)]
    return ours + [Contender(BUILT_IN, Role.KERNEL, built_in)] * (variant.workload.name == "causal")


def time_mod_calls(gpu: Gpu, rounds: int, results: Results) -> None:
    """A random constant makes it a function that no cache has seen."""
    new, known = MOD_CALLS.values()
    cap = random.uniform(20, 40)
    variant = Variant(new, gpu.device, causal, lambda s, b, h, i, j: cap * torch.tanh(s / cap))
    inputs = random_inputs(new, gpu.device)
    q, k, v = (x.transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    call = partial(fa_kernels.flex_attention, q, k, v, variant.score_mod, variant.block_mask)
    start = time.perf_counter()
    out = call()
    first = Sample(1000 * (time.perf_counter() - start))
    if problem := problem_with(Checker(inputs, modify=variant.modify).check([out.transpose(1, 2)])):
        results.failures.append(f"default is wrong on {new}: {problem}")
        return
    results.measurements.append(Measurement("default", Role.KERNEL, new, Regime.EAGER, (first,)))
    side = Side("default", Role.KERNEL, nullcontext, lambda: call)
    results.measurements += race_eagerly(gpu, known, [side], rounds, CALLS_IN_A_TURN)
