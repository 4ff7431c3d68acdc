// TMA copies of a run of rows that stop at any row, not just at the end of the tensor.
//
// The rows after a sequence may belong to another one, or hold NaN, and 0 x NaN is NaN. TMA clips
// a box only at the end of an axis, so the host describes the rows twice, with the same stride:
//
//   axis     column   row in box   end of run   head    batch
//   size     d        R            rows + 1     heads   batch
//
// R is the height of the box, and the tensor's address is moved back by R rows. The corner
// (R - n, first + n) then names row `first`, and the box leaves the second axis after n rows.
#pragma once

#include "common/shared_tile.cuh"
#include "ptx/tma.cuh"

namespace fa::hopper {

// Rows first ... first + count - 1 of one head. A count outside 0 ... R is clamped.
struct RowRun {
  int batch, head, first, count;
};

// Boxes are one swizzled panel wide. Columns past the head size are clipped as well.
struct RowMap {
  ptx::TensorMap map;

  // Fills kBoxRows rows of the tile, from `tile_row` on, with the run and then zeros.
  template <int kBoxRows, class Tile>
  FA_DEVICE void load(Tile tile, int tile_row, RowRun run, u32 barrier) const {
    FA_UNROLL for (int panel = 0; panel < Tile::kPanels; panel++) {
      ptx::tma_load(tile.panel(panel) + tile_row * kPanelRowBytes, map,
                    corner<kBoxRows>(run, panel), barrier);
    }
  }

  template <class Tile>
  FA_DEVICE void prefetch(RowRun run) const {
    FA_UNROLL for (int panel = 0; panel < Tile::kPanels; panel++) {
      ptx::tma_prefetch(map, corner<Tile::kRows>(run, panel));
    }
  }

  // Writes one panel's worth of columns.
  template <int kBoxRows>
  FA_DEVICE void store(RowRun run, int panel, u32 source) const {
    ptx::tma_store(map, corner<kBoxRows>(run, panel), source);
  }

  template <int kBoxRows>
  static FA_DEVICE ptx::BoxCorner corner(RowRun run, int panel) {
    const int count = clamp(run.count, 0, kBoxRows);
    return {panel * kPanelCols, kBoxRows - count, run.first + count, run.head, run.batch};
  }
};

}  // namespace fa::hopper
