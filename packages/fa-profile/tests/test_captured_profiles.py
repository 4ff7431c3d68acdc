"""Profiles of fixtures/limits.cu and of our own kernels, captured on an H100 with ncu 2025.3."""

import pytest

from fa_profile import Limit, diagnose, read_ncu_profile
from fa_profile.launches import METRICS, average_repeats


def test_each_kernel_gets_the_limit_that_it_was_built_to_have(fixtures):
    launches = average_repeats(read_ncu_profile(fixtures / "limits.raw.csv").launches)
    assert [(each.kernel_name.partition("(")[0], diagnose(each).limit) for each in launches] == [
        ("stream_copy", Limit.MEMORY),
        ("one_bank", Limit.BANK_CONFLICTS),
        ("mma_chain", Limit.TENSOR_PIPE),
        ("spilling", Limit.SPILLS),
        ("fma_chain", Limit.COMPUTE),
        ("fma_chain", Limit.OCCUPANCY),
    ]
    assert launches[0].launches == 2


def test_step_1_is_bound_by_bank_conflicts_and_the_hopper_default_by_the_tensor_pipe(fixtures):
    """From `fa-bench profile --version src_1,src_25`. Step 25 has the default tiles."""
    launches = read_ncu_profile(fixtures / "attention.raw.csv").launches
    limits = {
        each.kernel_name.rpartition("_src_")[2]: diagnose(each).limit
        for each in launches
        if each.kernel_name.startswith("flash_forward_kernel")
    }
    assert limits == {"1": Limit.BANK_CONFLICTS, "25": Limit.TENSOR_PIPE}


def test_the_driver_collected_every_metric(fixtures):
    for launch in read_ncu_profile(fixtures / "limits.raw.csv").launches:
        assert [metric.name for metric in METRICS if getattr(launch, metric.field) is None] == []


def test_details_page_of_the_stock_sections(fixtures):
    profile = read_ncu_profile(fixtures / "limits.details.csv")
    copy, conflicts = profile.launches
    assert diagnose(copy).limit is Limit.MEMORY and copy.l2_hit_rate_pct is not None
    assert conflicts.kernel_name.startswith("one_bank") and conflicts.tensor_pipe_pct is None
    assert profile.warnings == ()


def test_a_report_agrees_with_its_csv_export(fixtures):
    pytest.importorskip("ncu_report")
    [launch] = read_ncu_profile(fixtures / "one_bank.ncu-rep").launches
    [exported] = read_ncu_profile(fixtures / "one_bank.raw.csv").launches
    assert (launch.kernel_name, launch.grid) == (exported.kernel_name, exported.grid)
    for metric in METRICS:
        expected = pytest.approx(getattr(exported, metric.field), abs=0.01)
        assert getattr(launch, metric.field) == expected, metric.name
