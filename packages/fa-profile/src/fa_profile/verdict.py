"""Names what most likely limits a kernel, from its counters and its ptxas record."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial

from fa_profile.launches import NcuLaunch
from fa_profile.ptxas import PtxasRecord

BUSY_PCT = 60  # of a unit's peak; below it, Nsight Compute's own rules suspect latency too
TENSOR_LEAD_PCT = 45  # enough for the tensor pipe when no unit is busy
CONFLICT_PCT = 30  # of wavefronts; arbitration adds a few to the counter even with no conflict
SHARED_PIPE_PCT = 30  # conflicts in a pipe that is mostly idle cost little
LOCAL_PCT = 5  # of instructions
LOW_OCCUPANCY_PCT = 30


class Limit(Enum):
    TENSOR_PIPE = "tensor pipe"
    BANK_CONFLICTS = "bank conflicts"
    SPILLS = "spills"
    MEMORY = "memory"
    COMPUTE = "compute"
    OCCUPANCY = "occupancy"
    LATENCY = "latency"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Verdict:
    limit: Limit
    evidence: str


def diagnose(launch: NcuLaunch, ptxas_record: PtxasRecord | None = None) -> Verdict:
    """The first rule that holds. Causes come before symptoms: conflicts also keep memory busy."""
    for rule in _RULES:
        if verdict := rule(launch, ptxas_record):
            return verdict
    return Verdict(Limit.UNKNOWN, "needs SM and memory throughput, and occupancy")


def _tensor_pipe(least_pct: int, launch: NcuLaunch, _: PtxasRecord | None) -> Verdict | None:
    tensor, dram = launch.tensor_pipe_pct, launch.dram_throughput_pct
    if tensor is None or tensor < least_pct or _at_least(dram, tensor):
        return None
    evidence = _percents(("tensor pipe", tensor), ("DRAM", dram))
    return Verdict(Limit.TENSOR_PIPE, evidence + "; no unit is saturated" * (tensor < BUSY_PCT))


def _bank_conflicts(launch: NcuLaunch, _: PtxasRecord | None) -> Verdict | None:
    conflicts, pipe = launch.bank_conflict_pct, launch.shared_pipe_pct
    if not _at_least(conflicts, CONFLICT_PCT) or (pipe is not None and pipe < SHARED_PIPE_PCT):
        return None
    if pipe is not None and _at_least(launch.dram_throughput_pct, pipe):
        return None
    evidence = _percents(
        ("conflicts per shared wavefront", conflicts),
        ("shared pipe", pipe),
        ("tensor pipe", launch.tensor_pipe_pct),
    )
    return Verdict(Limit.BANK_CONFLICTS, evidence)


def _spills(launch: NcuLaunch, record: PtxasRecord | None) -> Verdict | None:
    """Counters decide where there are any, since a spill outside the main loop is harmless."""
    evidence = []
    if launch.local_requests is not None and launch.instructions:
        share = 100 * launch.local_requests / launch.instructions
        if share < LOCAL_PCT:
            return None
        evidence.append(f"local loads and stores are {share:.0f}% of instructions")
    elif _at_least(launch.sm_throughput_pct, BUSY_PCT):
        return None
    if record is not None and (record.spill_stores or record.spill_loads):
        evidence.append(f"ptxas spills {record.spill_stores} B, reloads {record.spill_loads} B")
    elif record is not None and record.stack_frame and evidence:
        evidence.append(f"{record.stack_frame} B stack frame")
    return Verdict(Limit.SPILLS, ", ".join(evidence)) if evidence else None


def _busy_unit(launch: NcuLaunch, _: PtxasRecord | None) -> Verdict | None:
    memory, sm = _memory_pct(launch), launch.sm_throughput_pct
    if memory is not None and memory >= BUSY_PCT and (sm is None or memory >= sm):
        hit_rate = ("L2 hits", launch.l2_hit_rate_pct)
        dram = ("DRAM", launch.dram_throughput_pct)
        caches = ("busiest of DRAM and caches", launch.memory_throughput_pct)
        return Verdict(Limit.MEMORY, _percents(dram, caches, hit_rate, ("SM", sm)))
    if _at_least(sm, BUSY_PCT):
        tensor = ("tensor pipe", launch.tensor_pipe_pct)
        return Verdict(Limit.COMPUTE, _percents(("SM", sm), tensor, ("memory", memory)))
    return None


def _idle(launch: NcuLaunch, _: PtxasRecord | None) -> Verdict | None:
    """No unit is busy: there are too few warps to hide their waits, or the waits are long."""
    memory, sm = _memory_pct(launch), launch.sm_throughput_pct
    occupancy, waves = launch.achieved_occupancy_pct, launch.waves_per_sm
    if memory is None or sm is None or occupancy is None:
        return None
    evidence = _percents(("occupancy", occupancy), ("SM", sm), ("memory", memory))
    if launch.tensor_pipe_pct is None and sm >= TENSOR_LEAD_PCT:
        return Verdict(Limit.UNKNOWN, f"{evidence}; needs the tensor pipe's counter")
    if waves is not None and waves < 1:
        return Verdict(Limit.OCCUPANCY, f"the grid is {waves:.2f} of a wave, {evidence}")
    return Verdict(Limit.OCCUPANCY if occupancy < LOW_OCCUPANCY_PCT else Limit.LATENCY, evidence)


_RULES: tuple[Callable[[NcuLaunch, PtxasRecord | None], Verdict | None], ...] = (
    partial(_tensor_pipe, BUSY_PCT),
    _bank_conflicts,
    _spills,
    _busy_unit,
    partial(_tensor_pipe, TENSOR_LEAD_PCT),
    _idle,
)


def _memory_pct(launch: NcuLaunch) -> float | None:
    known = (launch.memory_throughput_pct, launch.dram_throughput_pct)
    return max((value for value in known if value is not None), default=None)


def _at_least(value: float | None, threshold: float) -> bool:
    return value is not None and value >= threshold


def _percents(*figures: tuple[str, float | None]) -> str:
    return ", ".join(f"{label} {value:.0f}%" for label, value in figures if value is not None)
