"""The `fa-profile ncu` and `fa-profile record` commands."""

import argparse
import dataclasses
import math
from collections.abc import Iterator, Sequence

from fa_configs.enums import Pass
from fa_configs.traits import DENSE
from fa_configs.workload import STANDARD_HEADS, standard_batch
from fa_profile import stalls
from fa_profile.command import CommandError, positive_int, warn
from fa_profile.comparison import Figures, report_comparison
from fa_profile.launches import METRICS, NcuLaunch, NcuProfile, average_repeats
from fa_profile.names import (
    REFERENCES,
    add_kernel_filter,
    choose_kernels,
    display_names,
    identity_of,
    reference_of,
    shorten,
)
from fa_profile.ncu import read_ncu_profile
from fa_profile.ncu_driver import profile_command
from fa_profile.output import (
    Column,
    Fit,
    Format,
    Row,
    add_output_flags,
    check_output,
    emit,
    open_output,
    quotient,
    write_note,
    write_rows,
)
from fa_profile.ptxas import PtxasRecord
from fa_profile.verdict import diagnose

ATTN_FLOP_NOTE = "Attn TFLOP/s counts matrix products only, as the FlashAttention papers do."
FLOP_NOTES = f"TFLOP/s counts all that the config's tiles execute. {ATTN_FLOP_NOTE}"

_NO_STALLS = (
    "the profile has no stall reasons. Use `fa-profile record`, or run ncu with "
    "`--section WarpStateStats` and give its .ncu-rep or its `--page raw`"
)
_LAUNCH_KEYS = tuple(field.name for field in dataclasses.fields(NcuLaunch))
_SHOWN: tuple[Format, ...] = ("table", "csv")
_FLOP_COLUMNS = (
    Column("tflops", "TFLOP/s", ".1f", fit=Fit.OPTIONAL),
    Column("attn_tflops", "Attn TFLOP/s", ".1f"),
)
_STALLS_COLUMN = Column("top_stalls", "Stalls (cycles per instruction)", "", _SHOWN, Fit.PROSE)
COLUMNS = (
    *(Column(key, key, only=("json",)) for key in _LAUNCH_KEYS),
    Column("display_name", "Kernel Name", fit=Fit.NAME),
    Column("duration_ms", "Dur (ms)", ".4f", _SHOWN),
    Column("duration_ratio_pct", "Dur %", ".1f", _SHOWN),
    Column("cycles", "Cycles", ",.0f", _SHOWN, Fit.OPTIONAL),
    Column("cycles_ratio_pct", "Cycles %", ".1f", _SHOWN, Fit.OPTIONAL),
    Column("registers_per_thread", "Regs", ".0f", _SHOWN, Fit.OPTIONAL),
    Column("l2_hit_rate_pct", "L2 Hit %", ".1f", _SHOWN, Fit.OPTIONAL),
    Column("sm_throughput_pct", "SM %", ".1f", _SHOWN),
    Column("dram_throughput_pct", "DRAM %", ".1f", _SHOWN),
    *_FLOP_COLUMNS,
    Column("d_head", "d_head", only=("csv",)),
    Column("seq_len", "seq_len", only=("csv",)),
    Column("grid", "Grid", only=_SHOWN, fit=Fit.OPTIONAL),
    Column("launches", "Launches", only=_SHOWN, fit=Fit.OPTIONAL),
    Column("limit", "Limit"),
    Column("evidence", "Evidence", fit=Fit.PROSE),
    _STALLS_COLUMN,
)
_STALL_COLUMNS = (
    Column("display_name", "Kernel Name", fit=Fit.NAME),
    Column("reason", "Stall"),
    Column("cycles", "Cycles per instruction", ".2f"),
    Column("meaning", "The warp waits for"),
)


def add_ncu_arguments(parser: argparse.ArgumentParser) -> None:
    """Times, counters and likely limits, from a Nsight Compute profile."""
    parser.add_argument("file", metavar="FILE", help="ncu's text, CSV or .ncu-rep; - is stdin")
    parser.add_argument("other", metavar="OTHER", nargs="?", help="a second one, to compare with")
    parser.add_argument(
        "--decimal", choices=("point", "comma"), help="the decimal mark, if the file leaves it open"
    )
    _add_table_flags(parser)


