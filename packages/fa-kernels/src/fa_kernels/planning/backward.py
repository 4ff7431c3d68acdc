"""Plans the backward pass. docs/backward.md explains how its kernels share the work."""

from dataclasses import replace
from typing import Any

import torch

from fa_configs.backward import STAT_TERMS_BYTES, STATS_BYTES, BackwardKernelConfig
from fa_configs.config import MMA_TILE, KernelConfig
from fa_configs.defaults import default_backward_config
from fa_configs.enums import Pass
from fa_configs.identity import KernelIdentity
from fa_configs.model import ceil_div
from fa_configs.traits import Traits
from fa_kernels import features
from fa_kernels.compiler.source import KernelSource
from fa_kernels.families import FALLBACK, family_of, source_for
from fa_kernels.features.feature import Sizes
from fa_kernels.planning.auxiliary import AuxiliaryKernels
from fa_kernels.planning.backward_sources import (
    FLOAT_BYTES,
    ConvertConfig,
    PreprocessConfig,
    strip_source,
    sum_sinks_source,
)
from fa_kernels.planning.checks import check_config_fits
from fa_kernels.planning.cuts import Work, choose_cut
from fa_kernels.planning.planner import Plan, Planner, portable_only
from fa_kernels.planning.programs import learnt_names
from fa_kernels.planning.shapes import Tensors
from fa_kernels.planning.slabs import Slabs, choose_slabs
from fa_kernels.planning.tuned import tuned_config
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.call import check_index
from fa_kernels.problem.options import Options
from fa_kernels.problem.params import BackwardParams, DqParams
from fa_kernels.problem.source import require_carried
from fa_kernels.runtime.launch import BoundKernel, Buffer, Launch

LEARNABLE = ("q", "k", "v", *(name for name, t in features.TENSORS.items() if t.learnable))
KEY_SEMAPHORES = 2  # of a strip, for each half


def learnt(tensors: Tensors, options: Options) -> list[str]:
    """The tensors that get a gradient."""
    return [name for name in LEARNABLE if name in tensors] + learnt_names(options.program)


