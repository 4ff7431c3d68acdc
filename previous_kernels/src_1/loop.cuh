// The walk over K and V, one block of B_c keys at a time.
#pragma once

#include "previous_kernels/skeleton.cuh"

namespace fa::ladder::src_1 {

template <class Config, class Final>
struct Loop {
  static FA_DEVICE void load_queries(Warp<Config>& warp) {
    Final::request(warp.q_tile, warp.q);
    Final::await_tiles();
    Final::keep_queries(warp);
  }

  static FA_DEVICE void attend(Warp<Config>& warp) {
    FA_UNROLL for (int i = 0; i < warp.kFragments; i++) {
      warp.max[i] = {-ptx::infinity(), -ptx::infinity()};
      warp.sum[i] = {};
      warp.out[i].clear();
    }
    Final::attend_from(warp, Final::first_block(warp));
  }

  static FA_DEVICE void attend_from(Warp<Config>& warp, int block) {
    FA_NO_UNROLL for (; Final::is_block(warp, block); block = Final::next_block(block)) {
      Scores<Config> scores;
      Final::await_keys(warp, block);
      Final::multiply_qk(warp, scores);
      Final::scale_scores(scores, warp.scale);
      Final::follow_maximum(warp, scores);
      Final::await_values(warp, block);
      Final::add_block(warp, scores);
    }
  }

  // Each tile is fetched when it is needed. The barrier that delivers one also frees the other.
  static FA_DEVICE void await_keys(Warp<Config>& warp, int block) {
    Final::request_block(warp.k_tile, warp.k, block);
    Final::await_tiles();
  }

  static FA_DEVICE void await_values(Warp<Config>& warp, int block) {
    Final::request_block(warp.v_tile, warp.v, block);
    Final::await_tiles();
  }

  static FA_DEVICE int first_block(const Warp<Config>&) { return 0; }
  static FA_DEVICE int next_block(int block) { return block + 1; }
  static FA_DEVICE bool is_block(const Warp<Config>& warp, int block) {
    return block < warp.key_blocks;
  }
};

}  // namespace fa::ladder::src_1
