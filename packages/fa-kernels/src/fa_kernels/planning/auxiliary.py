"""Launches of the small kernels that run before or after attention."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from fa_configs.architectures import HOPPER, WARP_SIZE
from fa_configs.config import PANEL_BYTES
from fa_configs.enums import DType
from fa_configs.hopper import SUM_COLUMNS
from fa_configs.identity import KernelIdentity
from fa_configs.model import ceil_div, round_up
from fa_configs.traits import Traits
from fa_kernels.compiler.source import KernelSource
from fa_kernels.families.family import Splitting
from fa_kernels.planning.planner import Plan
from fa_kernels.planning.shapes import Tensors
from fa_kernels.planning.splits import Choice
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.call import MAX_INDEX, Call, check_index
from fa_kernels.problem.params import (
    PARTIALS,
    AppendToCacheParams,
    MergeSplitsParams,
    PlanBatchParams,
    Problem,
    StartRaggedParams,
    TransposeValuesParams,
)
from fa_kernels.problem.source import problem_source
from fa_kernels.runtime.launch import BoundKernel, Buffer, Launch

BLOCK_WARPS = 4
MERGE_CTA_COLUMNS = 512  # if each lane adds up all the splits of its own columns
MERGE_LANE_SPLITS = 4  # that a lane reads at once
MERGE_MAX_LANES = 8  # that share the splits of the same columns
MERGE_CTAS_PER_SM = 8
WIDE_SPLIT_COST = 512  # in keys: a wide head's partial results are large
PLAN_WORDS = 12  # that a BatchPlan has for each sequence
PLAN_CTA_QUERIES = 32  # all may be padding for it to clear, but its SM starts attention late


class AuxiliaryKernels:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._kernel = functools.cache(lambda bind, *arguments: bind(call, *arguments))
        self._offsets = [f"checked_{name}" for name in call.axes if name.startswith("cu_seqlens")]
        for name in self._offsets:
            call.add(name, (), torch.int32)

    def start_ragged(self, plan: Plan, problem: Problem) -> Launch:
        """It leaves the offsets that later launches use, and clears the rows that they skip."""
        self._add_offsets(plan)
        kernel = self._kernel(_bind_start_ragged)
        return Launch(kernel, StartRaggedParams(problem), self._call.target.sm_count)

    def plan_batch(self, plan: Plan, problem: Problem, choice: Choice, cut: Splitting) -> Launch:
        """It leaves "plan" for the chosen kernel, and starts a ragged batch too."""
        family, kernel, ctas = choice
        call, tile_rows = self._call, kernel.config.B_r
        self._add_offsets(plan)
        plan.workspace["plan"] = Buffer((PLAN_WORDS, plan.sizes.batch + 1), torch.int32)
        reach = (
            MAX_INDEX
            if call.reach_left is None or call.reach_right is None
            else call.reach_left + call.reach_right
        )
        window = min(reach + ceil_div(tile_rows, call.packable_heads), MAX_INDEX)
        params = PlanBatchParams(
            StartRaggedParams(problem),
            None,
            call.packable_heads,
            tile_rows,
            ctas,
            window,
            cut.splits,
            cut.split_tiles,
            WIDE_SPLIT_COST if kernel.config.halves > 1 else 0,
            family.only_reads(kernel),
        )
        clearing = ceil_div(plan.sizes.seq_q, PLAN_CTA_QUERIES) if call.is_ragged else 1
        return Launch(self._kernel(_bind_plan_batch), params, min(clearing, call.target.sm_count))

    def append_to_cache(self, plan: Plan, problem: Problem, tensors: Tensors) -> Launch:
        """With rotary, it also leaves the queries that attention must use in "rotated_q"."""
        call, sizes = self._call, plan.sizes
        params = AppendToCacheParams(problem)
        params.cache_batch, params.query_step = tensors["k"].shape[0], call.traits.is_masked
        rows = sizes.appended * call.kv_heads
        if "rotary_cos" in tensors:
            rotary, (positions, pairs) = params.rotary, tensors["rotary_cos"].shape
            rotary.positions, rotary.columns = positions, 2 * pairs
            rotary.interleaved = call.options.rotary_interleaved
            plan.workspace["rotated_q"] = Buffer(tensors["q"].shape, call.dtypes["q"])
            rows += sizes.seq_q * call.heads
        warps = rows if call.is_ragged else sizes.batch * rows
        return Launch(self._kernel(_bind_append), params, _blocks_for(warps) if sizes.batch else 0)

    def merge_splits(
        self, plan: Plan, problem: Problem, kernel: KernelIdentity, cut: Splitting
    ) -> Launch:
        """It also makes room for the partial results."""
        call, sizes = self._call, plan.sizes
        queries = sizes.seq_q if call.is_ragged else sizes.batch * sizes.seq_q
        partials = queries * cut.splits
        if cut.planned:
            tile_queries = min(ceil_div(kernel.config.B_r, call.packable_heads), sizes.seq_q)
            partials = min(partials, cut.split_tiles * tile_queries)
            queries = min(queries, partials // 2)
        check_index("the number of queries times num_splits", partials)
        check_index(
            "the size of an output that is merged", queries * call.heads * call.d_value // 4
        )
        plan.workspace["partial_o"] = Buffer((partials, call.heads, call.d_value), torch.float32)
        plan.workspace["partial_lse"] = Buffer((partials, call.heads), torch.float32)
        lanes = min(ceil_div(cut.splits, MERGE_LANE_SPLITS), MERGE_MAX_LANES)
        columns, sm_count = queries * call.heads * call.d_value, call.target.sm_count
        blocks, least = (ceil_div(columns * n, MERGE_CTA_COLUMNS) for n in (lanes, 1))
        if cut.planned:  # `lanes` is only a bound, and one CTA fits beside the forward kernel's
            blocks = min(blocks, max(least, sm_count))
        return Launch(
            self._kernel(_bind_merge, cut.planned),
            MergeSplitsParams(problem, None, cut.splits),
            min(blocks, MERGE_CTAS_PER_SM * sm_count),
            starts_early=call.target.arch == HOPPER,
        )

    def transpose_values(self, plan: Plan, problem: Problem, kernel: KernelIdentity) -> Launch:
        """It leaves "transposed_v", in the blocks that `kernel` walks."""
        config, sizes = kernel.config, plan.sizes
        blocks = sizes.batch * self._call.kv_heads * (ceil_div(sizes.seq_k, config.B_c) + 1)
        columns = config.d_value(kernel.traits) + SUM_COLUMNS
        plan.workspace["transposed_v"] = Buffer((blocks, columns, config.B_c), torch.uint8)
        return Launch(self.transposer(kernel), TransposeValuesParams(problem), blocks)

    def transposer(self, kernel: KernelIdentity) -> BoundKernel:
        block = _ValueBlock(DType.FP8, kernel.config.B_c, kernel.config.d_value(kernel.traits))
        bound: BoundKernel = self._kernel(_bind_transpose, block)
        return bound

    def kernels(self, packed: bool) -> list[BoundKernel]:
        """Those that some lengths need around a forward kernel that is, or is not, `packed`."""
        call = self._call
        kernels = [self._kernel(_bind_start_ragged)] if call.is_ragged else []
        if "new_k" in call.axes:
            kernels.append(self._kernel(_bind_append))
        if packed and (call.is_ragged or "cache_seqlens" in call.axes):
            kernels.append(self._kernel(_bind_plan_batch))
        return [*kernels, self._kernel(_bind_merge, False)] if packed else kernels

    def _add_offsets(self, plan: Plan) -> None:
        for name in self._offsets:
            plan.workspace[name] = Buffer((plan.sizes.batch + 1,), torch.int32)


def _ragged_binding(call: Call, within: str = "") -> Binding:
    binding = Binding(call)
    binding.problem(f"{within}problem")
    for side in "qk":
        binding.pointer(f"{within}given_{side}", f"cu_seqlens_{side}")
    for name in ("d_q", "d_k", "d_v"):
        binding.rows(within + name, name)
    return binding


def _bind_start_ragged(call: Call) -> BoundKernel:
    source = _source("start_ragged", StartRaggedParams, call.dtype.output)
    return _ragged_binding(call).kernel(source, StartRaggedParams)


def _bind_plan_batch(call: Call) -> BoundKernel:
    binding = _ragged_binding(call, "start.")
    binding.pointer("plan", "plan")
    kv_cache = call.traits.kv_cache
    lengths = Traits(
        varlen=call.is_ragged,
        kv_cache=kv_cache,
        page_rows=int(bool(call.page_size) and not kv_cache),
    )
    source = _source("plan_batch", PlanBatchParams, call.dtype.output, lengths, BLOCK_WARPS * 4)
    return binding.kernel(source, PlanBatchParams)


def _bind_append(call: Call) -> BoundKernel:
    binding = Binding(call)
    binding.problem()
    for name in ("new_k", "new_v", "rotated_q"):
        binding.rows(name, name)
    for part in ("cos", "sin"):
        binding.pointer(f"rotary.{part}", f"rotary_{part}")
        binding.stride(f"rotary.{part}_stride", f"rotary_{part}", "positions")
    new = DType.parse(str(call.dtypes["new_k"]))
    traits = Traits(fp8_cache=call.dtypes["k"] != call.dtypes["new_k"])
    source = _source("append_to_cache", AppendToCacheParams, new, traits)
    return binding.kernel(source, AppendToCacheParams)


def _bind_merge(call: Call, planned: bool) -> BoundKernel:
    binding = Binding(call)
    binding.problem()
    for name in PARTIALS:
        binding.pointer(f"problem.{name}", name)
    if planned:
        binding.pointer("plan", "plan")
    source = _source("merge_splits", MergeSplitsParams, call.dtype.output)
    return binding.kernel(source, MergeSplitsParams)


def _bind_transpose(call: Call, block: "_ValueBlock") -> BoundKernel:
    binding = Binding(call)
    binding.problem()
    binding.pointer("transposed_v", "transposed_v")
    row_bytes = round_up(block.d_value, PANEL_BYTES) + block.d_value + SUM_COLUMNS
    source = _source("transpose_values", TransposeValuesParams, block, None, block.B_c * row_bytes)
    return binding.kernel(source, TransposeValuesParams)


def _blocks_for(warps: int) -> int:
    check_index("the number of warps that append", warps)
    return ceil_div(warps, BLOCK_WARPS)


@dataclass(frozen=True)
class _Config:
    dtype: DType


@dataclass(frozen=True)
class _ValueBlock(_Config):
    B_c: int
    d_value: int


@functools.cache
def _source(
    name: str,
    params: type[ctypes.Structure],
    config: DType | _Config,
    traits: Traits | None = None,
    shared_bytes: int = 0,
) -> KernelSource:
    config = _Config(config) if isinstance(config, DType) else config
    dtype, structs = config.dtype, {"Config": config} | ({"Traits": traits} if traits else {})
    return problem_source(
        symbol=f"fa_{name}_{dtype.name.lower()}{'_to_fp8' if traits and traits.fp8_cache else ''}",
        header=f"kernels/auxiliary/{name}.cuh",
        kernel=f"fa::auxiliary::{params.__name__.removesuffix('Params')}<{', '.join(structs)}>",
        structs=structs,
        params=params,
        threads=BLOCK_WARPS * WARP_SIZE,
        shared_bytes=shared_bytes,
    )
