// Warpgroup products of whole tiles. They are asynchronous: issue them between ptx::wgmma_fence()
// and ptx::wgmma_commit(), and touch no operand or result before the matching wait.
#pragma once

#include "ptx/wgmma.cuh"
#include "tiles/shared_tile.cuh"

namespace fa::sm90 {

constexpr int kMaxSharedBytes = 227 * 1024;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
constexpr int kWarpgroupRows = kWarpgroupWarps * kFragmentRows;

// The next products may use `registers`, as they are now.
template <class... Registers>
FA_DEVICE void begin_products(Registers&... registers) {
  (ptx::pin(registers), ...);
  ptx::wgmma_fence();
}

// Waits for all groups of products but the kLater newest, and so gets `registers` back.
template <int kLater, class... Registers>
FA_DEVICE void await_products(Registers&... registers) {
  ptx::wgmma_wait<kLater>();
  (ptx::pin(registers), ...);
}

// A descriptor for the part of a swizzled tile that starts `offset` bytes in. Its fields count
// 16-byte units, and shared addresses are too small to overflow the first.
template <class Tile>
FA_DEVICE u64 describe(Tile tile, int offset) {
  constexpr u32 kNextPanel = Tile::kPanelBytes / 16 << 16;
  constexpr u64 kNextEightRows = u64(8 * kPanelRowBytes / 16) << 32;
  constexpr u64 kSwizzle128 = u64(1) << 62;
  return kSwizzle128 | kNextEightRows | (tile.address / 16 + kNextPanel + offset / 16);
}

// One slice of a tile whose columns are the reduction axis.
template <class Tile>
FA_DEVICE u64 column_slice(Tile tile, int slice) {
  const int col = slice * kSliceWidth<typename Tile::Element>;
  return describe(tile, col / Tile::kPanelCols * Tile::kPanelBytes + Tile::in_panel(col));
}

// One slice of a tile whose rows are the reduction axis: a transposed operand, to wgmma.
template <class Tile>
FA_DEVICE u64 row_slice(Tile tile, int slice) {
  return describe(tile, slice * kSliceCols * kPanelRowBytes);
}

// d = a b^T
template <class Element, int kN, int kK>
FA_DEVICE void multiply_transposed(Accumulator<kN>& d, const Operand<Element, kK>& a,
                                   SharedTile<Element, kN, kK> b) {
  FA_UNROLL for (int slice = 0; slice < kK / kSliceCols; slice++) {
    ptx::wgmma<Element, false>(d.values, a.slices[slice], column_slice(b, slice), slice > 0);
  }
}

// The same for the first 64 rows of a shared tile.
template <class Element, int kM, int kN, int kK>
FA_DEVICE void multiply_transposed(Accumulator<kN>& d, SharedTile<Element, kM, kK> a,
                                   SharedTile<Element, kN, kK> b) {
  FA_UNROLL for (int slice = 0; slice < kK / kSliceCols; slice++) {
    ptx::wgmma<Element, false, false>(d.values, column_slice(a, slice), column_slice(b, slice),
                                      slice > 0);
  }
}

// d = a b, or d += a b
template <class Element, int kN, int kK>
FA_DEVICE void multiply(Accumulator<kN>& d, const Operand<Element, kK>& a,
                        SharedTile<Element, kK, kN> b, bool accumulate) {
  FA_UNROLL for (int slice = 0; slice < kK / kSliceCols; slice++) {
    ptx::wgmma<Element, true>(d.values, a.slices[slice], row_slice(b, slice),
                              accumulate || slice > 0);
  }
}

// The same for the first 64 rows of a shared tile.
template <class Element, int kM, int kN, int kK>
FA_DEVICE void multiply(Accumulator<kN>& d, SharedTile<Element, kM, kK> a,
                        SharedTile<Element, kK, kN> b, bool accumulate) {
  FA_UNROLL for (int slice = 0; slice < kK / kSliceCols; slice++) {
    ptx::wgmma<Element, false, true>(d.values, column_slice(a, slice), row_slice(b, slice),
                                     accumulate || slice > 0);
  }
}

// Either, in two instructions. One has 256 columns at most, and ptxas refuses that many in a CTA
// of four warpgroups.
template <class Left, class Element, int kN, int kK>
FA_DEVICE void multiply_in_halves(Accumulator<kN>& d, const Left& a, SharedTile<Element, kK, kN> b,
                                  bool accumulate) {
  using Half = SharedTile<Element, kK, kN / 2>;
  FA_UNROLL for (int half = 0; half < 2; half++) {
    multiply(reinterpret_cast<Accumulator<kN / 2>*>(&d)[half], a,
             Half{b.panel(half * Half::kPanels)}, accumulate);
  }
}

}  // namespace fa::sm90
