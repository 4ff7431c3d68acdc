"""The config that a call gets when neither the caller nor a tuning file names one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fa_configs.architectures import ARCHITECTURES, HOPPER, get_architecture
from fa_configs.backward import (
    BackwardKernelConfig,
    FlashBackwardKernelConfig,
    HopperBackwardKernelConfig,
)
from fa_configs.config import (
    HALF_PANEL,
    HALF_WIDTH,
    HEAD_TILES,
    LATENT_TILE,
    ConfigTable,
    KernelConfig,
    head_tile,
)
from fa_configs.enums import SIXTEEN_BIT, DType, SoftmaxMode
from fa_configs.fp8_defaults import FP8_CACHE, FP8_QUERIES
from fa_configs.hopper import HopperForwardKernelConfig
from fa_configs.portable import FlashForwardKernelConfig
from fa_configs.traits import DENSE, Traits

_hopper = partial(HopperForwardKernelConfig, q_in_registers=False, draw_tickets=True)
_multicast = partial(_hopper, multicast=True)
_hopper_decode = partial(
    HopperForwardKernelConfig, B_r=64, ping_pong=False, tma_store=False, l2_hints=True
)
_wide = partial(_hopper, B_r=64, B_c=64, overlap_items=False)
_wide_decode = partial(_wide, tma_store=False, l2_hints=True)
_hopper_latent = partial(_wide_decode, q_in_registers=True, multicast=True, prefetch_blocks=1)

# The winners of `fa-bench tune` on an H100. Masked calls add l2_hints.
_HOPPER: ConfigTable = {
    ("dense", 64): partial(_hopper, B_r=256, B_c=64, stages=4, double_q=True),
    ("dense", 128): partial(_multicast, B_r=192, B_c=64, stages=4),
    ("dense", 192): partial(_multicast, B_r=128, B_c=64, stages=3, q_in_registers=True),
    ("dense", 256): partial(_multicast, B_r=128, B_c=64),
    ("dense", 512): _wide,
    ("dense", LATENT_TILE): _hopper_latent,
}
_HOPPER |= {("masked", d): partial(_HOPPER["dense", d], l2_hints=True) for d in HEAD_TILES}
# These tiles divide the usual BlockMask's blocks, and leave registers for a bias.
_HOPPER |= {
    ("listed", 64): partial(_hopper, B_r=128, B_c=128, stages=3, double_q=True),
    ("listed", 128): partial(_hopper, B_r=128, B_c=128),
    **{("listed", d): partial(_HOPPER["dense", d], multicast=False) for d in (192, 256, 512)},
}
# 64 KB or so on their way to each SM saturate the memory. With more, it slows down a little.
# Overlapping items gains nothing here, and its code makes a cold start slower.
_short_code = partial(_hopper_decode, overlap_items=False)
_HOPPER |= {
    ("decode", 64): partial(_short_code, B_c=128, stages=2),
    ("decode", 128): partial(_short_code, B_c=64, stages=2),
    ("decode", 192): partial(_short_code, B_c=32, stages=3),
    ("decode", 256): partial(_short_code, B_c=32, stages=2, q_in_registers=False),
    ("decode", 512): partial(_wide_decode, l2_hints=False),  # with them it spills
    ("decode", LATENT_TILE): _hopper_latent,
}
# Longer blocks halve the turns that a tile of decoding rows takes among tiles of prefill.
_HOPPER["mixed", 128] = partial(_hopper, B_r=128, B_c=128, double_q=True)
# With no diagonal to waste them on, the longest that fit are the fastest.
_HOPPER["unmasked_mixed", 128] = partial(_hopper, B_r=128, B_c=176, overlap_items=False)

# By the trait `width`: what the registers that a narrow head leaves are best spent on.
_NARROW: dict[int, dict[str, int]] = {
    **{width: {"q_in_registers": True} for width in (32, 48, 96)},
    80: {"q_in_registers": True, "B_c": 96, "stages": 3},
}

_portable = partial(
    FlashForwardKernelConfig,
    async_copy=True,
    eager_load_blocks=True,
    swizzled=True,
    Q_mma_load_K_tiles=2,
    K_mma_load_K_tiles=2,
    V_mma_load_K_tiles=2,
    mma_double_buffer_loads=False,
    optimized_softmax=True,
)
_speculative = partial(_portable, n_warps=4, speculative_softmax=True)
_latent = partial(_portable, eager_load_blocks=False)

# Every entry fits the 99 KB of sm_86, sm_89 and sm_120.
_PORTABLE: ConfigTable = {
    ("dense", 64): partial(_speculative, B_r=128, B_c=64, Q_mma_load_K_tiles=0),
    ("dense", 128): partial(_speculative, B_r=128, B_c=64),
    ("dense", 192): partial(_speculative, B_r=64, B_c=64),
    ("dense", 256): partial(_speculative, B_r=64, B_c=32),
    ("dense", 512): partial(_speculative, B_r=64, B_c=16, n_warps=8),
    ("dense", LATENT_TILE): partial(_latent, B_r=64, B_c=16, n_warps=8),
    ("decode", 64): partial(_portable, B_r=16, B_c=64, n_warps=1),
    ("decode", 128): partial(_portable, B_r=16, B_c=64, n_warps=1),
    ("decode", 192): partial(_portable, B_r=16, B_c=64, n_warps=1),
    ("decode", 256): partial(_portable, B_r=16, B_c=32, n_warps=1),
    ("decode", 512): partial(_portable, B_r=16, B_c=16, n_warps=2),
    ("decode", LATENT_TILE): partial(_latent, B_r=16, B_c=16, n_warps=2),
}

_hopper_backward = partial(HopperBackwardKernelConfig, fused_convert=True)
_folded = partial(_hopper_backward, folded_stats=True)
_split_keys = partial(_folded, B_c=128, k_stages=2, late_dq=True, v_in_registers=True)
_split_roles = partial(_folded, B_r=64, B_c=64, bulk_dq=False, dq_kernel=True)
_portable_backward = FlashBackwardKernelConfig

# By tile width, from the fastest to the smallest: a GPU gets the first that it can run.
_BACKWARD: dict[int, list[Callable[[DType, int], BackwardKernelConfig]]] = {
    64: [
        partial(_split_keys, B_r=128),
        partial(_portable_backward, B_r=128, B_c=128),
        partial(_portable_backward, B_r=64, B_c=128),
    ],
    128: [
        partial(_split_keys, B_r=64),
        partial(_portable_backward, B_r=64, B_c=128, staggered=True),
        partial(_portable_backward, B_r=64, B_c=64, stages=1),
    ],
    192: [
        _split_roles,
        partial(_portable_backward, B_r=64, B_c=64),
        partial(_portable_backward, B_r=32, B_c=64, stages=1),
    ],
    256: [
        _split_roles,
        partial(_portable_backward, B_r=64, B_c=64),
        partial(_portable_backward, B_r=64, B_c=64, stages=1),
        partial(_portable_backward, B_r=32, B_c=32, stages=1, n_warps=4),
    ],
    512: [
        partial(_hopper_backward, B_r=64, B_c=64, stages=1, bulk_dq=False),
        partial(_portable_backward, B_r=16, B_c=32),
        partial(_portable_backward, B_r=16, B_c=16, stages=1),
    ],
}


def default_config(arch: str, dtype: DType, d_head: int, traits: Traits = DENSE) -> KernelConfig:
    """The forward config for a head size, which is rounded up to a tile width.

    It never depends on lengths or batch, so those never cause a compilation.
    """
    table = _table_for(arch, dtype, traits)
    width = d_head if d_head == LATENT_TILE else head_tile(d_head)
    if width > HALF_WIDTH and (dtype is DType.FP8 or traits.fp8_cache):
        raise ValueError(f"FP8 needs a head size up to {HALF_WIDTH}, not {d_head}")
    if traits.is_decode:
        kind = "decode"
    elif traits.block_list and ("listed", width) in table:
        kind = "listed"
    elif traits.is_masked and ("masked", width) in table:
        kind = "masked"
    elif traits.transposed_v and ("transposed", width) in table:
        kind = "transposed"
    else:
        kind = "dense"
    modifies_scores = traits.softcap or traits.alibi or traits.dropout or traits.program
    has_spare_registers = table is _HOPPER and kind != "decode" and not modifies_scores
    changes = _NARROW.get(traits.width, {}) if has_spare_registers else {}
    return table[kind, width](dtype, width, **changes)


def _table_for(arch: str, dtype: DType, traits: Traits) -> ConfigTable:
    if get_architecture(arch).name == HOPPER:
        return FP8_QUERIES if dtype is DType.FP8 else FP8_CACHE if traits.fp8_cache else _HOPPER
    if dtype is DType.FP8:
        raise ValueError(f"FP8 queries need the Hopper kernels ({HOPPER}), not those for {arch}")
    return _PORTABLE


def mixed_config(arch: str, dtype: DType, d_head: int, traits: Traits = DENSE) -> KernelConfig:
    """For packed heads and split keys in tall tiles, such as a batch of prefill and decoding."""
    config = default_config(arch, dtype, d_head, traits)
    if not isinstance(config, HopperForwardKernelConfig):
        return config
    kind = "unmasked_mixed" if replace(traits, width=0) == DENSE else "mixed"
    if make := _table_for(arch, dtype, traits).get((kind, config.d_head)):
        config = make(dtype, config.d_head)
    assert isinstance(config, HopperForwardKernelConfig)
    overlap = config.overlap_items and config.d_head <= 128  # wider ones would spill
    config = replace(config, overlap_items=overlap, multicast=config.is_latent)
    return replace(config, tma_store=False, l2_hints=True)


def few_keys_config(dtype: DType, d_head: int, traits: Traits) -> KernelConfig | None:
    """For short sequences, where the default has long blocks and would waste much of the last."""
    make = FP8_QUERIES.get(("few_keys", head_tile(d_head))) if dtype is DType.FP8 else None
    return make(dtype, head_tile(d_head)) if make and not traits.is_masked else None


def short_config(dtype: DType, d_head: int, length: int) -> KernelConfig:
    """For many sequences of up to `length`, on any GPU: tiles so small that many share an SM."""
    if length <= 32:
        return _portable(dtype, head_tile(d_head), B_r=16, B_c=32, n_warps=1)
    n_warps = 2 if d_head <= HALF_PANEL else 4
    return _portable(dtype, head_tile(d_head), B_r=64, B_c=64, n_warps=n_warps)


def invariant_config(arch: str, config: KernelConfig, traits: Traits = DENSE) -> KernelConfig:
    """A default, changed so that all defaults of its width give a row the same bits.

    They must walk the same blocks of keys, with a softmax that decides for each row by itself.
    """
    masked = Traits(causal=True, fp8_cache=traits.fp8_cache)
    keys = default_config(arch, config.dtype, config.d_head, masked).B_c
    if isinstance(config, FlashForwardKernelConfig):
        return replace(config, B_c=keys, speculative_softmax=False)
    assert isinstance(config, HopperForwardKernelConfig)
    stages = max(config.stages * config.B_c // keys, 2)
    return replace(config, B_c=keys, stages=stages, softmax=SoftmaxMode.LAZY)


def default_configs() -> list[KernelConfig]:
    """The 16-bit defaults for heads that fill their tiles, with no program or latent cache."""
    return sorted(
        {
            default_config(arch, dtype, d_head, traits)
            for arch in ARCHITECTURES
            for dtype in SIXTEEN_BIT
            for d_head in HEAD_TILES
            for traits in (DENSE, Traits(causal=True), Traits(split_kv=True))
        }
    )


def default_backward_config(
    arch: str, dtype: DType, d_head: int, family: str | None = None
) -> BackwardKernelConfig:
    """The backward config for a head size; with `family`, the one of that family."""
    width = head_tile(d_head)
    for make in _BACKWARD[width]:
        config = make(dtype, width)
        if family in (None, config.FAMILY) and config.is_valid(arch):
            return config
    raise ValueError(f"{arch} has no {family} backward kernel")
