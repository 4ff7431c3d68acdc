// The loop in which a program meets a fragment. A short program is unrolled for all of a lane's
// columns. A long one would then take minutes to compile, so its loop stays a loop.
#pragma once

#include "tiles/fragments.cuh"

namespace fa {

constexpr int kAllColumns = 0;  // for each trip of a loop

// Calls visit(c, held) for each of a lane's columns c, whose values are then in column `held` of
// the fragments. Registers cannot be indexed, so a real loop works on the first few columns, and
// rotates the fragments after each trip.
template <int kPerTrip, class Visit, int kCols, class... Others>
FA_DEVICE void for_each_column(Visit visit, Accumulator<kCols>& fragment, Others&... others) {
  constexpr int kLaneCols = Accumulator<kCols>::kLaneCols;
  if constexpr (kPerTrip == kAllColumns || kPerTrip >= kLaneCols) {
    FA_UNROLL for (int c = 0; c < kLaneCols; c++)
      visit(c, c);
  } else if constexpr (kLaneCols % kPerTrip != 0) {
    for_each_column<kPerTrip / 2>(visit, fragment, others...);
  } else {
    const auto rotate = [](Accumulator<kCols>& values) {
      const Accumulator<kCols> before = values;
      values.for_each(
          [&](float& value, int r, int c) { value = before.at(r, (c + kPerTrip) % kLaneCols); });
    };
    FA_NO_UNROLL for (int first = 0; first < kLaneCols; first += kPerTrip) {
      FA_UNROLL for (int held = 0; held < kPerTrip; held++)
        visit(first + held, held);
      rotate(fragment);
      (rotate(others), ...);
    }
  }
}

}  // namespace fa