class BackwardPlanner(Planner):
    """The outputs are "d_<name>" for each name in `learnt`, in that order."""

    PASS = Pass.BACKWARD

    def __init__(self, target: Any, tensors: Tensors, options: Options) -> None:
        super().__init__(target, tensors, options)
        call, self.config = self.call, self._choose_config()
        config, self._family = self.config, family_of(self.config)
        traits = self._family.backward_traits(call.traits)
        config.validate(call.target.arch, traits)
        for name in tensors.keys() & LEARNABLE:
            self._declare(f"d_{name}", name, tensors[name].dtype)
        for name in learnt_names(options.program):
            call.add(f"d_{name}", (), torch.float32)
        if "sinks" in tensors:
            self._declare("sink_terms", "lse", torch.float32)
        self._starts_dq, self._finishes_dq = ends = self._family.ends_of_dq(config)
        self._waits_for_dq = config.deterministic or any(ends)
        self._folds_stats = self._family.folds_stats(config)
        buffers = ("stats", "stat_terms", "dq_sums", "dkv_sums", "dkv_semaphores")
        for name in (*buffers, *["dq_semaphores"] * self._waits_for_dq):
            call.add(name, (), None)
        self._auxiliary = AuxiliaryKernels(call)

        self._dq = self._family.bind_dq(call, config, traits)
        kernel = KernelIdentity(config, traits)
        main = self._with_program(source_for(kernel), config)
        self._main = self._family.bind_backward(call, main, config)
        ctas = call.target.sm_count * self._family.ctas_per_sm(kernel, call.target.arch)
        self._ctas_per_block = self._family.ctas_per_block(config)
        self._slots = max(ctas // self._ctas_per_block, 1)
        shape, padded = (config.dtype, config.d_head), replace(traits, width=0)
        preprocess = PreprocessConfig(*shape, config.B_r, config.B_c, *ends, self._folds_stats)
        convert = ConvertConfig(*shape, self._family.dq_vector)
        self._preprocess = self._bind(
            self._with_program(strip_source("preprocess", preprocess, padded, 2), None)
        )
        self._convert = self._bind(
            strip_source("convert", convert, Traits(varlen=traits.varlen), 1)
        )
        self._sum_sinks = self._bind(sum_sinks_source())
        require_carried(call.features, traits, self._main.source, self._preprocess.source)

    def _choose_config(self) -> BackwardKernelConfig:
        """A forward config that the caller gave only chooses the family."""
        call, config = self.call, self.call.options.config
        if isinstance(config, BackwardKernelConfig):
            check_config_fits(call, config)
        else:
            family = config.FAMILY if config else FALLBACK if portable_only() else None
            config = self._default_config(family)
            config = config if family else tuned_config(call.target, config, call.traits)
            keeps_scores = self._program and self._program.keeps_scores
            if keeps_scores and not family_of(config).can_keep_scores(config):
                config = self._default_config(FALLBACK)
        assert isinstance(config, BackwardKernelConfig)
        if call.options.deterministic:
            config = replace(config, deterministic=True)
        return family_of(config).trim_backward(config, call.traits)

    def _default_config(self, family: str | None) -> KernelConfig:
        call = self.call
        default = default_backward_config(call.target.arch, call.dtype, call.tile_width, family)
        return self._program.backward_config(default) if self._program else default

    def _bind(self, source: KernelSource) -> BoundKernel:
        binding = Binding(self.call)
        binding.backward_params()
        return binding.kernel(source, BackwardParams)

    def _fill(self, plan: Plan, tensors: Tensors) -> None:
        call, config, sizes, workspace = self.call, self.config, plan.sizes, plan.workspace
        self._add_outputs(plan, tensors)
        plan.zero_outputs = not (sizes.batch and sizes.seq_q and sizes.seq_k)
        if not sizes.batch or not sizes.seq_q:
            return

        strips = call.heads * self._tiles(sizes, sizes.seq_q, MMA_TILE)
        padded = call.heads * self._tiles(sizes, sizes.seq_q, config.B_r) * (config.B_r // MMA_TILE)
        check_index("the number of strips in the backward pass", padded)
        workspace["stats"] = Buffer((padded, STATS_BYTES), torch.uint8)
        workspace["stat_terms"] = Buffer(
            (padded * self._folds_stats, STAT_TERMS_BYTES), torch.uint8
        )
        params = BackwardParams(call.problem(sizes))
        if self._program:
            self._program.fill(plan, params.problem, tensors, config)
        work = self._work(sizes)
        slabs = self._choose_slabs(work, strips) if self._dq else None
        cut_heads = self._cut(params, sizes, slabs.share_of(work) if slabs else work)
        self._add_sums(plan, strips, slabs.split_blocks if slabs else 1, cut_heads)
        if slabs:
            workspace["slab"] = Buffer((slabs.size_bytes(work),), torch.uint8)
        if call.is_ragged:
            plan.launches.append(self._auxiliary.start_ragged(plan, params.problem))
        plan.launches.append(Launch(self._preprocess, params, padded))
        if "sinks" in tensors:
            workspace["sink_terms"] = Buffer(tensors["lse"].shape, torch.float32, call.is_ragged)
            plan.launches.append(Launch(self._sum_sinks, params, call.heads))
        if sizes.seq_k and slabs:
            self._add_slabs(plan, params, work, slabs)
        elif sizes.seq_k:
            plan.launches.append(self._family.backward_launch(call, config, self._main, params))
        if sizes.seq_k and not self._finishes_dq:
            plan.launches.append(Launch(self._convert, params, strips))

    def _cut(self, params: BackwardParams, sizes: Sizes, work: Work) -> int:
        """Sets the parts and the tickets, and returns how many KV heads have parts."""
        call, cut = self.call, choose_cut(work)
        params.parts = cut.head_parts, cut.query_parts
        params.section_stacks, params.tail_kv_heads = cut.section_stacks, cut.tail_stacks
        blocks = call.kv_heads * self._tiles(sizes, sizes.seq_k, self.config.B_c)
        cut_blocks = cut.tail_stacks * work.key_blocks or blocks
        tickets = (blocks + (cut.parts - 1) * cut_blocks) * self._ctas_per_block
        check_index("the number of key blocks", tickets + call.target.sm_count)
        params.tickets = tickets
        return min(cut.tail_stacks or call.kv_heads, call.kv_heads) if cut.parts > 1 else 0

    def _choose_slabs(self, work: Work, strips: int) -> Slabs:
        sums_bytes = strips * MMA_TILE * self.config.d_head * FLOAT_BYTES
        most_blocks = self._most_visits(self.config.B_r, self.config.B_c, work.key_blocks)
        return choose_slabs(work, most_blocks, sums_bytes)

    def _add_slabs(self, plan: Plan, params: BackwardParams, work: Work, slabs: Slabs) -> None:
        """For each slab, the main kernel and then the one for dQ."""
        call, config = self.call, self.config
        assert self._dq
        parts = params.parts.by_heads * params.parts.by_queries
        block_bytes = config.B_c * config.d_head * config.dtype.size_bytes
        for stacks, blocks in slabs.each(work):
            main = BackwardParams.from_buffer_copy(params)
            ranges = (stacks.start, stacks.stop), (blocks.start, blocks.stop)
            main.slab = None, *ranges, slabs.row_tiles, slabs.split_blocks
            main.tickets = parts * len(stacks) * len(blocks)
            dq = DqParams(common=main)
            dq.common.tickets = slabs.dq_tickets(work, stacks, blocks)
            dq.common.section_stacks = slabs.dq_section_heads(work, block_bytes)
            ctas = min(dq.common.tickets, call.target.sm_count)
            plan.launches += [
                self._family.backward_launch(call, config, self._main, main),
                Launch(self._dq, dq, ctas, uses_counter=True, starts_early=True),
            ]

    def _most_visits(self, rows: int, block_rows: int, blocks: int) -> int:
        """How many of `blocks` some neighbouring queries meet at most, or some keys."""
        left, right = self.call.reach_left, self.call.reach_right
        if left is None or right is None:
            return blocks
        return max(min(ceil_div(left + right + rows, block_rows) + 1, blocks), 1)

    def _add_outputs(self, plan: Plan, tensors: Tensors) -> None:
        call, sizes, heads_first = self.call, plan.sizes, self.call.options.heads_first
        for name, rows, heads, width in (
            ("q", sizes.seq_q, call.heads, call.d_head),
            ("k", sizes.seq_k, call.kv_heads, call.d_head),
            ("v", sizes.seq_k, call.kv_heads, call.d_value),
        ):
            shape, strides, dtype = self._rows(sizes.batch, rows, heads, width, heads_first)
            if heads_first and tensors[name].is_contiguous():  # or autograd would copy it into that
                strides = (heads * rows * width, rows * width, width, 1)
            plan.outputs[f"d_{name}"] = shape, strides, dtype
        for name in learnt(tensors, call.options)[3:]:
            like = torch.empty(tensors[name].shape, device="meta")
            plan.outputs[f"d_{name}"] = like.shape, like.stride(), torch.float32
        plan.summed = [f"d_{name}" for name in learnt_names(call.options.program)]

    def _tiles(self, sizes: Sizes, rows: int, tile_rows: int) -> int:
        """Of one head, as the kernels number them: a ragged batch has some to spare."""
        if self.call.is_ragged:
            return rows // tile_rows + sizes.batch
        return sizes.batch * ceil_div(rows, tile_rows)

    def _add_sums(self, plan: Plan, strips: int, whole_blocks: int, cut_heads: int) -> None:
        """A CTA sums dQ on its own over `whole_blocks`. The first `cut_heads` have parts."""
        call, config, sizes, workspace = self.call, self.config, plan.sizes, plan.workspace
        if self._waits_for_dq:
            workspace["dq_semaphores"] = Buffer((strips, config.d_head // MMA_TILE), torch.int32)
        if self._starts_dq and self._finishes_dq and sizes.seq_k <= whole_blocks * config.B_c:
            strips = 0  # one CTA starts and finishes every sum
        workspace["dq_sums"] = Buffer((strips, MMA_TILE * config.d_head), torch.float32)
        key_strips = cut_heads * self._tiles(sizes, sizes.seq_k, MMA_TILE)
        columns = config.d_head + config.d_value(call.traits)
        workspace["dkv_sums"] = Buffer((key_strips, MMA_TILE * columns), torch.float32)
        semaphores = config.halves * KEY_SEMAPHORES
        workspace["dkv_semaphores"] = Buffer((key_strips, semaphores), torch.int32)

    def _work(self, sizes: Sizes) -> Work:
        """A ragged batch counts as even. Its maximum lengths must not change the gradients."""
        call, config = self.call, self.config
        sequences = sizes.batch if call.is_ragged else 1
        queries, keys = (max(ceil_div(n, sequences), 1) for n in (sizes.seq_q, sizes.seq_k))
        tiles, blocks = ceil_div(queries, config.B_r), ceil_div(keys, config.B_c)
        most = mean = self._most_visits(config.B_c, config.B_r, tiles)
        if call.traits.is_uneven and most == tiles:  # as under a causal mask
            diagonal = min(queries, keys)
            most = ceil_div(diagonal, config.B_r)
            mean = ceil_div(most * (2 * keys - diagonal), 2 * keys)
        step_bytes = config.B_r * (call.kv_row_bytes + (not self._dq) * config.d_head * FLOAT_BYTES)
        stacks = sizes.batch * call.kv_heads
        shape = stacks, call.group, blocks, tiles, most, mean, step_bytes
        may_have_tail = not (call.is_ragged or call.traits.program or self._dq)
        may = not call.traits.block_list, may_have_tail
        return Work(*shape, self._slots, *may, config.deterministic)
