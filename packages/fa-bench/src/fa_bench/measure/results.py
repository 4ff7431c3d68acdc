"""What a benchmark measured."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Protocol, TypeVar

from fa_configs.workload import Workload

# By `--references` key, in table order: what charts call each.
REFERENCE_TITLES = {
    "v2": "FlashAttention-2 (PyTorch)",
    "v2_package": "FlashAttention-2 (flash_attn)",
    "v3": "FlashAttention-3",
    "v4": "FlashAttention-4",
    "cudnn": "cuDNN",
    "efficient": "memory-efficient (PyTorch)",
    "flex": "FlexAttention",
    "contiguous": "ours, contiguous cache",
    "16_bit": "ours, in 16 bits",
    "quantizing": "ours, with quantize_fp8",
}
REFERENCE_NAMES = {key: f"REFERENCE_{key.upper()}" for key in REFERENCE_TITLES}
SDPA_NAME = "REFERENCE_SDPA"  # a whole model on "sdpa", where PyTorch picks the back end
DIRECT_NAME = "REFERENCE_DIRECT"  # our own SDPA function, against the way through activate()


class Regime(Enum):
    RESTED = "rested"  # a pause and an L2 flush before each launch
    SUSTAINED = "sustained"  # back to back, so limited by power
    EAGER = "eager"  # by the host's clock, with no graph


GPU_REGIMES = (Regime.RESTED, Regime.SUSTAINED)


class Role(Enum):
    REFERENCE = "reference"
    KERNEL = "kernel"
    CONTROL = "control"  # the baseline, entered a second time to show the noise


@dataclass(frozen=True)
class Sample:
    ms: float
    sm_clock_mhz: int | None = None
    throttle_reasons: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Measurement:
    """One contender in one race."""

    name: str
    role: Role
    workload: Workload
    regime: Regime
    samples: tuple[Sample, ...]
    config: str | None = None  # what one of our kernels ran with
    error: float | None = None  # the largest, against float64
    host_us: float | None = None

    @property
    def label(self) -> str:
        return label_of(self.name, self.config)

    @property
    def times_ms(self) -> list[float]:
        return [sample.ms for sample in self.samples]

    @cached_property
    def median_ms(self) -> float:
        return statistics.median(self.times_ms)

    @property
    def tflops(self) -> float:
        """By the papers' count: matrix products only."""
        return self.workload.matmul_flop / self.median_ms / 1e9

    @property
    def gb_per_s(self) -> float:
        return self.workload.bytes_moved / self.median_ms / 1e6

    @property
    def throttled_samples(self) -> int | None:
        known = [s.throttle_reasons for s in self.samples if s.throttle_reasons is not None]
        return sum(map(bool, known)) if known else None


@dataclass(frozen=True)
class Race:
    """The contenders that were timed together, references first and then kernels by time."""

    entries: tuple[Measurement, ...]
    control: Measurement | None

    @cached_property
    def baseline(self) -> Measurement:
        return (self.control and self.entry(self.control.name)) or self.entries[0]

    @property
    def workload(self) -> Workload:
        return self.entries[0].workload

    def entry(self, name: str) -> Measurement | None:
        return next((each for each in self.entries if each.name == name), None)

    def relative_pct(self, measurement: Measurement) -> float:
        """Its speed in percent of the baseline's."""
        return 100 * self.baseline.median_ms / measurement.median_ms

    @property
    def noise(self) -> float | None:
        """How far apart the baseline's two entries came out, as a fraction."""
        if self.control is None:
            return None
        return abs(self.control.median_ms / self.baseline.median_ms - 1)


@dataclass(frozen=True)
class Refusal:
    """Why a contender is not in a race."""

    name: str
    workload: Workload
    reason: str


@dataclass
class Results:
    environment: dict[str, object] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # our kernels that were wrong
    complete: bool = False
    refusals: list[Refusal] = field(default_factory=list)

    def races(self) -> list[Race]:
        groups: dict[tuple[Workload, Regime], list[Measurement]] = {}
        for each in self.measurements:
            groups.setdefault((each.workload, each.regime), []).append(each)
        races = []
        for group in groups.values():
            references = [each for each in group if each.role is Role.REFERENCE]
            kernels = [each for each in group if each.role is Role.KERNEL]
            control = next((each for each in group if each.role is Role.CONTROL), None)
            if entries := (*references, *sorted(kernels, key=lambda each: each.median_ms)):
                races.append(Race(entries, control))
        return races


def label_of(name: str, config: str | None) -> str:
    """A contender's name, followed by its config unless the name spells that."""
    return name if config is None or config in name else f"{name} {config}"


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=_HasName)


def find_named(items: Sequence[Named], text: str | None) -> Named | None:
    """The one that `text` names, else the first with `text` in its name, in any case."""
    wanted = (text or "").lower()
    matches = [each for each in items if wanted in each.name.lower()]
    exact = [each for each in matches if wanted == each.name.lower()]
    return next(iter(exact + matches), None)
