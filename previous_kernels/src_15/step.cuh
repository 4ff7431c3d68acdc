// Step 15: tiles as panels of 64 columns.
//
// Problem: a row of 256 bytes wraps around the banks twice, and the layout depends on the head
// size.
//
// Idea: store the left 64 columns of all rows, then the right 64. A row of a panel is 128 bytes:
// one pass over the banks, one cache line, and one period of the swizzle. Any head size is then
// just a number of panels, and this is the layout that Hopper's TMA and wgmma expect.
#pragma once

#include "previous_kernels/src_14/step.cuh"

namespace fa::ladder::src_15 {

template <class Config, class Final>
struct Step : src_14::Step<Config, Final> {
  static FA_DEVICE u32 offset(auto tile, Position at) {
    constexpr int kPanelCols = 64;
    const int panel = at.col / kPanelCols, col = at.col % kPanelCols;
    const u32 plain = ((panel * tile.kRows + at.row) * kPanelCols + col) * kElementBytes;
    return plain ^ Final::swizzle(at.row);
  }
};

}  // namespace fa::ladder::src_15
