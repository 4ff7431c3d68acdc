// Shared memory to registers. One ldmatrix loads a 16 x 16 square as four 8 x 8 matrices, and each
// lane gives it the address of one row of one matrix.
#pragma once

#include "previous_kernels/skeleton.cuh"

namespace fa::ladder::src_1 {

// As a left operand, all four registers go into one MMA. As a right operand, registers 0 and 1 go
// into the MMA for the first eight columns of the result, and 2 and 3 into the next.
using Square = u32[4];

template <class Final>
struct FragmentLoad {
  // The matrices come down the square first, then across.
  static FA_DEVICE Position down_then_across(int first_row = 0) {
    return {first_row + ptx::lane_index() % 16, ptx::lane_index() / 16 * 8};
  }

  static FA_DEVICE void load_q(Square& square, const auto& warp, Position corner) {
    ptx::load_matrices(square,
                       Final::address(warp.q_tile, down_then_across(warp.first_row), corner));
  }

  // The same load. An MMA takes eight keys, which are the top or the bottom half of the square.
  static FA_DEVICE void load_k(Square& square, const auto& warp, Position corner) {
    Square loaded;
    ptx::load_matrices(loaded, Final::address(warp.k_tile, down_then_across(), corner));
    square[0] = loaded[0], square[1] = loaded[2];
    square[2] = loaded[1], square[3] = loaded[3];
  }

  // P V sums over V's rows, not its columns, so V is transposed on the way.
  static FA_DEVICE void load_v(Square& square, const auto& warp, Position corner) {
    ptx::load_matrices_transposed(square, Final::address(warp.v_tile, down_then_across(), corner));
  }
};

}  // namespace fa::ladder::src_1
