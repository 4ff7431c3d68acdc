// The Hopper forward kernel's argument. fa_kernels/problem/params.py reads it.
#pragma once

#include "arch/sm90/row_map.cuh"
#include "kernels/forward/hopper/head_start.cuh"
#include "kernels/forward/hopper/new_rows.cuh"
#include "kernels/forward/schedule.cuh"

namespace fa::forward::hopper {

using namespace sm90;

struct Params {
  RowMap q;     // boxes of 64 rows; with pack_gqa, of 64 heads or unused
  RowMap k, v;  // boxes of B_c rows, or of page_rows; unused if that is 1
  RowMap o;     // boxes of 16 rows; unused without tma_store
  Problem problem;
  Schedule schedule;
  u32* trace;
  NewRows new_rows;      // kv_cache and split_kv, without varlen
  u8* transposed_v;      // transposed_v: as kernels/auxiliary/transpose_values.cuh leaves it
  HeadStart head_start;  // with a plan, in decoding tiles
};

// Rows that only one tile touches can leave L2 first, which keeps room for shared keys and values.
template <class Config>
FA_DEVICE ptx::Evict evict_hint(bool shared) {
  return Config::l2_hints && !shared ? ptx::Evict::first : ptx::Evict::normally;
}

// The rows of Q or O from `offset` rows into the work's tile to the end of the sequence.
template <class Config>
FA_DEVICE RowRun query_run(const Work& work, int offset) {
  const Sequence& sequence = work.sequence;
  const int row = work.first_row + offset;
  return {sequence.batch, work.head, sequence.q_start + row, sequence.seq_q - row,
          evict_hint<Config>(false)};
}

}  // namespace fa::forward::hopper
