"""What tools such as fa-bench need besides the public functions. They import nothing else."""

from collections.abc import Collection
from typing import Any

import torch

from fa_configs.config import KernelConfig
from fa_configs.enums import DType, Pass
from fa_configs.model import ceil_div
from fa_configs.steps import get_step
from fa_configs.workload import Workload
from fa_kernels.autograd import invariance
from fa_kernels.compiler.compile import CompiledKernel, compile_kernel, compile_many, compile_ptx
from fa_kernels.compiler.headers import CSRC, included_headers
from fa_kernels.compiler.nvrtc import CompileError
from fa_kernels.compiler.nvrtc import version as nvrtc_version
from fa_kernels.compiler.source import KernelSource
from fa_kernels.emulator.faults import KernelFault
from fa_kernels.emulator.host_compiler import build_kernel as build_for_emulator
from fa_kernels.planning.backward import BackwardPlanner
from fa_kernels.planning.forward import ForwardPlanner, ForwardPlannerWithLse
from fa_kernels.planning.planner import Planner
from fa_kernels.planning.scalars import parse
from fa_kernels.planning.shapes import allowed_axes, expected_dtype
from fa_kernels.planning.tracing import Phase, Span, Trace, trace
from fa_kernels.planning.tuned import tuning_path
from fa_kernels.problem.options import Options
from fa_kernels.runtime.cuda import cuda_backend
from fa_kernels.runtime.launch import Target

__all__ = [
    "CSRC",
    "CompileError",
    "CompiledKernel",
    "KernelFault",
    "KernelSource",
    "Phase",
    "Span",
    "Target",
    "Trace",
    "build_for_emulator",
    "compile_kernel",
    "compile_many",
    "compile_ptx",
    "gpu_target",
    "included_headers",
    "nvrtc_version",
    "plan",
    "trace",
    "tuning_path",
]


def gpu_target(index: int) -> Target:
    gpu = cuda_backend(index)
    return Target(gpu.arch, gpu.name, gpu.sm_count)


def plan(
    workload: Workload,
    target: Target,
    config: KernelConfig | None = None,
    version: str | None = None,
    *,
    d_value: int | None = None,
    with_tensors: Collection[str] = (),
    any_length: bool = False,
    **options: Any,
) -> list[KernelSource]:
    """The kernels that `workload` launches, in order, forward pass first. Nothing is allocated.

    It raises what the real call would. `with_tensors` names optional tensors that the call has,
    and `options` are further fields of `Options`. With `kv_cache=False`, a server's step goes
    through `flash_attn_varlen_func`. `any_length` adds the kernels that other lengths would launch.
    FP8 tensors come with descales.
    """
    w, d_value = workload, d_value or workload.value_width
    version = version and get_step(version).pinned
    settings = Options(causal=w.causal, window_left=w.window[0], window_right=w.window[1])
    settings = settings._replace(config=config, version=version, deterministic=w.deterministic)
    settings = settings._replace(kv_cache=w.decode, batch_invariant=bool(invariance.open_blocks))
    settings = parse(settings._replace(**options))
    sizes = {"batch": w.batch, "batch + 1": w.batch + 1, "cache_batch": w.batch, "d_value": d_value}
    sizes |= {name: getattr(w, name) for name in ("heads", "kv_heads", "seq_q", "seq_k", "d_head")}
    sizes["seq_new"] = w.seq_q
    names = ["q", "k", "v", *with_tensors, *["dropout_seed"] * bool(settings.dropout_p)]
    if settings.kv_cache:
        names.append("cache_seqlens")
        if w.query_lengths and len(set(w.query_lengths)) > 1:
            names.append("cu_seqlens_q")
            sizes["seq_q"], settings = sum(w.query_lengths), settings._replace(max_seqlen_q=w.seq_q)
    elif w.lengths is not None:
        names += ["cu_seqlens_q", "cu_seqlens_k"]
        sizes |= {"seq_q": sum(w.query_lengths or w.lengths), "seq_k": sum(w.lengths)}
        settings = settings._replace(max_seqlen_q=w.seq_q, max_seqlen_k=w.seq_k)
    if size := w.page_size:
        names.append("block_table")
        sizes |= {"page_size": size, "max_pages": ceil_div(w.seq_k, size)}
        sizes["pages"] = sum(ceil_div(length, size) for _, length in w.sequences)
    if w.kv_dtype is DType.FP8:
        names += [f"{name}_descale" for name in ("kv" if w.fp8_cache else "qkv")]
    passes: list[tuple[type[Planner], list[str]]] = [(ForwardPlanner, names)]
    if any_length and w.dtype is DType.FP8:  # which has a kernel of its own for the log-sum-exp
        passes.append((ForwardPlannerWithLse, names))
    if w.pass_ is not Pass.FORWARD:
        passes.append((BackwardPlanner, [*names, "o", "lse", "d_o"]))

    axes, sources = allowed_axes(names, settings), []
    elements = {"k": w.kv_dtype, "v": w.kv_dtype, "new_k": w.dtype.output, "new_v": w.dtype.output}

    def empty(name: str) -> torch.Tensor:
        dtype = expected_dtype(name, getattr(torch, elements.get(name, w.dtype).torch_name))
        return torch.empty([sizes[axis] for axis in axes[name][0]], dtype=dtype, device="meta")

    for kind, given in passes:
        tensors = {name: empty(name) for name in given}
        planner = kind(target, tensors, settings)
        sources += [launch.kernel.source for launch in planner.plan(tensors, settings).launches]
        if any_length and isinstance(planner, ForwardPlanner):
            sources += [kernel.source for kernel in planner.other_kernels(tensors)]
    return sources
