// Step 10: peel the first block off the loop.
//
// Problem: the output is zeroed before the loop, only for the first iteration to rescale those
// zeros.
//
// Idea: give the first block its own code. Its maximum is the maximum so far, and there is nothing
// to rescale. The zeros are then constants that go straight into MMAs, which read them from the
// zero register, so no instruction writes them.
#pragma once

#include "previous_kernels/src_9/step.cuh"

namespace fa::ladder::src_10 {

template <class Config, class Final>
struct Step : src_9::Step<Config, Final> {
  static FA_DEVICE void attend(Warp<Config>& warp) {
    const int block = Final::first_block(warp);
    Scores<Config> scores;
    Final::await_keys(warp, block);
    Final::multiply_qk(warp, scores);
    Final::scale_scores(scores, warp.scale);
    FA_UNROLL for (int i = 0; i < warp.kFragments; i++) {
      warp.max[i] = scores[i].row_max();
      warp.sum[i] = {};
      warp.out[i].clear();
    }
    Final::await_values(warp, block);
    Final::add_block(warp, scores);
    Final::attend_from(warp, Final::next_block(block));
  }
};

}  // namespace fa::ladder::src_10
