"""The kernels for sm_90a: tensor maps, persistent CTAs and clusters."""

import functools
from dataclasses import replace
from typing import Any

from fa_configs.architectures import HOPPER
from fa_configs.backward import BackwardKernelConfig, HopperBackwardKernelConfig
from fa_configs.config import MMA_TILE, KernelConfig
from fa_configs.defaults import default_config
from fa_configs.enums import Pass
from fa_configs.hopper import WARPGROUP_ROWS, HopperForwardKernelConfig
from fa_configs.identity import KernelIdentity
from fa_configs.model import ceil_div
from fa_configs.traits import Traits
from fa_kernels.compiler.source import KernelSource
from fa_kernels.families.family import Family, Grid, Splitting, Template
from fa_kernels.families.schedule import make_schedule
from fa_kernels.features.feature import Sizes
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.call import Call
from fa_kernels.problem.params import (
    BackwardParams,
    DqParams,
    HopperBackwardParams,
    HopperForwardParams,
)
from fa_kernels.problem.source import problem_source
from fa_kernels.runtime.launch import BoundKernel, Launch

# A CTA takes its next tile from the counter a whole tile early. Over few waves of equal tiles that
# balances worse than assigning them in advance.
MIN_WAVES_FOR_COUNTER = 10
# A cluster's CTAs wait for each other at the start of a tile. Many keys outweigh that, and so do
# many stages, which hide it.
MIN_KEYS_TIMES_STAGES = 4096
# Every CTA writes all the new rows. Up to here that takes less time than a launch.
MAX_OWN_APPEND_BYTES = 16 << 10
_LENGTH_TABLES = ("cache_seqlens", "seqused_k", "cu_seqlens_k")
_MOVING_KEYS = ("cache_batch_idx", "cache_leftpad", "new_k")

# As kernels/backward/hopper/dq_kernel.cuh has them.
DQ_THREADS, DQ_STAGES, DQ_OTHER_BYTES = 384, 4, 8 * 4096 + 512

# One consumer's time over a block of keys, from profiles on an H100.
MACS_PER_ROW_CYCLE = 32
SOFTMAX_CYCLES_PER_KEY = 7
HANDOVER_CYCLES = 200
MIN_GAIN = 1.1  # the estimate is rough, and lower tiles read K and V more often


