// Step 4: load operands one slice at a time.
//
// Problem: all of a 64-key K tile takes 128 of a thread's 255 registers, which leaves no room for
// larger tiles. And the first MMA is written after the last load.
//
// Idea: an MMA needs only 16 steps of the reduction axis. Load that much, multiply, and reuse the
// registers. The config counts in fragments of 8, so its usual 2 is one slice.
#pragma once

#include "previous_kernels/src_3/step.cuh"

namespace fa::ladder::src_4 {

template <class Config, class Final>
struct Step : src_3::Step<Config, Final> {
  using Previous = src_3::Step<Config, Final>;

  template <int kSlices, int kTiles>
  static FA_DEVICE void accumulate(auto& result, auto load_slice) {
    constexpr int kGroup = kTiles == 0 ? kSlices : kTiles / 2;
    FA_UNROLL for (int first = 0; first < kSlices; first += kGroup) {
      // With two fragments a warp has no registers to spare, and ptxas would still load too early.
      if (Warp<Config>::kFragments > 1 && first % 2 == 1) ptx::schedule_fence();
      Previous::template accumulate<kGroup, 0>(result,
                                               [&](int s) { return load_slice(first + s); });
    }
  }
};

}  // namespace fa::ladder::src_4
