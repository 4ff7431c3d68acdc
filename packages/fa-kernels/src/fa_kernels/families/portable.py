"""The kernels for sm_80 and later. They launch a CTA for each tile."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fa_configs.backward import BackwardKernelConfig
from fa_configs.config import HALF_PANEL, KernelConfig
from fa_configs.enums import Pass
from fa_configs.identity import KernelIdentity
from fa_configs.occupancy import occupancy
from fa_configs.traits import Traits
from fa_kernels.compiler.source import KernelSource
from fa_kernels.families.family import Family, Grid, Splitting, Template
from fa_kernels.families.schedule import make_schedule
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.call import Call
from fa_kernels.problem.params import BackwardParams, PortableForwardParams
from fa_kernels.runtime.launch import BoundKernel, Launch


class Portable(Family):
    templates = {
        Pass.FORWARD: Template(
            "kernels/forward/portable/kernel.cuh",
            "fa::forward::portable::Kernel",
            PortableForwardParams,
        ),
        Pass.BACKWARD: Template(
            "kernels/backward/portable/kernel.cuh", "fa::backward::portable::Kernel", BackwardParams
        ),
    }
    dq_vector = 1

    def forward_traits(self, call: Call, config: KernelConfig, traits: Traits) -> Traits:
        width = HALF_PANEL if traits.width == HALF_PANEL == config.d_head // 2 else 0
        head, value = width or config.d_head, width or config.d_value(traits)
        return replace(traits, padded_head=call.d_head < head or call.d_value < value, width=width)

    def backward_traits(self, traits: Traits) -> Traits:
        return replace(traits, width=0)

    def ctas_per_sm(self, kernel: KernelIdentity, arch: str) -> int:
        return occupancy(kernel.config, arch, kernel.traits).blocks_per_sm

    def bind_backward(self, call: Call, source: KernelSource, config: KernelConfig) -> BoundKernel:
        binding = Binding(call)
        binding.backward_params()
        return binding.kernel(source, BackwardParams, counter="ticket_counter")

    def fixed_row_stride(self, call: Call, tensors: Mapping[str, Any]) -> int:
        """That of all four tensors, if it is one that no change of length can alter."""
        if call.traits.kv_cache:
            return 0
        axis = -2 if call.options.heads_first else -3
        strides = set() if "o" in tensors else {call.heads * call.d_value}
        for name in tensors.keys() & {"q", "k", "v", "o"}:
            tensor = tensors[name]
            copy_stride = (
                call.copied and name in call.copied and math.prod(tensor.shape[axis + 1 :])
            )
            strides.add(copy_stride or tensor.stride(axis))
        return strides.pop() if strides in ({call.d_head}, {call.heads * call.d_head}) else 0

    def forward_grid(
        self, call: Call, kernel: KernelIdentity, batch: int, seq_q: int, keys: int, cut: Splitting
    ) -> Grid:
        schedule = make_schedule(call, kernel.traits, batch, seq_q, keys, cut, kernel.config.B_r)
        return Grid(schedule, schedule.tickets)

    def backward_launch(
        self, call: Call, config: BackwardKernelConfig, kernel: BoundKernel, params: BackwardParams
    ) -> Launch:
        waits = config.deterministic or params.parts.by_heads * params.parts.by_queries > 1
        return Launch(kernel, params, params.tickets, uses_counter=waits)
