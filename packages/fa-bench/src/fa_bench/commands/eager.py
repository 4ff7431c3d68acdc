"""`fa-bench eager`."""

import argparse

from fa_bench.commands.common import reporting
from fa_bench.measure.dropin import time_drop_ins
from fa_bench.measure.host_time import time_host
from fa_bench.measure.suites import DROP_INS, HOST_CALLS
from fa_profile.command import EXIT_CHECK_FAILED


def run(arguments: argparse.Namespace) -> int:
    calls = [each for name, each in HOST_CALLS.items() if name in arguments.only]
    drop_ins = [each for name, each in DROP_INS.items() if name in arguments.only]
    with reporting(arguments) as (gpu, results):
        time_host(gpu, calls, arguments.num_repeats, results)
        time_drop_ins(gpu, drop_ins, arguments.num_repeats, results)
    return EXIT_CHECK_FAILED if results.failures else 0
