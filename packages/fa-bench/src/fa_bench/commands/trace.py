"""`fa-bench trace`."""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch

import fa_kernels
from fa_bench.commands.common import target_of, uses_gpu
from fa_bench.commands.selection import chosen_kernels
from fa_bench.measure import device
from fa_bench.measure.inputs import Inputs, random_inputs
from fa_bench.measure.kernels import Kernel
from fa_bench.measure.timing import check_fits
from fa_bench.report.summary import case_of
from fa_bench.report.tables import shape_of
from fa_bench.report.timeline import PHASE_NAMES, WARPGROUP_WARPS, perfetto_json, shares
from fa_configs.architectures import HOPPER
from fa_configs.enums import Pass
from fa_configs.files import write_atomically
from fa_configs.workload import Workload
from fa_kernels import tools
from fa_profile.command import CommandError, note, warn
from fa_profile.output import Column, Fit, Row, check_writable, emit

MAX_TRACES = 8
MAX_EMULATED_SCORES = 1 << 24
WARMUPS = 3

COLUMNS = (
    Column("kernel", "Kernel", fit=Fit.NAME),
    Column("warpgroup", "Warpgroup"),
    Column("cycles", "Cycles", ","),
    *(
        Column(f"{p.name.lower()}_pct", f"{n.capitalize()} %", ".1f")
        for p, n in PHASE_NAMES.items()
    ),
)


def run(arguments: argparse.Namespace) -> int:
    from fa_bench.report.trace_plot import trace_png  # so that a missing matplotlib shows at once

    perfetto, picture = arguments.folder / "trace.json", arguments.folder / "trace.png"
    check_writable(arguments.output, perfetto, picture)
    target, on_gpu = target_of(arguments), uses_gpu(arguments)
    if target.arch != HOPPER:
        raise CommandError(f"only Hopper kernels are traced, and this is {target.arch}")
    if not on_gpu:
        note("No GPU is used. The emulator shows the order of events, and nothing of their time.")
        arguments.usual_seq_lens = (512,)
        arguments.batch = arguments.batch or (None if arguments.ragged else 1)
        arguments.heads = arguments.heads or (None if arguments.decode else arguments.kv_heads or 2)
    selection = chosen_kernels(arguments, target.arch)
    _check(selection, on_gpu)

    traces: dict[str, tools.Trace] = {}
    with nullcontext() if on_gpu else fa_kernels.emulate(HOPPER):
        for workload, kernels in selection.items():
            inputs = random_inputs(workload, torch.device("cuda" if on_gpu else "cpu"))
            case = f", {case_of(workload)}, {shape_of(workload)}" * (len(selection) > 1)
            for kernel in kernels:
                for _ in range(1 + WARMUPS * on_gpu):
                    traces[kernel.name + case] = _trace(inputs, kernel)
    for name, trace in traces.items():
        if not any(trace.warps):
            raise CommandError(f"{name}: the traced CTA had no work; choose a larger workload")
        if not trace.is_whole:
            note(f"{name}: the trace holds only the first part of the CTA's work")

    where, unit = (target.name, "cycles") if on_gpu else ("The emulator", "readings of its clock")
    write_atomically(picture, trace_png(traces, where, unit, arguments.start, arguments.cycles))
    write_atomically(perfetto, perfetto_json(traces, where, unit))
    if on_gpu:
        emit(COLUMNS, _rows(traces), arguments)
    elif arguments.output or arguments.format != "table":
        warn("there are no times to write as a table")
    note(f"saved {picture}, and {perfetto} for ui.perfetto.dev")
    return 0


def _check(selection: Mapping[Workload, list[Kernel]], on_gpu: bool) -> None:
    kernels = [kernel for each in selection.values() for kernel in each]
    if len(kernels) > MAX_TRACES:
        raise CommandError(f"the flags choose {len(kernels)} traces, and {MAX_TRACES} is the most")
    for kernel in kernels:
        if kernel.own or (kernel.config and kernel.config.FAMILY != "hopper"):
            raise CommandError(f"only our Hopper kernels are traced, and {kernel.name} is not one")
    if any(workload.pass_ is Pass.BOTH for workload in selection):
        raise CommandError("a trace is of one kernel: give --pass forward, backward, or a list")
    if on_gpu:
        with device.open_gpu() as gpu:
            check_fits(selection, gpu)
    elif any(w.heads * sum(q * k for q, k in w.sequences) > MAX_EMULATED_SCORES for w in selection):
        raise CommandError(f"with no GPU, a workload has at most {MAX_EMULATED_SCORES:,} scores")


def _trace(inputs: Inputs, kernel: Kernel) -> tools.Trace:
    workload = inputs.workload
    tensors = {"q": inputs.q.detach(), "k": inputs.k.detach(), "v": inputs.v.detach()}
    options: dict[str, Any] = {"config": kernel.config, "version": kernel.version}
    options |= {"causal": workload.causal, "deterministic": workload.deterministic}
    options["window_left"], options["window_right"] = workload.window
    if inputs.paged_cache:
        tensors["k"], tensors["v"], tensors["block_table"] = inputs.paged_cache
    if workload.decode:
        options["kv_cache"] = True
        tensors["cache_seqlens"] = inputs.table([keys for _, keys in workload.sequences])
    elif workload.lengths:
        options["max_seqlen_k"] = workload.seq_k
        tensors["cu_seqlens_q"] = inputs.table(inputs.query_offsets)
        tensors["cu_seqlens_k"] = inputs.table(inputs.key_offsets)
    if inputs.d_out is not None:
        tensors["d_o"] = inputs.d_out
    return tools.trace(tensors, **options)._replace(outputs={})


def _rows(traces: Mapping[str, tools.Trace]) -> Iterator[Row]:
    for name, trace in traces.items():
        for first in range(0, len(trace.warps), WARPGROUP_WARPS):
            warps = trace.warps[first : first + WARPGROUP_WARPS]
            yield {
                "kernel": name,
                "warpgroup": first // WARPGROUP_WARPS,
                "cycles": max(span.end for spans in warps for span in spans),
                **{f"{phase.name.lower()}_pct": pct for phase, pct in shares(warps).items()},
            }
