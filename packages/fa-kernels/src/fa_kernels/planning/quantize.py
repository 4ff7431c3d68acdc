"""Checks and launches csrc/kernels/auxiliary/quantize.cuh."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa_configs.architectures import HOPPER
from fa_configs.config import HALF_WIDTH
from fa_configs.enums import DType
from fa_configs.model import ceil_div
from fa_kernels.planning.planner import is_addressable
from fa_kernels.planning.shapes import FP8, Tensors
from fa_kernels.problem.call import check_index
from fa_kernels.problem.params import QuantizeParams
from fa_kernels.problem.source import problem_source
from fa_kernels.runtime.backend import backend_for
from fa_kernels.runtime.launch import BoundKernel, Buffer, Launch, Slot

THREADS = 256
PIECE_COLUMNS = 16
THREAD_PIECES = 8  # that a thread holds in its registers
_SHARED_BYTES = 64


@dataclass(frozen=True)
class _Config:
    dtype: DType
    has_fp8: bool  # instructions that convert to it
    thread_pieces: int = THREAD_PIECES


def check(tensors: Tensors) -> None:
    q, k, v = tensors.values()
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"q must be float16 or bfloat16, not {q.dtype}")
    for name, x in tensors.items():
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must be {q.dtype} like q, not {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}: move it there")
        if x.dim() != 4:
            raise ValueError(
                f"{name} must have the shape (batch, seq, heads, d), not {tuple(x.shape)}; "
                f"a ragged batch goes in as one sequence, {name}[None]"
            )
        if x.shape[3] % PIECE_COLUMNS or not 0 < x.shape[3] <= HALF_WIDTH:
            raise ValueError(
                f"the head size of {name} must be a multiple of {PIECE_COLUMNS} up to "
                f"{HALF_WIDTH}, not {x.shape[3]}"
            )
    agree = (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3]) and k.shape[:3] == v.shape[:3]
    if not agree or not q.shape[2] or not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(
            "q, k and v must have the shapes that flash_attn_func takes, not "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )


def empty_results(tensors: Tensors) -> Tensors:
    """The three FP8 tensors, and then their descales."""
    batch, _, kv_heads, _ = tensors["k"].shape
    return {f"{name}_fp8": x.new_empty(x.shape, dtype=FP8) for name, x in tensors.items()} | {
        f"{name}_descale": x.new_empty((batch, kv_heads), dtype=torch.float32)
        for name, x in tensors.items()
    }


def quantize(tensors: Tensors, rotate: bool) -> list[Tensor]:
    backend: Any = backend_for(tensors["q"].device)
    results = empty_results(tensors)
    batch, _, kv_heads, _ = tensors["k"].shape
    params, tickets, most_ctas = QuantizeParams(kv_heads=kv_heads), 0, 1
    for name, x in tensors.items():
        part, (_, seq, heads, cols) = getattr(params, name), x.shape
        pieces = seq * heads // kv_heads * cols // PIECE_COLUMNS
        check_index(f"the size of {name} for one KV head, over {PIECE_COLUMNS},", pieces)
        part.group, part.rows, part.cols = heads // kv_heads, seq * heads // kv_heads, cols
        part.rotated_cols = cols & -cols if rotate and name != "v" else 1
        part.rotation_norm = part.rotated_cols**0.5
        part.head_ctas = max(ceil_div(pieces, THREADS * THREAD_PIECES), 1)
        part.first_ticket = tickets
        tickets += batch * kv_heads * part.head_ctas
        most_ctas = max(most_ctas, part.head_ctas)

    kernel, launches = _kernel(backend, DType.parse(str(tensors["q"].dtype))), []
    # An SM holds two CTAs or more, which leaves room for a call on another stream.
    for steps in (
        [(True, True)] if most_ctas <= backend.sm_count else [(True, False), (False, True)]
    ):
        params.measures, params.rounds = steps
        copy = QuantizeParams.from_buffer_copy(params)
        launches.append(Launch(kernel, copy, tickets, uses_counter=True))
    given = {
        name: x if is_addressable(name, x) else x.clone(memory_format=torch.contiguous_format)
        for name, x in tensors.items()
    }
    workspace = {
        "peaks": Buffer((tickets,), torch.float32),
        "arrived": Buffer((tickets,), torch.int32, zeroed=most_ctas > 1),
    }
    backend.run(launches, given | results, workspace)
    return list(results.values())


@functools.cache
def _kernel(backend: Any, dtype: DType) -> BoundKernel:
    slots = [Slot(name, name) for name in ("peaks", "arrived")]
    for name in "qkv":
        slots.append(Slot(f"{name}.descales", f"{name}_descale"))
        for path, argument in ((f"{name}.given", name), (f"{name}.rounded", f"{name}_fp8")):
            slots.append(Slot(f"{path}.data", argument))
            for axis, role in enumerate(("batch", "row", "head")):
                slots.append(Slot(f"{path}.{role}_stride", argument, axis))
    source = problem_source(
        symbol=f"fa_quantize_{dtype.name.lower()}",
        header="kernels/auxiliary/quantize.cuh",
        kernel="fa::auxiliary::Quantize<Config>",
        structs={"Config": _Config(dtype, has_fp8=backend.arch == HOPPER)},
        params=QuantizeParams,
        threads=THREADS,
        shared_bytes=_SHARED_BYTES,
    )
    return BoundKernel(backend, source, QuantizeParams, slots, "ticket_counter")
