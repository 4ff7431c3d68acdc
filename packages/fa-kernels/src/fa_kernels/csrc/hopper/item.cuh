// A work item as the Hopper kernel's warps get it: a tile, and each consumer's part in it.
#pragma once

#include "common/schedule.cuh"
#include "hopper/matmul.cuh"

namespace fa::hopper {

template <class Config, class Traits>
class Item : public Work {
 public:
  Item() = default;

  FA_DEVICE Item(const Problem& problem, const Work& work) : Work(work) {
    FA_UNROLL for (int consumer = 0; consumer < kConsumers; consumer++) {
      seen_[consumer] = seen_from(problem, consumer * kWarpgroupRows);
    }
  }

  // The blocks that a consumer multiplies: at least one, unless the tile ends above its rows.
  FA_DEVICE Range blocks_of(int consumer) const {
    Range own = seen_[0];  // an index known only at run time would put the item in local memory
    FA_UNROLL for (int other = 1; other < kConsumers; other++) {
      if (other == consumer) own = seen_[other];
    }
    return {Traits::window ? own.begin : blocks.begin, own.end};
  }

 private:
  static constexpr int kConsumers = Config::B_r / kWarpgroupRows;

  FA_DEVICE Range seen_from(const Problem& problem, int offset) const {
    if (offset >= rows) return {blocks.begin, blocks.begin};
    if constexpr (kConsumers == 1 || !(Traits::causal || Traits::window)) return blocks;
    const int row = first_row + offset;
    const Range visible =
        visible_blocks<Traits, Config::B_c>(problem, sequence, {row, row + kWarpgroupRows});
    const int end = clamp(visible.end, blocks.begin + 1, blocks.end);
    return {clamp(visible.begin, blocks.begin, end - 1), end};
  }

  Range seen_[kConsumers];
};

}  // namespace fa::hopper
