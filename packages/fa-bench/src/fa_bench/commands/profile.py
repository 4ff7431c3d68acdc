"""`fa-bench profile`."""

import argparse
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fa_bench.commands.selection import chosen_kernels
from fa_bench.measure import device
from fa_bench.measure.building import build_all, config_name
from fa_bench.measure.environment import git_commit
from fa_bench.measure.kernels import is_plain
from fa_bench.measure.profiling import Profile, profile_kernels
from fa_bench.measure.results import REFERENCE_NAMES, find_named, label_of
from fa_bench.measure.timing import check_baseline, check_fits, lineups_of
from fa_bench.report.summary import case_of
from fa_bench.report.tables import shape_of
from fa_configs.workload import Workload
from fa_profile.command import note
from fa_profile.ncu_driver import find_ncu
from fa_profile.ncu_table import FLOP_NOTES, launch_cells
from fa_profile.output import (
    Column,
    Fit,
    Legend,
    Row,
    check_writable,
    open_output,
    quotient,
    write_note,
    write_rows,
)

PROFILES = Path("profiles", "local_profiles")

COLUMNS = (
    Column("label", "Kernel Name", fit=Fit.NAME),
    Column("duration_ms", "Dur (ms)", ".4f"),
    Column("duration_ratio_pct", "Dur %", ".1f"),
    Column("cycles", "Cycles", ",.0f", fit=Fit.OPTIONAL),
    Column("cycles_ratio_pct", "Cycles %", ".1f", fit=Fit.OPTIONAL),
    Column("registers_per_thread", "Regs", ".0f"),
    Column("l2_hit_rate_pct", "L2 Hit %", ".1f", fit=Fit.OPTIONAL),
    Column("sm_throughput_pct", "SM %", ".1f", fit=Fit.OPTIONAL),
    Column("dram_throughput_pct", "DRAM %", ".1f", fit=Fit.OPTIONAL),
    Column("tflops", "TFLOP/s", ".1f", fit=Fit.OPTIONAL),
    Column("attn_tflops", "Attn TFLOP/s", ".1f"),
    *(Column(key, key, only=("csv", "json")) for key in ("d_head", "seq_len")),
    Column("case", "Case", only=("csv", "json")),
    Column("spill_bytes", "Spills (B)"),
    Column("limit", "Limit"),
    Column("evidence", "Evidence", fit=Fit.PROSE),
)


def run(arguments: argparse.Namespace) -> int:
    check_writable(PROFILES / "profile_N.txt")
    with device.open_gpu() as gpu:
        find_ncu()
        selection = chosen_kernels(arguments, gpu.target.arch)
        check_fits(selection, gpu)
    builds = build_all(selection, gpu.target)
    check_baseline(lineups_of(builds, arguments.references), arguments.baseline)
    if arguments.report:
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
    profiles = profile_kernels(
        builds, arguments.references, arguments.runs, arguments.lock_clocks, arguments.report
    )
    text = _render(profiles, gpu.target.name, arguments)
    note(f"saved {_save(text, 'txt' if arguments.format == 'table' else arguments.format)}")
    with open_output(arguments) as file:
        file.write(text)
    return 0


def _render(profiles: Sequence[Profile], gpu_name: str, arguments: argparse.Namespace) -> str:
    groups: dict[Workload, list[Profile]] = {}
    for profile in profiles:
        groups.setdefault(profile.workload, []).append(profile)
    tables = {workload: list(_rows(group, arguments)) for workload, group in groups.items()}
    text = io.StringIO()
    if arguments.format != "table":
        write_rows(
            COLUMNS, (row for rows in tables.values() for row in rows), arguments.format, text
        )
        return text.getvalue()
    print(f"{gpu_name}, commit {git_commit() or 'unknown'}", file=text)
    legend = Legend()
    for workload, rows in tables.items():
        print(f"\n{case_of(workload)}, length {shape_of(workload)}:", file=text)
        write_rows(COLUMNS, rows, "table", text, arguments.wide, legend)
    print(file=text)
    legend.write(text)
    for line in FLOP_NOTES.splitlines():
        write_note(line, text)
    return text.getvalue()


def _rows(group: Sequence[Profile], arguments: argparse.Namespace) -> Iterator[Row]:
    if not arguments.no_sort:
        group = sorted(group, key=_place)
    baseline = find_named(group, arguments.baseline) or group[0]
    for each in group:
        workload, build, duration_ns = each.workload, each.build, each.launch.duration_ns
        is_square = workload.seq_q == workload.seq_k and not workload.d_value
        tiled_flop = None
        if build and is_plain(workload) and is_square:
            config = build.identity.config
            tiled_flop = config.total_flop(workload.batch, workload.heads, workload.seq_k)
        yield launch_cells(each.launch, baseline.launch, each.record) | {
            "label": label_of(each.name, config_name(build)),
            "tflops": quotient(tiled_flop, duration_ns, 1e-3),
            "attn_tflops": quotient(workload.matmul_flop, duration_ns, 1e-3),
            "d_head": workload.d_head,
            "seq_len": workload.seq_k,
            "case": case_of(workload),
            "spill_bytes": build.record.spill_stores if build else None,
        }


def _place(profile: Profile) -> float:
    """References stay first, in their order."""
    return 0 if profile.name in REFERENCE_NAMES.values() else profile.launch.duration_ns or math.inf


def _save(text: str, suffix: str) -> Path:
    """Under the next free number, whatever the other files' suffixes."""
    PROFILES.mkdir(parents=True, exist_ok=True)
    while True:
        found = (re.fullmatch(r"profile_(\d+)\.\w+", path.name) for path in PROFILES.iterdir())
        number = 1 + max((int(match[1]) for match in found if match), default=0)
        path = PROFILES / f"profile_{number}.{suffix}"
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:  # another run took the number meanwhile
            continue
        return path
