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
  static constexpr int kPanelCols = 64;

  static FA_DEVICE u32 offset(auto tile, Position at) {
    const int panel = at.col / kPanelCols, col = at.col % kPanelCols;
    const u32 plain = ((panel * tile.kRows + at.row) * kPanelCols + col) * kElementBytes;
    return plain ^ Final::swizzle(at.row);
  }

  // Eight threads take a row of each panel. A thread's two chunks are 128 bytes apart, which a copy
  // can add by itself, so it needs half as many global addresses as before.
  static FA_DEVICE void for_each_chunk(auto tile, GlobalRows rows, auto move) {
    constexpr int kRowThreads = kPanelCols / kChunkElements;
    constexpr int kPassRows = Config::n_warps * kWarpSize / kRowThreads;
    const int thread = ptx::thread_index();
    const Position own{thread / kRowThreads, thread % kRowThreads * kChunkElements};
    u16* global = rows.at(own);
    FA_UNROLL for (int down = 0; down < tile.kRows; down += kPassRows) {
      if (tile.kRows % kPassRows != 0 && own.row + down >= tile.kRows) break;
      FA_UNROLL for (int right = 0; right < kHeadSize; right += kPanelCols) {
        move(Final::address(tile, own, {down, right}), reinterpret_cast<Chunk*>(global + right));
      }
      global += kPassRows * rows.stride;
    }
  }
};

}  // namespace fa::ladder::src_15
