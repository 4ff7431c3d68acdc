// The warp-wide product.
#pragma once

#include "machine/instructions.h"

namespace fa::ptx {

template <class Element>
void mma(float* d, const u32 (&a)[4], u32 b_top, u32 b_bottom) {
  emulator::mma(emulator::kFormatOf<Element>, d, a, b_top, b_bottom);
}

}  // namespace fa::ptx
