"""How many ways to split the keys of a decoding call, so that it keeps every SM reading."""

import functools

from fa_configs.identity import KernelIdentity
from fa_configs.model import ceil_div
from fa_configs.occupancy import occupancy
from fa_kernels.planning.call import Call
from fa_kernels.planning.plan import Target

MAX_AUTOMATIC_SPLITS = 128
# Estimates, in the time that one SM takes over one key.
ITEM_COST = 64  # starting and finishing a tile
MERGE_COST = 128  # the second launch
TOLERANCE = 1.05  # fewer splits win if they are this close: memory saturates before the SMs do


def choose_splits(call: Call, kernel: KernelIdentity, target: Target) -> int:
    """The host knows only the cache's capacity. Kernels share out the keys that are there."""
    if call.options.num_splits:
        return call.options.num_splits
    config, traits = kernel.config, kernel.traits
    if not traits.pack_gqa:
        return 1
    tiles = call.batch * call.kv_heads * ceil_div(call.seq_q * call.group, config.B_r)
    keys = call.seq_k
    if call.window_left is not None:
        keys = min(keys, call.window_left + call.seq_q)
    resident = occupancy(config, target.arch, traits).blocks_per_sm
    slots = target.sm_count * (resident if config.FAMILY == "portable" else 1)
    return best_splits(tiles, ceil_div(keys, config.B_c), config.B_c, slots)


@functools.lru_cache(1024)
def best_splits(tiles: int, key_blocks: int, block_keys: int, slots: int) -> int:
    """For `tiles` that each walk `key_blocks`, on a GPU that runs `slots` of them at a time."""

    def cost(splits: int) -> float:
        waves = ceil_div(tiles * splits, slots)
        item = ceil_div(key_blocks, splits) * block_keys + ITEM_COST
        return waves * item + (MERGE_COST if splits > 1 else 0)

    choices = range(1, max(min(key_blocks, MAX_AUTOMATIC_SPLITS), 1) + 1)
    good_enough = TOLERANCE * min(map(cost, choices))
    return next(splits for splits in choices if cost(splits) <= good_enough)
