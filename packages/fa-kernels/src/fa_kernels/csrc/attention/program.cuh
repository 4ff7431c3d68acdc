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
//   void add_row_terms(problem, position, terms)            what a fragment's whole row shares
//   void add_column_terms(problem, position, entry, terms)  the rest that needs no score
//   bool is_flat(problem, position, last column)            the terms are the same up to there
//   Logit score(problem, terms, scaled score)
//   void learn(problem, terms, scaled score, gradient of the logit, GradientSum[])
//   bool shows(problem, position, entry)
//   Matrix score_matrix(problem, position), mask_matrix(problem, position)
//
// Each is written for one score. Rows are queries, or keys in the backward pass's main kernel.
template <bool kGenerated>
struct Program {
  struct Terms {};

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
  static constexpr bool kInlined = true;       // all of the functions
  static constexpr bool kMayPackMask = false;  // see attention/program_mask.cuh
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

}  // namespace fa
