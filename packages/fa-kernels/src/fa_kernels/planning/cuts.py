"""How to cut the backward pass's key blocks into parts, and order them, so that no SM idles.

csrc/kernels/backward/schedule.cuh explains the terms. Times are in steps of the main loop.
"""

import functools
import math
from typing import NamedTuple

from fa_configs.model import ceil_div

# Measured on an H100.
ITEM_COST = 1.2  # filling and draining the pipeline
PART_COST = 2.5  # adding dK and dV to their sums
MIN_GAIN = 1.02  # the estimate is rough, and a cut needs memory
MIN_TAIL_GAIN = 1.003  # a tail needs little
MAX_TAIL_PARTS = 4  # more cost more than they are estimated to
QUERY_PARTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 128)


class Work(NamedTuple):
    """A backward pass before it is cut."""

    stacks: int  # KV heads, of all sequences
    group: int
    key_blocks: int  # of a sequence
    query_tiles: int  # likewise
    most_tiles: int  # that a key block meets
    mean_tiles: int
    step_bytes: int  # of Q, dO and dQ's sums
    slots: int  # CTAs that the GPU runs at once
    may_cut_queries: bool = True
    may_have_tail: bool = False
    is_deterministic: bool = False

    @property
    def is_even(self) -> bool:
        return self.mean_tiles == self.most_tiles


class Cut(NamedTuple):
    head_parts: int
    query_parts: int
    section_stacks: int
    tail_stacks: int = 0  # if not 0, only so many are cut, and they run last

    @property
    def parts(self) -> int:
        return self.head_parts * self.query_parts


@functools.lru_cache(1024)
def choose_cut(work: Work) -> Cut:
    """The fewest parts that are about as quick as any. It depends on the shapes alone."""
    cuts = [
        make_cut(work, head_parts, query_parts)
        for head_parts in range(1, work.group + 1)
        for query_parts in (QUERY_PARTS if work.may_cut_queries else (1,))
        if work.group % head_parts == 0 and query_parts <= work.query_tiles
    ]
    times = {cut: _estimate(work, cut) for cut in cuts}
    good_enough = MIN_GAIN * min(times.values())
    quick = (cut for cut in cuts if times[cut] <= good_enough)
    best = min(quick, key=lambda cut: (cut.parts, times[cut]))
    if not (work.may_have_tail and work.is_even):
        return best
    stacks = ceil_div(work.stacks * work.key_blocks % work.slots, work.key_blocks)
    tails = [
        cut._replace(section_stacks=cuts[0].section_stacks, tail_stacks=stacks)
        for cut in cuts
        if 1 < cut.parts <= MAX_TAIL_PARTS and 0 < stacks < work.stacks
    ]
    tail_times = {cut: MIN_TAIL_GAIN * _estimate_with_tail(work, cut) for cut in tails}
    return min(times := {best: times[best]} | tail_times, key=times.__getitem__)


def make_cut(work: Work, head_parts: int, query_parts: int) -> Cut:
    """Its sections are equal, and as wide as L2 allows: more stacks keep a sum's addends apart."""
    stacks = work.stacks * head_parts * query_parts
    stack_bytes = _longest_steps(work, head_parts, query_parts) * work.step_bytes
    widest = max(_l2_share_bytes(work, head_parts * query_parts) // stack_bytes, 1)
    if not work.is_even and stacks * work.key_blocks <= 2 * work.slots:
        widest = stacks  # most items start at once, and then read the same tiles at the same time
    return Cut(head_parts, query_parts, ceil_div(stacks, ceil_div(stacks, widest)))


def _l2_share_bytes(work: Work, parts: int) -> int:
    """For a section's Q, dO and dQ sums. These were the best on an H100."""
    if work.is_deterministic or (parts == 1 and not work.is_even):
        return 24 << 20
    return (12 if parts == 1 else 8) << 20


def _longest_steps(work: Work, head_parts: int, query_parts: int) -> int:
    tiles = min(work.most_tiles, ceil_div(work.query_tiles, query_parts))
    return tiles * work.group // head_parts


def _estimate_with_tail(work: Work, cut: Cut) -> float:
    """The parts fill the slots that the last wave of whole blocks leaves, and then all."""
    blocks = cut.tail_stacks * work.key_blocks
    waves, late = divmod(work.stacks * work.key_blocks - blocks, work.slots)
    whole = _longest_steps(work, 1, 1) + ITEM_COST
    part = _longest_steps(work, cut.head_parts, cut.query_parts) + ITEM_COST + PART_COST
    waiting = blocks * cut.parts - (work.slots - late) * (whole // part if late else 0)
    rounds = max(math.ceil(waiting / work.slots), 0)
    queueing = PART_COST * (min(cut.parts, math.ceil(work.slots / blocks)) - 1)
    return (waves + bool(late)) * whole + rounds * part + queueing


def _estimate(work: Work, cut: Cut) -> float:
    range_tiles = ceil_div(work.query_tiles, cut.query_parts)
    ranges = work.mean_tiles / range_tiles
    if work.mean_tiles < work.query_tiles:
        ranges = min(ranges + 0.5, cut.query_parts)  # the mask's edges cut through some
    parts = cut.head_parts * max(ranges if not work.is_even else math.ceil(ranges), 1)
    blocks = work.stacks * work.key_blocks
    overhead = ITEM_COST + (PART_COST if cut.parts > 1 else 0)
    longest = _longest_steps(work, cut.head_parts, cut.query_parts) + overhead
    mean = work.mean_tiles * work.group / parts + overhead
    # Parts of a block that end together add to its sums one after the other.
    queueing = PART_COST * (min(parts, math.ceil(work.slots / blocks)) - 1)
    if work.is_even:
        return math.ceil(blocks * parts / work.slots) * longest + queueing

    # A section takes its longest items first, so it ends evenly if it has enough short ones.
    busy = blocks * parts * mean / work.slots
    section = min(cut.section_stacks * work.key_blocks * mean / work.slots, busy)
    ragged_end = mean / 2 if cut.query_parts > 1 else overhead
    return max(busy + ragged_end, busy - section + longest) + queueing
