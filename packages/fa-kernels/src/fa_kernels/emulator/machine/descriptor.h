// The 64-bit descriptor of a wgmma operand in shared memory ("Matrix Descriptor Format" and
// "Strides" in the PTX manual).
#pragma once

#include "machine/floats.h"
#include "machine/shared_memory.h"

namespace fa::emulator {

// The operand has `size` rows (of a) or columns (of b), and 16 steps along the reduction axis k.
// A chunk holds eight elements that follow each other along k or, if transposed, across it.
struct SharedOperand {
  u64 descriptor;
  int size;
  bool transposed;

  u32 field(int first_bit) const { return (descriptor >> first_bit & 0x3fff) * kChunkBytes; }
  u32 base_offset() const { return descriptor >> 49 & 7; }

  // Calls visit(address, index, k) with the position of each chunk's first element.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    constexpr u32 kSpans[] = {0, 128, 64, 32};
    const u32 start = field(0), leading = field(16), stride = field(32);
    const u32 span = kSpans[descriptor >> 62], pitch = span ? span : kChunkBytes;
    if (transposed) {
      const u32 next_panel = span ? leading : stride, next_eight_k = span ? stride : leading;
      for (int index = 0; index < size; index += 8) {
        const u32 top = start + index * 2 / pitch * next_panel + index * 2 % pitch;
        for (int k = 0; k < kSlice; k++) {
          visit(swizzle(top + k / 8 * next_eight_k + k % 8 * pitch, span), index, k);
        }
      }
    } else {
      const u32 next_eight_k = span ? kChunkBytes : leading;
      for (int index = 0; index < size; index++) {
        const u32 row = start + index / 8 * stride + index % 8 * pitch;
        visit(swizzle(row, span), index, 0);
        visit(swizzle(row + next_eight_k, span), index, 8);
      }
    }
  }
};

}  // namespace fa::emulator
