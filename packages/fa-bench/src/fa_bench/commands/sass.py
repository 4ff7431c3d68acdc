"""`fa-bench sass`."""

import argparse

from fa_bench.commands.common import chosen_builds
from fa_profile.command import CommandError
from fa_profile.sass_table import report_sass, report_sass_diff


def run(arguments: argparse.Namespace) -> int:
    builds = chosen_builds(arguments)
    if not arguments.diff:
        report_sass([build.sass for build in builds], arguments)
    elif len(builds) == 2:
        report_sass_diff(builds[0].sass, builds[1].sass, arguments)
    else:
        raise CommandError(f"--diff compares two kernels, and the flags choose {len(builds)}")
    return 0
