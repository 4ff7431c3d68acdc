"""`fa-bench run`."""

import argparse

from fa_bench.commands.selection import chosen_kernels
from fa_bench.measure import device
from fa_bench.measure.building import build_all
from fa_bench.measure.launching import launch_all
from fa_bench.measure.timing import check_fits
from fa_profile.command import note


def run(arguments: argparse.Namespace) -> int:
    arguments.seq_lens = None if arguments.ragged else [arguments.seq_len]
    arguments.d_heads = [arguments.d_head]
    references = ["v2"] * arguments.ref + ["v3"] * arguments.ref_v3 + (arguments.references or [])
    with device.open_gpu() as gpu:
        selection = chosen_kernels(arguments, gpu.target.arch)
        check_fits(selection, gpu)
        build_all(selection, gpu.target)
        launched = launch_all(gpu, selection, references, arguments.n_runs)
    for workload, name in dict.fromkeys(launched):
        note(f"ran {arguments.n_runs} x {name} on {workload}")
    return 0
