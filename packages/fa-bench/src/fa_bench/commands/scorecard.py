"""`fa-bench scorecard`."""

import argparse
import shlex
from collections import Counter
from pathlib import Path

from fa_bench.measure.results import Results
from fa_bench.report.result_file import read_results
from fa_bench.scorecard.experiments import EXPERIMENTS
from fa_bench.scorecard.goals import Goal, all_goals
from fa_bench.scorecard.speedup import NotMeasured, Runs
from fa_profile.command import (
    EXIT_CHECK_FAILED,
    EXIT_ERROR,
    EXIT_INTERRUPTED,
    CommandError,
    note,
    warn,
)
from fa_profile.output import Column, Fit, Row, check_output, check_writable, emit

MET = "met"
COLUMNS = (
    Column("experiment", "Experiment", fit=Fit.OPTIONAL),
    Column("case", "Case"),
    Column("figure", "Figure"),
    Column("measured", "Measured", ".3f"),
    Column("limit", "Limit", only=("csv", "json")),
    Column("goal", "Goal", only=("csv", "json")),
    Column("bar", "Goal", only=("table",)),
    Column("verdict", "Verdict"),
    Column("reason", "Reason", only=("csv", "json")),
)


def run(arguments: argparse.Namespace) -> int:
    paths = {name: arguments.folder / f"{name}.json" for name in arguments.only}
    if arguments.saved:
        check_output(arguments, paths.values())
        runs = {name: read_results(path) for name, path in paths.items() if path.exists()}
        if not runs:
            raise CommandError(f"{arguments.folder} holds no result file of these experiments")
        return _write(runs, arguments)

    from fa_bench.measure import device  # imports torch, which --saved does without

    check_writable(arguments.output, *paths.values())
    if not device.has_gpu():
        raise CommandError("the experiments need a CUDA GPU; --saved scores an earlier run")
    runs = {}
    try:
        for name, path in paths.items():
            if results := _run_experiment(name, path, arguments):
                runs[name] = results
    finally:
        status = _write(runs, arguments)
    return status


def _run_experiment(name: str, path: Path, arguments: argparse.Namespace) -> Results | None:
    """None after an error, which it has reported: the file may then be an earlier run's."""
    note(f"{name}: fa-bench {EXPERIMENTS[name]}")
    more = [f"--save={path}", f"--output={path.with_suffix('.txt')}"]
    if arguments.num_repeats:
        more.append(f"--num-repeats={arguments.num_repeats}")
    status = arguments.main([*shlex.split(EXPERIMENTS[name]), *more])
    if status == EXIT_INTERRUPTED:
        raise KeyboardInterrupt
    return read_results(path) if status < EXIT_ERROR else None


def _write(runs: Runs, arguments: argparse.Namespace) -> int:
    goals = all_goals()
    rows = [
        _row(goal, runs)
        for name in dict.fromkeys(arguments.only)
        for goal in goals
        if goal.speedup.experiment == name
    ]
    emit(COLUMNS, rows, arguments)
    for reason, count in Counter(row["reason"] for row in rows if row["reason"]).items():
        note(f"{count} not measured: {reason}")
    verdicts = Counter(row["verdict"] for row in rows)
    note(f"Goals: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}.")
    origins = {(str(r.environment.get("gpu")), r.environment.get("commit")) for r in runs.values()}
    for gpu, commit in sorted(origins, key=str):
        note(f"Measured on {gpu}, at commit {commit or 'unknown'}.")
    if any("H100" not in gpu for gpu, _ in origins):
        warn("the goals are set for an H100")
    failures = [failure for results in runs.values() for failure in results.failures]
    if failures:
        warn(f"{len(failures)} entries were wrong, and so not timed. The first: {failures[0]}")
    return 0 if set(verdicts) == {MET} and not failures else EXIT_CHECK_FAILED


def _row(goal: Goal, runs: Runs) -> Row:
    try:
        measured, reason = goal.read(goal.speedup, runs), None
        verdict = MET if goal.is_met_by(measured) else "missed"
    except NotMeasured as error:
        measured, verdict, reason = None, "not measured", str(error)
    return {
        "experiment": goal.speedup.experiment,
        "case": goal.speedup.case,
        "figure": goal.figure,
        "measured": measured,
        "limit": "at most" if goal.at_most else "at least",
        "goal": goal.bound,
        "bar": f"{'<=' if goal.at_most else '>='} {goal.bound:.{2 if goal.bound < 100 else 0}f}",
        "verdict": verdict,
        "reason": reason,
    }
