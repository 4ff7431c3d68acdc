// Evaluates a mask that many heads share, in the blocks to which list_blocks.cuh has given a slot.
#pragma once

#include "attention/program_mask.cuh"
#include "kernels/masks/cells.cuh"

namespace fa::masks {

template <class Program, int kKeys>
struct PackMask : WarpPerItem {
  static constexpr int kWarpsPerFragment = 8;  // few tiles fill all their slots

  struct Params {
    Problem problem;
    int batches, heads;  // of the lists
  };

  static FA_DEVICE void run(const Params& params) {
    ptx::let_next_kernel_start();
    const Problem& problem = params.problem;
    const BlockLists& lists = problem.lists;
    WarpPerItem work;
    const int fragment = work.take(lists.tile_queries / kFragmentRows);
    const int tile = work.take(ceil_div(problem.seq_q, lists.tile_queries));
    const int first_slot = work.take(kWarpsPerFragment);
    const int head = work.take(params.heads), batch = work.take(params.batches);
    ptx::wait_for_previous_kernel();  // the lists
    if (work.item > 0) return;

    const int query = tile * lists.tile_queries + fragment * kFragmentRows;
    const PackedMask packed = PackedMask::of(problem, batch, head, query);
    const int* const blocks = lists.of_tiles.at<int>(batch, tile, head) + problem.mask_slots;
    FA_NO_UNROLL for (int slot = first_slot; slot < kMaskSlots; slot += kWarpsPerFragment) {
      const int block = ptx::load_global(blocks + slot);
      if (block < 0) break;
      const Corner<false> corner{batch, head, query, block * kKeys};
      ptx::store_global(packed.at<kKeys>(slot),
                        ShownScores<kKeys>::template of<Program>(problem, corner));
    }
  }
};

}  // namespace fa::masks
