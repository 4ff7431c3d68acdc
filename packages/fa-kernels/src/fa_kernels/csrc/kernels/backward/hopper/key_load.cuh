// Loads a block of K or V.
#pragma once

#include "arch/sm90/tile_load.cuh"
#include "attention/mask.cuh"

namespace fa::backward::hopper {

// Keys that no query sees may be NaN, so their rows are filled with zeros.
template <class Traits, class Tile, int kStages>
FA_DEVICE void load_key_block(const sm90::RowMap& map, const TensorRef& tensor, int cols,
                              sm90::Ring<Tile, kStages>& ring, Visibility<Traits> visibility,
                              int kv_head, int first_key) {
  const Range rows = visibility.keys_in_sight() - first_key;
  const Sequence& sequence = visibility.sequence;
  const sm90::RowRun run{sequence.kv_batch, kv_head, sequence.k_start + first_key, rows.end};
  if (kBoundedLeft<Traits> && rows.begin > 0) {
    const auto* first = tensor.at<const typename Tile::Element>(run.batch, run.first, run.head);
    sm90::gather_tile(ring, rows, cols, [&](int row) { return first + row * tensor.row_stride; });
  } else {
    sm90::load_tile(map, ring, run);
  }
}

}  // namespace fa::backward::hopper
