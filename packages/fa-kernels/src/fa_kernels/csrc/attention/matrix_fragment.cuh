// A fragment's share of a bias or a mask that has an entry for each query and key.
//
// A lane's scores are pairs, eight columns apart. Loading those directly would use half of each
// sector, and one entry at a time where the scores are transposed. So lanes load runs of four or
// eight entries, and trade them later, when the loads have had time to arrive.
#pragma once

#include "attention/program.cuh"
#include "ptx/global.cuh"

namespace fa {

// Its rows are contiguous, aligned, and a multiple of eight entries long.
struct Matrix {
  const char* data;
  int row_bytes, rows, cols;
};

template <int kEntryBytes, int kCols, bool kTransposed>
class MatrixFragment {
 public:
  // Laid out as the scores are, with 16 bits for each entry.
  struct Entries : Operand<u16, kCols> {
    FA_DEVICE u16 at(int r, int c) const {
      return kEntryBytes ? this->pair(r, c - c % 2) >> c % 2 * 16 : 0;
    }
  };

  // Past the matrix's edge it gives other entries, for scores that are hidden anyway.
  FA_DEVICE void request(Matrix matrix, Corner<kTransposed> corner) {
    const int quad_lane = ptx::lane_index() % 4;
    const int own_key =
        corner.key + (kRunSlices == 2 ? 8 * quad_lane : quad_lane % 2 * 8 + quad_lane / 2 * 4);
    const char* const column = matrix.data + u64(u32(own_key)) * kEntryBytes;
    FA_UNROLL for (int run = 0; run < kRuns; run++) {
      const int offset = run * kRunSlices * kSliceCols;
      const int down = kTransposed ? offset : 0, across = offset - down;
      FA_UNROLL for (int half = 0; half < 2; half++) {
        const u32 row = min(corner.query + down + lane_row(half), matrix.rows - 1);
        const char* address = column + u64(row) * u32(matrix.row_bytes) + across * kEntryBytes;
        loaded_[run][half] = own_key + across < matrix.cols
                                 ? ptx::load_global(reinterpret_cast<const Run*>(address))
                                 : Run{};
      }
    }
  }

  FA_DEVICE Entries arrange() const {
    Entries entries;
    if constexpr (kEntryBytes > 0) {
      FA_UNROLL for (int run = 0; run < kRuns; run++) {
        FA_UNROLL for (int half = 0; half < 2; half++) {
          u32 pairs[kPairs];
          FA_UNROLL for (int i = 0; i < kPairs; i++)
            pairs[i] = loaded_[run][half].pair(i);
          transpose_among_lanes(pairs);
          FA_UNROLL for (int i = 0; i < kPairs; i++)
            place(entries, run * kRunSlices + i / 2, half, i % 2, pairs[i]);
        }
      }
    }
    return entries;
  }

 private:
  // A quad's runs lie side by side in one row. The longer they are, the fewer requests L2 gets.
  static constexpr int kRunSlices = kTransposed || kCols % (2 * kSliceCols) ? 1 : 2;
  static constexpr int kRuns = kCols / kSliceCols / kRunSlices, kPairs = 2 * kRunSlices;
  static constexpr int kWords = kRunSlices * max(kEntryBytes, 1);

  struct alignas(4 * kWords) Run {
    u32 words[kWords];

    FA_DEVICE u32 pair(int i) const {
      if constexpr (kEntryBytes == 2) return words[i];
      return ptx::pick_bytes(words[i / 2], 0, i % 2 == 0 ? 0x4140 : 0x4342);
    }
  };

  // Among kPairs neighbours, pair i of lane j becomes pair j of lane i.
  static FA_DEVICE void transpose_among_lanes(u32 (&pairs)[kPairs]) {
    FA_UNROLL for (int distance = 1; distance < kPairs; distance *= 2) {
      const bool upper = ptx::lane_index() & distance;
      FA_UNROLL for (int i = 0; i < kPairs; i++) {
        if (i & distance) continue;
        const u32 first = pairs[i], second = pairs[i + distance];
        const u32 theirs = ptx::shuffle_xor(upper ? first : second, distance);
        pairs[i] = upper ? theirs : first;
        pairs[i + distance] = upper ? second : theirs;
      }
    }
  }

  // One 8x8 quarter of a slice.
  static FA_DEVICE void place(Entries& entries, int slice, int query_half, int key_half, u32 pair) {
    if constexpr (kTransposed) {
      entries.pair(key_half, 4 * slice + 2 * query_half) = ptx::transpose_matrix(pair);
    } else {
      entries.pair(query_half, 4 * slice + 2 * key_half) = pair;
    }
  }

  Run loaded_[kRuns][2];
};

}  // namespace fa
