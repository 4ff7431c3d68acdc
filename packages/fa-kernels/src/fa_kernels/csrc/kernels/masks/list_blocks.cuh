// Turns cells into the lists that attention/block_walk.cuh follows. A warp writes one list: the
// blocks of keys that a tile of queries visits or, for the backward pass, the other way round.
#pragma once

#include "attention/block_walk.cuh"
#include "kernels/masks/cells.cuh"

namespace fa::masks {

struct ListBlocks : WarpPerItem {
  struct Params {
    Cells cells;
    BlockLists lists;
    int seq_q, seq_k;
    int group;       // this many heads share a list, with the blocks that any of them visits
    int mask_slots;  // as in Problem
  };

  static FA_DEVICE void run(const Params& params) {
    ptx::let_next_kernel_start();
    const BlockLists& lists = params.lists;
    const int tiles = ceil_div(params.seq_q, lists.tile_queries);
    const int blocks = ceil_div(params.seq_k, lists.block_keys);
    WarpPerItem work;
    const int line = work.take(tiles + (lists.of_blocks.data ? blocks : 0));
    const int head = work.take(params.cells.heads / params.group);
    const int batch = work.take(params.cells.batches);
    ptx::wait_for_previous_kernel();  // the cells
    if (work.item > 0) return;

    if (line < tiles) {
      write(lists.of_tiles.at<int>(batch, line, head), blocks, params.mask_slots,
            [&](int block) { return state_of(params, batch, head, line, block); });
    } else {
      write(lists.of_blocks.at<int>(batch, line - tiles, head), tiles, 0,
            [&](int tile) { return state_of(params, batch, head, tile, line - tiles); });
    }
  }

 private:
  template <class State>
  static FA_DEVICE void write(int* list, int candidates, int mask_slots, State state_of) {
    ListWalk::Entry* const entries = reinterpret_cast<ListWalk::Entry*>(list) + 1;
    int count = 0, masked_count = 0;
    for (int first = 0; first < candidates; first += kWarpSize) {
      const int block = first + ptx::lane_index();
      const int state = block < candidates ? state_of(block) : 0, visits = state & kShows;
      const int below = count + running_sum(visits) - visits;
      if (block < candidates) ptx::store_global(&entries[block].visits_below, below);
      const bool masked = state == kPartial;
      u32 slot = kMaskSlots;
      if (mask_slots) {
        slot = min(masked_count + running_sum(masked) - masked, kMaskSlots);
        if (masked && slot < kMaskSlots) ptx::store_global(list + mask_slots + slot, block);
        masked_count = ptx::shuffle(slot + masked, kWarpSize - 1);
      }
      if (visits) ptx::store_global(&entries[below].visit, ListWalk::encode(block, masked, slot));
      count = ptx::shuffle(below + visits, kWarpSize - 1);
    }
    static_assert(kMaskSlots == kWarpSize);
    if (mask_slots && ptx::lane_index() >= masked_count) {
      ptx::store_global(list + mask_slots + ptx::lane_index(), -1);
    }
    if (ptx::lane_index() > 0) return;
    ptx::store_global(entries - 1, {0, count});
    ptx::store_global(entries + candidates, {ListWalk::encode(candidates, false), count});
  }

  static FA_DEVICE int state_of(const Params& params, int batch, int head, int tile, int block) {
    const Cells& cells = params.cells;
    const int queries = params.lists.tile_queries, keys = params.lists.block_keys;
    const int last_row = (min((tile + 1) * queries, params.seq_q) - 1) / cells.queries;
    const int last_col = (min((block + 1) * keys, params.seq_k) - 1) / cells.keys;
    int state = 0;
    for (int h = head * params.group; h < (head + 1) * params.group; h++) {
      for (int row = tile * queries / cells.queries; row <= last_row; row++) {
        for (int col = block * keys / cells.keys; col <= last_col; col++)
          state |= ptx::load_global(cells.states.at<u8>(batch, row, h) + col);
      }
    }
    return state;
  }

  // Over this lane and those below it.
  static FA_DEVICE int running_sum(int value) {
    FA_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int lower = ptx::shuffle(value, max(ptx::lane_index() - distance, 0));
      if (ptx::lane_index() >= distance) value += lower;
    }
    return value;
  }
};

}  // namespace fa::masks
