// Appends a few tokens to a KV cache from within the attention kernel, which saves a launch.
//
// Every CTA writes every new row, so that none has to wait for another. They all store the same
// bytes, and a CTA reads the cache only after its own stores.
#pragma once

#include "attention/sequence.cuh"
#include "ptx/bulk.cuh"
#include "ptx/launch_order.cuh"
#include "ptx/thread.cuh"

namespace fa::forward::hopper {

// fa_kernels/problem/params.py reads it.
struct NewRows {
  TensorRef k, v;   // of the cache's type, which has 16 bits
  int cache_batch;  // the size of the cache's first axis; 0 if this kernel is not to append

  // By all threads, before a CTA barrier. Each moves one chunk of K and one of V at a time.
  template <class Traits, int kThreads>
  FA_DEVICE void append(const Problem& problem) const {
    if (cache_batch == 0) return;
    ptx::wait_for_previous_kernel();  // this launch may have started early
    const int kv_heads = problem.heads / problem.group;
    const int row_chunks = max(problem.d_head, problem.d_value) / kChunkElements<u16>;
    const int chunks = problem.batch * problem.appended * kv_heads * row_chunks;
    FA_NO_UNROLL for (int chunk = ptx::thread_index(); chunk < chunks; chunk += kThreads) {
      const int row = chunk / row_chunks, token = row / kv_heads;
      move<Traits>(problem, token / problem.appended, token % problem.appended, row % kv_heads,
                   chunk % row_chunks * kChunkElements<u16>);
    }
    ptx::global_proxy_fence();  // TMA reads them next
  }

 private:
  // As in append_to_cache.cuh, a token with no place is dropped.
  template <class Traits>
  FA_DEVICE void move(const Problem& problem, int batch, int token, int head, int column) const {
    const auto chunk_of = [&](const TensorRef& tensor, KeyLocation at) {
      return reinterpret_cast<Chunk*>(tensor.at<u16>(at.batch, at.row, head) + column);
    };
    // These loads go first, so that they overlap with those of the tables.
    Chunk key{}, value{};
    if (column < problem.d_head) key = ptx::load_global(chunk_of(k, {batch, token}));
    if (column < problem.d_value) value = ptx::load_global(chunk_of(v, {batch, token}));

    const int position = Sequence::filled_rows(problem, batch, problem.appended) + token;
    if (!Range{0, problem.seq_k}.contains(position)) return;
    const Sequence whole{.kv_batch = Sequence::cache_index(problem, batch)};
    const KeyLocation place = whole.locate_key<Traits>(problem, position);
    if (!Range{0, cache_batch}.contains(place.batch)) return;

    if (column < problem.d_head) ptx::store_global(chunk_of(problem.k, place), key);
    if (column < problem.d_value) ptx::store_global(chunk_of(problem.v, place), value);
  }
};

}  // namespace fa::forward::hopper
