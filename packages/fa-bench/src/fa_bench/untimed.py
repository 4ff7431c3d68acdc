"""What can be known about a kernel without a GPU: its resources, and its error when emulated."""

from dataclasses import replace

import torch
from tqdm import tqdm

import fa_kernels
from fa_bench.accuracy import Checker
from fa_bench.building import Build, Builds
from fa_bench.contenders import our_contender
from fa_bench.inputs import random_inputs
from fa_bench.kernels import Kernel
from fa_bench.summary import case_of
from fa_configs.workload import Workload
from fa_kernels.reference import Accuracy
from fa_profile.output import Column, Row

EMULATED_LENGTH = 256

RESOURCE_COLUMNS = (
    Column("registers", "Regs"),
    Column("spill_bytes", "Spills (B)"),
    Column("shared_bytes", "Shared (B)"),
)
UNTIMED_COLUMNS = (
    Column("label", "Kernel Name"),
    Column("case", "Case"),
    Column("d_head", "d_head"),
    Column("seq_len", "seq_len"),
    Column("arch", "Arch"),
    *RESOURCE_COLUMNS,
    Column("attn_gflop", "Attn GFLOP", ",.1f"),
    Column("error", "Emulator error", ".1e"),
    Column("allowed_error", "Allowed", ".1e"),
    Column("accurate", "Accurate"),
)


def resources(build: Build) -> dict[str, object]:
    record = build.record
    return {
        "registers": record.used_registers,
        "spill_bytes": record.spill_stores,
        "shared_bytes": build.compiled.source.shared_bytes,
    }


def label_of(kernel: Kernel, build: Build) -> str:
    config = str(build.identity.config)
    return kernel.name if config in kernel.name else f"{kernel.name} {config}"


def shrunk(workload: Workload) -> Workload:
    """The same kind of workload at a size that the emulator runs in about a second."""
    length = min(workload.seq_k, EMULATED_LENGTH)
    lengths = (length, length // 3) if workload.lengths else None
    return replace(
        workload,
        batch=len(lengths) if lengths else 1,
        heads=workload.heads // workload.kv_heads,
        kv_heads=1,
        seq_q=min(workload.seq_q, length),
        seq_k=length,
        lengths=lengths,
        window=(min(workload.window[0], length // 2), min(workload.window[1], length // 2)),
    )


def emulated_accuracy(kernel: Kernel, workload: Workload, arch: str) -> Accuracy:
    inputs = random_inputs(workload, torch.device("cpu"))
    with fa_kernels.emulate(arch):
        results = our_contender(kernel).bind(inputs)()
    return Checker(inputs, every_head=True).check(results)


def untimed_rows(builds: Builds, arch: str) -> list[Row]:
    small = dict.fromkeys((kernel, shrunk(w)) for w, built in builds.items() for kernel in built)
    progress = tqdm(small, "emulating", leave=False, disable=None, unit="kernel")
    accuracies = {case: emulated_accuracy(*case, arch) for case in progress}
    return [
        {
            "label": label_of(kernel, build),
            "case": case_of(workload),
            "d_head": workload.d_head,
            "seq_len": workload.seq_k,
            "arch": arch,
            "attn_gflop": workload.matmul_flop / 1e9,
            **resources(build),
            "error": (accuracy := accuracies[kernel, shrunk(workload)]).error,
            "allowed_error": accuracy.allowed_error,
            "accurate": accuracy.passed,
        }
        for workload, built in builds.items()
        for kernel, build in built.items()
    ]
