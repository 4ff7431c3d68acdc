"""`fa-bench ladder`."""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from fa_bench.commands.common import measuring, note_no_gpu, settings_of, target_of, uses_gpu
from fa_bench.commands.selection import chosen_steps
from fa_bench.measure.building import Build, Builds, build_all
from fa_bench.measure.checking import Outcomes
from fa_bench.measure.kernels import Kernel
from fa_bench.measure.ladder import StepResult, candidates, fixed_kernel, step_results
from fa_bench.measure.results import Race, Results, Role
from fa_bench.measure.timing import check_fits, time_kernels
from fa_bench.report.tables import notes
from fa_bench.report.untimed import emulate_small
from fa_configs.files import write_atomically
from fa_configs.sets import resolve_kernels
from fa_configs.steps import Step
from fa_configs.workload import Workload, standard_batch
from fa_kernels.tools import Target
from fa_profile.command import EXIT_CHECK_FAILED, CommandError, note, warn
from fa_profile.output import Column, Fit, Row, open_output, write_note, write_rows
from fa_profile.sass import diff_histograms, histogram

OPCODES_IN_TABLE = 3

_TIMED = ("tflops", "pct")
COLUMNS = (
    Column("step", "Step", fit=Fit.NAME),
    Column("technique", "Technique"),
    Column("fixed_config", "Fixed config", only=("csv", "json")),
    Column("fixed_tflops", "Fixed TFLOP/s", ".1f"),
    Column("fixed_pct", "Fixed %", ".1f", fit=Fit.OPTIONAL),
    Column("fixed_registers", "Regs", fit=Fit.OPTIONAL),
    Column("fixed_spill_bytes", "Spills (B)", fit=Fit.OPTIONAL),
    Column("bank_conflicts", "Bank conflicts", fit=Fit.OPTIONAL),
    Column("opcode_change", "SASS change", fit=Fit.PROSE),
    Column("best_tflops", "Best TFLOP/s", ".1f"),
    Column("best_pct", "Best %", ".1f"),
    Column("best_registers", "Best regs", fit=Fit.OPTIONAL),
    Column("best_spill_bytes", "Best spills (B)", fit=Fit.OPTIONAL),
    Column("best_config", "Best config", fit=Fit.OPTIONAL),
)


def run(arguments: argparse.Namespace) -> int:
    if arguments.chart:
        from fa_bench.report.plots import ladder_png  # so that a missing matplotlib shows at once
    target = target_of(arguments)
    batch = arguments.batch or standard_batch(arguments.seq_len)
    workload = Workload.standard(arguments.seq_len, batch=batch, dtype=arguments.dtype)
    steps, kernels = _choose(arguments, workload, target)
    builds = build_all({workload: kernels}, target)
    fixed = [fixed_kernel(step, workload.dtype) for step in steps]

    results = Results()
    if not uses_gpu(arguments):
        note_no_gpu(arguments)
    elif len(arguments.regime) > 1:
        raise CommandError("the ladder is timed in one regime at a time")
    else:
        with measuring(arguments, results) as gpu:
            check_fits(builds, gpu)
            time_kernels(gpu, builds, settings_of(arguments), results)
    race = next(iter(results.races()), None)
    if arguments.chart and race and step_results(race, steps):
        write_atomically(arguments.chart, ladder_png(race, target.name, steps))

    outcomes: Outcomes = {}
    if not arguments.times_only:
        outcomes = emulate_small({workload: {k: builds[workload][k] for k in fixed}}, target)
    rows = list(_rows(steps, workload, builds, race, outcomes, arguments))
    _write(rows, results, arguments)
    problems = results.failures + [
        f"{kernel.name} is wrong in the emulator: {outcome.problem}"
        for (_, kernel), outcome in outcomes.items()
        if outcome.problem
    ]
    for problem in problems:
        note(problem)
    return EXIT_CHECK_FAILED if problems else 0