def add_record_arguments(parser: argparse.ArgumentParser) -> None:
    """The same, from running a program under ncu."""
    parser.add_argument("program", nargs="+", metavar="-- PROGRAM", help="and its arguments")
    parser.add_argument(
        "--profiler-api",
        action="store_true",
        help="only launches between cudaProfilerStart and cudaProfilerStop",
    )
    parser.add_argument(
        "--nvtx-include", metavar="RANGE", help="only launches in this NVTX range, such as step/"
    )
    parser.add_argument("--report", metavar="FILE", help="also save an .ncu-rep")
    _add_table_flags(parser)


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    add_kernel_filter(parser)
    parser.add_argument("--stalls", action="store_true", help="list why each kernel's warps wait")
    parser.add_argument("--baseline", metavar="TEXT", help="part of the baseline kernel's name")
    parser.add_argument("--no-sort", action="store_true", help="keep launch order")
    parser.add_argument("--no-average", action="store_true", help="one row per launch")
    for flag, meaning in {
        "--seq-len": "length of the unmasked forward attention profiled; gives TFLOP/s",
        "--d-head": "its head size (default: the kernel's config's)",
        "--batch": "its batch (default: the standard workload's)",
        "--heads": f"its heads (default: {STANDARD_HEADS})",
    }.items():
        parser.add_argument(flag, type=positive_int, metavar="N", help=meaning)
    add_output_flags(parser)


def run_ncu(arguments: argparse.Namespace) -> None:
    paths = [path for path in (arguments.file, arguments.other) if path is not None]
    check_output(arguments, paths)
    profiles = [read_ncu_profile(path, arguments.decimal) for path in paths]
    if len(profiles) == 1:
        return _report(profiles[0], arguments)
    for flag in ("baseline", "stalls", "seq_len", "d_head", "batch", "heads"):
        if getattr(arguments, flag):
            raise CommandError(f"--{flag.replace('_', '-')} is for one file, not for comparing two")
    names = _chosen_names(profiles, arguments)
    before, after = (list(_figures(profile, names, arguments)) for profile in profiles)
    report_comparison(before, after, arguments, always=["duration_ns"])


def run_record(arguments: argparse.Namespace) -> None:
    profile = profile_command(
        arguments.program,
        profiler_api=arguments.profiler_api,
        nvtx_include=arguments.nvtx_include,
        report=arguments.report,
    )
    _report(profile, arguments)


def _chosen_names(profiles: Sequence[NcuProfile], arguments: argparse.Namespace) -> dict[str, str]:
    """The kernels that --kernel keeps, and the names to show for them."""
    for message in (message for profile in profiles for message in profile.warnings):
        warn(message)
    unique = {launch.kernel_name for profile in profiles for launch in profile.launches}
    names = {name: reference_of(name) or text for name, text in display_names(unique).items()}
    return choose_kernels(names, arguments.kernel)


def _figures(
    profile: NcuProfile, names: dict[str, str], arguments: argparse.Namespace
) -> Iterator[Figures]:
    launches = [launch for launch in profile.launches if launch.kernel_name in names]
    for launch in launches if arguments.no_average else average_repeats(launches):
        values = {metric.field: getattr(launch, metric.field) for metric in METRICS}
        values |= {f"stall_{reason}": cycles for reason, cycles in launch.stalls}
        values |= {"grid": launch.grid, "limit": diagnose(launch).limit.value}
        yield Figures(names[launch.kernel_name], launch.grid, values)


def _report(profile: NcuProfile, arguments: argparse.Namespace) -> None:
    names = _chosen_names([profile], arguments)
    launches = [launch for launch in profile.launches if launch.kernel_name in names]
    baseline = None
    if arguments.format != "json":
        if not arguments.no_average:
            launches = average_repeats(launches)
        if not arguments.no_sort:
            launches = sorted(launches, key=lambda each: _rank(each, names[each.kernel_name]))
        baseline = _baseline(launches, names, arguments.baseline)
    has_stalls = any(launch.stalls for launch in launches)
    if arguments.stalls:
        if not has_stalls:
            raise CommandError(_NO_STALLS)
        return emit(_STALL_COLUMNS, _stall_rows(launches, names), arguments)
    columns: Sequence[Column] = COLUMNS
    if arguments.format == "table":
        unknown = _FLOP_COLUMNS * (arguments.seq_len is None) + (_STALLS_COLUMN,) * (not has_stalls)
        columns = [column for column in COLUMNS if column not in unknown]
    with open_output(arguments) as file:
        rows = _rows(launches, names, baseline, arguments)
        write_rows(columns, rows, arguments.format, file, arguments.wide)
        if arguments.format == "table" and arguments.seq_len:
            write_note(FLOP_NOTES, file)


