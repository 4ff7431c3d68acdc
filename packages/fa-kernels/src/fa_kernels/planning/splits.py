"""Cost models that keep every SM busy: which tiles suit a call, and how many ways to split keys."""

import enum
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from fa_configs.identity import KernelIdentity
from fa_configs.model import ceil_div
from fa_kernels.families.family import Family, Splitting
from fa_kernels.problem.call import Call

MAX_AUTOMATIC_SPLITS = 128
MAX_DECODE_ROWS = 64
MAX_FEW_KEYS = 1536  # on an H100, shorter blocks win at 1024 keys and draw at 2048
MIN_TRANSPOSED_WORK = 1 << 20  # V's width times the rows that see a key, for a pass over V to pay
MIN_KEYS_TO_PACK = 256  # a second kernel is not worth compiling for fewer
MIN_SQUARE_KEYS = 4096  # shorter self-attention gains too little to be given a workspace
MIN_KEYS_TO_PLAN = 1024  # nor are two more launches worth their time
# In one head's Q. The plain kernel takes 1.3 us over any tile, and longer ones need that to load.
MAX_SHORT_ELEMENTS = 4096
MAX_SHORT_KEYS = 64
MIN_SHORT_SEQUENCES = 1024  # counting each head; as above, fewer are not worth a kernel
SPLIT_TILES_PER_CTA = 6  # the workspace's bound. kernels/auxiliary/plan_batch.cuh needs fewer

# Estimates for decoding, in the time that one SM takes over one key.
ITEM_COST = 64  # starting and finishing a tile
MERGE_COST = 128  # the second launch
TOLERANCE = 1.05  # fewer splits win if they are this close: memory saturates before the SMs do

# Estimates for taller tiles, in the time that one row takes over one key.
TILE_KEYS = 128  # starting and finishing a tile, for each row
PARTIAL_KEYS = 256  # writing a row's partial result, and reading it again
MERGE_LAUNCH = 32_000
MIN_GAIN = 1.2  # the plain kernel is a little the faster on equal work


class Tiling(enum.Enum):
    """The forward kernels among which a call's lengths choose."""

    PLAIN = enum.auto()  # each head has its own tiles, and a tile walks all its keys
    FEW_KEYS = enum.auto()  # the same in shorter blocks
    MANY_QUERIES = enum.auto()  # the same on an FP8 V that is transposed once, beforehand
    DECODE = enum.auto()  # packed heads and split keys, in low tiles
    MIXED = enum.auto()  # the same in tall ones
    TINY = enum.auto()  # many tiny sequences, of which an SM holds a dozen or more at once
    SHORT = enum.auto()  # the same for somewhat longer ones

    @property
    def splits_keys(self) -> bool:
        return self in (Tiling.DECODE, Tiling.MIXED)


SHORT_LENGTHS = {Tiling.TINY: 32, Tiling.SHORT: 64}  # the most queries that each is for


class Choice(NamedTuple):
    family: Family
    kernel: KernelIdentity
    resident_ctas: int


class Lengths(NamedTuple):
    """What the host knows of a batch. For a cache, both numbers of keys are only bounds."""

    batch: int
    mean_queries: int
    longest_queries: int
    mean_keys: int
    longest_keys: int


def arrange(
    call: Call, choose: Callable[[Tiling], Choice], tilings: Collection[Tiling], lengths: Lengths
) -> tuple[Tiling, Splitting]:
    """Picks one of `tilings`, and how to split its keys."""
    tiling, cut = _arrange(call, choose, tilings, lengths)
    if tiling is not Tiling.PLAIN:
        return tiling, cut
    rows = lengths.mean_queries * call.group // (2 if call.traits.causal else 1)
    if lengths.mean_keys <= MAX_FEW_KEYS:
        tiling = Tiling.FEW_KEYS
    elif rows * call.d_value >= MIN_TRANSPOSED_WORK:
        tiling = Tiling.MANY_QUERIES
    return tiling if tiling in tilings else Tiling.PLAIN, cut


