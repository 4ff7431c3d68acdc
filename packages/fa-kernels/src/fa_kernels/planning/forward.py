"""Plans the forward pass."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from fa_configs.config import HEAD_TILES, MMA_TILE, KernelConfig
from fa_configs.defaults import (
    default_config,
    few_keys_config,
    invariant_config,
    mixed_config,
    short_config,
)
from fa_configs.enums import DType, Pass
from fa_configs.identity import KernelIdentity
from fa_configs.model import ceil_div, round_up
from fa_configs.traits import Traits
from fa_kernels.families import family_of, source_for
from fa_kernels.families.family import Grid
from fa_kernels.features.feature import Sizes
from fa_kernels.planning import splits
from fa_kernels.planning.auxiliary import AuxiliaryKernels
from fa_kernels.planning.checks import check_config_fits
from fa_kernels.planning.planner import KEY_STEP, Plan, Planner, laid_out_like, portable_only
from fa_kernels.planning.shapes import Tensors, output_dtype
from fa_kernels.planning.splits import MAX_SHORT_ELEMENTS, SHORT_LENGTHS, Choice, Lengths, Tiling
from fa_kernels.planning.tuned import tuned_config
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.options import Options
from fa_kernels.problem.params import PARTIALS
from fa_kernels.problem.source import require_carried
from fa_kernels.runtime.launch import BoundKernel, Launch


class ForwardPlanner(Planner):
    """The outputs are "o", unless the call brings it, and "lse" if the options ask for it."""

    ALWAYS_LSE = False

    def __init__(self, target: Any, tensors: Tensors, options: Options) -> None:
        super().__init__(target, tensors, options)
        self._wants_lse = self.ALWAYS_LSE or options.return_lse
        element = tensors["q"].dtype
        self._declare("o", "o", output_dtype(element))
        for name in (*PARTIALS, "plan", "transposed_v"):
            self.call.add(name, (), None)
        if self._wants_lse:
            self._declare("lse", "lse", torch.float32)
        if "rotary_cos" in tensors:
            self._declare("rotated_q", "q", element)
        self._auxiliary = AuxiliaryKernels(self.call)
        # Lengths pick among a few kernels. Each is chosen and bound when it is first needed.
        self._choice = functools.cache(self._choose)
        self._bound = functools.cache(self._bind)
        self._config = self._given_config()
        self._tilings = self._possible_tilings()
        self._arrange = functools.lru_cache(256)(
            functools.partial(splits.arrange, self.call, self._choice, self._tilings)
        )

    def _written(self, tensors: Tensors) -> list[str]:
        appends = "new_k" in tensors and tensors["new_k"].numel()
        return [*(("k", "v") if appends else ()), *(("o",) if "o" in tensors else ())]

    def _fill(self, plan: Plan, tensors: Tensors) -> None:
        call, sizes, launches = self.call, plan.sizes, plan.launches
        batch, seq_q, heads = sizes.batch, sizes.seq_q, call.heads
        keys = round_up(sizes.longest_keys, KEY_STEP)
        tiling, cut = self._arrange(self._lengths(sizes, keys))
        family, kernel, _ = choice = self._choice(tiling)
        family.check_sizes(call, kernel, sizes)
        if "o" not in tensors:
            layout = call.options.out_heads_first
            plan.outputs["o"] = self._rows(batch, seq_q, heads, call.d_value, layout)
        if call.options.out_like_q:
            shape, strides, _ = plan.outputs["o"] = laid_out_like(
                tensors["q"], plan.outputs["o"][0]
            )
            tensors = tensors | {"o": torch.empty_strided(shape, strides, device="meta")}
        if self._wants_lse:
            first, rows = call.is_ragged, seq_q or 1  # a ragged one has no batch axis
            shape, strides = (batch, heads, seq_q), (heads * rows, rows, 1)
            plan.outputs["lse"] = shape[first:], strides[first:], torch.float32

        problem, auxiliary = call.problem(sizes), self._auxiliary
        if cut.planned:
            launches.append(auxiliary.plan_batch(plan, problem, choice, cut))
        elif call.is_ragged and seq_q:
            launches.append(auxiliary.start_ragged(plan, problem))
        may_append = sizes.appended and not cut.planned
        appends_itself = may_append and family.appends_itself(call, kernel, sizes)
        if "new_k" in tensors and not appends_itself:
            launches.append(auxiliary.append_to_cache(plan, problem, tensors))
        if not batch or not seq_q:
            return

        if kernel.traits.transposed_v:
            launches.append(auxiliary.transpose_values(plan, problem, kernel))
        if self._program:
            self._program.fill(plan, problem, tensors, kernel.config)
        row_stride = self._row_stride(tiling, tensors)
        bound, grid_for = self._bound(tiling, cut.planned, cut.splits > 1, row_stride)
        # The other tiles are whole fragments of queries.
        is_exact = call.is_ragged or tiling.splits_keys
        grid = grid_for(batch, seq_q if is_exact else _coarse(seq_q), keys, cut)
        params = bound.params_type()
        params.problem, params.schedule = problem, grid.schedule
        if appends_itself:
            params.new_rows.cache_batch = tensors["k"].shape[0]
        if cut.planned and family.only_reads(kernel):
            family.guess_plan(call, params, cut, tensors["k"].shape[0])
        launches.append(Launch(bound, params, *grid[1:]))
        if cut.splits > 1:
            launches.append(auxiliary.merge_splits(plan, problem, kernel, cut))

    def other_kernels(self, tensors: Tensors) -> list[BoundKernel]:
        """All that other lengths may launch."""
        kernels = [
            self._bound(tiling, planned, False, self._row_stride(tiling, tensors))[0]
            for tiling in self._tilings
            for planned in splits.ways_to_plan(self.call, tiling)
        ]
        if Tiling.MANY_QUERIES in self._tilings:
            kernels.append(self._auxiliary.transposer(self._choice(Tiling.MANY_QUERIES).kernel))
        return kernels + self._auxiliary.kernels(Tiling.DECODE in self._tilings)

    def _lengths(self, sizes: Sizes, keys: int) -> Lengths:
        """Rounded, so that neighbouring lengths share the cost models' answers."""
        batch = sizes.batch
        if not (self.call.is_ragged and batch):
            queries = _coarse(sizes.seq_q)
            return Lengths(batch, queries, queries, keys, keys)
        mean_keys = keys if self.call.reads_cache else round_up(sizes.seq_k // batch, KEY_STEP)
        longest_keys = max(min(keys, round_up(sizes.seq_k, KEY_STEP)), mean_keys)
        mean_queries = _coarse(ceil_div(sizes.seq_q, batch))
        return Lengths(batch, mean_queries, _coarse(sizes.longest_queries), mean_keys, longest_keys)

    def _row_stride(self, tiling: Tiling, tensors: Tensors) -> int:
        family = self._choice(tiling).family
        return 0 if tiling.splits_keys else family.fixed_row_stride(self.call, tensors)

    def _possible_tilings(self) -> list[Tiling]:
        call, tilings = self.call, [Tiling.PLAIN]
        if self._may_split():
            tilings += [Tiling.DECODE, Tiling.MIXED]
        is_free = not (self._config or call.options.batch_invariant or call.traits.trace)
        if is_free and not call.reads_cache and call.dtype is not DType.FP8:  # they are portable
            most = MAX_SHORT_ELEMENTS // call.tile_width
            tilings += [tiling for tiling, length in SHORT_LENGTHS.items() if length <= most]
        if is_free and few_keys_config(call.dtype, call.tile_width, call.traits):
            tilings.append(Tiling.FEW_KEYS)
        reads_all_keys = not (call.is_ragged or call.reads_cache or call.traits.bounded_left)
        if call.dtype is DType.FP8 and reads_all_keys and call.tile_width > HEAD_TILES[0]:
            tilings.append(Tiling.MANY_QUERIES)
        return tilings

    def _may_split(self) -> bool:
        """A config that the caller gives runs as it is, except on a cache, if it can split keys."""
        call, config = self.call, self._config
        if call.program and call.program.score is not None:
            return False  # under a bias of -1e9, log-sum-exps are too coarse to weigh the splits by
        if config is None or call.options.num_splits > 1:
            return True
        traits = replace(self._traits(Tiling.DECODE), width=0)  # not every family narrows its tiles
        return call.reads_cache and config.is_valid(traits=traits)

    def _traits(self, tiling: Tiling) -> Traits:
        traits = self.call.traits
        if not tiling.splits_keys:
            needs_lse = self._wants_lse or traits.sinks
            no_lse = self.call.dtype is DType.FP8 and not needs_lse
            return replace(traits, no_lse=no_lse, transposed_v=tiling is Tiling.MANY_QUERIES)
        return replace(traits, split_kv=True, pack_gqa=not (traits.program or traits.dropout))

    def _choose(self, tiling: Tiling) -> Choice:
        call, version, arch = self.call, self.call.options.version, self.call.target.arch
        traits = self._traits(tiling)
        config = self._config or self._default_config(tiling, traits)
        family = family_of(config, version)
        if call.page_size:
            # Left padding shifts the blocks of keys against the pages.
            aligned = call.page_size % MMA_TILE == 0 and "cache_leftpad" not in call.axes
            rows = math.gcd(call.page_size, config.B_c) if aligned else 1
            traits = replace(traits, page_rows=rows)
        traits = family.forward_traits(call, config, traits)
        config.validate(arch, traits)
        kernel = KernelIdentity(config, traits, version)
        return Choice(family, kernel, call.target.sm_count * family.ctas_per_sm(kernel, arch))

    def _given_config(self) -> KernelConfig | None:
        call, config = self.call, self.call.options.config
        if config is None:
            return None
        if config.PASS is not Pass.FORWARD and call.reads_cache:
            raise ValueError(f"a cache has no backward pass, so config cannot be {config}")
        check_config_fits(call, config)
        if call.options.batch_invariant and "speculative_softmax" in str(config):
            raise ValueError(
                "batch_invariant() needs a config without speculative_softmax, which decides for "
                f"16 rows at once; got {config}"
            )
        return config if config.PASS is Pass.FORWARD else None

    def _default_config(self, tiling: Tiling, traits: Traits) -> KernelConfig:
        call, arch = self.call, "sm_80" if portable_only() else self.call.target.arch
        if tiling in SHORT_LENGTHS:
            return short_config(call.dtype, max(call.d_head, call.d_value), SHORT_LENGTHS[tiling])
        if tiling is Tiling.MIXED:
            config = mixed_config(arch, call.dtype, call.tile_width, call.traits)
        elif tiling is Tiling.FEW_KEYS:
            config = cast(KernelConfig, few_keys_config(call.dtype, call.tile_width, traits))
        elif self._program:
            config = self._program.default_config(arch, traits)
        else:
            config = default_config(arch, call.dtype, call.tile_width, traits)
        if call.options.batch_invariant:
            config = invariant_config(arch, config, traits)
        elif not (tiling.splits_keys or portable_only() or traits.fp8_cache):
            config = tuned_config(call.target, config, traits)
        return family_of(config).trim(config, call, traits)

    def _bind(
        self, tiling: Tiling, planned: bool, is_split: bool, row_stride: int
    ) -> tuple[BoundKernel, Callable[..., Grid]]:
        call, (family, kernel, _) = self.call, self._choice(tiling)
        traits = replace(kernel.traits, row_stride=row_stride)
        if planned:  # the plan says where each sequence lies
            traits = replace(traits, varlen=False, kv_cache=False)
        source = self._with_program(source_for(replace(kernel, traits=traits)), kernel.config)
        require_carried(call.features, call.traits, source)
        q = "rotated_q" if "rotated_q" in call.axes else "q"
        binding = Binding(call)
        binding.problem(q=q)
        for name in PARTIALS if is_split else ():
            binding.pointer(f"problem.{name}", name)
        if planned:
            binding.pointer("schedule.plan", "plan")
        family.bind_forward(binding, call, kernel, q)
        params = family.templates[Pass.FORWARD].params
        grid_for = functools.lru_cache(256)(functools.partial(family.forward_grid, call, kernel))
        return binding.kernel(source, params, counter="schedule.ticket_counter"), grid_for


def _coarse(queries: int) -> int:
    return queries if queries <= splits.MAX_DECODE_ROWS else round_up(queries, MMA_TILE)


class ForwardPlannerWithLse(ForwardPlanner):
    """For autograd and the operators, which need the log-sum-exp whatever the caller asks."""

    ALWAYS_LSE = True