class Hopper(Family):
    templates = {
        Pass.FORWARD: Template(
            "kernels/forward/hopper/kernel.cuh", "fa::forward::hopper::Kernel", HopperForwardParams
        ),
        Pass.BACKWARD: Template(
            "kernels/backward/hopper/kernel.cuh",
            "fa::backward::hopper::Kernel",
            HopperBackwardParams,
        ),
    }
    dq_vector = 4

    def trim(self, config: KernelConfig, call: Call, traits: Traits) -> KernelConfig:
        """Unused, the code for multicast still costs a microsecond a launch.

        A latent tile that reads its keys alone waits for memory, which prefetching only slows down.
        """
        assert isinstance(config, HopperForwardKernelConfig)
        if _may_share_keys(call, traits):
            return config
        prefetch_blocks = 0 if call.is_latent else config.prefetch_blocks
        return replace(config, multicast=False, prefetch_blocks=prefetch_blocks)

    def trim_backward(self, config: BackwardKernelConfig, traits: Traits) -> BackwardKernelConfig:
        """A slab's rows must have a length that the host knows, and no gaps."""
        assert isinstance(config, HopperBackwardKernelConfig)
        return replace(config, dq_kernel=False) if traits.varlen or traits.block_list else config

    def for_program(
        self, default: KernelConfig, traits: Traits, has_score: bool, may_be_flat: bool
    ) -> KernelConfig:
        assert isinstance(default, HopperForwardKernelConfig)
        if default.d_head == 128 and traits.block_list and not has_score:
            return replace(default, q_in_registers=True, l2_hints=True)  # a mask leaves room for Q
        if default.d_head == 128 and may_be_flat and not traits.is_decode:
            # Each fragment is tested for flatness, so long ones are cheaper.
            return default_config(HOPPER, default.dtype, 128, replace(traits, block_list=True))
        return default

    def for_long_score(self, default: BackwardKernelConfig) -> BackwardKernelConfig:
        """late_dq has two copies of a step, which a long score would be slow to compile for."""
        assert isinstance(default, HopperBackwardKernelConfig)
        return replace(default, late_dq=False)

    def can_keep_scores(self, config: KernelConfig) -> bool:
        """Above width 128, one warpgroup has S and the other dP."""
        return config.d_head <= 128

    def folds_stats(self, config: BackwardKernelConfig) -> bool:
        assert isinstance(config, HopperBackwardKernelConfig)
        return config.folded_stats

    def tile_costs(self, kernel: KernelIdentity) -> dict[int, float]:
        """A low tile is little faster: too few other consumers multiply during its softmax."""
        config = kernel.config
        width = config.d_head + config.d_value(kernel.traits)
        products = config.B_c * width // MACS_PER_ROW_CYCLE
        alone = products + config.B_c * SOFTMAX_CYCLES_PER_KEY + HANDOVER_CYCLES
        heights = range(config.B_r, 0, -WARPGROUP_ROWS)
        return {height: max(height, WARPGROUP_ROWS * alone / products) for height in heights}

    def only_reads(self, kernel: KernelIdentity) -> bool:
        """A decoding tile does, unless it gathers its keys, or they are FP8 or wide."""
        config, traits = kernel.config, kernel.traits
        has_16_bits = config.dtype.size_bytes == 2 and not traits.fp8_cache
        is_one_consumer = config.B_r == WARPGROUP_ROWS and config.halves == 1
        return has_16_bits and is_one_consumer and traits.page_rows != 1

    def ctas_per_block(self, config: BackwardKernelConfig) -> int:
        return config.halves

    def ends_of_dq(self, config: BackwardKernelConfig) -> tuple[bool, bool]:
        assert isinstance(config, HopperBackwardKernelConfig)
        return config.late_clear, config.fused_convert

    def bind_forward(self, binding: Binding, call: Call, kernel: KernelIdentity, q: str) -> None:
        config, traits = kernel.config, kernel.traits
        assert isinstance(config, HopperForwardKernelConfig)
        binding.pointer("trace", "trace")
        if traits.transposed_v:
            binding.pointer("transposed_v", "transposed_v")
        if traits.split_kv:
            binding.pointer("head_start.given_k", "cu_seqlens_k")
        for name in "kv":
            binding.rows(f"new_rows.{name}", f"new_{name}")
        for name in "kv" if traits.page_rows != 1 else ():
            binding.row_map(name, name, traits.page_rows or config.B_c)
        if not traits.pack_gqa:
            binding.row_map("q", q, WARPGROUP_ROWS)
        elif config.halves > 1 and call.group % WARPGROUP_ROWS == 0:
            binding.row_map("q", q, WARPGROUP_ROWS, rows_are_heads=True)
        if config.tma_store:
            binding.row_map("o", "o", MMA_TILE)  # each warp stores its own rows

    def bind_backward(self, call: Call, source: KernelSource, config: KernelConfig) -> BoundKernel:
        binding = Binding(call)
        binding.backward_params(within="common.")
        binding.pointer("trace", "trace")
        B_r, B_c = config.B_r, config.B_c
        box_rows = {"q": B_r, "d_o": B_r, "k": B_c, "v": B_c}
        box_rows |= dict.fromkeys(("d_q", "d_k", "d_v"), MMA_TILE)  # each warp stores its own rows
        for name, rows in box_rows.items():
            binding.row_map(name, name, rows)
        return binding.kernel(source, HopperBackwardParams, counter="common.ticket_counter")

    def bind_dq(self, call: Call, config: KernelConfig, traits: Traits) -> BoundKernel | None:
        assert isinstance(config, HopperBackwardKernelConfig)
        if not config.dq_kernel:
            return None
        call.add("slab", (), None)
        binding = Binding(call)
        binding.backward_params(within="common.")
        binding.row_map("k", "k", config.B_c)
        binding.row_map("d_q", "d_q", MMA_TILE)
        walk = {name: getattr(traits, name) for name in ("causal", "window", "chunked", "width")}
        source = _dq_source(replace(config, deterministic=False), Traits(**walk))
        return binding.kernel(source, DqParams, counter="common.ticket_counter")

    def appends_itself(self, call: Call, kernel: KernelIdentity, sizes: Sizes) -> bool:
        is_copy = "rotary_cos" not in call.axes and call.dtypes["k"].itemsize == 2
        size_bytes = sizes.batch * sizes.appended * call.kv_heads * call.kv_row_bytes
        can = is_copy and kernel.traits.split_kv and not call.is_ragged
        return can and 0 < size_bytes <= MAX_OWN_APPEND_BYTES

    def guess_plan(self, call: Call, params: Any, cut: Splitting, cache_batch: int) -> None:
        """Only where a sequence's length alone says which of its keys are read first."""
        has_lengths = not call.axes.keys().isdisjoint(_LENGTH_TABLES)
        is_plain = call.reach_left is None and call.axes.keys().isdisjoint(_MOVING_KEYS)
        if call.reads_cache and has_lengths and is_plain:
            guess, stacks = params.head_start, params.problem.batch * call.kv_heads
            guess.splits = max(min(call.target.sm_count // stacks, cut.splits), 1)
            guess.sequence_ctas, guess.cache_batch = guess.splits * call.kv_heads, cache_batch

    def forward_grid(
        self, call: Call, kernel: KernelIdentity, batch: int, seq_q: int, keys: int, cut: Splitting
    ) -> Grid:
        config, traits, sm_count = kernel.config, kernel.traits, call.target.sm_count
        assert isinstance(config, HopperForwardKernelConfig)
        packed = call.group if traits.pack_gqa else 1
        stacks, tile_rows = batch * call.heads // packed * cut.splits, config.B_r
        if not (traits.varlen or traits.block_list or cut.planned):
            tile_rows = _tile_rows(self.tile_costs(kernel), seq_q * packed, stacks, sm_count)
        cluster_size = _cluster_size(call, config, traits, batch, seq_q, keys, tile_rows)
        triangular = traits.bounded_right and not traits.bounded_left
        paired = triangular and config.persistent and not cut.planned
        schedule = make_schedule(
            call, traits, batch, seq_q, keys, cut, tile_rows, cluster_size, paired
        )
        tickets, resident = schedule.tickets, sm_count // cluster_size * cluster_size
        starts_early = cut.planned or traits.block_list
        if not config.persistent or tickets <= resident:
            return Grid(schedule, tickets, cluster_size, starts_early=starts_early)
        pays = traits.is_uneven or tickets >= MIN_WAVES_FOR_COUNTER * resident
        dynamic = traits.varlen or cut.planned or (config.draw_tickets and pays)
        return Grid(schedule, resident, cluster_size, dynamic, starts_early=starts_early)

    def backward_launch(
        self, call: Call, config: BackwardKernelConfig, kernel: BoundKernel, params: BackwardParams
    ) -> Launch:
        blocks = min(params.tickets, call.target.sm_count)
        mapped = HopperBackwardParams(common=params)
        # It takes a ticket at once, and the slab before this one may still be using the counter.
        is_first = params.slab.kv_heads.begin == params.slab.blocks.begin == 0
        return Launch(kernel, mapped, blocks, uses_counter=True, starts_early=is_first)


@functools.cache
def _dq_source(config: KernelConfig, traits: Traits) -> KernelSource:
    stage_bytes = config.B_c * (config.d_head + 2 * config.B_r) * config.dtype.size_bytes
    return problem_source(
        symbol=f"fa_backward_dq_{config.dtype.name.lower()}_{config.d_head}",
        header="kernels/backward/hopper/dq_kernel.cuh",
        kernel="fa::backward::hopper::DqKernel<Config, Traits>",
        structs={"Config": config, "Traits": traits},
        params=DqParams,
        threads=DQ_THREADS,
        shared_bytes=DQ_STAGES * stage_bytes + DQ_OTHER_BYTES,
    )


def _tile_rows(costs: dict[int, float], rows: int, heads: int, sm_count: int) -> int:
    """Lower tiles leave consumers idle, which pays if whole SMs would be idle instead."""
    times = {
        height: ceil_div(heads * ceil_div(rows, height), sm_count) * cost
        for height, cost in costs.items()
    }
    full, lower = max(times), min(times, key=times.__getitem__)
    return lower if times[lower] * MIN_GAIN < times[full] else full


def _may_share_keys(call: Call, traits: Traits) -> bool:
    """Two tiles do if they are of one KV head's query heads or, with no mask, of one head.

    So do two packed tiles of one query, which a latent cache's 128 heads make common.
    """
    if traits.pack_gqa:
        return call.is_latent and call.group % (2 * WARPGROUP_ROWS) == 0
    if traits.is_decode or call.page_size or traits.program:
        return False
    return call.group % 2 == 0 or not (traits.is_masked or traits.varlen)


def _cluster_size(
    call: Call,
    config: HopperForwardKernelConfig,
    traits: Traits,
    batch: int,
    seq_q: int,
    keys: int,
    tile_rows: int,
) -> int:
    """2 if every tile has a partner that sees the same keys, and it pays to load those once."""
    sm_count = call.target.sm_count
    if not config.multicast or sm_count < 2 or not _may_share_keys(call, traits):
        return 1
    if traits.pack_gqa:
        return 2
    if call.reach_left is not None and call.reach_right is not None:
        keys = min(keys, call.reach_left + 1 + call.reach_right)
    rows = call.heads * seq_q * (1 if traits.varlen else batch)
    fills_gpu = rows > sm_count * config.B_r  # or it has power to spare
    if not fills_gpu or keys * config.stages < MIN_KEYS_TIMES_STAGES:
        return 1
    return 2 if call.group % 2 == 0 or ceil_div(seq_q, tile_rows) % 2 == 0 else 1
