"""`fa-bench tune`."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing

from fa_bench.commands.common import note_no_gpu, settings_of, target_of, uses_gpu
from fa_bench.commands.selection import chosen_workloads
from fa_bench.measure import device
from fa_bench.measure.timing import check_fits
from fa_bench.report.summary import case_of
from fa_bench.report.tables import shape_of
from fa_bench.report.untimed import RESOURCE_COLUMNS, resources
from fa_bench.tune.progress import Progress
from fa_bench.tune.search import Search, plan_searches, run_searches
from fa_bench.tune.space import parse_space
from fa_bench.tune.worker import Worker
from fa_configs.architectures import HOPPER
from fa_configs.enums import Pass
from fa_configs.sets import get_kernel_configs, resolve_kernels
from fa_configs.tuning import merge_tuning, read_tuning
from fa_configs.workload import Workload
from fa_kernels.tools import Target, tuning_path
from fa_profile.command import EXIT_CHECK_FAILED, CommandError, note
from fa_profile.ncu_table import ATTN_FLOP_NOTE
from fa_profile.output import Column, Fit, Row, check_writable, emit


def run(arguments: argparse.Namespace) -> int:
    target = target_of(arguments)
    path = tuning_path(target.name)
    if uses_gpu(arguments):
        check_writable(path)
        read_tuning(path)  # an unusable file is refused before the search, not after it
    searches = _plan(arguments, target)
    if not uses_gpu(arguments):
        note_no_gpu(arguments)
        _write(searches, arguments)
        return 0

    progress = Progress(path.with_suffix(".progress"), resume=not arguments.restart)
    if progress:
        note(f"Resuming from {progress.path}; --restart would discard it.")
    try:
        with (
            device.open_gpu(arguments.lock_clocks) as gpu,
            closing(Worker(device.open_gpu, arguments.timeout)) as worker,
        ):
            check_fits((each for search in searches for each in search.workloads), gpu)
            run_searches(searches, worker, settings_of(arguments), progress)
    except KeyboardInterrupt:
        note("The same command resumes from here.")
        raise

    winners = {search.key: search.winner.config for search in searches if search.winner}
    if winners and not arguments.dry_run:
        merge_tuning(path, winners)
    _write(searches, arguments)
    progress.finish()
    note(ATTN_FLOP_NOTE)
    for search in searches:
        winner = search.winner.config if search.winner else "no config ran every workload"
        note(f"{case_of(search.workloads[0])}: {winner}")
    note(f"Saved in {path}" if winners and not arguments.dry_run else "Nothing was saved.")
    return 0 if len(winners) == len(searches) else EXIT_CHECK_FAILED


def _plan(arguments: argparse.Namespace, target: Target) -> list[Search]:
    if arguments.decode or arguments.deterministic or Pass.BOTH in (arguments.passes or ()):
        raise CommandError(
            "tune takes --pass forward or backward, and no --decode or --deterministic"
        )
    configs = resolve_kernels(arguments.kernels)
    workloads = chosen_workloads(arguments, configs)
    space = parse_space([*arguments.axes, *arguments.space])
    if not configs and not space:
        forward = "hopper" if target.arch == HOPPER else "tune"
        passes = dict.fromkeys(each.pass_ for each in workloads)
        keys = [forward if each is Pass.FORWARD else "backward" for each in passes]
        configs = [config for key in keys for config in get_kernel_configs(key)]
    return plan_searches(workloads, configs, target, arguments.max_spill_bytes, space)


def _write(searches: Sequence[Search], arguments: argparse.Namespace) -> None:
    raced = [each for search in searches if search.noises for each in search.workloads]
    shapes = dict.fromkeys(map(_heading, raced))
    speeds = [
        Column("tflops", "Attn TFLOP/s", ".1f"),
        Column("relative_pct", "% of current", ".1f"),
    ]
    columns = [
        Column("config", "Kernel Name", fit=Fit.NAME),
        Column("case", "Case", fit=Fit.KEEP if len(searches) > 1 else Fit.OPTIONAL),
        *(speeds if raced else []),
        *(Column(shape, shape, ".1f", fit=Fit.OPTIONAL) for shape in shapes),
        *RESOURCE_COLUMNS,
        Column("status", "Status", only=("csv", "json")),
        Column("mark", "Status", only=("table",)),
        Column("dropped", "Dropped", only=("table",), fit=Fit.PROSE),
    ]
    emit(columns, (row for search in searches for row in _rows(search)), arguments)


def _heading(workload: Workload) -> str:
    spread = f" logit_std={workload.logit_std:g}" if workload.logit_std != 1 else ""
    return f"at {shape_of(workload)}{spread}"


def _rows(search: Search) -> Iterator[Row]:
    current, winner = search.candidates[0], search.winner
    for each in sorted(
        search.candidates, key=lambda each: (bool(each.dropped), -(each.score or 0))
    ):
        marks = ["winner"] * (each is winner) + ["current"] * (each is current)
        yield {
            "config": str(each.config),
            "case": case_of(search.workloads[0]),
            "tflops": each.score,
            "relative_pct": each.score and current.score and 100 * each.score / current.score,
            **{_heading(workload): tflops for workload, tflops in each.tflops.items()},
            **(resources(next(iter(each.builds.values()))) if each.builds else {}),
            "mark": ", ".join(marks + ["dropped"] * bool(each.dropped)),
            "dropped": each.dropped or "",
            "status": ", ".join([*marks, *filter(None, [each.dropped])]),
        }
