"""How dS is cut into slabs when a second kernel makes dQ. See csrc/kernels/backward/slab.cuh."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from fa_configs.model import ceil_div
from fa_kernels.planning.cuts import Work

TILE_BYTES = 64 * 64 * 2
MIN_SLAB_BYTES = 256 << 20  # enough work for a pair of launches that their ends cost little
SECTION_BYTES = 16 << 20  # of K, which the second kernel should find in L2
SPLIT_COST = 6  # adding a split's dQ to its sum, in products of one block


class Slabs(NamedTuple):
    """The size of all slabs, but for those at the end of the batch or of the keys."""

    stacks: int
    key_blocks: int
    row_tiles: int
    split_blocks: int

    def size_bytes(self, work: Work) -> int:
        return self.stacks * work.group * work.query_tiles * self.row_tiles * TILE_BYTES

    def share_of(self, work: Work) -> Work:
        return work._replace(stacks=self.stacks, key_blocks=self.key_blocks)

    def each(self, work: Work) -> Iterator[tuple[range, range]]:
        """The stacks and the key blocks of each slab."""
        return product(_runs(work.stacks, self.stacks), _runs(work.key_blocks, self.key_blocks))

    def dq_tickets(self, work: Work, stacks: range, blocks: range) -> int:
        """One for each split and each pair of query tiles."""
        splits = ceil_div(len(blocks), self.split_blocks)
        return splits * len(stacks) * work.group * ceil_div(work.query_tiles, 2)

    def dq_section_heads(self, work: Work, block_bytes: int) -> int:
        stacks = max(SECTION_BYTES // (self.split_blocks * block_bytes), 1)
        return _even_share(self.stacks, stacks) * work.group


def choose_slabs(work: Work, most_blocks: int, sums_bytes: int) -> Slabs:
    """A slab takes no more memory than dQ's sums would. A tile visits up to `most_blocks`."""
    rows = work.group * work.query_tiles
    room = max(max(sums_bytes, MIN_SLAB_BYTES) // (rows * TILE_BYTES), 1)  # in blocks of keys
    if most_blocks <= room:
        stacks, blocks = _even_share(work.stacks, room // most_blocks), work.key_blocks
    else:
        stacks, blocks = 1, _even_share(work.key_blocks, room)
    row_tiles = min(most_blocks, blocks)

    # Few queries leave SMs idle unless their keys are shared out. Splits add one after the other.
    items = stacks * work.group * ceil_div(work.query_tiles, 2)
    splits = max(min(work.slots // items, math.isqrt(row_tiles // SPLIT_COST)), 1)
    if splits == 1:
        return Slabs(stacks, blocks, row_tiles, blocks)
    if blocks == work.key_blocks:
        return Slabs(stacks, blocks, row_tiles, ceil_div(row_tiles, splits))
    return Slabs(stacks, blocks // splits * splits, row_tiles, blocks // splits)


def _even_share(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, most))


def _runs(total: int, step: int) -> list[range]:
    return [range(begin, min(begin + step, total)) for begin in range(0, total, step)]
