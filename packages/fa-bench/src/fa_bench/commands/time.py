"""`fa-bench time`."""

import argparse
import sys

from fa_bench.commands.common import note_no_gpu, reporting, settings_of, target_of, uses_gpu
from fa_bench.commands.selection import chosen_kernels
from fa_bench.measure.building import build_accepted
from fa_bench.measure.results import Results
from fa_bench.measure.step_review import warn_of_idle_changes
from fa_bench.measure.timing import check_fits, time_kernels
from fa_bench.report.suite_tables import suite_notes
from fa_bench.report.untimed import UNTIMED_COLUMNS, UNTIMED_NOTE, untimed_rows
from fa_profile.command import EXIT_CHECK_FAILED, CommandError, note
from fa_profile.output import emit, write_note


def run(arguments: argparse.Namespace) -> int:
    if not uses_gpu(arguments):
        return _run_without_gpu(arguments)
    with reporting(arguments) as (gpu, results):
        selection = chosen_kernels(arguments, gpu.target.arch)
        check_fits(selection, gpu)
        builds, results.refusals = build_accepted(selection, gpu.target)
        warn_of_idle_changes(builds, gpu.target)
        time_kernels(gpu, builds, settings_of(arguments), results)
    if not any(builds.values()):
        raise CommandError(f"the library refuses every call: {results.refusals[0].reason}")
    return EXIT_CHECK_FAILED if results.failures else 0


def _run_without_gpu(arguments: argparse.Namespace) -> int:
    target = target_of(arguments)
    selection = chosen_kernels(arguments, target.arch)
    note_no_gpu(arguments)
    builds, refusals = build_accepted(selection, target)
    warn_of_idle_changes(builds, target)
    rows = untimed_rows(builds, target)
    emit(UNTIMED_COLUMNS, rows, arguments)
    for line in (UNTIMED_NOTE, *suite_notes(Results(refusals=refusals))):
        write_note(line, sys.stderr)
    problems = dict.fromkeys(
        f"{row['label']} is wrong on {row['case']}: {row['problem']}"
        for row in rows
        if row.get("problem")
    )
    for problem in problems:
        note(problem)
    return EXIT_CHECK_FAILED if problems else 0
