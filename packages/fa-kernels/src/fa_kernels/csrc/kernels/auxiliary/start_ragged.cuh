// Runs first on a ragged batch, in both passes. The host never sees the caller's offsets, so this
// kernel writes a copy that all later ones can trust: rising, and inside the tensors. It also gives
// a result to the rows that belong to no sequence, such as padding, which those never visit.
#pragma once

#include "attention/problem.cuh"
#include "ptx/global.cuh"
#include "ptx/kernel.cuh"
#include "ptx/math.cuh"
#include "ptx/thread.cuh"

namespace fa::auxiliary {

// fa_kernels/problem/params.py reads it.
struct StartRaggedParams {
  Problem problem;  // this kernel writes its offsets
  const int* given_q;
  const int* given_k;       // null with a cache
  TensorRef d_q, d_k, d_v;  // null data in the forward pass
};

template <class Config>
class StartRagged {
 public:
  using Params = StartRaggedParams;
  static constexpr int kThreads = 128;
  static constexpr int kMinCtasPerSm = 1;
  static constexpr int kSharedBytes = 0;

  template <bool kMayBeBackward = true>
  static FA_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    const int sequences = count_sequences(params);
    // With pages, the keys' offsets give only lengths.
    const int key_rows = problem.block_table ? kMaxInt : problem.seq_k;
    const Offsets queries{params.given_q, problem.seqused_q, sequences, problem.seq_q};
    const Offsets keys{params.given_k, problem.seqused_k, sequences, key_rows};
    queries.copy_to(problem.cu_seqlens_q, problem.batch);
    if (keys.given) keys.copy_to(problem.cu_seqlens_k, problem.batch);

    if (kMayBeBackward && params.d_q.data) {
      const int kv_heads = problem.heads / problem.group;
      queries.for_unowned([&](int row) { clear(params.d_q, row, problem.heads, problem.d_head); });
      keys.for_unowned([&](int row) {
        clear(params.d_k, row, kv_heads, problem.d_head);
        clear(params.d_v, row, kv_heads, problem.d_value);
      });
    } else {
      queries.for_unowned(
          [&](int row) { clear(problem.o, row, problem.heads, problem.d_value, problem.lse); });
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kMaxInt = 0x7fffffff;

  struct Offsets {
    const int* given;
    const int* used;  // may be null
    int sequences;    // later ones are empty
    int rows;

    FA_DEVICE int at(int index) const {
      return clamp(ptx::load_global(given + min(index, sequences)), 0, rows);
    }

    // By the first CTA alone, which may go on to plan the batch.
    FA_DEVICE void copy_to(const int* copy, int batch) const {
      if (ptx::cta_index() > 0) return;
      for (int index = ptx::thread_index(); index <= batch; index += kThreads) {
        ptx::store_global(const_cast<int*>(copy) + index, at(index));
      }
    }

    // Shares out, among the CTAs, the rows before and after the batch and each sequence's unused
    // ones.
    template <class Visit>
    FA_DEVICE void for_unowned(Visit visit) const {
      const int cta = ptx::cta_index(), ctas = ptx::cta_count();
      const auto share = [&](Range gap, int member, int members) {
        FA_NO_UNROLL for (int row = gap.begin + member; row < gap.end; row += members)
          visit(row);
      };
      share({0, at(0)}, cta, ctas);
      share({at(sequences), rows}, cta, ctas);
      if (!used) return;
      const int teams = clamp(sequences, 1, ctas), members = ctas / teams;
      if (cta >= teams * members) return;
      FA_NO_UNROLL for (int batch = cta % teams; batch < sequences; batch += teams) {
        const Range room{at(batch), at(batch + 1)};
        const int end = room.begin + clamp(ptx::load_global(used + batch), 0, room.size());
        share({end, room.end}, cta / teams, members);
      }
    }
  };

  // An offset that decreases, in either table, ends the batch. Every warp finds that for itself.
  static FA_DEVICE int count_sequences(const Params& params) {
    const int* given_k = params.given_k ? params.given_k : params.given_q;
    const auto decreases = [](const int* offsets) {
      return ptx::load_global(offsets + 1) < ptx::load_global(offsets);
    };
    int count = params.problem.batch;
    for (int index = ptx::lane_index(); index < params.problem.batch; index += kWarpSize) {
      const bool ends = decreases(params.given_q + index) | decreases(given_k + index);
      if (ends) count = min(count, index);
    }
    FA_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2)
      count = min(count, ptx::shuffle_xor(count, distance));
    return count;
  }

  // A warp takes a head, and a lane 16 bytes at a time.
  static FA_DEVICE void clear(const TensorRef& result, int row, int heads, int columns,
                              const TensorRef& lse = {}) {
    constexpr int kChunk = kChunkElements<Element>;
    FA_NO_UNROLL for (int column = ptx::lane_index() * kChunk; column < columns;
                      column += kWarpSize * kChunk) {
      FA_NO_UNROLL for (int head = ptx::thread_index() / kWarpSize; head < heads;
                        head += kThreads / kWarpSize) {
        Element* chunk = result.at<Element>(0, row, head) + column;
        ptx::store_global(reinterpret_cast<Chunk*>(chunk), Chunk{});
        if (lse.data && column == 0)
          ptx::store_global(lse.at<float>(0, row, head), -ptx::infinity());
      }
    }
  }
};

}  // namespace fa::auxiliary
