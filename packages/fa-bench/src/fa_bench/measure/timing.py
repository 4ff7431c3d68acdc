"""Checks the contenders, then races them in shuffled rounds."""

import random
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from fa_bench.measure import device
from fa_bench.measure.accuracy import Checker, poison, problem_with
from fa_bench.measure.building import Builds, build_accepted, config_name
from fa_bench.measure.contenders import Call, Contender, our_contender
from fa_bench.measure.device import Gpu, Replay
from fa_bench.measure.eager import Side, take_turn
from fa_bench.measure.environment import describe_environment
from fa_bench.measure.inputs import Inputs, random_inputs
from fa_bench.measure.kernels import select_kernels
from fa_bench.measure.own_function import OwnFunction, OwnFunctionError
from fa_bench.measure.references import references_for
from fa_bench.measure.results import (
    GPU_REGIMES,
    REFERENCE_NAMES,
    Measurement,
    Refusal,
    Regime,
    Results,
    Role,
    Sample,
    find_named,
)
from fa_configs.config import KernelConfig
from fa_configs.steps import resolve_versions
from fa_configs.workload import Workload
from fa_profile.command import CommandError, warn

HOST_TIME_CALLS = 31

Lineups = dict[Workload, list[Contender]]


@dataclass(frozen=True)
class Settings:
    warmups: int = 1  # rounds that are not kept
    repeats: int = 7
    regimes: Sequence[Regime] = (Regime.RESTED,)
    references: Collection[str] | None = None  # keys; None is those installed
    baseline: str | None = None  # a contender's name, or part of it
    host_time: bool = False

    def __post_init__(self) -> None:
        if unknown := set(self.references or ()) - {*REFERENCE_NAMES, "none"}:
            known = ", ".join(REFERENCE_NAMES)
            raise ValueError(f"references takes a list of {known}, not {min(unknown)!r}")
        if not self.regimes or set(self.regimes) - set(GPU_REGIMES):
            raise ValueError(f"regimes takes Regime.RESTED and SUSTAINED, not {self.regimes}")


@dataclass(frozen=True)
class Captured:
    """A contender that passed its check."""

    contender: Contender
    call: Call  # kept because it owns tensors that the graph reads
    replay: Replay
    error: float
    host_us: float | None = None


class WrongResult(Exception):
    pass


def benchmark(
    workloads: Sequence[Workload],
    configs: Sequence[KernelConfig | Callable[..., Any]] = (),
    settings: Settings | None = None,
    *,
    version: str | None = None,
) -> Results:
    """What `fa-bench time` measures. By default the library's own choice runs.

    `configs` may hold functions with the first arguments of `flash_attn_func`, and `version`
    names steps as `--version` does.
    """
    functions = [OwnFunction.of(each) for each in configs if not isinstance(each, KernelConfig)]
    if not all(callable(each.given) for each in functions):
        raise TypeError(f"configs takes kernel configs and functions, not all of {configs}")
    if len({each.name for each in functions} - {"default"}) < len(functions):
        raise ValueError('each function needs a __name__ of its own, and "default" is ours')
    ours = [each for each in configs if isinstance(each, KernelConfig)]
    steps = [] if version is None else resolve_versions(version)
    with device.open_gpu() as gpu:
        check_fits(workloads, gpu)
        results = Results(describe_environment(gpu))
        selection = select_kernels(workloads, gpu.target.arch, ours, steps, functions)
        builds, results.refusals = build_accepted(selection, gpu.target)
        time_kernels(gpu, builds, settings or Settings(), results)
    results.complete = True
    return results


def time_kernels(gpu: Gpu, builds: Builds, settings: Settings, results: Results) -> None:
    """Adds to `results` as it goes, so that an interrupt leaves what was measured."""
    left_out: dict[str, list[Workload]] = {}
    lineups = lineups_of(builds, settings.references)
    check_baseline(lineups, settings.baseline)
    try:
        for workload, lineup in tqdm(lineups.items(), "timing", leave=False, disable=None):
            for reason in time_workload(gpu, workload, lineup, settings, results):
                left_out.setdefault(reason, []).append(workload)
    finally:
        for reason, workloads in left_out.items():
            others = f" and {len(workloads) - 1} more" if len(workloads) > 1 else ""
            warn(f"{reason} ({workloads[0]}{others})")


def check_fits(workloads: Iterable[Workload], gpu: Gpu) -> None:
    for workload in workloads:
        if (needed := replace(workload, window=(-1, -1)).bytes_moved) > gpu.memory_bytes:
            raise CommandError(
                f"the workload {workload} needs at least {needed / 2**30:.0f} GiB, "
                f"and {gpu.target.name} has {gpu.memory_bytes / 2**30:.0f} GiB"
            )


