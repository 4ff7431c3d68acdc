"""Named sets of configs, and what `--kernels` and `KERNELS` mean."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import cast

from fa_configs.architectures import HOPPER
from fa_configs.backward import (
    BackwardKernelConfig,
    FlashBackwardKernelConfig,
    HopperBackwardKernelConfig,
)
from fa_configs.config import HALF_WIDTH, HEAD_TILES, KernelConfig
from fa_configs.defaults import default_backward_config, default_config, default_configs
from fa_configs.enums import SIXTEEN_BIT, DType
from fa_configs.fields import NUMBER
from fa_configs.hopper import HopperForwardKernelConfig
from fa_configs.parsing import find_config
from fa_configs.portable import FlashForwardKernelConfig
from fa_configs.steps import STEPS

_OFF_ON = (False, True)

# By d_head: the (B_r, B_c) that come close to filling the registers or the shared memory.
_HOPPER_TILES = {
    64: ((128, 192), (192, 96), (192, 128), (256, 64)),
    128: ((128, 128), (192, 64), (192, 80)),
    192: ((128, 64), (128, 96), (192, 48)),
    256: ((128, 48), (128, 64), (128, 80)),
    512: ((64, 32), (64, 48), (64, 64)),
}
_FP8_TILES = {
    64: ((192, 128), (256, 64)),
    128: ((128, 128), (128, 160), (192, 64), (192, 96)),
    192: ((128, 64), (128, 96)),
    256: ((128, 32), (128, 64)),
}
_Q_PLACES = ((True, False), (False, False), (False, True))  # (q_in_registers, double_q)

# By d_head: (B_r, B_c, n_warps).
_PORTABLE_BACKWARD_TILES = {
    64: ((128, 128, 8), (64, 128, 8), (64, 64, 4)),
    128: ((64, 128, 8), (64, 64, 8), (64, 64, 4)),
    192: ((64, 64, 8), (32, 64, 8)),
    256: ((64, 64, 8), (32, 32, 4)),
    512: ((16, 32, 8), (16, 16, 8)),
}


def should_autotune_config(config: FlashForwardKernelConfig) -> bool:
    """False for a config that cannot run, or whose tile shape suits another way to hold Q."""
    resident_q = config.Q_mma_load_K_tiles == 0
    tile = (config.B_r, config.B_c)
    return not (
        (config.eager_load_blocks and not config.async_copy)
        or (not resident_q and config.Q_mma_load_K_tiles != config.K_mma_load_K_tiles)
        or (config.B_r == 64 and config.n_warps == 8)
        or (resident_q and (tile == (64, 32) or config.B_r == 128))
        or (not resident_q and tile == (64, 64))
    )


def get_autotuning_kernel_configs() -> list[FlashForwardKernelConfig]:
    """The set `tune`: the search space of the portable kernel at d_head 128."""
    grid = product(SIXTEEN_BIT, (64, 128), (32, 64), (0, 2), (0, 2), (0, 2), _OFF_ON, _OFF_ON)
    configs = (
        FlashForwardKernelConfig(dtype, 128, B_r, B_c, 4, True, True, True, q, k, v, buffer, fused)
        for dtype, B_r, B_c, q, k, v, buffer, fused in grid
    )
    return list(filter(should_autotune_config, configs))


def get_kernel_progression_configs(all_block_sizes: bool = False) -> list[FlashForwardKernelConfig]:
    """The set `prog`, the configs of the first seven steps; or `prog_all`, at eight shapes."""
    progression = [cast(FlashForwardKernelConfig, step.config) for step in STEPS[:7]]
    if not all_block_sizes:
        return progression
    shapes = [*product([128], (128, 64, 32), (4, 8)), *product([64], (64, 32), [4])]
    return [
        replace(config, B_r=B_r, B_c=B_c, n_warps=n_warps)
        for B_r, B_c, n_warps in shapes
        for config in progression
    ]


def get_hopper_search_configs() -> list[HopperForwardKernelConfig]:
    """The set `hopper`: tile shapes, where Q is kept, and whether L2 gets hints."""
    return [
        config
        for dtype, (d_head, tiles) in product(SIXTEEN_BIT, _HOPPER_TILES.items())
        for tile, (in_registers, double_q), l2_hints in product(tiles, _Q_PLACES, _OFF_ON)
        for config in _filling_shared_memory(
            HopperForwardKernelConfig(
                dtype,
                d_head,
                *tile,
                q_in_registers=in_registers,
                double_q=double_q,
                overlap_items=d_head <= HALF_WIDTH,
                draw_tickets=True,
                l2_hints=l2_hints,
                # At 64 the exponentials bind, and a wide head's one stage cannot hide the waiting.
                multicast=64 < d_head <= HALF_WIDTH,
            )
        )
    ]


def get_fp8_search_configs() -> list[HopperForwardKernelConfig]:
    """The set `fp8`: the FP8 defaults with other tiles and choices, and as many stages as fit."""
    configs = []
    for d_head, tiles in _FP8_TILES.items():
        default = cast(HopperForwardKernelConfig, default_config(HOPPER, DType.FP8, d_head))
        for (B_r, B_c), in_registers, l2_hints in product(tiles, _OFF_ON, _OFF_ON):
            changed = replace(default, B_r=B_r, B_c=B_c, q_in_registers=in_registers)
            configs += _filling_shared_memory(replace(changed, l2_hints=l2_hints))
    return configs


def _filling_shared_memory(config: HopperForwardKernelConfig) -> list[HopperForwardKernelConfig]:
    """The config with a stage for O if it has room, and then the most tiles of K and V; or none."""
    choices = product((True, False), (4, 3, 2))
    filled = (replace(config, tma_store=staged, stages=stages) for staged, stages in choices)
    return [each for each in filled if each.is_valid(HOPPER)][:1]


def get_backward_search_configs() -> list[BackwardKernelConfig]:
    """The set `backward`: for both families, what is worth a try beside the defaults."""
    return sorted({config for config in _backward_candidates() if config.is_valid()})


def _backward_candidates() -> Iterator[BackwardKernelConfig]:
    for dtype, d_head in product(SIXTEEN_BIT, HEAD_TILES):
        hopper = cast(HopperBackwardKernelConfig, default_backward_config(HOPPER, dtype, d_head))
        for folded_stats, v_in_registers in product(_OFF_ON, repeat=2):
            yield replace(hopper, folded_stats=folded_stats, v_in_registers=v_in_registers)
        hopper = replace(hopper, dq_kernel=False)
        for stages, k_stages, bulk_dq in product((2, 3), (1, 2), _OFF_ON):
            changed = replace(hopper, stages=stages, k_stages=k_stages, bulk_dq=bulk_dq)
            yield changed if changed.is_valid() else replace(changed, folded_stats=False)
        for late_clear, fused_convert, late_dq in product(_OFF_ON, repeat=3):
            yield replace(
                hopper, late_clear=late_clear, fused_convert=fused_convert, late_dq=late_dq
            )
        for B_r, B_c, n_warps in _PORTABLE_BACKWARD_TILES[d_head]:
            portable = FlashBackwardKernelConfig(dtype, d_head, B_r, B_c, n_warps=n_warps)
            yield from (replace(portable, stages=1), portable, replace(portable, staggered=True))


def get_kernels_to_build() -> list[KernelConfig]:
    """The set `all`: `tune` and every default config."""
    return sorted({*get_autotuning_kernel_configs(), *default_configs()})


_SETS: dict[str, Callable[[], Sequence[KernelConfig]]] = {
    "default": default_configs,
    "tune": get_autotuning_kernel_configs,
    "prog": get_kernel_progression_configs,
    "prog_all": partial(get_kernel_progression_configs, all_block_sizes=True),
    "hopper": get_hopper_search_configs,
    "fp8": get_fp8_search_configs,
    "backward": get_backward_search_configs,
    "all": get_kernels_to_build,
}
SET_NAMES = tuple(_SETS)


def get_kernel_configs(key: str = "") -> list[KernelConfig]:
    """The configs of `key`, else of the environment variable `KERNELS`, else the defaults.

    A key is a set's name, a tile shape of `tune` such as `128,64`, or the name of one config.
    """
    key = key.strip() or os.environ.get("KERNELS", "").strip() or "default"
    if key.lower() in _SETS:
        return list(_SETS[key.lower()]())
    if tile := re.fullmatch(rf"({NUMBER})\s*,\s*({NUMBER})", key):
        return _tune_with_tile(int(tile[1]), int(tile[2]))
    if config := find_config(key):
        return [config]
    raise ValueError(
        f"unknown kernels {key[:200]!r}: give a set ({', '.join(_SETS)}), "
        f"a tile shape such as 128,64, or a config's name"
    )


def resolve_kernels(values: Iterable[str]) -> list[KernelConfig]:
    """The configs of repeated `--kernels` values, in order, each once.

    With no value they are those of `KERNELS`. If that is unset too the list is empty, and the
    caller picks the default for its GPU and workload.
    """
    keys = list(values) or [os.environ.get("KERNELS", "")]
    configs = (config for key in keys if key.strip() for config in get_kernel_configs(key))
    return list(dict.fromkeys(configs))


def _tune_with_tile(B_r: int, B_c: int) -> list[KernelConfig]:
    by_tile: dict[str, list[KernelConfig]] = {}
    for config in get_autotuning_kernel_configs():
        by_tile.setdefault(f"{config.B_r},{config.B_c}", []).append(config)
    if (tile := f"{B_r},{B_c}") not in by_tile:
        raise ValueError(f"`tune` has no config with B_r,B_c = {tile}: it has {' '.join(by_tile)}")
    return by_tile[tile]