def _stall_rows(launches: Sequence[NcuLaunch], names: dict[str, str]) -> Iterator[Row]:
    for launch in launches:
        for reason, cycles in launch.stalls:
            cells = {"reason": reason, "cycles": cycles, "meaning": stalls.REASONS[reason][1]}
            yield {"display_name": names[launch.kernel_name], **cells}


def _rank(launch: NcuLaunch, name: str) -> tuple[int, float]:
    """References first, then by time."""
    group = list(REFERENCES).index(name) if name in REFERENCES else len(REFERENCES)
    return group, math.inf if launch.duration_ns is None else launch.duration_ns


def _baseline(launches: Sequence[NcuLaunch], names: dict[str, str], text: str | None) -> NcuLaunch:
    wanted = text or "REFERENCE_V2"
    matches = [
        each for each in launches if wanted in names[each.kernel_name] or wanted in each.kernel_name
    ]
    if text and not matches:
        known = "; ".join(shorten(name) for name in sorted(set(names.values()))[:10])
        raise CommandError(f"--baseline {text!r} is in no kernel's name. The profile has: {known}")
    if len(matches) > 1:
        warn(f"{len(matches)} rows match the baseline {wanted}; the ratios use the first")
    return (matches or launches)[0]


def _rows(
    launches: Sequence[NcuLaunch],
    names: dict[str, str],
    baseline: NcuLaunch | None,
    arguments: argparse.Namespace,
) -> Iterator[Row]:
    for launch in launches:
        name = names[launch.kernel_name]
        row = launch_cells(launch, baseline) | {"display_name": name}
        row["stalls"], row["top_stalls"] = dict(launch.stalls), stalls.summary(launch.stalls)
        yield row | _throughput(launch, name in REFERENCES, arguments)


def launch_cells(
    launch: NcuLaunch, baseline: NcuLaunch | None, record: PtxasRecord | None = None
) -> dict[str, object]:
    """Its fields, its verdict, and its speed in percent of the baseline's."""
    verdict = diagnose(launch, record)
    return {key: getattr(launch, key) for key in _LAUNCH_KEYS} | {
        "limit": verdict.limit.value,
        "evidence": verdict.evidence,
        "duration_ms": quotient(launch.duration_ns, 1e6),
        "duration_ratio_pct": baseline and quotient(baseline.duration_ns, launch.duration_ns, 100),
        "cycles_ratio_pct": baseline and quotient(baseline.cycles, launch.cycles, 100),
    }


def _throughput(
    launch: NcuLaunch, is_reference: bool, arguments: argparse.Namespace
) -> dict[str, object]:
    """A profile does not hold the problem's size, so FLOPs need --seq-len."""
    identity = identity_of(launch.kernel_name)
    if identity is None and not is_reference:
        return {}
    seq_len = arguments.seq_len
    d_head = arguments.d_head or (identity.config.d_head if identity else None)
    cells: dict[str, object] = {"d_head": d_head, "seq_len": seq_len}
    if seq_len is None or d_head is None:
        return cells
    batch, heads = arguments.batch or standard_batch(seq_len), arguments.heads or STANDARD_HEADS
    if identity is not None:
        config, traits = identity.config, dataclasses.replace(identity.traits, row_stride=0)
        if config.PASS is not Pass.FORWARD or traits != DENSE or not config.is_valid():
            return cells
        tiled_flop = config.total_flop(batch, heads, seq_len)
        cells["tflops"] = quotient(tiled_flop, launch.duration_ns, 1e-3)
    matmul_flop = 4 * batch * heads * seq_len**2 * d_head  # a reference may have any head size
    cells["attn_tflops"] = quotient(matmul_flop, launch.duration_ns, 1e-3)
    return cells
