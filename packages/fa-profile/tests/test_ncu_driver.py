"""The driver against a stand-in for ncu, and on a GPU against the real one."""

import shutil
import subprocess

import pytest

from fa_profile import Limit, NcuError, diagnose, profile_command
from fa_profile.launches import METRICS
from fa_profile.toolkit import find_tool

TABLE = '"ID","Kernel Name","gpu__time_duration.sum"\n"","","ns"\n"0","k","1420"\n'
STAND_IN = """#!/bin/sh
[ "$1" = --query-metrics ] && exec {cat} "$0.offered"
all="$*"
printf '%s\\n' "$LC_ALL" "$@" > "$0.arguments"
echo "the program's output"
while [ "$1" != --log-file ]; do shift; done
case "$all" in *{refused}*) echo "==ERROR== Failed to find metric {refused}" > "$2"; exit 9;; esac
{cat} "$0.log" > "$2"
{ending}
"""


@pytest.fixture
def install_ncu(tmp_path, monkeypatch):
    cat = shutil.which("cat")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def install(log, ending="exit 0", offered="", refused="no_metric"):
        (tmp_path / "ncu.offered").write_text(offered)
        (tmp_path / "ncu.log").write_text(log)
        (tmp_path / "ncu").write_text(STAND_IN.format(cat=cat, ending=ending, refused=refused))
        (tmp_path / "ncu").chmod(0o755)
        return lambda: " ".join((tmp_path / "ncu.arguments").read_text().splitlines())

    return install


def test_by_default_no_clock_changes_and_stdout_stays_clean(install_ncu, capfd):
    arguments = install_ncu(TABLE)
    assert profile_command(["./app", "--size", "4"]).launches[0].duration_ns == 1420
    assert arguments().startswith("C ") and arguments().endswith(" ./app --size 4")
    for expected in ("--clock-control none", "--print-units base", *(m.name for m in METRICS)):
        assert expected in arguments()
    assert "--nvtx" not in arguments() and "--profile-from-start" not in arguments()
    assert capfd.readouterr() == ("", "the program's output\n")


def test_record_selects_launches(install_ncu, fa_profile):
    arguments = install_ncu(TABLE)
    result = fa_profile("record", "--profiler_api", "--nvtx-include", "step/", "--", "app", "--a_b")
    assert result.status == 0 and "0.0014" in result.out
    assert "--profile-from-start off --nvtx --nvtx-include step/" in arguments()
    assert arguments().endswith(" app --a_b")


@pytest.mark.parametrize("is_sm_89", [False, True])
def test_only_metrics_that_the_gpu_has_are_asked_for(install_ncu, is_sm_89):
    counters = ["gpu__time_duration", "sm__pipe_tensor_cycles_active"]
    counters += ["sm__pipe_tensor_cycles_active_v2"] * is_sm_89
    arguments = install_ncu(TABLE, offered="".join(f"{each}  Counter  ...\n" for each in counters))
    profile_command(["app"])
    asked = arguments().partition("--metrics ")[2].split()[0].split(",")
    assert [name.partition(".")[0] for name in asked if "launch__" not in name] == counters
    assert "launch__registers_per_thread" in asked


def test_a_metric_that_ncu_refuses_is_left_out(install_ncu, capfd):
    arguments = install_ncu(TABLE, refused="gpu__dram_throughput")
    assert profile_command(["app"]).launches[0].duration_ns == 1420
    assert "gpu__dram" not in arguments() and "sm__throughput" in arguments()
    assert "cannot collect gpu__dram_throughput" in capfd.readouterr().err


def test_missing_ncu(install_ncu):
    with pytest.raises(NcuError, match="Install NVIDIA Nsight Compute"):
        profile_command(["app"])


@pytest.mark.parametrize(
    ("log", "ending", "message"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - no permission", "exit 1", "RestrictProfilingToAdminUsers=0"),
        ("==WARNING== No kernels were profiled.", "exit 0", "profiled no kernel"),
        ("==ERROR== The application returned an error code (11).\n" + TABLE, "exit 11", r"\(11\)"),
        ("", "trap exit INT; while :; do :; done", "did not finish"),
    ],
)
def test_failures_name_their_cause(install_ncu, log, ending, message, monkeypatch):
    monkeypatch.setattr("fa_profile.ncu_driver._SHUTDOWN_S", 0.5)
    install_ncu(log, ending)
    with pytest.raises(NcuError, match=message):
        profile_command(["app"], timeout_s=0.2 if "while" in ending else None)


@pytest.mark.gpu
@pytest.mark.skipif(not (find_tool("ncu") and find_tool("nvcc")), reason="needs ncu and nvcc")
def test_real_ncu_collects_every_metric(fixtures, tmp_path):
    program = str(tmp_path / "limits")
    nvcc = [find_tool("nvcc"), "-arch=native", "-o", program, fixtures / "limits.cu"]
    subprocess.run(nvcc, check=True)
    [launch] = profile_command([program], nvtx_include="conflicts/").launches
    assert [metric.name for metric in METRICS if getattr(launch, metric.field) is None] == []
    assert diagnose(launch).limit is Limit.BANK_CONFLICTS
    assert launch.stalls[0][0] in ("mio_throttle", "short_scoreboard")