def _choose(
    arguments: argparse.Namespace, workload: Workload, target: Target
) -> tuple[list[Step], list[Kernel]]:
    """The steps that this GPU can run, and their kernels."""
    extra = resolve_kernels(arguments.kernels)
    steps, kernels, refusals = [], [], []
    for step in chosen_steps(arguments):
        if refusal := fixed_kernel(step, workload.dtype).refusal(workload, target.arch):
            refusals.append(refusal)
            continue
        steps.append(step)
        rivals = candidates(step, workload.dtype, extra)
        kernels += [each for each in rivals if not each.refusal(workload, target.arch)]
    if not steps:
        raise CommandError(refusals[0])
    if refusals:
        warn(f"{len(refusals)} steps are left out. The first: {refusals[0]}")
    if extra and not any(kernel.config in extra for kernel in kernels):
        warn(f"no step takes any of the chosen configs in {workload.dtype.name}")
    return steps, kernels


def _rows(
    steps: Sequence[Step],
    workload: Workload,
    builds: Builds,
    race: Race | None,
    outcomes: Outcomes,
    arguments: argparse.Namespace,
) -> Iterator[Row]:
    by_name = {kernel.name: build for kernel, build in builds[workload].items() if build}
    measured: dict[Step, StepResult] = (
        {result.step: result for result in step_results(race, steps)} if race else {}
    )
    fixed = [fixed_kernel(step, workload.dtype) for step in steps]
    changes = [] if arguments.times_only else _opcode_changes([by_name[k.name] for k in fixed])
    for each in race.entries if race else ():
        if race and each.role is Role.REFERENCE:
            speed = {"best_tflops": each.tflops, "best_pct": race.relative_pct(each)}
            yield {"step": each.name, "technique": "", **speed}
    for index, (step, kernel) in enumerate(zip(steps, fixed, strict=True)):
        result = measured.get(step)
        row: dict[str, object] = {"step": step.name, "technique": step.technique}
        for view, name, timed in (
            ("fixed", kernel.name, result and result.fixed),
            ("best", result.best.name if result else step.name, result and result.best),
        ):
            if build := by_name.get(name):
                row[f"{view}_config"] = str(build.identity.config)
                row[f"{view}_registers"] = build.record.used_registers
                row[f"{view}_spill_bytes"] = build.record.spill_stores
            if race and timed:
                row |= {f"{view}_tflops": timed.tflops, f"{view}_pct": race.relative_pct(timed)}
        if outcomes:
            row["bank_conflicts"] = outcomes[workload, kernel].bank_conflicts
        if changes and index:
            shown = changes[index - 1][: OPCODES_IN_TABLE if arguments.format == "table" else None]
            row["opcode_change"] = ", ".join(shown) or "none"
        yield row


def _opcode_changes(builds: Sequence[Build]) -> list[list[str]]:
    """From each kernel to the next, largest first. Empty if there is no disassembler."""
    try:
        with ThreadPoolExecutor() as pool:
            kernels = list(pool.map(lambda build: build.sass, builds))
    except CommandError as error:
        warn(f"opcodes are unknown: {error}")
        return []
    counts = [histogram(kernel.instructions, modifiers=True) for kernel in kernels]
    changes = (diff_histograms(*pair) for pair in itertools.pairwise(counts))
    return [[f"{opcode} {count:+d}" for opcode, count in each.items()] for each in changes]


def _write(rows: Sequence[Row], results: Results, arguments: argparse.Namespace) -> None:
    timed = bool(results.measurements)
    columns = [column for column in COLUMNS if timed or not column.key.endswith(_TIMED)]
    lines = [
        "Fixed: one tile shape for each kernel family, so that only the technique changes. "
        "Regs, spills, bank conflicts (emulated, one head of length 256) and SASS are its.",
        "Best: the fastest config raced." if timed else "Best: the step's default config.",
    ]
    with open_output(arguments) as file:
        write_rows(columns, rows, arguments.format, file, arguments.wide)
        for line in lines + (notes(results, relative="Each % column") if timed else []):
            write_note(line, file if arguments.format == "table" else sys.stderr)
