// Step 12: address blocks by index, and divide once per row.
//
// Problem: the loop carries and advances two 64-bit pointers beside its counter, which also fixes
// the order of the blocks. And the epilogue divides every element, at about ten instructions each.
//
// Idea: the counter already says where a block is. And a row's elements share their divisor, so one
// reciprocal will do; its error is far below the rounding to 16 bits that follows.
#pragma once

#include "previous_kernels/src_11/step.cuh"

namespace fa::ladder::src_12 {

template <class Config, class Final>
struct Step : src_11::Step<Config, Final> {
  static FA_DEVICE void request_block(auto tile, GlobalRows rows, int block) {
    Final::request(tile, rows.from(block * tile.kRows));
  }

  static FA_DEVICE void normalize(Accumulator<kHeadSize>& out, PerRow<float> sum) {
    out.scale_rows({ptx::reciprocal(sum[0]), ptx::reciprocal(sum[1])});
  }
};

}  // namespace fa::ladder::src_12
