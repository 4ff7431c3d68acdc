"""The figures that goals are set on, read from the results of named experiments."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from fa_bench.measure.results import REFERENCE_NAMES, Measurement, Race, Regime, Results
from fa_bench.measure.suites import limit_ms
from fa_bench.report.recorded import RECORDED_V3, V3_TIME_OVER_CUDNN, with_recorded_v3
from fa_bench.report.summary import case_of, mean_throughput, throughput
from fa_configs.workload import Workload

Runs = Mapping[str, Results]  # by experiment

CUDNN, FA2 = REFERENCE_NAMES["cudnn"], REFERENCE_NAMES["v2"]
BEST_PEER = (CUDNN, FA2, RECORDED_V3)


class NotMeasured(Exception):
    """A figure lacks one of its races or contenders. The rest would not be the same figure."""


@dataclass(frozen=True)
class Speedup:
    """Our speed over a rival's, in one race for each workload. Each side is its fastest member."""

    experiment: str
    workloads: Sequence[Workload]
    rivals: Collection[str] = (CUDNN,)
    ours: Collection[str] = ("default",)
    regime: Regime = Regime.RESTED

    @property
    def case(self) -> str:
        first = self.workloads[0]
        if first.name and len(self.workloads) > 1:
            first = replace(first, name="all")
        return case_of(first, self.regime)

    def mean(self, runs: Runs) -> float:
        """The ratio of the two harmonic means."""
        ours, theirs = zip(*self._pairs(runs), strict=True)
        return mean_throughput(ours) / mean_throughput(theirs)

    def geometric_mean(self, runs: Runs) -> float:
        return statistics.geometric_mean(self._ratios(runs))

    def worst(self, runs: Runs) -> float:
        return min(self._ratios(runs))

    def time_ratio(self, runs: Runs) -> float:
        """Our time over the rival's, where that is largest."""
        return 1 / self.worst(runs)

    def added_us(self, runs: Runs) -> float:
        """Our time less the rival's, where that is largest."""
        return 1000 * max(ours.median_ms - theirs.median_ms for ours, theirs in self._pairs(runs))

    def gap(self, runs: Runs) -> float:
        """The longer time over the shorter, where that is largest."""
        return max(max(ratio, 1 / ratio) for ratio in self._ratios(runs))

    def share_of_limit(self, runs: Runs) -> float:
        """A server step's limit over the time of the slowest of `ours`."""
        return min(limit_ms(each.workload) / each.median_ms for each in self._ours(runs))

    def cache_tb_per_s(self, runs: Runs) -> float:
        """The slowest rate at which we read K, which in a latent cache is all there is."""
        return min(_key_bytes(each.workload) / each.median_ms / 1e9 for each in self._ours(runs))

    def paging_cost(self, runs: Runs) -> float:
        """Our time in pages of 1 over that in the workloads' own pages, where that is largest."""
        return max(
            self._entry(runs, replace(each.workload, page_size=1), each.name).median_ms
            / each.median_ms
            for each in self._ours(runs)
        )

    def longest_ms(self, runs: Runs) -> float:
        return max(each.median_ms for each in self._ours(runs))

    def least_tflops(self, runs: Runs) -> float:
        return min(each.tflops for each in self._ours(runs))

    def noise_pct(self, runs: Runs) -> float:
        races = [self._race(runs, workload) for workload in self.workloads]
        noises = [race.noise for race in races if race and race.noise is not None]
        if len(noises) < len(races):
            raise NotMeasured("the baseline did not run twice")
        return 100 * max(noises)

    def _ours(self, runs: Runs) -> list[Measurement]:
        return [self._entry(runs, each, name) for each in self.workloads for name in self.ours]

    def _ratios(self, runs: Runs) -> list[float]:
        return [theirs.median_ms / ours.median_ms for ours, theirs in self._pairs(runs)]

    def _pairs(self, runs: Runs) -> list[tuple[Measurement, Measurement]]:
        def fastest(workload: Workload, names: Collection[str]) -> Measurement:
            known = [n for n in names if n != RECORDED_V3 or workload in V3_TIME_OVER_CUDNN]
            return max((self._entry(runs, workload, name) for name in known), key=throughput)

        return [(fastest(each, self.ours), fastest(each, self.rivals)) for each in self.workloads]

    def _race(self, runs: Runs, workload: Workload) -> Race | None:
        if self.experiment not in runs:
            raise NotMeasured(f"the experiment {self.experiment} has no results")
        races = (r for r in runs[self.experiment].races() if r.baseline.regime is self.regime)
        return next((with_recorded_v3(race) for race in races if race.workload == workload), None)

    def _entry(self, runs: Runs, workload: Workload, name: str) -> Measurement:
        if (race := self._race(runs, workload)) and (entry := race.entry(name)):
            return entry
        name = CUDNN if name == RECORDED_V3 else name
        for each in runs[self.experiment].refusals:
            if (each.name, each.workload) == (name, workload):
                raise NotMeasured(f"{name} is refused: {each.reason}")
        raise NotMeasured(f"{name} was not timed on {workload}")


def _key_bytes(w: Workload) -> int:
    return w.batch * w.seq_k * w.kv_heads * w.d_head * w.dtype.size_bytes
