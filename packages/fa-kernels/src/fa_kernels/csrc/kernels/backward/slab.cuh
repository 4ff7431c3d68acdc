// With dq_kernel, the main kernel leaves dS in global memory, and a second kernel multiplies it by
// K. All of dS would be quadratic in the length, so the two take turns over one slab of it at a
// time.
#pragma once

#include "attention/problem.cuh"

namespace fa::backward {

constexpr int kSlabTileRows = 64;  // a tile of dS has this many keys, and as many queries

// dS of all queries against some blocks of keys of some KV heads. Each tile is stored as it lies in
// shared memory, so it moves as plain bytes.
struct Slab {
  char* data;
  Range kv_heads;  // counted through the whole batch
  Range blocks;
  int row_tiles;     // the most blocks of the slab that one tile of queries visits
  int split_blocks;  // the second kernel multiplies this many at a time. They divide blocks.begin

  // A tile visits neighbouring blocks, so no two of them get the same place.
  FA_DEVICE i64 tile_index(const Problem& problem, int batch, int head, int tile, int block) const {
    const i64 slab_head = batch * problem.heads + head - kv_heads.begin * problem.group;
    const i64 row = slab_head * ceil_div(problem.seq_q, kSlabTileRows) + tile;
    return row * row_tiles + block % row_tiles;
  }
};

}  // namespace fa::backward
