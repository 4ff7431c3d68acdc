// Transposes V for FP8 wgmma, a block of keys for each CTA.
//
// The forward kernel can do that as it goes, but then every tile of queries does it again, through
// the shared memory that the products need. With many queries one more pass over V costs less.
#pragma once

#include "arch/sm90/fp8_matmul.cuh"
#include "arch/sm90/tile_load.cuh"
#include "attention/problem.cuh"
#include "ptx/kernel.cuh"

namespace fa::auxiliary {

struct TransposeValuesParams {
  Problem problem;
  u8* transposed_v;
};

template <class Config>
struct TransposeValues {
  using Params = TransposeValuesParams;
  using From = SharedTile<fp8, Config::B_c, Config::d_value>;
  using To = sm90::TransposedValues<Config::B_c, Config::d_value>;

  static constexpr int kThreads = 128;
  static constexpr int kMinCtasPerSm = 4;
  static constexpr int kSharedBytes = From::kBytes + To::kBytes;

  static FA_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    // Heads are innermost, as they usually are in V.
    const int kv_heads = problem.heads / problem.group, kv_head = ptx::cta_index() % kv_heads;
    const int batch = ptx::cta_index() / kv_heads % problem.batch;
    const int block = ptx::cta_index() / kv_heads / problem.batch;
    const From from{ptx::shared_base()};
    const To to{from.address + From::kBytes};

    constexpr int kPassRows = kThreads / sm90::kRowLanes;
    FA_UNROLL for (int pass = 0; pass < From::kRows / kPassRows; pass++) {
      const int row = pass * kPassRows + ptx::thread_index() / sm90::kRowLanes;
      const int key = block * Config::B_c + row;
      sm90::copy_row(from, row,
                     problem.v.at<const fp8>(batch, min(key, problem.seq_k - 1), kv_head),
                     key < problem.seq_k ? problem.d_value : 0);
    }
    ptx::copy_async_commit();
    ptx::copy_async_wait<0>();
    ptx::sync_cta();

    const int warp = ptx::warp_index();
    if (warp < 2) to.template fill_half<3>(from, warp);
    if (warp == 2) to.fill_ones();
    ptx::async_proxy_fence();
    ptx::sync_cta();

    if (ptx::thread_index() > 0) return;
    const i64 head = i64(batch) * (problem.heads / problem.group) + kv_head;
    ptx::bulk_store(params.transposed_v + To::offset_of(head, problem.seq_k, block), to.address,
                    To::kBytes);
    ptx::tma_store_commit();
    ptx::tma_store_wait_read<0>();
  }
};

}  // namespace fa::auxiliary
