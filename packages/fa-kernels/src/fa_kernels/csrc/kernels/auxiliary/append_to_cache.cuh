// Writes new keys and values into a KV cache. With rotary it rotates the keys on their way, and
// makes a rotated copy of the queries. A warp moves one head of one token, and a lane 16 bytes of
// it at a time. On its way into an FP8 cache, a 16-bit value is divided by its descale, and
// saturates.
#pragma once

#include "attention/descale.cuh"
#include "kernels/auxiliary/rotary.cuh"
#include "ptx/kernel.cuh"
#include "ptx/thread.cuh"
#include "schedule/tile_numbering.cuh"
#include "tiles/fp8.cuh"

namespace fa::auxiliary {

// fa_kernels/problem/params.py reads it.
struct AppendToCacheParams {
  Problem problem;
  TensorRef new_k, new_v;
  TensorRef rotated_q;  // null data without rotary
  Rotary rotary;
  int cache_batch;  // the size of the cache's first axis
  int query_step;   // 1 if queries take consecutive positions, 0 if they all take the first
};

template <class Config, class Traits>
class AppendToCache {
 public:
  using Params = AppendToCacheParams;
  static constexpr int kThreads = 128;
  static constexpr int kMinCtasPerSm = 1;
  static constexpr int kSharedBytes = 0;

  static FA_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    const int kv_heads = problem.heads / problem.group;
    const int key_rows = problem.appended * kv_heads;
    const int query_rows = params.rotated_q.data ? problem.seq_q * problem.heads : 0;
    const int warp = ptx::cta_index() * (kThreads / kWarpSize) + ptx::warp_index();
    const int row = warp % (key_rows + query_rows);
    const bool is_key = row < key_rows;
    const int token = is_key ? row / kv_heads : (row - key_rows) / problem.heads;
    const int head = is_key ? row % kv_heads : (row - key_rows) % problem.heads;
    int batch = warp / (key_rows + query_rows), start = 0;
    if (batch >= (problem.cu_seqlens_q ? 1 : problem.batch)) return;
    if (problem.cu_seqlens_q) {
      const auto start_of = [&](int b) { return ptx::load_global(problem.cu_seqlens_q + b); };
      batch = sequence_at(token, problem.batch, start_of);
      start = start_of(batch);
      if (!Range{start, start_of(batch + 1)}.contains(token)) return;
    }

    const int filled = Sequence::filled_rows(problem, batch, problem.appended);
    const AppendToCache lane{params, batch, start, filled};
    if (is_key) {
      lane.append(token, head);
    } else {
      lane.rotate_query(token, head);
    }
  }

 private:
  using Element = typename Config::Element;  // of the new rows
  using Cached = KeyElement<Config, Traits>;

  template <int kPageRows>
  struct Paging {
    static constexpr int page_rows = kPageRows;
  };

  FA_DEVICE AppendToCache(const Params& params, int batch, int start, int filled)
      : params_(params), problem_(params.problem), batch_(batch), start_(start), filled_(filled) {}

  // The host never sees the lengths or the tables, so a token with no place is dropped here.
  FA_DEVICE void append(int token, int head) const {
    const int position = filled_ + (token - start_);
    if (!Range{0, problem_.seq_k}.contains(position)) return;
    const KeyLocation place = locate(position);
    if (!Range{0, params_.cache_batch}.contains(place.batch)) return;

    const Descales descales{problem_, batch_, head};
    for_own_columns(problem_.d_head, [&](int column) {
      const Element* key = params_.new_k.at<const Element>(batch_, token, head);
      store(problem_.k.at<Cached>(place.batch, place.row, head) + column,
            rotated(key, column, position), Traits::fp8_cache ? descales.of_k() : 1);
    });
    for_own_columns(problem_.d_value, [&](int column) {
      const Element* value = params_.new_v.at<const Element>(batch_, token, head);
      store(problem_.v.at<Cached>(place.batch, place.row, head) + column, load(value + column),
            Traits::fp8_cache ? descales.of_v() : 1);
    });
  }

  FA_DEVICE void rotate_query(int query, int head) const {
    const Element* row = problem_.q.at<const Element>(batch_, query, head);
    for_own_columns(problem_.d_head, [&](int column) {
      store(params_.rotated_q.at<Element>(batch_, query, head) + column,
            rotated(row, column, filled_ + (query - start_) * params_.query_step));
    });
  }

  template <class Move>
  static FA_DEVICE void for_own_columns(int columns, Move move) {
    constexpr int kChunk = kChunkElements<Element>;
    FA_NO_UNROLL for (int column = ptx::lane_index() * kChunk; column < columns;
                      column += kWarpSize * kChunk)
      move(column);
  }

  // Positions count from the start of the cache, left padding included.
  FA_DEVICE KeyLocation locate(int position) const {
    const Sequence whole{.kv_batch = Sequence::cache_index(problem_, batch_)};
    return problem_.block_table ? whole.locate_key<Paging<1>>(problem_, position)
                                : whole.locate_key<Paging<0>>(problem_, position);
  }

  static FA_DEVICE Chunk load(const Element* place) {
    return ptx::load_global(reinterpret_cast<const Chunk*>(place));
  }

  // The planner refuses rotary for rows that are FP8 already.
  FA_DEVICE Chunk rotated(const Element* row, int column, int position) const {
    if constexpr (kIsFp8<Element>) {
      return load(row + column);
    } else {
      return params_.rotary.load(row, column, position);
    }
  }

  template <class Stored>
  static FA_DEVICE void store(Stored* place, const Chunk& chunk, float descale = 1) {
    if constexpr (sizeof(Stored) == sizeof(Element)) {
      ptx::store_global(reinterpret_cast<Chunk*>(place), chunk);
    } else {
      const auto scaled = [&](float value) { return value == 0 ? value : value / descale; };
      HalfChunk narrow;
      FA_UNROLL for (int word = 0; word < 2; word++) {
        const Float2 a = ptx::unpack<Element>(chunk.words[2 * word]);
        const Float2 b = ptx::unpack<Element>(chunk.words[2 * word + 1]);
        narrow.words[word] = to_fp8<false>(scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y));
      }
      ptx::store_global(reinterpret_cast<HalfChunk*>(place), narrow);
    }
  }

  const Params& params_;
  const Problem& problem_;
  const int batch_;
  const int start_;  // the sequence's first token in a ragged batch
  const int filled_;
};

}  // namespace fa::auxiliary
