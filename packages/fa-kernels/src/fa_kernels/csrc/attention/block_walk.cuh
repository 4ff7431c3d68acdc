// Which blocks of keys some queries meet, and which of those need a mask. The backward pass asks
// the same of the queries that some keys meet. Every loop over blocks, in every kernel, is a walk.
//
// A walk has steps, and each step visits one block. Schedules share work out as ranges of steps,
// and only the walk knows which block a step stands for.
#pragma once

#include "attention/mask.cuh"

namespace fa {

// How many of a tile's masked blocks may have their mask packed; see attention/program_mask.cuh.
constexpr u32 kMaskSlots = 32;

struct Visit {
  int step, block;
  bool masked;
  int next_block;                                 // that of the step below, if there is one
  u32 slot = kMaskSlots, next_slot = kMaskSlots;  // of the two blocks' packed masks, if below that
};

// The walk of a mask that shows one range to each row: its steps are the blocks themselves.
template <int kBlockSize, bool kBoundedBelow>
struct RangeWalk {
  Range seen_by_any, seen_by_all;

  FA_DEVICE Range steps() const {
    if (seen_by_any.size() <= 0) return {};
    return {seen_by_any.begin / kBlockSize, ceil_div(seen_by_any.end, kBlockSize)};
  }

  FA_DEVICE Visit at(int step) const {
    const int first = step * kBlockSize;
    const bool cut_below = kBoundedBelow && first < seen_by_all.begin;
    return {step, step, cut_below || first + kBlockSize > seen_by_all.end, max(step - 1, 0)};
  }

  // How many lower blocks the walk visits.
  FA_DEVICE int visits_below(int block) const { return block - seen_by_any.begin / kBlockSize; }

  // The first step that visits this block or a higher one.
  FA_DEVICE int step_of(int block) const { return block; }

  // From the last step to the first: the end of the sequence, or the diagonal, then comes first.
  template <class Visitor>
  FA_DEVICE void for_each(Range steps, Visitor visit) const {
    FA_NO_UNROLL for (int step = steps.end - 1; step >= steps.begin; step--)
      visit(at(step));
  }
};

// The walk of a program's mask, through a list that kernels/masks/list_blocks.cuh has written.
// A masked visit needs that mask. It says nothing of the sequence's end, which kernels check apart.
struct ListWalk {
  // Entry i tells of step i, and of block i. A list has one for each block, one for the block past
  // the end (whose step is its own number), and one before the first, where visits_below counts
  // all.
  struct Entry {
    int visit;  // the block, and in the low byte 0 if it needs no mask, or else its slot plus 1
    int visits_below;
  };
  const Entry* entries;

  static FA_DEVICE int encode(int block, bool masked, u32 slot = kMaskSlots) {
    return block << 8 | (masked ? slot + 1 : 0);
  }

  static FA_DEVICE ListWalk in(const TensorRef& lists, int batch, int line, int head) {
    return {reinterpret_cast<const Entry*>(lists.at<int>(batch, line, head)) + 1};
  }

  FA_DEVICE Range steps() const { return {0, visits_below(-1)}; }
  FA_DEVICE int visits_below(int block) const {
    return ptx::load_global(&entries[block].visits_below);
  }
  FA_DEVICE int step_of(int block) const { return visits_below(block); }

  FA_DEVICE Visit at(int step) const { return decode(step, load(step), load(max(step - 1, 0))); }

  // It loads one step ahead.
  template <class Visitor>
  FA_DEVICE void for_each(Range steps, Visitor visit) const {
    int next = load(steps.end - 1);
    FA_NO_UNROLL for (int step = steps.end - 1; step >= steps.begin; step--) {
      const int current = ptx::uniform(next);
      next = load(step - 1);
      visit(decode(step, current, next));
    }
  }

 private:
  FA_DEVICE int load(int step) const { return ptx::load_global(&entries[step].visit); }
  static FA_DEVICE Visit decode(int step, int visit, int next) {
    return {step, visit >> 8, u8(visit) != 0, next >> 8, u8(visit) - 1u, u8(next) - 1u};
  }
};

// Queries past the sequence's end do not count. A list is that of their whole tile, and of `head`.
template <int kKeys, class Traits>
FA_DEVICE auto walk_keys(Visibility<Traits> visibility, Range queries, int head) {
  if constexpr (Traits::block_list) {
    const BlockLists& lists = visibility.problem.lists;
    const int tile = u32(queries.begin) / lists.tile_queries;
    return ListWalk::in(lists.of_tiles, visibility.sequence.batch, tile, head);
  } else {
    const Range first = visibility.keys_of(queries.begin);
    const Range last = visibility.keys_of(min(queries.end, visibility.sequence.seq_q) - 1);
    return RangeWalk<kKeys, kBoundedLeft<Traits>>{{first.begin, last.end}, {last.begin, first.end}};
  }
}

template <int kQueries, class Traits>
FA_DEVICE auto walk_queries(Visibility<Traits> visibility, Range keys, int head) {
  if constexpr (Traits::block_list) {
    const int block = u32(keys.begin) / keys.size();
    return ListWalk::in(visibility.problem.lists.of_blocks, visibility.sequence.batch, block, head);
  } else {
    const Range first = visibility.queries_of(keys.begin);
    const Range last = visibility.queries_of(min(keys.end, visibility.sequence.seq_k) - 1);
    return RangeWalk<kQueries, kBoundedRight<Traits>>{{first.begin, last.end},
                                                      {last.begin, first.end}};
  }
}

template <class Traits, int kKeys>
using KeyWalk = decltype(walk_keys<kKeys>(*static_cast<Visibility<Traits>*>(nullptr), {}, 0));

}  // namespace fa
