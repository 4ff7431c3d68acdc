// Where one sequence's queries and keys lie, whether the batch is dense, ragged or cached.
#pragma once

#include "common/problem.cuh"
#include "ptx/global.cuh"

namespace fa {

// A row of K or V, as indices into its tensor.
struct KeyLocation {
  int batch, row;
};

struct Sequence {
  int batch, q_start, seq_q;     // the queries are rows q_start ... of q[batch]
  int kv_batch, k_start, seq_k;  // likewise; with pages, kv_batch is a row of the block table

  template <class Traits>
  static FA_DEVICE Sequence find(const Problem& problem, int batch) {
    Sequence sequence{batch, 0, problem.seq_q, batch, 0, problem.seq_k};
    if constexpr (Traits::varlen) {
      const Range queries = ragged_rows(problem.cu_seqlens_q, batch, problem.seq_q);
      sequence.q_start = queries.begin;
      sequence.seq_q = queries.size();
      if constexpr (Traits::page_rows > 0) {
        const Range keys = ragged_rows(problem.cu_seqlens_k, batch, kNoLimit);
        sequence.seq_k = min(keys.size(), problem.seq_k);
      } else {
        const Range keys = ragged_rows(problem.cu_seqlens_k, batch, problem.seq_k);
        sequence.k_start = keys.begin;
        sequence.seq_k = keys.size();
      }
    }
    if constexpr (Traits::kv_cache) {
      const int filled = entry_or(problem.cache_seqlens, batch, problem.seq_k) + problem.appended;
      const int end = clamp(filled, 0, problem.seq_k);
      sequence.kv_batch = entry_or(problem.cache_batch_idx, batch, batch);
      sequence.k_start = clamp(entry_or(problem.cache_leftpad, batch, 0), 0, end);
      sequence.seq_k = end - sequence.k_start;
    }
    return sequence;
  }

  // With pages this reads the block table, so the key must exist.
  template <class Traits>
  FA_DEVICE KeyLocation locate_key(const Problem& problem, int key) const {
    const int row = k_start + key;
    if constexpr (Traits::page_rows == 0) return {kv_batch, row};
    const int* pages = problem.block_table + i64(kv_batch) * problem.block_table_stride;
    return {ptx::load_global(pages + row / problem.page_size), row % problem.page_size};
  }

 private:
  static constexpr int kNoLimit = 0x7fffffff;

  // The host never sees these offsets, so they are clamped to the tensor here.
  static FA_DEVICE Range ragged_rows(const int* offsets, int batch, int total) {
    const int begin = clamp(ptx::load_global(offsets + batch), 0, total);
    return {begin, clamp(ptx::load_global(offsets + batch + 1), begin, total)};
  }

  static FA_DEVICE int entry_or(const int* table, int batch, int otherwise) {
    return table ? ptx::load_global(table + batch) : otherwise;
  }
};

}  // namespace fa
