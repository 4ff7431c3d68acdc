// The parts of a score_mod that depend only on the position, each computed as seldom as it can be.
#pragma once

#include "attention/program.cuh"

namespace fa {

template <class Program, int kCols, bool kTransposed>
class FragmentTerms {
  using Terms = typename Program::Terms;

 public:
  // Best called while Q K^T is under way. A function that is not inlined must not run then: that
  // would serialize every wgmma.
  FA_DEVICE void move_to(const Problem& problem, Corner<kTransposed> corner) {
    if constexpr (Program::kScores && Program::kInlined) rows_ = of_rows(problem, corner);
    if constexpr (Program::kMayBeFlat) {
      const Position end = corner.of(0, Accumulator<kCols>::kLaneCols - 1);
      bool flat = true;
      FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
        flat &= Program::is_flat(problem, corner.of(r, 0), kTransposed ? end.query : end.key);
        Program::add_column_terms(problem, corner.of(r, 0), 0, rows_[r]);
      }
      is_flat_ = !ptx::any_lane(!flat);
    }
  }

  // Calls visit(r, c, held, terms) for each score; for_each_column() explains `held`. In a flat
  // fragment, all of a lane's columns have the first one's terms.
  template <class Entries, class Visit, class... Fragments>
  FA_DEVICE void for_each(const Problem& problem, Corner<kTransposed> corner,
                          const Entries& entries, Visit visit, Fragments&... fragments) const {
    if (Program::kMayBeFlat && is_flat_) {
      const auto visit_column = [&](int c, int held) {
        FA_UNROLL for (int r = 0; r < kLaneRows; r++)
          visit(r, c, held, rows_[r]);
      };
      for_each_column<kAllColumns>(visit_column, fragments...);
    } else {
      const PerRow<Terms> rows = Program::kInlined ? rows_ : of_rows(problem, corner);
      const auto visit_column = [&](int c, int held) {
        FA_UNROLL for (int r = 0; r < kLaneRows; r++)
          visit(r, c, held, completed(problem, rows[r], corner.of(r, c), entries.at(r, held)));
      };
      for_each_column<Program::kScoreColumns>(visit_column, fragments...);
    }
  }

  // For one score of an inlined program.
  FA_DEVICE Terms at(const Problem& problem, Corner<kTransposed> corner, int r, int c,
                     u16 entry) const {
    return completed(problem, rows_[r], corner.of(r, c), entry);
  }

 private:
  static FA_DEVICE PerRow<Terms> of_rows(const Problem& problem, Corner<kTransposed> corner) {
    PerRow<Terms> rows{};
    if constexpr (Program::kScores) {
      FA_UNROLL for (int r = 0; r < kLaneRows; r++)
        Program::add_row_terms(problem, corner.of(r, 0), rows[r]);
    }
    return rows;
  }

  static FA_DEVICE Terms completed(const Problem& problem, Terms terms, Position at, u16 entry) {
    if constexpr (Program::kScores) Program::add_column_terms(problem, at, entry, terms);
    return terms;
  }

  PerRow<Terms> rows_;  // if it may be flat, with the first column's terms too
  bool is_flat_;
};

}  // namespace fa
