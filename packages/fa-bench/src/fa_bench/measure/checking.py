"""Verifies kernels on every head and row of a workload, on a GPU or in the emulator."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

import fa_kernels
from fa_bench.measure.accuracy import Checker, poison, problem_with
from fa_bench.measure.building import Build, Builds, compiled_builds
from fa_bench.measure.contenders import our_contender
from fa_bench.measure.device import Gpu
from fa_bench.measure.inputs import random_inputs
from fa_bench.measure.kernels import Kernel
from fa_bench.measure.own_function import OwnFunctionError
from fa_bench.measure.timing import cause_of
from fa_configs.workload import Workload
from fa_kernels.tools import KernelFault, build_for_emulator
from fa_profile.command import CommandError


@dataclass(frozen=True)
class Outcome:
    """What checking one kernel on one workload found. None is unknown."""

    error: float | None = None
    allowed_error: float | None = None
    problem: str | None = None  # None if it passed
    bank_conflicts: int | None = None  # counted by the emulator


Outcomes = dict[tuple[Workload, Kernel], Outcome]


def check_on_gpu(gpu: Gpu, builds: Builds) -> Outcomes:
    outcomes: Outcomes = {}
    for workload, built in tqdm(builds.items(), "checking", leave=False, disable=None):
        inputs = random_inputs(workload, gpu.device)
        checker = Checker(inputs, every_head=True)
        for kernel in built:
            try:
                call = our_contender(kernel).bind(inputs)
                poison(call())  # the allocator hands the next call the same memory
                outcomes[workload, kernel] = _judge(checker, call())
            except (RuntimeError, OwnFunctionError) as error:
                cause = cause_of(error)
                raise CommandError(f"{kernel.name} failed on {workload}: {cause}") from error
    return outcomes


def check_in_emulator(builds: Builds, arch: str) -> Outcomes:
    """Raises `RuntimeError` if the emulator cannot be built, as without a C++ compiler."""
    _compile_for_host(compiled_builds(builds))
    outcomes: Outcomes = {}
    total = sum(map(len, builds.values()))
    with tqdm(desc="emulating", total=total, leave=False, disable=None, unit="kernel") as progress:
        for workload, built in builds.items():
            inputs = random_inputs(workload, torch.device("cpu"))
            checker = Checker(inputs, every_head=True)
            for kernel in built:
                try:
                    contender = our_contender(kernel)
                    with fa_kernels.emulate(arch) as emulation, contender.context():
                        outcome = _judge(checker, contender.bind(inputs)())
                    outcome = replace(outcome, bank_conflicts=emulation.bank_conflicts)
                except (KernelFault, OwnFunctionError) as fault:
                    outcome = Outcome(problem=str(fault))
                outcomes[workload, kernel] = outcome
                progress.update()
    return outcomes


def _compile_for_host(builds: Iterable[Build]) -> None:
    sources = dict.fromkeys(source for build in builds for source in build.launched)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        done = pool.map(build_for_emulator, sources)
        list(tqdm(done, "compiling for the emulator", len(sources), leave=False, disable=None))


def _judge(checker: Checker, results: tuple[Tensor, ...]) -> Outcome:
    accuracy = checker.check(results)
    poison(results)  # or the next kernel might inherit a right answer with the memory
    return Outcome(accuracy.error, accuracy.allowed_error, problem_with(accuracy))
