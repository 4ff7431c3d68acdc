// The online softmax, in fp32. Each row keeps the largest logit so far, and a sum and an output in
// which every key is weighted by exp(logit - that maximum).
#pragma once

#include "previous_kernels/skeleton.cuh"

namespace fa::ladder::src_1 {

template <class Config, class Final>
struct Softmax {
  static FA_DEVICE void scale_scores(Scores<Config>& scores, float scale) {
    FA_UNROLL for (auto& fragment : scores)
      fragment.scale_rows({scale, scale});
  }

  // The hardware's exponential has base 2.
  static FA_DEVICE float weight(float score, float max, float /* scale */) {
    return ptx::exp2((score - max) * kLog2E);
  }

  // When the maximum rises, all earlier weights shrink by the same factor.
  static FA_DEVICE void follow_maximum(Warp<Config>& warp, const Scores<Config>& scores) {
    FA_UNROLL for (int i = 0; i < warp.kFragments; i++) {
      const PerRow<float> peak = scores[i].row_max();
      PerRow<float> factor;
      FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
        const float max = ptx::max(warp.max[i][r], peak[r]);
        factor[r] = Final::weight(warp.max[i][r], max, warp.scale);
        warp.max[i][r] = max;
        warp.sum[i][r] *= factor[r];
      }
      warp.out[i].scale_rows(factor);
    }
  }

  // Adds a block's weights to the sums, and its weighted values to the output. Four lanes share a
  // row; each sums its own columns, and they meet only in the epilogue.
  static FA_DEVICE void add_block(Warp<Config>& warp, const Scores<Config>& scores) {
    Weights<Config> weights;
    FA_UNROLL for (int i = 0; i < warp.kFragments; i++) {
      FA_UNROLL for (int c = 0; c < scores[i].kLaneCols; c += 2) {
        FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
          const float left = Final::weight(scores[i].at(r, c), warp.max[i][r], warp.scale);
          const float right = Final::weight(scores[i].at(r, c + 1), warp.max[i][r], warp.scale);
          weights[i].pair(r, c) = ptx::pack<typename Config::Element>(left, right);
          warp.sum[i][r] += left + right;
        }
      }
    }
    Final::multiply_pv(warp, weights);
  }
};

}  // namespace fa::ladder::src_1
