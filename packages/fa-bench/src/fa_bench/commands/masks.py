"""`fa-bench masks`."""

import argparse
from dataclasses import replace

from fa_bench.commands.common import reporting, settings_of
from fa_bench.measure.mask_suite import MASKED
from fa_bench.measure.masks import time_masks, time_mod_calls
from fa_configs.enums import Pass
from fa_configs.sets import resolve_kernels
from fa_profile.command import EXIT_CHECK_FAILED, note


def run(arguments: argparse.Namespace) -> int:
    configs = resolve_kernels(arguments.kernels)
    workloads = [
        replace(workload, pass_=pass_)
        for name, workload in MASKED.items()
        for pass_ in arguments.passes
        if name in arguments.only and (name, pass_) != ("learnt_bias", Pass.FORWARD)
    ]
    with reporting(arguments) as (gpu, results):
        time_masks(gpu, workloads, configs, settings_of(arguments), results)
        if "host" in arguments.only:
            time_mod_calls(gpu, arguments.num_repeats, results)
    for each in results.refusals:
        note(f"{each.name} is left out of {each.workload.name}: {each.reason}")
    return EXIT_CHECK_FAILED if results.failures else 0
