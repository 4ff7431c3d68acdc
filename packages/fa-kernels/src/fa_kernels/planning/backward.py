"""Plans the backward pass. docs/backward.md explains how its kernels share the work."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from fa_configs.architectures import WARP_SIZE
from fa_configs.backward import STATS_BYTES, BackwardKernelConfig
from fa_configs.config import MMA_TILE
from fa_configs.defaults import default_backward_config
from fa_configs.enums import DType, Pass
from fa_configs.identity import KernelIdentity
from fa_configs.model import ceil_div
from fa_configs.traits import Traits
from fa_kernels import features
from fa_kernels.compiler.source import KernelSource
from fa_kernels.families import family_of, source_for
from fa_kernels.features.feature import Sizes
from fa_kernels.planning.auxiliary import AuxiliaryKernels
from fa_kernels.planning.checks import check_config_fits
from fa_kernels.planning.cuts import Work, choose_cut
from fa_kernels.planning.planner import Plan, Planner, portable_only
from fa_kernels.planning.programs import learnt_names
from fa_kernels.planning.shapes import Tensors
from fa_kernels.planning.tuned import tuned_config
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.call import check_index
from fa_kernels.problem.options import Options
from fa_kernels.problem.params import BackwardParams
from fa_kernels.problem.source import problem_source, require_carried
from fa_kernels.runtime.launch import BoundKernel, Buffer, Launch

LEARNABLE = ("q", "k", "v", *(name for name, t in features.TENSORS.items() if t.learnable))
KEY_SEMAPHORES = 2  # of a strip, for each half
FLOAT_BYTES = 4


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
        buffers = ("stats", "dq_sums", "dkv_sums", "dkv_semaphores")
        for name in (*buffers, *["dq_semaphores"] * self._waits_for_dq):
            call.add(name, (), None)
        self._auxiliary = AuxiliaryKernels(call)

        kernel = KernelIdentity(config, traits)
        main = self._with_program(source_for(kernel), config)
        self._main = self._family.bind_backward(call, main, config)
        ctas = call.target.sm_count * self._family.ctas_per_sm(kernel, call.target.arch)
        self._ctas_per_block = self._family.ctas_per_block(config)
        self._slots = max(ctas // self._ctas_per_block, 1)
        shape, padded = (config.dtype, config.d_head), replace(traits, width=0)
        preprocess = _PreprocessConfig(*shape, config.B_r, config.B_c, *ends)
        convert = _ConvertConfig(*shape, self._family.dq_vector)
        self._preprocess = self._bind(
            self._with_program(_strip_source("preprocess", preprocess, padded, 2), None)
        )
        self._convert = self._bind(
            _strip_source("convert", convert, Traits(varlen=traits.varlen), 1)
        )
        self._sum_sinks = self._bind(_sum_sinks_source())
        require_carried(call.features, traits, self._main.source, self._preprocess.source)

    def _choose_config(self) -> BackwardKernelConfig:
        """A forward config that the caller gave only chooses the family."""
        call, config = self.call, self.call.options.config
        if isinstance(config, BackwardKernelConfig):
            check_config_fits(call, config)
        else:
            family = config.FAMILY if config else "portable" if portable_only() else None
            if call.tile_width > 128 and self._program and self._program.keeps_scores:
                family = (
                    "portable"  # on Hopper, the warpgroup that has such a head's dP has no scores
                )
            default = default_backward_config(call.target.arch, call.dtype, call.tile_width, family)
            default = self._program.backward_config(default) if self._program else default
            config = default if family else tuned_config(call.target, default, call.traits)
        assert isinstance(config, BackwardKernelConfig)
        if call.options.deterministic:
            config = replace(config, deterministic=True)
        return config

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
        params = BackwardParams(call.problem(sizes))
        if self._program:
            self._program.fill(plan, params.problem, tensors, config)
        params.head_parts, params.query_parts, params.section_stacks = choose_cut(self._work(sizes))
        parts = params.head_parts * params.query_parts
        blocks = call.kv_heads * self._tiles(sizes, sizes.seq_k, config.B_c)
        tickets = parts * blocks * self._ctas_per_block
        check_index("the number of key blocks", tickets + call.target.sm_count)
        params.tickets = tickets
        self._add_sums(plan, strips, is_cut=parts > 1)
        if call.is_ragged:
            plan.launches.append(self._auxiliary.start_ragged(plan, params.problem))
        plan.launches.append(Launch(self._preprocess, params, padded))
        if "sinks" in tensors:
            workspace["sink_terms"] = Buffer(tensors["lse"].shape, torch.float32, call.is_ragged)
            plan.launches.append(Launch(self._sum_sinks, params, call.heads))
        if sizes.seq_k:
            plan.launches.append(self._family.backward_launch(call, config, self._main, params))
        if sizes.seq_k and not self._finishes_dq:
            plan.launches.append(Launch(self._convert, params, strips))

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

    def _add_sums(self, plan: Plan, strips: int, is_cut: bool) -> None:
        call, config, sizes, workspace = self.call, self.config, plan.sizes, plan.workspace
        if self._waits_for_dq:
            workspace["dq_semaphores"] = Buffer((strips, config.d_head // MMA_TILE), torch.int32)
        if self._starts_dq and self._finishes_dq and sizes.seq_k <= config.B_c:
            strips = 0  # one key block starts and finishes every sum
        workspace["dq_sums"] = Buffer((strips, MMA_TILE * config.d_head), torch.float32)
        key_strips = call.kv_heads * self._tiles(sizes, sizes.seq_k, MMA_TILE) if is_cut else 0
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
        most = mean = tiles
        if call.reach_left is not None and call.reach_right is not None:
            reach = call.reach_left + call.reach_right + config.B_c
            most = mean = min(ceil_div(reach, config.B_r) + 1, tiles)
        if call.traits.is_uneven and most == tiles:  # as under a causal mask
            diagonal = min(queries, keys)
            most = ceil_div(diagonal, config.B_r)
            mean = ceil_div(most * (2 * keys - diagonal), 2 * keys)
        step_bytes = config.B_r * (call.kv_row_bytes + config.d_head * FLOAT_BYTES)
        stacks = sizes.batch * call.kv_heads
        shape = stacks, call.group, blocks, tiles, most, mean, step_bytes
        return Work(*shape, self._slots, not call.traits.block_list, config.deterministic)


@dataclass(frozen=True)
class _PreprocessConfig:
    dtype: DType
    d_head: int
    B_r: int
    B_c: int
    late_clear: bool
    fused_convert: bool


@dataclass(frozen=True)
class _ConvertConfig:
    dtype: DType
    d_head: int
    dq_vector: int


@functools.cache
def _sum_sinks_source() -> KernelSource:
    return problem_source(
        symbol="fa_backward_sum_sinks",
        header="kernels/backward/sinks.cuh",
        kernel="fa::backward::SumSinks",
        structs={},
        params=BackwardParams,
        threads=WARP_SIZE * WARP_SIZE,
        shared_bytes=WARP_SIZE * FLOAT_BYTES,
    )


@functools.cache
def _strip_source(
    name: str, config: _PreprocessConfig | _ConvertConfig, traits: Traits, tiles: int
) -> KernelSource:
    """A kernel with one warp to a CTA, and shared memory for some tiles of 16 rows."""
    return problem_source(
        symbol=f"fa_backward_{name}_{config.dtype.name.lower()}_{config.d_head}",
        header=f"kernels/backward/{name}.cuh",
        kernel=f"fa::backward::{name.title()}<Config, Traits>",
        structs={"Config": config, "Traits": traits},
        params=BackwardParams,
        threads=WARP_SIZE,
        shared_bytes=tiles * MMA_TILE * config.d_head * config.dtype.size_bytes,
    )
