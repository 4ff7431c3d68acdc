"""`fa-bench check`."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from fa_bench.commands.common import target_of, uses_gpu
from fa_bench.commands.selection import chosen_kernels, chosen_steps
from fa_bench.measure import device
from fa_bench.measure.building import Builds, build_all, compiled_builds, config_name
from fa_bench.measure.checking import check_in_emulator, check_on_gpu
from fa_bench.measure.results import label_of
from fa_bench.measure.step_review import warn_of_idle_changes
from fa_bench.measure.timing import check_fits
from fa_bench.report.summary import case_of
from fa_profile.command import EXIT_CHECK_FAILED, CommandError, note
from fa_profile.output import Column, Fit, emit
from fa_profile.toolkit import find_tool

MAX_EMULATED_FLOP = 1 << 36  # some minutes' work

COLUMNS = (
    Column("label", "Kernel Name", fit=Fit.NAME),
    Column("case", "Case"),
    Column("seq_len", "seq_len"),
    Column("device", "On", fit=Fit.OPTIONAL),
    Column("error", "Error", ".2e"),
    Column("allowed_error", "Allowed", ".2e"),
    Column("passed", "Passed"),
    Column("problem", "Problem", only=("csv", "json")),
)


def run(arguments: argparse.Namespace) -> int:
    sanitized = arguments.sanitizer != "none"
    if sanitized and not uses_gpu(arguments):
        raise CommandError("--sanitizer needs a GPU; without it, the emulator checks for faults")
    _keep_it_small(arguments)
    target = target_of(arguments)
    builds = build_all(chosen_kernels(arguments, target.arch), target)
    warn_of_idle_changes(builds, target, shipped_too=True)
    if sanitized:
        return _rerun_under_sanitizer(arguments, builds)
    if uses_gpu(arguments):
        with device.open_gpu() as gpu:
            check_fits(builds, gpu)
            outcomes, where = check_on_gpu(gpu, builds), target.name
    else:
        if large := [each for each in builds if each.matmul_flop > MAX_EMULATED_FLOP]:
            raise CommandError(f"{large[0]} is too large to emulate: it has over 2^36 FLOPs")
        outcomes, where = check_in_emulator(builds, target.arch), f"emulated {target.arch}"

    rows = [
        {
            "label": label_of(kernel.name, config_name(builds[workload][kernel])),
            "case": case_of(workload),
            "seq_len": workload.seq_k,
            "device": "CPU" if kernel.own and not uses_gpu(arguments) else where,
            "passed": outcome.problem is None,
            **asdict(outcome),
        }
        for (workload, kernel), outcome in outcomes.items()
    ]
    emit(COLUMNS, rows, arguments)
    failed = {case: outcome.problem for case, outcome in outcomes.items() if outcome.problem}
    for (workload, kernel), problem in failed.items():
        note(f"{kernel.name} failed on {workload}: {problem}")
    note(f"{len(outcomes) - len(failed)} of {len(outcomes)} checks passed.")
    return EXIT_CHECK_FAILED if failed else 0


def _keep_it_small(arguments: argparse.Namespace) -> None:
    """Fills in the flags that were not given. The ladder takes only whole, unmasked tiles."""
    if not arguments.ragged:
        arguments.batch = arguments.batch or 2
    if arguments.decode and not arguments.heads:
        arguments.kv_heads = arguments.kv_heads or 2
        arguments.heads = 4 * arguments.kv_heads
    arguments.heads = arguments.heads or 2 * (arguments.kv_heads or 1)
    steps = chosen_steps(arguments)
    if any(step.is_previous_kernel for step in steps):
        arguments.usual_seq_lens = arguments.usual_seq_lens[:1]
    elif not any(step.folder for step in steps) and not (
        arguments.masks or arguments.causal or arguments.decode or arguments.window
    ):
        arguments.masks = [False, True]


def _rerun_under_sanitizer(arguments: argparse.Namespace, builds: Builds) -> int:
    sanitizer = find_tool("compute-sanitizer")
    if sanitizer is None:
        raise CommandError(
            "compute-sanitizer is neither on PATH nor in $CUDA_HOME/bin. Install the CUDA toolkit"
        )
    launched = [source for build in compiled_builds(builds) for source in build.launched]
    if any(kernel.own for built in builds.values() for kernel in built):
        launched = []  # its kernels' names are unknown, so all are watched
    options = ["--tool", arguments.sanitizer, "--error-exitcode", str(EXIT_CHECK_FAILED)]
    options += ["--report-api-errors", "no"]  # libraries probe the driver with calls that fail
    for symbol in dict.fromkeys(source.symbol for source in launched):
        options += ["--kernel-name", f"kne={symbol}"]  # PyTorch's kernels would take minutes
    # Each tensor becomes an allocation of its own, so that the sanitizer knows where it ends.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [sys.executable, "-m", "fa_bench", *arguments.argv, "--sanitizer", "none"]
    with tempfile.TemporaryDirectory(prefix="fa-bench-") as folder:
        log = Path(folder, "sanitizer.log")
        log.touch()
        done = subprocess.run([sanitizer, *options, "--log-file", log, *command], env=environment)
        note(log.read_text(encoding="utf-8", errors="replace").rstrip())
    return EXIT_CHECK_FAILED if done.returncode else 0