def lineups_of(builds: Builds, references: Collection[str] | None) -> Lineups:
    return {
        workload: references_for(workload, references)
        + [our_contender(kernel, config_name(build)) for kernel, build in built.items()]
        for workload, built in builds.items()
        if built
    }


def check_baseline(lineups: Lineups, text: str | None) -> None:
    everyone = [contender for lineup in lineups.values() for contender in lineup]
    if text and not find_named(everyone, text):
        known = "; ".join(dict.fromkeys(contender.name for contender in everyone))
        raise CommandError(f"--baseline {text!r} is in none of these names: {known[:1000]}")


def capture_checked(gpu: Gpu, contender: Contender, inputs: Inputs, checker: Checker) -> Captured:
    """Captures the contender, and checks the very graph that will be timed."""
    with contender.context():
        call = contender.bind(inputs)
        call()  # loads or compiles whatever it needs, which a capture does not allow
        gpu.synchronize()
        replay, outputs = gpu.capture(call)
    poison(outputs)
    replay()
    accuracy = checker.check(outputs)
    if problem := problem_with(accuracy):
        raise WrongResult(problem)
    return Captured(contender, call, replay, accuracy.error)


def race(
    gpu: Gpu,
    captured: Sequence[Captured],
    workload: Workload,
    settings: Settings,
    measurements: list[Measurement],
    announce: Callable[[str], None] = lambda name: None,
) -> None:
    """Appends a measurement per contender, control and regime; on an interrupt, of whole rounds.

    `announce` hears each contender's name before it runs.
    """
    if not captured:
        return

    def sample(entry: Captured, regime: Regime) -> Sample:
        announce(entry.contender.name)
        return gpu.sample(entry.replay, regime)

    baseline = find_named([each.contender for each in captured], settings.baseline)
    twice = next((each for each in captured if each.contender is baseline), captured[0])
    lineup = [*captured, replace(twice, contender=replace(twice.contender, role=Role.CONTROL))]
    for regime in settings.regimes:
        rounds: list[dict[int, Sample]] = []
        try:
            count = settings.warmups + settings.repeats
            for _ in tqdm(range(count), regime.value, leave=False, disable=None, delay=2):
                order = random.sample(range(len(lineup)), len(lineup))
                rounds.append({place: sample(lineup[place], regime) for place in order})
        finally:
            for place, entry in enumerate(lineup):
                if samples := tuple(each[place] for each in rounds[settings.warmups :]):
                    who = entry.contender
                    details = (who.config, entry.error, entry.host_us)
                    measurements.append(
                        Measurement(who.name, who.role, workload, regime, samples, *details)
                    )


def time_workload(
    gpu: Gpu,
    workload: Workload,
    lineup: Sequence[Contender],
    settings: Settings,
    results: Results,
    checker_for: Callable[[Inputs], Checker] = Checker,
) -> list[str]:
    """Returns a reason for each reference that was left out."""
    inputs = random_inputs(workload, gpu.device)
    checker = checker_for(inputs)
    captured, left_out = [], []
    for contender in lineup:
        try:
            with without_warnings():
                captured.append(capture_checked(gpu, contender, inputs, checker))
        except Exception as error:  # another library may raise anything
            cause = cause_of(error)
            if contender.role is Role.REFERENCE and _is_alive(gpu):
                left_out.append(f"{contender.name} is left out: {cause}")
                results.refusals.append(Refusal(contender.name, workload, cause))
            elif isinstance(error, WrongResult):
                results.failures.append(f"{contender.name} is wrong on {workload}: {cause}")
            else:
                raise CommandError(f"{contender.name} failed on {workload}: {cause}") from error
    if settings.baseline and not find_named([e.contender for e in captured], settings.baseline):
        left_out.append(f"--baseline {settings.baseline} did not run, so another row stands in")
    if settings.host_time:
        captured = [replace(each, host_us=_host_us(gpu, each)) for each in captured]
    race(gpu, captured, workload, settings, results.measurements)
    return left_out


def _host_us(gpu: Gpu, entry: Captured) -> float:
    who = entry.contender
    side = Side(who.name, who.role, who.context, lambda: entry.call)
    return 1000 * take_turn(gpu, side, HOST_TIME_CALLS).ms


def _is_alive(gpu: Gpu) -> bool:
    """After a fault in a kernel every CUDA call of the process fails."""
    try:
        gpu.synchronize()
    except RuntimeError:
        return False
    return True


@contextmanager
def without_warnings() -> Iterator[None]:
    """SDPA warns of every back end that it did not use."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def cause_of(error: Exception) -> str:
    """The first line; but all of a user's own error, since a compiler's cause may come last."""
    if isinstance(error, OwnFunctionError):
        return str(error)
    return str(error).strip().partition("\n")[0] or type(error).__name__
