"""Harmonic means over a sweep of lengths, and each kernel's ratio to each reference."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from fa_bench.measure.results import Measurement, Regime, Results, Role
from fa_configs.enums import Pass
from fa_configs.workload import STANDARD_HEADS, Workload

Curve = dict[Workload, Measurement]


@dataclass(frozen=True)
class Sweep:
    """The races that differ only in length and batch."""

    title: str
    curves: dict[str, Curve]  # by contender, references first

    @cached_property
    def workloads(self) -> list[Workload]:
        return list(dict.fromkeys(each for curve in self.curves.values() for each in curve))

    @property
    def unit(self) -> str:
        return "GB/s" if self.workloads[0].decode else "TFLOP/s"

    def names(self, role: Role) -> list[str]:
        return [name for name, curve in self.curves.items() if first(curve).role is role]

    def harmonic_mean(self, name: str) -> float | None:
        """None if the contender missed a length, since that mean would not be comparable."""
        curve = self.curves[name]
        return mean_throughput(curve.values()) if len(curve) == len(self.workloads) else None

    def ratio(self, name: str, reference: str) -> float | None:
        """Of harmonic means, over the lengths that both ran."""
        ours, theirs = self.curves[name], self.curves[reference]
        shared = [workload for workload in ours if workload in theirs]
        if not shared or not (divisor := mean_throughput(theirs[workload] for workload in shared)):
            return None
        return mean_throughput(ours[workload] for workload in shared) / divisor


def sweeps(results: Results) -> list[Sweep]:
    found: dict[str, dict[str, Curve]] = {}
    for race in results.races():
        if race.workload.name is None:  # a suite is no series, and has tables of its own
            curves = found.setdefault(case_of(race.workload, race.baseline.regime), {})
            for each in race.entries:
                curves.setdefault(each.name, {})[each.workload] = each
    return [Sweep(title, curves) for title, curves in found.items()]


def first(curve: Curve) -> Measurement:
    return next(iter(curve.values()))


def throughput(measurement: Measurement) -> float:
    return measurement.gb_per_s if measurement.workload.decode else measurement.tflops


def case_of(workload: Workload, regime: Regime = Regime.RESTED) -> str:
    """All that sets a race apart but its length and batch: `bf16 d128 causal`."""
    usual_heads = workload.heads == workload.kv_heads == STANDARD_HEADS
    usual_queries = workload.is_step or workload.seq_q == (1 if workload.decode else workload.seq_k)
    shape = {
        f"{workload.dtype.name.lower()} d{workload.d_head}": True,
        f"d_value={workload.d_value}": workload.d_value is not None,
        f"heads={workload.heads}/{workload.kv_heads}": not usual_heads,
        f"queries={workload.seq_q}": not usual_queries,
        "causal": workload.causal,
        "window={},{}".format(*workload.window): workload.has_window,
        "ragged": workload.lengths is not None,
        "decode": workload.decode,
    }
    notes = {f"{workload.name} {workload.dtype.name.lower()}": True} if workload.name else shape
    notes |= {
        "fp8_cache": workload.fp8_cache,
        f"page={workload.page_size}": workload.page_size is not None,
        "backward": workload.pass_ is Pass.BACKWARD,
        "forward+backward": workload.pass_ is Pass.BOTH,
        "deterministic": workload.deterministic,
        f"logit_std={workload.logit_std:g}": workload.logit_std != 1,
        regime.value: regime is not Regime.RESTED,
    }
    return " ".join(note for note, applies in notes.items() if applies)


def mean_throughput(measurements: Iterable[Measurement]) -> float:
    return statistics.harmonic_mean([throughput(each) for each in measurements])
