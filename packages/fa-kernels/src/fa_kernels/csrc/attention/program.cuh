// A caller's score_mod and mask_mod. fa_kernels/programs/ writes them out as Program<true>, and an
// attn_mask or a bias is such a program too. The kernels know only the interface in this file.
#pragma once

#include "attention/column_loop.cuh"
#include "attention/problem.cuh"

namespace fa {

// Which score. Queries and keys count from the start of their sequence, and may lie past its end.
struct Position {
  int batch, head, query, key;
};

struct Logit {
  float value;
  // By the scaled score. The forward pass ignores it, so it is not computed there.
  float derivative;
};

// Program<true> has these constants, and whichever of these functions they call for:
//
//   Logit score(problem, position, scaled score, entry)
//   bool is_flat(problem, position, last key or, in the backward pass, last query)
//   bool shows(problem, position, entry)
//   void learn(problem, position, scaled score, entry, gradient of the logit, GradientSum[])
//   Matrix score_matrix(problem, position), mask_matrix(problem, position)
//
// Each is written for one score. The compiler sees a whole fragment of calls, and so evaluates only
// once what depends on only the row or only the column.
template <bool kGenerated>
struct Program {
  static constexpr bool kScores = false, kMasks = false;
  static constexpr bool kHasDerivative = false;    // one that is not always 1
  static constexpr int kGradients = 0;             // loads from tensors that get a gradient
  static constexpr bool kLearnsEachScore = false;  // no two scores of a head share an entry there
  static constexpr bool kLearnsFromScore = false;  // learn() reads the score or the entry
  // If a function reads tensor[..., query, key], that comes to it as `entry`, of this many bytes.
  static constexpr int kScoreEntryBytes = 0, kMaskEntryBytes = 0;
  // For each trip of the loops around score() and learn(), and around shows().
  static constexpr int kScoreColumns = kAllColumns, kMaskColumns = kAllColumns;
  static constexpr bool kMayBeFlat = false;
  // Positive. The functions expect a score times the first, and score() leaves out the second.
  static constexpr float kScoreFactor = 1, kLogitFactor = 1;
};

template <class Traits>
using ProgramOf = Program<Traits::program>;

// Where a fragment's first score lies. In the backward pass its rows are keys.
template <bool kTransposed>
struct Corner : Position {
  FA_DEVICE Position moved(int rows, int cols) const {
    return {batch, head, query + (kTransposed ? cols : rows), key + (kTransposed ? rows : cols)};
  }

  // This lane's row r and column c.
  FA_DEVICE Position of(int r, int c) const {
    return moved(lane_row(r), lane_column() + Accumulator<kSliceCols>::column_offset(c));
  }
};

// Whether the program treats all columns of each lane alike, as far from the diagonal a table of
// clamped distances does. They may then all pass for the first, which leaves little to compute.
template <class Program, int kCols, bool kTransposed>
FA_DEVICE bool is_flat(const Problem& problem, Corner<kTransposed> corner) {
  if constexpr (Program::kMayBeFlat) {
    const Position last = corner.of(0, Accumulator<kCols>::kLaneCols - 1);
    bool flat = true;
    FA_UNROLL for (int r = 0; r < kLaneRows; r++)
      flat &= Program::is_flat(problem, corner.of(r, 0), kTransposed ? last.query : last.key);
    return !ptx::any_lane(!flat);
  }
  return false;
}

}  // namespace fa
