// mma.sync: collects the fragments of a warp into whole matrices, and multiplies those.
#include <cstring>

#include "machine/floats.h"
#include "machine/scheduler.h"

namespace fa::emulator {

void mma(Format format, float* d, const u32* a, u32 b_top, u32 b_bottom) {
  constexpr int kWidth = 8;
  struct Fragments {
    float* d;
    const u32* a;
    u32 b[2];
  } mine{d, a, {b_top, b_bottom}};

  as_warp("mma.sync", &mine, [&] {
    u16 a_bits[kSlice * kSlice], b_bits[kSlice][kWidth];
    for (int i = 0; i < kLanes; i++) {
      const Fragments& fragments = operands_of<Fragments>(i);
      for (int pair = 0; pair < 4; pair++) {
        std::memcpy(a_bits + fragment_offset(i, pair, kSlice), fragments.a + pair, sizeof(u32));
      }
      for (int half = 0; half < 2; half++) {
        b_bits[half * 8 + i % 4 * 2][i / 4] = fragments.b[half];
        b_bits[half * 8 + i % 4 * 2 + 1][i / 4] = fragments.b[half] >> 16;
      }
    }
    float a_values[kSlice * kSlice], b_values[kSlice * kWidth], product[kSlice * kWidth] = {};
    widen(format, a_bits, a_values, kSlice * kSlice);
    widen(format, b_bits[0], b_values, kSlice * kWidth);
    multiply_add(product, a_values, b_values, kWidth);
    for (int i = 0; i < kLanes; i++) {
      float* sums = operands_of<Fragments>(i).d;
      for (int n = 0; n < 4; n++) sums[n] += product[fragment_offset(i, n / 2, kWidth) + n % 2];
    }
  });
}

}  // namespace fa::emulator
