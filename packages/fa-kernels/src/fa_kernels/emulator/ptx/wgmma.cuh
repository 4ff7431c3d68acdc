// The warpgroup-wide product, whose results appear only at its wait.
#pragma once

#include "machine/instructions.h"

namespace fa::ptx {

inline void wgmma_fence() { emulator::wgmma_fence(); }
inline void wgmma_commit() { emulator::wgmma_commit(); }

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

// The machine is given the registers' addresses, so the host compiler already keeps them in order.
template <class T>
void pin(T&) {}

template <class Element, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(kCount % 8 == 0 && kCount <= 128, "wgmma is 16, 32, ... 256 columns wide");
  emulator::wgmma(
      {emulator::kFormatOf<Element>, 2 * kCount, d, a, 0, b, false, kTransposeB, accumulate});
}

template <class Element, bool kTransposeA, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  static_assert(kCount % 8 == 0 && kCount <= 128, "wgmma is 16, 32, ... 256 columns wide");
  emulator::wgmma({emulator::kFormatOf<Element>, 2 * kCount, d, nullptr, a, b, kTransposeA,
                   kTransposeB, accumulate});
}

}  // namespace fa::ptx
