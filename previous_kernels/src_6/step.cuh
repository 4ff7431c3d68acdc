// Step 6: fold the scale into the exponent.
//
// Problem: on its way to exp2, each score is scaled, has the maximum subtracted, and is scaled
// again by log2(e). That is three instructions, and a warp issues no MMA meanwhile.
//
// Idea: a positive scale does not change which score is largest, so leave the scores as they are.
// With c = scale log2(e), the weight is exp2(score c - max c). A row shares max c, so each score
// takes one fused multiply-add.
#pragma once

#include "previous_kernels/src_5/step.cuh"

namespace fa::ladder::src_6 {

template <class Config, class Final>
struct Step : src_5::Step<Config, Final> {
  using Previous = src_5::Step<Config, Final>;

  static FA_DEVICE void scale_scores(Scores<Config>& scores, float scale) {
    if constexpr (!Config::optimized_softmax) Previous::scale_scores(scores, scale);
  }

  static FA_DEVICE float weight(float score, float max, float scale) {
    if constexpr (!Config::optimized_softmax) return Previous::weight(score, max, scale);
    const float c = scale * kLog2E;
    return ptx::exp2(ptx::fma(score, c, -max * c));
  }
};

}  // namespace fa::ladder::src_6
