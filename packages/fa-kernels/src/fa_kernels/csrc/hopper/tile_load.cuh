// How a producer warp fills a ring's next slot.
#pragma once

#include "hopper/ring.cuh"
#include "hopper/row_map.cuh"

namespace fa::hopper {

// Waits until the slot is free and starts the copy.
template <class Tile, int kStages>
FA_DEVICE void load_tile(const RowMap& map, Ring<Tile, kStages>& ring, RowRun rows) {
  const Tile tile = ring.acquire_empty();
  if (ptx::elect_one()) {
    ptx::mbarrier_arrive_expecting(ring.full_barrier(), Tile::kBytes);
    map.load<Tile::kRows>(tile, 0, rows, ring.full_barrier());
  }
  ring.advance();
}

}  // namespace fa::hopper
