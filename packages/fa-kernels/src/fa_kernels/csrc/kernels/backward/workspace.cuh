// What the kernels hand to each other. Every array has an entry for each strip: 16 queries or keys
// of one head, which is what a warp holds of a product.
#pragma once

#include "kernels/backward/params.cuh"
#include "schedule/tile_numbering.cuh"
#include "tiles/shared_tile.cuh"

namespace fa::backward {

template <int kCount>
struct alignas(kCount * sizeof(float)) Floats {
  float values[kCount];
};

// How many semaphores a strip has, of queries and of keys.
template <class Config>
constexpr int kQuerySemaphores = Config::d_head / kSliceCols;
template <class Config>
constexpr int kKeySemaphores = 2 * kHalves<Config>;

// A weight is exp2((score - reference) * scale_log2 - shift). Usually the reference is 0 and the
// shift is the log-sum-exp. The shift is +inf for a query that does not exist or sees no key.
struct RowStats {
  // In the transposed products queries are columns, and each lane of a quad holds four of the 16.
  Floats<4> shift[4], delta[4], reference[4];
  int has_references;

  static FA_DEVICE float& entry(Floats<4> (&field)[4], int query) {
    return field[query % 8 / 2].values[query / 8 * 2 + query % 2];
  }

  // A reference is a row's maximum. At such sizes one last bit above it would overflow the weight.
  static FA_DEVICE float below(float reference, float score) {
    return reference != 0 ? -ptx::max(reference - score, 0) : score;
  }
};

// The number of a strip, in an array that pads each sequence to a multiple of kPaddedRows.
template <class Traits, int kPaddedRows>
FA_DEVICE i64 strip_index(const Problem& problem, const Sequence& sequence, int head, int query) {
  const auto numbering = TileNumbering<Traits>::of_queries(problem, kPaddedRows);
  const i64 tile =
      i64(head) * numbering.count() + numbering.first_tile(sequence.batch, sequence.q_start);
  return tile * (kPaddedRows / kFragmentRows) + query / kFragmentRows;
}

template <class Traits>
FA_DEVICE i64 key_strip_index(const Problem& problem, const Sequence& sequence, int kv_head,
                              int key) {
  const auto numbering = TileNumbering<Traits>::of_keys(problem, kFragmentRows);
  return i64(kv_head) * numbering.count() + numbering.first_tile(sequence.batch, sequence.k_start) +
         key / kFragmentRows;
}

// The strip that a CTA of one warp takes. Heads are neighbours in memory, so they run together.
// These CTAs go from the end of the batch to its start, and the main kernel goes the other way, so
// that each kernel begins with data that the one before it has left in L2.
struct Strip {
  Sequence sequence;
  int head, first_query;

  template <class Traits, int kPaddedRows>
  static FA_DEVICE Strip of_this_cta(const Problem& problem) {
    constexpr int kStrips = kPaddedRows / kFragmentRows;
    const auto numbering = TileNumbering<Traits>::of_queries(problem, kPaddedRows);
    const int cta = ptx::cta_count() - 1 - ptx::cta_index();
    const int strip = cta / problem.heads;
    const auto sequence = Sequence::find<Traits>(problem, numbering.sequence_with(strip / kStrips));
    const int first_strip = numbering.first_tile(sequence.batch, sequence.q_start) * kStrips;
    return {sequence, cta % problem.heads, (strip - first_strip) * kFragmentRows};
  }

  // How many queries there are from the first to the end of the sequence.
  FA_DEVICE int rows() const { return first_query < 0 ? 0 : sequence.seq_q - first_query; }

  template <class T>
  FA_DEVICE T* row_of(const TensorRef& tensor, int row = 0) const {
    return tensor.at<T>(sequence.batch, sequence.q_start + first_query + row, head);
  }
};

}  // namespace fa::backward
