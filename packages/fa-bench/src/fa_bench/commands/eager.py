"""`fa-bench eager`."""

import argparse

from fa_bench.commands.common import reporting
from fa_bench.commands.messages import check_writable
from fa_bench.measure import device
from fa_bench.measure.dropin import time_drop_ins
from fa_bench.measure.environment import describe_environment
from fa_bench.measure.host_time import time_host
from fa_bench.measure.suites import DROP_INS, HOST_CALLS
from fa_profile.command import EXIT_CHECK_FAILED


def run(arguments: argparse.Namespace) -> int:
    check_writable(arguments.output, arguments.save)
    calls = [each for name, each in HOST_CALLS.items() if name in arguments.only]
    drop_ins = [each for name, each in DROP_INS.items() if name in arguments.only]
    with reporting(arguments) as results, device.open_gpu() as gpu:
        results.environment = describe_environment(gpu)
        time_host(gpu, calls, arguments.num_repeats, results)
        time_drop_ins(gpu, drop_ins, arguments.num_repeats, results)
        results.complete = True
    return EXIT_CHECK_FAILED if results.failures else 0