def _arrange(
    call: Call, choose: Callable[[Tiling], Choice], tilings: Collection[Tiling], lengths: Lengths
) -> tuple[Tiling, Splitting]:
    batch, queries, longest_queries, keys, longest_keys = lengths
    if call.reach_left is not None:
        keys, longest_keys = (min(n, call.reach_left + longest_queries) for n in lengths[-2:])
    options, sm_count, packed = call.options, call.target.sm_count, call.packable_heads
    forced = options.num_splits > 1
    if not (forced or call.reads_cache or longest_keys >= MIN_KEYS_TO_PACK):
        fitting = (t for t in tilings if longest_queries <= SHORT_LENGTHS.get(t, -1))
        are_short = batch * call.heads >= MIN_SHORT_SEQUENCES and longest_keys <= MAX_SHORT_KEYS
        return next(fitting, Tiling.PLAIN) if are_short else Tiling.PLAIN, Splitting()
    if Tiling.DECODE not in tilings or not batch * queries:
        return Tiling.PLAIN, Splitting()

    max_splits = 1 if options.batch_invariant else options.num_splits or MAX_AUTOMATIC_SPLITS
    stacks = batch * call.heads // packed
    is_decode = longest_queries * packed <= MAX_DECODE_ROWS
    tiling = Tiling.DECODE if is_decode else Tiling.MIXED
    choice = choose(tiling)
    if is_decode:
        B_r, B_c = choice.kernel.config.B_r, choice.kernel.config.B_c
        tiles = stacks * ceil_div(queries * packed, B_r)
        best = best_splits(tiles, ceil_div(keys, B_c), B_c, choice.resident_ctas)
    else:
        time, best = best_time(choice, sm_count, stacks, queries * packed, keys, max_splits)
        known = Lengths(batch, queries, longest_queries, keys, longest_keys)
        if not forced and _plain_suffices(call, choose(Tiling.PLAIN), known, time):
            return Tiling.PLAIN, Splitting()

    # One decoding sequence needs no plan: its real keys are shared equally, however few they are.
    may_be_uneven = "cache_seqlens" in call.axes and (batch > 1 or not is_decode)
    if call.is_ragged or (
        may_be_uneven and keys > MIN_KEYS_TO_PLAN and max_splits > 1 and not forced
    ):
        room = ceil_div(SPLIT_TILES_PER_CTA * choice.resident_ctas * packed, call.heads)
        return tiling, Splitting(max_splits, True, room if max_splits > 1 else 0)
    return tiling, Splitting(max_splits if forced else min(best, max_splits))


def ways_to_plan(call: Call, tiling: Tiling) -> set[bool]:
    """The values of `Splitting.planned` that `arrange` may give with `tiling`."""
    if not tiling.splits_keys:
        return {False}
    return {call.is_ragged, call.is_ragged or "cache_seqlens" in call.axes}


def _plain_suffices(call: Call, plain: Choice, lengths: Lengths, split_time: float) -> bool:
    def time(sequences: int, queries: int, keys: int) -> float:
        return best_time(plain, call.target.sm_count, sequences * call.heads, queries, keys, 1)[0]

    batch, queries, longest_queries, keys, longest_keys = lengths
    is_square = not call.reads_cache and longest_keys < 2 * longest_queries
    if is_square and (call.is_ragged or keys < MIN_SQUARE_KEYS):
        return True
    if call.is_ragged and call.reads_cache and batch > 1:
        # All sequences but one may be decoding, each on the longest keys.
        least_prefill = time(batch, queries, queries // 2)
        if time(batch - 1, 1, longest_keys) > (MIN_GAIN - 1) * least_prefill:
            return False
    return max(time(batch, queries, keys), time(1, 1, longest_keys)) <= MIN_GAIN * split_time


@functools.lru_cache(1024)
def best_splits(tiles: int, key_blocks: int, block_keys: int, slots: int) -> int:
    """For `tiles` that each walk `key_blocks`, on a GPU that runs `slots` of them at a time."""

    def cost(splits: int) -> float:
        waves = ceil_div(tiles * splits, slots)
        item = ceil_div(key_blocks, splits) * block_keys + ITEM_COST
        return waves * item + (MERGE_COST if splits > 1 else 0)

    most = min(key_blocks, MAX_AUTOMATIC_SPLITS, SPLIT_TILES_PER_CTA * slots // tiles)
    choices = range(1, max(most, 1) + 1)
    good_enough = TOLERANCE * min(map(cost, choices))
    return next(splits for splits in choices if cost(splits) <= good_enough)


def best_time(
    choice: Choice, sm_count: int, stacks: int, rows: int, keys: int, max_splits: int
) -> tuple[float, int]:
    """How long `stacks` of `rows` each take at best, and with how many splits."""
    family, kernel, slots = choice
    max_splits = max(min(max_splits, keys // PARTIAL_KEYS), 1)
    times = []
    for height, cost in family.tile_costs(kernel).items():
        tiles = stacks * ceil_div(rows, height)
        for splits in {
            1,
            *(min(max(waves * slots // tiles, 1), max_splits) for waves in (1, 2, 3)),
        }:
            item = keys / splits + TILE_KEYS + (PARTIAL_KEYS if splits > 1 else 0)
            time = ceil_div(tiles * splits, sm_count) * cost * item
            times.append((time + (MERGE_LAUNCH if splits > 1 else 0), splits))
    return min(times)
