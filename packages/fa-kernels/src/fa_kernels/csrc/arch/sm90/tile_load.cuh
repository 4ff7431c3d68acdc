// How a producer warp fills a ring's next slot.
#pragma once

#include "arch/sm90/ring.cuh"
#include "arch/sm90/row_map.cuh"
#include "ptx/bulk.cuh"
#include "ptx/cp_async.cuh"

namespace fa::sm90 {

constexpr int kRowLanes = kPanelRowBytes / sizeof(Chunk);
constexpr int kPassRows = kWarpSize / kRowLanes;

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

// The same for a slot whose bytes lie in global memory as they are.
template <class Tile, int kStages>
FA_DEVICE void load_bytes(const void* source, Ring<Tile, kStages>& ring) {
  const Tile tile = ring.acquire_empty();
  if (ptx::elect_one()) {
    ptx::mbarrier_arrive_expecting(ring.full_barrier(), Tile::kBytes);
    ptx::bulk_load(tile.address, source, Tile::kBytes, ring.full_barrier());
  }
  ring.advance();
}

// A tile that is no box is gathered with cp.async. Eight lanes copy a row, or zero it.
template <class Tile>
FA_DEVICE void copy_row(Tile tile, int row, const typename Tile::Element* source, int cols) {
  FA_UNROLL for (int panel = 0; panel < Tile::kPanels; panel++) {
    const int col = panel * Tile::kPanelCols +
                    ptx::lane_index() % kRowLanes * kChunkElements<typename Tile::Element>;
    ptx::copy_async_or_zero(tile.at(row, col), source + col, col < cols);
  }
}

// TMA cannot leave out rows at both ends of a box. Such a tile gets `rows`, each from row_at(row),
// and zeros. The warp waits for them, so that its readers need not tell it from TMA's tiles.
template <class Tile, int kStages, class RowAt>
FA_DEVICE void gather_tile(Ring<Tile, kStages>& ring, Range rows, int cols, RowAt row_at) {
  const Tile tile = ring.acquire_empty();
  FA_NO_UNROLL for (int row = ptx::lane_index() / kRowLanes; row < Tile::kRows; row += kPassRows) {
    copy_row(tile, row, row_at(clamp(row, rows.begin, rows.end - 1)),
             rows.contains(row) ? cols : 0);
  }
  ptx::copy_async_commit();
  ptx::copy_async_wait<0>();
  ptx::async_proxy_fence();
  ring.publish();
}

// The fast way, for rings that only ever gather. Lane l finds rows l, l + 32 and so on, by
// own_row(0), own_row(1), ..., with null for a row of zeros. The warp does not wait for the copies,
// so a reader that uses wgmma must run the proxy fence itself. The addresses for kPasses passes are
// shuffled together, since waiting for each in turn would limit the rate.
template <int kPasses, class Tile, int kStages, class OwnRow>
FA_DEVICE void start_gather(Ring<Tile, kStages>& ring, int cols, OwnRow own_row) {
  using Row = const typename Tile::Element*;
  const Tile tile = ring.acquire_empty();
  FA_UNROLL for (int first = 0; first < Tile::kRows; first += kWarpSize) {
    const Row own = own_row(first / kWarpSize);
    const int count = min(Tile::kRows - first, kWarpSize);
    const int passes = min(kPasses, count / kPassRows);
    FA_NO_UNROLL for (int done = 0; done < count; done += passes * kPassRows) {
      const int row = done + ptx::lane_index() / kRowLanes;
      Row sources[kPasses];
      FA_UNROLL for (int pass = 0; pass < passes; pass++)
        sources[pass] = Row(ptx::shuffle(u64(own), row + pass * kPassRows));
      FA_UNROLL for (int pass = 0; pass < passes; pass++)
        copy_row(tile, first + row + pass * kPassRows, sources[pass], sources[pass] ? cols : 0);
    }
  }
  ptx::copy_async_hold(ring.full_barrier());
  ring.publish();
}

}  // namespace fa::sm90
