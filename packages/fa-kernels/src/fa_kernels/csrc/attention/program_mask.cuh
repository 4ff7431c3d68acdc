// What a program's mask says of a fragment's scores.
//
// Heads usually share their mask. kernels/masks/pack_mask.cuh then evaluates it once for them all,
// in the blocks that it cuts, and the main kernel only loads a bit for each score.
#pragma once

#include "attention/block_walk.cuh"
#include "attention/matrix_fragment.cuh"

namespace fa {

template <class Program, int kCols, bool kTransposed>
FA_DEVICE auto mask_entries(const Problem& problem, Corner<kTransposed> corner) {
  MatrixFragment<Program::kMaskEntryBytes, kCols, kTransposed> matrix;
  if constexpr (Program::kMaskEntryBytes > 0) {
    matrix.request(Program::mask_matrix(problem, corner), corner);
  }
  return matrix.arrange();
}

// A bit for each of a lane's scores.
template <int kCols>
struct alignas(8) ShownScores {
  static constexpr int kLaneCols = Accumulator<kCols>::kLaneCols;

  PerRow<u32> words[ceil_div(kLaneCols, 32)];

  FA_DEVICE bool at(int r, int c) const { return words[c / 32][r] >> c % 32 & 1; }

  template <class Program, bool kTransposed>
  static FA_DEVICE ShownScores of(const Problem& problem, Corner<kTransposed> corner) {
    constexpr int kPerTrip = Program::kMaskColumns == kAllColumns ? 32 : Program::kMaskColumns;
    const auto entries = mask_entries<Program, kCols>(problem, corner);
    ShownScores shown{};
    const auto evaluate = [&](int word, int first) {
      FA_UNROLL for (int i = 0; i < min(kPerTrip, kLaneCols - 32 * word); i++) {
        const int bit = first + i, c = 32 * word + bit;
        FA_UNROLL for (int r = 0; r < kLaneRows; r++)
          shown.words[word][r] |= u32(Program::shows(problem, corner.of(r, c), entries.at(r, c)))
                                  << bit;
      }
    };
    FA_UNROLL for (int word = 0; 32 * word < kLaneCols; word++) {
      FA_NO_UNROLL for (int first = 0; first < min(32, kLaneCols - 32 * word); first += kPerTrip)
        evaluate(word, first);
    }
    return shown;
  }
};

// Calls visit(shown, r, c) for each of a lane's scores.
template <class Program, int kCols, bool kTransposed, class Visit>
FA_DEVICE void evaluate_mask(const Problem& problem, Corner<kTransposed> corner, Visit visit) {
  const auto visit_all = [&](auto shows) {
    FA_UNROLL for (int c = 0; c < Accumulator<kCols>::kLaneCols; c++) {
      FA_UNROLL for (int r = 0; r < kLaneRows; r++)
        visit(shows(r, c), r, c);
    }
  };
  if constexpr (Program::kMaskColumns == kAllColumns) {
    const auto entries = mask_entries<Program, kCols>(problem, corner);
    visit_all(
        [&](int r, int c) { return Program::shows(problem, corner.of(r, c), entries.at(r, c)); });
  } else {
    const auto shown = ShownScores<kCols>::template of<Program>(problem, corner);
    visit_all([&](int r, int c) { return shown.at(r, c); });
  }
}

// One fragment's bits. A tile has a slot for each of the first few blocks that the mask cuts, so
// the memory does not grow with queries x keys. After the tile's list come the number of each
// slot's block, or -1, and then the bits by fragment, slot and lane.
struct PackedMask {
  static constexpr int kMaxKeys = 128;
  using Bits = ShownScores<kMaxKeys>;

  Bits* own;  // this lane's, in the first slot

  // `query` is the fragment's first.
  static FA_DEVICE PackedMask of(const Problem& problem, int batch, int head, int query) {
    const BlockLists& lists = problem.lists;
    const int tile = u32(query) / lists.tile_queries;
    const int fragment = u32(query - tile * lists.tile_queries) / kFragmentRows;
    int* const bits = lists.of_tiles.at<int>(batch, tile, head) + problem.mask_slots + kMaskSlots;
    return {reinterpret_cast<Bits*>(bits) + fragment * kMaskSlots * kWarpSize + ptx::lane_index()};
  }

  template <int kKeys>
  FA_DEVICE ShownScores<kKeys>* at(int slot) const {
    static_assert(kKeys <= kMaxKeys);
    return reinterpret_cast<ShownScores<kKeys>*>(own + slot * kWarpSize);
  }
};

}  // namespace fa
