// Finds the cells' states by evaluating the program's mask. A warp takes one cell.
#pragma once

#include "attention/program_mask.cuh"
#include "kernels/masks/cells.cuh"

namespace fa::masks {

// Without kFindsHidden, one shown score makes the cell count as all shown.
template <class Program, bool kFindsHidden>
struct EvaluateCells : WarpPerItem {
  static constexpr int kSide = 64;  // but a mask that ignores the query has one row of cells

  struct Params {
    Problem problem;
    Cells cells;
  };

  static FA_DEVICE void run(const Params& params) {
    ptx::let_next_kernel_start();
    const Problem& problem = params.problem;
    const Cells& cells = params.cells;
    WarpPerItem work;
    const int col = work.take(cells.cols), row = work.take(cells.rows);
    const int head = work.take(cells.heads), batch = work.take(cells.batches);
    if (work.item > 0) return;

    bool shows = false, hides = false;
    const auto note = [&](Corner<false> corner) {
      return [&, corner](bool shown, int r, int c) {
        const Position at = corner.of(r, c);
        const bool exists = (at.query < problem.seq_q) & (at.key < problem.seq_k);
        shows |= exists & shown;
        hides |= kFindsHidden & exists & !shown;
      };
    };
    const auto look_at = [&](int down) {
      const Corner<false> corner{batch, head, row * kSide + down, col * kSide};
      evaluate_mask<Program, kSide>(problem, corner, note(corner));
    };
    if constexpr (!kFindsHidden) {  // one corner usually decides
      const Corner<false> corner{batch, head, row * kSide, col * kSide};
      evaluate_mask<Program, kSliceCols>(problem, corner, note(corner));
      FA_NO_UNROLL for (int down = 0; down < kSide && !ptx::any_lane(shows); down += kFragmentRows)
        look_at(down);
    } else if constexpr (Program::kMaskColumns == kAllColumns) {
      FA_UNROLL for (int down = 0; down < kSide; down += kFragmentRows)
        look_at(down);
    } else {
      FA_NO_UNROLL for (int down = 0; down < kSide; down += kFragmentRows)
        look_at(down);
    }
    const u8 state = ptx::any_lane(shows) * kShows + ptx::any_lane(hides) * kHides;
    if (ptx::lane_index() == 0)
      ptx::store_global(cells.states.at<u8>(batch, row, head) + col, state);
  }
};

}  // namespace fa::masks
