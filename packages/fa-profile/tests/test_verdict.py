import dataclasses

import pytest

from fa_profile import Limit, NcuLaunch, PtxasRecord, diagnose

QUIET = NcuLaunch(
    "k",
    sm_throughput_pct=20,
    memory_throughput_pct=20,
    dram_throughput_pct=5,
    tensor_pipe_pct=10,
    achieved_occupancy_pct=80,
    waves_per_sm=8,
    shared_bank_conflicts=0,
    shared_wavefronts=1000,
    shared_pipe_pct=10,
    local_loads=0,
    local_stores=0,
    instructions=1000,
)
SPILLING = PtxasRecord("k", "sm_90", 255, 96, 140, 112)


@pytest.mark.parametrize(
    ("changes", "limit", "evidence"),
    [
        ({"tensor_pipe_pct": 85, "achieved_occupancy_pct": 14}, Limit.TENSOR_PIPE, "pipe 85%"),
        ({"tensor_pipe_pct": 52, "achieved_occupancy_pct": 12}, Limit.TENSOR_PIPE, "saturated"),
        ({"tensor_pipe_pct": 62, "dram_throughput_pct": 90}, Limit.MEMORY, "DRAM 90%"),
        (
            {"shared_bank_conflicts": 870, "shared_pipe_pct": 90, "memory_throughput_pct": 92},
            Limit.BANK_CONFLICTS,
            "87%",
        ),
        ({"shared_bank_conflicts": 870, "dram_throughput_pct": 90}, Limit.MEMORY, "DRAM 90%"),
        (
            {"local_loads": 200, "local_stores": 100, "memory_throughput_pct": 80},
            Limit.SPILLS,
            "30%",
        ),
        ({"sm_throughput_pct": 90}, Limit.COMPUTE, "SM 90%"),
        ({"achieved_occupancy_pct": 6}, Limit.OCCUPANCY, "occupancy 6%"),
        ({"waves_per_sm": 0.25}, Limit.OCCUPANCY, "0.25 of a wave"),
        ({}, Limit.LATENCY, "occupancy 80%"),
        (
            {"tensor_pipe_pct": None, "sm_throughput_pct": 55},
            Limit.UNKNOWN,
            "tensor pipe's counter",
        ),
    ],
)
def test_rules(changes, limit, evidence):
    verdict = diagnose(dataclasses.replace(QUIET, **changes))
    assert verdict.limit is limit and evidence in verdict.evidence


def test_spills_that_rarely_run_are_not_blamed():
    assert diagnose(dataclasses.replace(QUIET, local_loads=3), SPILLING).limit is Limit.LATENCY


def test_ptxas_stands_in_for_missing_counters():
    verdict = diagnose(NcuLaunch("k"), SPILLING)
    assert verdict.limit is Limit.SPILLS and "140 B" in verdict.evidence


def test_no_counters_is_unknown():
    assert diagnose(NcuLaunch("k", duration_ns=5)).limit is Limit.UNKNOWN
