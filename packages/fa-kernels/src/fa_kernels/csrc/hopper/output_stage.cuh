// A warp's 16 result rows on their way out: registers, then shared memory, then TMA.
#pragma once

#include "hopper/row_map.cuh"

namespace fa::hopper {

// Waits until this warp's stores have left its stage.
FA_DEVICE void wait_for_stage() {
  ptx::tma_store_wait_read<0>();
  ptx::sync_warp();
}

// Every warp has its own stage and issues its own stores, so no warp waits for another. A stage
// narrower than the result is used several times over.
template <class Element, int kStageCols>
class OutputStage {
  using Tile = SharedTile<kFragmentRows, kStageCols>;

 public:
  static constexpr int kBytes = Tile::kBytes;

  FA_DEVICE explicit OutputStage(u32 address) : tile_{address} {}

  template <int kCols>
  FA_DEVICE void store(const RowMap& map, RowRun rows, const Accumulator<kCols>& result) const {
    constexpr int kStageSlices = kStageCols / kSliceCols;
    const Operand<Element, kCols> rounded = to_operand<Element>(result);
    FA_UNROLL for (int part = 0; part < kCols / kStageCols; part++) {
      wait_until_free();
      FA_UNROLL for (int slice = 0; slice < kStageSlices; slice++) {
        ptx::store_matrices(tile_.slice_address(0, slice),
                            rounded.slices[part * kStageSlices + slice]);
      }
      ptx::async_proxy_fence();
      ptx::sync_warp();
      if (ptx::elect_one()) {
        FA_UNROLL for (int panel = 0; panel < Tile::kPanels; panel++) {
          map.store<kFragmentRows>(rows, part * Tile::kPanels + panel, tile_.panel(panel));
        }
        ptx::tma_store_commit();
      }
    }
  }

  // Also needed before the block exits and its shared memory goes to another.
  FA_DEVICE void wait_until_free() const { wait_for_stage(); }

 private:
  Tile tile_;
};

}  // namespace fa::hopper
