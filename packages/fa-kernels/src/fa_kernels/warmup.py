"""Compiles kernels ahead of their first use, by planning calls on tensors that do not exist."""

from collections.abc import Iterator
from typing import Any

import torch

from fa_configs.architectures import get_architecture
from fa_configs.config import HEAD_TILES
from fa_configs.enums import DType, Pass
from fa_configs.workload import Workload
from fa_kernels.compiler.compile import compile_many
from fa_kernels.compiler.nvrtc import CompileError
from fa_kernels.planning.backward import plan_backward
from fa_kernels.planning.call import Call, Options
from fa_kernels.planning.checks import expected_dtype
from fa_kernels.planning.forward import plan_forward
from fa_kernels.planning.plan import Planner, Target
from fa_kernels.planning.selection import MAX_PACKED_QUERIES
from fa_kernels.planning.tensors import TensorSpec, TensorTable
from fa_kernels.runtime.backend import backend_for

_Shapes = dict[str, tuple[int, ...]]

_DEFAULT_WORKLOADS = tuple(
    Workload.standard(1024, d_head, heads=heads, kv_heads=4, dtype=dtype, causal=causal)
    for dtype in DType
    for d_head in HEAD_TILES
    for causal in (False, True)
    for heads in (8, 12)  # under a mask, only an even group has multicast
)


def precompile(
    *workloads: Workload,
    arch: str | None = None,
    softcap: bool = False,
    alibi: bool = False,
    sinks: bool = False,
    cache_leftpad: bool = False,
    d_value: int | None = None,
) -> list[str]:
    """Fills the cache, on every core, with the kernels that calls like `workloads` will need.

    Their lengths and batch sizes do not matter. With no workload, it compiles the dense forward
    kernels of both types and every tile width, causal and not.

    Args:
        arch: Such as "sm_90a", to compile with no GPU. By default, the current GPU with its
            tuned configs.
        softcap, alibi, sinks, cache_leftpad: Whether the calls will use that option.
        d_value: The head size of V, if it is not that of Q.

    Returns:
        The kernels' symbols.
    """
    target = _target(arch)
    sources = []
    for workload in workloads or _DEFAULT_WORKLOADS:
        if not isinstance(workload, Workload):
            raise TypeError(f"precompile takes fa_configs.Workload values, not {workload!r}")
        extras: _Shapes = {}
        if alibi:
            extras["alibi_slopes"] = (workload.heads,)
        if sinks:
            extras["sinks"] = (workload.heads,)
        if cache_leftpad and workload.decode:
            extras["cache_leftpad"] = (1,)
        options = Options(None, workload.causal, *workload.window, softcap=float(softcap))
        for planner, shapes, changes in _calls(workload, d_value or workload.d_head):
            call = Call(_table(shapes | extras, workload.dtype), options._replace(**changes))
            sources += [launch.source for launch in planner(call, target)]

    sources = list(dict.fromkeys(sources))
    for result in compile_many(sources, target.arch):
        if isinstance(result, CompileError):
            raise result
    return [source.symbol for source in sources]


def _target(arch: str | None) -> Target:
    if arch is not None:
        return Target(get_architecture(arch).name, name=arch, sm_count=1)
    if not torch.cuda.is_available():
        raise RuntimeError('There is no GPU to compile for. Name one: precompile(arch="sm_90a")')
    gpu = backend_for(torch.device("cuda"))
    return Target(gpu.arch, gpu.name, gpu.sm_count)


def _calls(workload: Workload, d_value: int) -> Iterator[tuple[Planner, _Shapes, dict[str, Any]]]:
    """One small call for each kernel that the workload can reach as its lengths change."""
    batch = () if workload.lengths is not None else (1,)
    rows = workload.page_size or 16

    def heads_of(rows: int) -> _Shapes:
        keys = (*batch, rows, workload.kv_heads)
        return {"k": (*keys, workload.d_head), "v": (*keys, d_value)}

    if workload.decode:
        shapes = heads_of(rows) | {f"new_{name}": shape for name, shape in heads_of(1).items()}
        if workload.page_size:
            shapes["block_table"] = (1, 1)
        for seq_q, num_splits in ((1, 1), (1, 2), (MAX_PACKED_QUERIES + 1, 1)):
            q = (1, seq_q, workload.heads, workload.d_head)
            changes = {"kv_cache": True, "cache_length": 0, "num_splits": num_splits}
            yield plan_forward, {"q": q, **shapes}, changes
        return

    shapes = {"q": (*batch, rows, workload.heads, workload.d_head), **heads_of(rows)}
    if workload.lengths is not None:
        shapes |= {"cu_seqlens_q": (2,), "cu_seqlens_k": (2,)}
    yield plan_forward, shapes, {}
    if workload.pass_ is not Pass.FORWARD:
        out = (*batch, rows, workload.heads, d_value)
        yield (
            plan_backward,
            shapes | {"o": out, "lse": (*batch, workload.heads, rows), "d_o": out},
            {},
        )


def _table(shapes: _Shapes, dtype: DType) -> TensorTable:
    element = getattr(torch, dtype.torch_name)
    return TensorTable(
        TensorSpec.contiguous(name, shape, expected_dtype(name, element), torch.device("meta"))
        for name, shape in shapes.items()
    )
