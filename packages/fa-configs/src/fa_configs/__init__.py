"""Kernel configs, their names and sets, workloads and the FLOP model. Standard library only."""

from fa_configs.enums import DType
from fa_configs.hopper import HopperForwardKernelConfig
from fa_configs.model import (
    arithmetic_intensity,
    calc_self_attn_flop,
    calc_total_flop,
    gmem_transfer_size,
    kv_tile_flop,
)
from fa_configs.parsing import parse_kernel_name_into_config
from fa_configs.portable import FlashForwardKernelConfig
from fa_configs.sets import (
    get_autotuning_kernel_configs,
    get_kernel_configs,
    get_kernel_progression_configs,
    get_kernels_to_build,
    should_autotune_config,
)
from fa_configs.workload import Workload

__all__ = [
    "DType",
    "FlashForwardKernelConfig",
    "HopperForwardKernelConfig",
    "Workload",
    "arithmetic_intensity",
    "calc_self_attn_flop",
    "calc_total_flop",
    "get_autotuning_kernel_configs",
    "get_kernel_configs",
    "get_kernel_progression_configs",
    "get_kernels_to_build",
    "gmem_transfer_size",
    "kv_tile_flop",
    "parse_kernel_name_into_config",
    "should_autotune_config",
]
