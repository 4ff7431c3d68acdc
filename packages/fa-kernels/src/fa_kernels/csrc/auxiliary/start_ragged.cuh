// Runs before attention on a ragged batch. It gives 0 and -inf to the rows that belong to no
// sequence, such as padding after the last: attention never visits them.
#pragma once

#include "common/problem.cuh"
#include "ptx/global.cuh"
#include "ptx/kernel.cuh"
#include "ptx/math.cuh"
#include "ptx/thread.cuh"

namespace fa::auxiliary {

// fa_kernels/planning/params.py mirrors it.
struct StartRaggedParams {
  Problem problem;
};

template <class Config>
struct StartRagged {
  using Params = StartRaggedParams;
  using Element = typename Config::Element;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocksPerSm = 1;
  static constexpr int kSharedBytes = 0;

  static FA_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    const int begin = clamp(ptx::load_global(problem.cu_seqlens_q), 0, problem.seq_q);
    const int end = ptx::load_global(problem.cu_seqlens_q + problem.batch);
    clear(problem, {0, begin});
    clear(problem, {clamp(end, begin, problem.seq_q), problem.seq_q});
  }

  // A block takes a row, a warp a head, and a lane 16 bytes.
  static FA_DEVICE void clear(const Problem& problem, Range rows) {
    const int warp = ptx::warp_index(), column = ptx::lane_index() * kChunkElements;
    if (column >= problem.d_value) return;
    for (int row = rows.begin + ptx::block_index(); row < rows.end; row += ptx::block_count()) {
      for (int head = warp; head < problem.heads; head += kThreads / kWarpSize) {
        Element* out = problem.o.at<Element>(0, row, head) + column;
        ptx::store_global(reinterpret_cast<Chunk*>(out), Chunk{});
        if (problem.lse.data && column == 0) {
          ptx::store_global(problem.lse.at<float>(0, row, head), -ptx::infinity());
        }
      }
    }
  }
};

}  // namespace fa::auxiliary
