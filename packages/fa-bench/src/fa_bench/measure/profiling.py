"""Profiles kernels and references in one ncu run, and joins the counters with what was launched."""

import pickle
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fa_bench.measure.building import Build, Builds
from fa_bench.measure.device import MARKER_KERNEL
from fa_bench.measure.launching import Launched
from fa_configs.workload import Workload
from fa_profile.command import warn
from fa_profile.launches import NcuLaunch, average
from fa_profile.ncu_driver import NcuError, profile_command
from fa_profile.ptxas import PtxasRecord


@dataclass(frozen=True)
class Profile:
    """One contender on one workload, averaged over the runs."""

    name: str
    workload: Workload
    launch: NcuLaunch  # the counters of the call's longest kernel, with the time of all its kernels
    build: Build | None  # None for a reference, or a user's function

    @property
    def record(self) -> PtxasRecord | None:
        """Of the kernel that the counters are of, if that is the build's."""
        record = self.build and self.build.record
        return record if record and record.name == self.launch.kernel_name else None


def profile_kernels(
    builds: Builds,
    references: Collection[str] | None = None,
    runs: int = 1,
    lock_clocks: bool = False,
    report: Path | None = None,
) -> list[Profile]:
    """In launch order. `report` also saves an .ncu-rep."""
    selection = {workload: list(built) for workload, built in builds.items()}
    with tempfile.TemporaryDirectory(prefix="fa-bench-") as folder:
        job = Path(folder, "job.pickle")
        job.write_bytes(pickle.dumps((selection, references, runs, True)))
        profile = profile_command(
            [sys.executable, "-m", "fa_bench.measure.launching", str(job)],
            profiler_api=True,
            clock_control="base" if lock_clocks else "none",
            report=report,
        )
        launched: Launched = pickle.loads(job.read_bytes())
    for message in profile.warnings:
        warn(message)
    return attribute(profile.launches, launched, builds)


def attribute(launches: Sequence[NcuLaunch], launched: Launched, builds: Builds) -> list[Profile]:
    """Cuts the launches into calls at the markers. Names could not: references share them."""
    calls: list[list[NcuLaunch]] = [[]]
    for launch in launches:
        if MARKER_KERNEL in launch.kernel_name:
            calls.append([])
        else:
            calls[-1].append(launch)
    if calls.pop() or len(calls) != len(launched) or not all(calls):
        raise NcuError(
            f"ncu's {len(launches)} launches do not match the {len(launched)} calls made"
        )

    runs: dict[tuple[Workload, str], list[NcuLaunch]] = {}
    for key, call in zip(launched, calls, strict=True):
        runs.setdefault(key, []).append(_as_one(call))
    named = {(w, kernel.name): b for w, built in builds.items() for kernel, b in built.items()}
    return [Profile(name, w, average(runs[w, name]), named.get((w, name))) for w, name in runs]


def _as_one(call: Sequence[NcuLaunch]) -> NcuLaunch:
    totals: dict[str, Any] = {}
    for field in ("duration_ns", "cycles"):
        values = [getattr(launch, field) for launch in call]
        totals[field] = None if None in values else sum(values)
    return replace(max(call, key=lambda each: each.duration_ns or 0), **totals)
