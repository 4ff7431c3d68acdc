"""`fa-bench sass`."""

import argparse
import difflib

from fa_bench.commands.common import chosen_builds
from fa_bench.measure.building import Build, ptx_of
from fa_kernels.tools import compile_kernel
from fa_profile.command import CommandError, note
from fa_profile.names import display_name
from fa_profile.output import emit_lines
from fa_profile.sass import SassKernel, read_sass
from fa_profile.sass_table import report_sass, report_sass_diff


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    builds = chosen_builds(arguments, same_tile=arguments.diff)
    if arguments.diff:
        _diff(builds, arguments)
    elif arguments.ptx:
        emit_lines(
            (line for build in builds for line in (f"// {_name(build)}", *_ptx(build))), arguments
        )
    elif arguments.source:
        arguments.listing = True
        report_sass([_with_source_lines(build) for build in builds], arguments)
    else:
        report_sass([build.sass for build in builds], arguments)
    return 0


def _check_flags(arguments: argparse.Namespace) -> None:
    if (arguments.ptx or arguments.source) and arguments.format != "table":
        raise CommandError("--ptx and --source give text: drop --csv and --json")
    if arguments.ptx and (arguments.source or arguments.main_loop or arguments.hot_path):
        raise CommandError("--source, --main-loop and --hot-path are for SASS, not for --ptx")
    if arguments.source and arguments.diff:
        raise CommandError("--source lists one kernel at a time: drop --diff")


def _diff(builds: list[Build], arguments: argparse.Namespace) -> None:
    if len(builds) != 2:
        raise CommandError(f"--diff compares two kernels, and the flags choose {len(builds)}")
    note(f"Before: {_name(builds[0])}\nAfter:  {_name(builds[1])}")
    if arguments.ptx:
        old, new = map(_ptx, builds)
        emit_lines(difflib.unified_diff(old, new, "before", "after", lineterm=""), arguments)
    else:
        report_sass_diff(builds[0].sass, builds[1].sass, arguments)


def _name(build: Build) -> str:
    return display_name(build.compiled.source.symbol)


def _ptx(build: Build) -> list[str]:
    return ptx_of(build.compiled.source, build.compiled.arch)


def _with_source_lines(build: Build) -> SassKernel:
    source, arch = build.compiled.source, build.compiled.arch
    cubin = compile_kernel(source, arch, line_info=True).cubin_path
    return read_sass(cubin, source.symbol, source_lines=True)[0]
