"""Races eager calls by the host's clock, since a CUDA graph would hide what is to be measured."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from fa_bench.measure.device import Gpu
from fa_bench.measure.results import Measurement, Regime, Role, Sample
from fa_configs.workload import Workload

WARMUP_ROUNDS = 1


@dataclass(frozen=True)
class Side:
    name: str
    role: Role
    context: Callable[[], AbstractContextManager[Any]]
    next_call: Callable[[], Callable[[], Any]]  # makes a call's arguments, off the clock


def race_eagerly(
    gpu: Gpu, workload: Workload, sides: Sequence[Side], rounds: int, calls: int
) -> list[Measurement]:
    """The sides take turns in shuffled rounds, the first of them twice as a control.

    A sample is the median of `calls` calls. The GPU is idle before each turn, so that its queue
    never fills, which would make a launch wait.
    """
    lineup = [*sides, replace(sides[0], role=Role.CONTROL)]
    samples: dict[Side, list[Sample]] = {side: [] for side in lineup}
    for side in WARMUP_ROUNDS * [*sides]:
        take_turn(gpu, side, calls)
    for _ in range(rounds):
        for side in random.sample(lineup, len(lineup)):
            samples[side].append(take_turn(gpu, side, calls))
    return [
        Measurement(side.name, side.role, workload, Regime.EAGER, tuple(taken))
        for side, taken in samples.items()
    ]


def take_turn(gpu: Gpu, side: Side, calls: int) -> Sample:
    """The median time that a call takes to return, which it does before the GPU is done."""
    prepared = [side.next_call() for _ in range(calls)]
    times_ns = []
    with side.context():
        gpu.synchronize()
        for call in prepared:
            start = time.perf_counter_ns()
            call()
            times_ns.append(time.perf_counter_ns() - start)
    return Sample(statistics.median(times_ns) / 1e6)
