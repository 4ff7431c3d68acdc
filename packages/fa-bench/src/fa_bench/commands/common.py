"""Steps that the commands that run or compile kernels share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from fa_bench.commands.selection import chosen_kernels, chosen_steps
from fa_bench.measure import device
from fa_bench.measure.building import Build, absent_gpu, build_all, compiled_builds
from fa_bench.measure.environment import describe_environment
from fa_bench.measure.ladder import fixed_kernel
from fa_bench.measure.results import Results
from fa_bench.measure.timing import Settings
from fa_bench.report.result_file import dump_results
from fa_bench.report.tables import time_table, write_summary
from fa_configs.architectures import HOPPER
from fa_configs.files import write_atomically
from fa_configs.sets import resolve_kernels
from fa_configs.steps import get_step
from fa_kernels.tools import Target
from fa_profile.command import CommandError, note, warn
from fa_profile.output import Legend, open_output, write_rows


def uses_gpu(arguments: argparse.Namespace) -> bool:
    return arguments.arch is None and device.has_gpu()


def target_of(arguments: argparse.Namespace) -> Target:
    """What to compile for: --arch, else this machine's GPU, else Hopper."""
    if not uses_gpu(arguments):
        return absent_gpu(arguments.arch or HOPPER)
    with device.open_gpu() as gpu:
        return gpu.target


def settings_of(arguments: argparse.Namespace) -> Settings:
    return Settings(
        arguments.num_warmups,
        arguments.num_repeats,
        list(dict.fromkeys(arguments.regime)),
        getattr(arguments, "references", None),
        getattr(arguments, "baseline", None),
        getattr(arguments, "host_time", False),
    )


def chosen_builds(arguments: argparse.Namespace, same_tile: bool = False) -> list[Build]:
    """Each kernel that the flags choose, once: from the cache, or compiled into it.

    With `same_tile`, steps whose own configs differ run the ladder's fixed ones, unless given one.
    """
    target = target_of(arguments)
    selection = chosen_kernels(arguments, target.arch)
    differ = len({step.config for step in chosen_steps(arguments)}) > 1
    if same_tile and differ and not resolve_kernels(arguments.kernels):
        selection = {
            workload: [fixed_kernel(get_step(str(k.version)), workload.dtype) for k in kernels]
            for workload, kernels in selection.items()
        }
    builds = build_all(selection, target)
    if own := [kernel.name for built in builds.values() for kernel in built if kernel.own]:
        raise CommandError(f"{own[0]} compiles itself: give its log or cubin to fa-profile")
    return list({build.compiled: build for build in compiled_builds(builds)}.values())


def note_no_gpu(arguments: argparse.Namespace) -> None:
    cause = "--arch uses no GPU" if arguments.arch else "No CUDA GPU was found"
    note(f"{cause}, so nothing is timed. This is what can be known without one.")
    if unused := [flag for flag in ("save", "chart") if getattr(arguments, flag, None)]:
        warn(f"there are no times to write for --{' and --'.join(unused)}")


@contextlib.contextmanager
def measuring(arguments: argparse.Namespace, results: Results) -> Iterator[device.Gpu]:
    """Opens the GPU. --save gets what was measured, even if an error or Ctrl-C ends the run."""
    locks_clocks = getattr(arguments, "lock_clocks", False)
    try:
        with device.open_gpu(locks_clocks) as gpu:
            results.environment = describe_environment(gpu, locks_clocks)
            yield gpu
            results.complete = True
    finally:
        if arguments.save and results.measurements:
            write_atomically(arguments.save, dump_results(results))


@contextlib.contextmanager
def reporting(arguments: argparse.Namespace) -> Iterator[tuple[device.Gpu, Results]]:
    """`measuring`, and then the tables."""
    results = Results()
    try:
        with measuring(arguments, results) as gpu:
            yield gpu, results
    finally:
        if results.measurements:
            _write_results(results, arguments)
        for failure in results.failures:
            note(failure)


def _write_results(results: Results, arguments: argparse.Namespace) -> None:
    """Every row, then the summary. A suite's table is its summary, which has every median."""
    legend = Legend()
    with open_output(arguments) as file:
        if arguments.format == "json":
            file.write(dump_results(results))
        elif (
            arguments.format == "csv" or arguments.wide or not results.measurements[0].workload.name
        ):
            table = time_table(results, every_column=arguments.format == "csv")
            write_rows(*table, arguments.format, file, arguments.wide, legend)
        write_summary(
            results, file if arguments.format == "table" else sys.stderr, arguments.wide, legend
        )
