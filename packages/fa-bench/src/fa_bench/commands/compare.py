"""`fa-bench compare`."""

import argparse
from collections import Counter

from fa_bench.report.comparison import Comparison, compare_results
from fa_bench.report.result_file import read_results
from fa_bench.report.summary import case_of
from fa_profile.command import EXIT_CHECK_FAILED, note, warn
from fa_profile.output import Column, Fit, Row, check_output, emit

COLUMNS = (
    Column("name", "Kernel Name", fit=Fit.NAME),
    Column("case", "Case"),
    Column("batch", "Batch", fit=Fit.OPTIONAL),
    Column("seq_len", "seq_len"),
    Column("before_ms", "A (ms)", ".4f", fit=Fit.OPTIONAL),
    Column("after_ms", "B (ms)", ".4f", fit=Fit.OPTIONAL),
    Column("time_change_pct", "Time change %", "+.1f"),
    Column("noise_pct", "Noise %", ".1f"),
    Column("verdict", "Verdict"),
    Column("regression", "Regression", only=("csv", "json")),
)
_SHOULD_MATCH = ("gpu", "driver", "torch", "cudnn", "nvrtc", "clocks_locked")


def run(arguments: argparse.Namespace) -> int:
    check_output(arguments, [arguments.a, arguments.b])
    before, after = read_results(arguments.a), read_results(arguments.b)
    threshold = None if arguments.threshold is None else arguments.threshold / 100
    comparisons = compare_results(before, after, threshold, arguments.baseline)
    for key in _SHOULD_MATCH:
        if (old := before.environment.get(key)) != (new := after.environment.get(key)):
            warn(f"the runs differ in {key}: {old} in A, {new} in B")
    for path, results in ((arguments.a, before), (arguments.b, after)):
        if not results.complete:
            warn(f"{path} is from a run that did not finish")
    emit(COLUMNS, map(_row, comparisons), arguments)

    counts = Counter(each.change.value for each in comparisons)
    regressions = sum(each.is_regression for each in comparisons)
    tally = ", ".join(f"{count} {change}" for change, count in counts.items())
    note(f"{tally}. Regressions in our kernels: {regressions}.")
    for failure in after.failures:
        note(f"In B, {failure}")
    return EXIT_CHECK_FAILED if regressions or after.failures else 0


def _row(comparison: Comparison) -> Row:
    each = comparison.measurement
    return {
        "name": each.name,
        "case": case_of(each.workload, each.regime),
        "batch": each.workload.batch,
        "seq_len": each.workload.seq_k,
        "before_ms": comparison.before and comparison.before.median_ms,
        "after_ms": comparison.after and comparison.after.median_ms,
        "time_change_pct": comparison.time_change and 100 * comparison.time_change,
        "noise_pct": comparison.noise and 100 * comparison.noise,
        "verdict": comparison.change.value,
        "regression": comparison.is_regression,
    }
