// Step 9: put K's registers where the MMA wants them.
//
// Problem: ldmatrix writes four consecutive registers, and an MMA reads its right operand from two
// consecutive ones. Step 1 pairs K's registers 0 with 2 and 1 with 3, so they have to be moved.
//
// Idea: the lanes choose which matrix goes to which register. Take K's across first, then down.
// Also run the MMAs down one column of the result and up the next: each then shares an operand with
// the one before, which the hardware can reuse without reading the register file.
#pragma once

#include "previous_kernels/src_8/step.cuh"

namespace fa::ladder::src_9 {

template <class Config, class Final>
struct Step : src_8::Step<Config, Final> {
  static FA_DEVICE void load_k(src_1::Square& square, const Warp<Config>& warp, Position corner) {
    const int lane = ptx::lane_index();
    const Position across_then_down{lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8};
    ptx::load_matrices(square, Final::address(warp.k_tile, across_then_down, corner));
  }

  template <int kRows, int kCols>
  static FA_DEVICE void multiply_slice(auto& result, const src_1::Slice<kRows, kCols>& slice) {
    FA_UNROLL for (int n = 0; n < kCols / 8; n++) {
      FA_UNROLL for (int i = 0; i < kRows; i++)
        Final::mma(result, slice, n % 2 ? kRows - 1 - i : i, n);
    }
  }
};

}  // namespace fa::ladder::src_9
