// Step 5: double-buffer the slices.
//
// Problem: a slice is multiplied right after it is loaded, so as written the warp waits for shared
// memory before every group of MMAs.
//
// Idea: keep two sets of registers. Load the next slice into one while multiplying the other.
#pragma once

#include "previous_kernels/src_4/step.cuh"

namespace fa::ladder::src_5 {

template <class Config, class Final>
struct Step : src_4::Step<Config, Final> {
  using Previous = src_4::Step<Config, Final>;

  template <int kSlices, int kTiles>
  static FA_DEVICE void accumulate(auto& result, auto load_slice) {
    if constexpr (Config::mma_double_buffer_loads && kTiles != 0) {
      constexpr int kGroup = kTiles / 2, kGroups = kSlices / kGroup;
      decltype(load_slice(0)) buffers[2][kGroup];
      const auto load = [&](int group) {
        FA_UNROLL for (int s = 0; s < kGroup; s++)
          buffers[group % 2][s] = load_slice(group * kGroup + s);
      };
      load(0);
      FA_UNROLL for (int group = 0; group < kGroups; group++) {
        if (group + 1 < kGroups) load(group + 1);
        FA_UNROLL for (const auto& slice : buffers[group % 2])
          Final::multiply_slice(result, slice);
      }
    } else {
      Previous::template accumulate<kSlices, kTiles>(result, load_slice);
    }
  }
};

}  // namespace fa::ladder::src_5
