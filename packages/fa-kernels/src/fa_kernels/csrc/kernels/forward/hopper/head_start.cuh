// Keeps the memory busy while a batch of decoding sequences is still being planned.
//
// A spare warp guesses its CTA's first item as if the batch were even, and brings that item's first
// blocks as far as L2. The guess is right whenever the batch's first sequences are split as an even
// batch's would be. A wrong one changes no result.
#pragma once

#include "arch/sm90/row_map.cuh"
#include "attention/sequence.cuh"
#include "ptx/thread.cuh"

namespace fa::forward::hopper {

struct HeadStart {
  const int* given_k;  // the caller's offsets, if there are no cache_seqlens
  int splits;          // of each sequence; 0 if this launch is to make no guess
  int sequence_ctas;   // that times the KV heads
  int cache_batch;     // the size of the cache's first axis

  // By a whole warp. Nothing has checked the lengths yet, and a slot that has no query may hold any
  // page numbers.
  template <class Traits, class KTile, class VTile>
  FA_DEVICE void prefetch(const Problem& problem, const sm90::RowMap& k,
                          const sm90::RowMap& v) const {
    constexpr int kKeys = KTile::kRows, kBoxRows = Traits::page_rows ? Traits::page_rows : kKeys;
    constexpr int kBlocks = ceil_div(kBytes, KTile::kBytes + VTile::kBytes);
    if (splits == 0) return;
    const int batch = u32(ptx::cta_index()) / sequence_ctas;
    if (batch >= problem.batch) return;
    const int keys = length_of(problem, batch);

    // A lane takes a box. As in a walk, the last block comes first.
    const u32 kv_heads = u32(sequence_ctas) / splits,
              stack = ptx::cta_index() - batch * sequence_ctas;
    const Range steps = Range{0, ceil_div(keys, kKeys)}.part(stack / kv_heads, splits);
    const int turn = ptx::lane_index() * kBoxRows / kKeys;
    const int key = steps.end * kKeys - (ptx::lane_index() + 1) * kBoxRows;
    const bool has_keys = turn < kBlocks && Range{steps.begin * kKeys, keys}.contains(key);
    const KeyLocation at =
        has_keys ? Sequence{.kv_batch = batch}.locate_key<Traits>(problem, key) : KeyLocation{-1};
    const sm90::RowRun box{at.batch, int(stack % kv_heads), at.row, keys - key};
    FA_NO_UNROLL for (int block = 0; block < kBlocks; block++) {
      if (turn == block && Range{0, cache_batch}.contains(at.batch)) {
        k.prefetch<SharedTile<typename KTile::Element, kBoxRows, KTile::kCols>>(box);
        v.prefetch<SharedTile<typename VTile::Element, kBoxRows, VTile::kCols>>(box);
      }
      ptx::sync_warp();
    }
  }

 private:
  static constexpr int kBytes = 128 << 10;  // for each CTA: about 5 us of an H100's memory

  FA_DEVICE int length_of(const Problem& problem, int batch) const {
    const auto entry = [](const int* address) { return i64(ptx::load_global(address)); };
    const i64 keys = problem.cache_seqlens ? entry(problem.cache_seqlens + batch)
                                           : entry(given_k + batch + 1) - entry(given_k + batch);
    return keys < 0 ? 0 : keys < problem.seq_k ? keys : problem.seq_k;
  }
};

}  // namespace fa::forward::hopper
