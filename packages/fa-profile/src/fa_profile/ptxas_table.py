"""The `fa-profile ptxas` command."""

import argparse
import dataclasses
import operator
from collections.abc import Iterator, Sequence

from fa_profile.command import EXIT_CHECK_FAILED, CommandError, note, warn
from fa_profile.comparison import Figures, report_comparison
from fa_profile.inputs import MAX_WARNINGS
from fa_profile.names import add_kernel_filter, choose_kernels, display_name, display_names, shorten
from fa_profile.output import Column, Fit, Format, Row, add_output_flags, check_output, emit
from fa_profile.ptxas import PtxasLog, PtxasRecord, read_ptxas_log

_DEMANGLE_BATCH = 5000

# A key, its title in the table, and how it fits. The CSV, titled by keys, lacks the optional ones.
_FIELDS = (
    ("spilled", "Spilled", Fit.KEEP),
    ("stack_frame", "Stack", Fit.KEEP),
    ("spill_stores", "Spill st", Fit.KEEP),
    ("spill_loads", "Spill ld", Fit.KEEP),
    ("used_registers", "Regs", Fit.KEEP),
    ("arch", "Arch", Fit.KEEP),
    ("barriers", "Barriers", Fit.OPTIONAL),
    ("cumulative_stack", "Cum. stack", Fit.OPTIONAL),
    ("static_shared", "Static smem", Fit.OPTIONAL),
    ("cmem0", "cmem[0]", Fit.OPTIONAL),
    ("compile_time_ms", "Compile (ms)", Fit.OPTIONAL),
    ("notes", "Notes", Fit.PROSE),
)
COLUMNS = (
    Column("name", "name", only=("json",)),
    Column("kernel_config", "Kernel", only=("table",), fit=Fit.NAME),
    Column("kernel_config", "kernel_config", only=("csv",)),
    *(Column(key, title, only=("table", "json"), fit=fit) for key, title, fit in _FIELDS),
    *(Column(key, key, only=("csv",)) for key, _, fit in _FIELDS if fit is not Fit.OPTIONAL),
    Column("ambiguous", "ambiguous", only=("json",)),
)
_COMPARED = (
    *("used_registers", "stack_frame", "spill_stores", "spill_loads", "barriers"),
    *("static_shared", "serialized_wgmma", "arch"),
)
_RECORD_KEYS = [column.key for column in COLUMNS if "json" in column.only]
_record_values = operator.attrgetter(*_RECORD_KEYS)


def add_ptxas_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on-spill",
        action="store_true",
        help="exit with 1 if a function spills or has a stack frame, or if the log does not say",
    )
    add_output_flags(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Registers and spills, from build logs; or what changed between two."""
    parser.add_argument("logs", nargs="+", metavar="LOG", help="a build log; - is stdin")
    add_kernel_filter(parser)
    parser.add_argument("--diff", action="store_true", help="what changed between two logs")
    add_ptxas_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    check_output(arguments, arguments.logs)
    if arguments.diff and len(arguments.logs) != 2:
        raise CommandError(f"--diff compares two logs, not {len(arguments.logs)}")
    logs = [read_ptxas_log(path) for path in arguments.logs]
    if arguments.kernel:
        logs = _only(arguments.kernel, logs)
    if not arguments.diff:
        return report_ptxas(logs, arguments)
    before, after = logs
    report_comparison(_figures(before), _figures(after), arguments)
    return _judge(logs, [after], arguments)


def report_ptxas(logs: Sequence[PtxasLog], arguments: argparse.Namespace) -> int:
    """Writes the logs' kernels as the flags of `add_ptxas_flags` ask; returns the exit status."""
    kernels = [kernel for log in logs for kernel in log.kernels]
    emit(COLUMNS, _rows(kernels, arguments.format), arguments)
    return _judge(logs, logs, arguments)


def _only(texts: Sequence[str], logs: Sequence[PtxasLog]) -> list[PtxasLog]:
    names = display_names({kernel.name for log in logs for kernel in log.kernels})
    chosen = choose_kernels(names, texts)
    return [
        dataclasses.replace(log, kernels=tuple(each for each in log.kernels if each.name in chosen))
        for log in logs
    ]


def _figures(log: PtxasLog) -> list[Figures]:
    names = display_names({kernel.name for kernel in log.kernels})
    return [
        Figures(names[each.name], each.arch, {key: getattr(each, key) for key in _COMPARED})
        for each in log.kernels
    ]


def _judge(
    logs: Sequence[PtxasLog], judged: Sequence[PtxasLog], arguments: argparse.Namespace
) -> int:
    """Reports what is wrong with `logs`, and the spills of `judged`; returns the exit status."""
    for log in logs:
        for message in log.warnings:
            warn(message)
    device_spills = [each for log in judged for each in log.device_functions if each.spilled]
    failures = [each for log in judged for each in log.kernels if each.spilled is not False]
    failures += device_spills
    _list_spills(failures if arguments.fail_on_spill else device_spills)
    if truncations := [log.truncation for log in logs if log.truncation]:
        raise CommandError("\n".join(truncations))
    return EXIT_CHECK_FAILED if arguments.fail_on_spill and failures else 0


def _rows(kernels: Sequence[PtxasRecord], form: Format) -> Iterator[Row]:
    for start in range(0, len(kernels), _DEMANGLE_BATCH):
        batch = kernels[start : start + _DEMANGLE_BATCH]
        names = {} if form == "json" else display_names({kernel.name for kernel in batch})
        for kernel in batch:
            row = dict(zip(_RECORD_KEYS, _record_values(kernel), strict=True))
            row["kernel_config"] = names.get(kernel.name)
            yield row


def _list_spills(functions: Sequence[PtxasRecord]) -> None:
    for function in functions[:MAX_WARNINGS]:
        name = f"{shorten(display_name(function.name))} ({function.arch or 'device function'})"
        if function.spilled is None:
            note(f"spills unknown: {name}")
        else:
            note(
                f"spilled: {name}: {function.stack_frame} B stack frame, "
                f"{function.spill_stores} B spill stores, {function.spill_loads} B spill loads"
            )
    if len(functions) > MAX_WARNINGS:
        note(f"and {len(functions) - MAX_WARNINGS} more")
