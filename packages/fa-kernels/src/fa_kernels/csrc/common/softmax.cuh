// Online softmax over the blocks of one fragment's rows.
//
// A key's weight is exp2(scale * (score - reference)). Dividing by the sum of the weights cancels
// the reference, so it need not be the row's maximum: it only has to keep the weights in range.
// Moving it means rescaling everything summed so far, and the modes differ in when they do.
#pragma once

#include "common/fragments.cuh"
#include "ptx/events.cuh"

namespace fa {

enum class SoftmaxMode {
  plain,        // follows the maximum of every block
  lazy,         // looks at the maximum, but follows it only once it is far ahead
  speculative,  // does not even look, unless the row sums show that it had to
};

// What turns the summed rows into the result.
struct RowSummary {
  PerRow<float> inverse_sum;
  PerRow<float> lse_log2;
};

// Without kFusedScale, each score takes a subtraction and a multiplication in place of one FMA.
template <class Element, int kKeys, SoftmaxMode kMode, bool kFusedScale = true>
class OnlineSoftmax {
 public:
  using Scores = Accumulator<kKeys>;
  using Weights = Operand<Element, kKeys>;

  OnlineSoftmax() = default;

  // `scale_log2` must be positive.
  FA_DEVICE explicit OnlineSoftmax(float scale_log2) : scale_(scale_log2) {}

  // A row's first block. Overwrites the scores, as update() may.
  FA_DEVICE void start(Scores& scores, Weights& weights) {
    reference_ = scores.row_max();
    total_ = {};
    misses_ = 0;
    fusable_ = is_fusable();
    weigh_carefully(scores, weights);
  }

  // Every later block. If the reference moves, it calls rescale(factor) for the output summed so
  // far. Masked blocks are not worth a guess: they are where rows meet their first keys.
  template <class Rescale>
  FA_DEVICE void update(Scores& scores, Weights& weights, bool masked, Rescale rescale) {
    if (kSpeculative && may_guess_ && !masked) [[likely]] {
      ptx::count_event(ptx::Event::softmax_guess);
      const PerRow<float> sums = exponentiate(scores, reference_, weights);
      // Weights are positive, so a small sum vouches for all of its terms. NaN fails too.
      if (!ptx::any_lane(!(sums[0] + sums[1] <= kSumLimit))) [[likely]] {
        add_to_total(sums);
        return;
      }
      ptx::count_event(ptx::Event::softmax_miss);
      misses_++;
    }
    // Each lane can tell by itself that it is far ahead, so the quad confers only if one is.
    const PerRow<float> peak = scores.lane_max();
    if (kMode == SoftmaxMode::plain || is_far_ahead(peak)) rescale(follow(quad_max(peak)));
    weigh_carefully(scores, weights);
  }

  // A row that saw no key gets 0 and -inf.
  FA_DEVICE RowSummary finish() const {
    RowSummary summary;
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      const float sum = quad_sum(total_[r]);
      summary.inverse_sum[r] = sum == 0 ? 0 : ptx::reciprocal(sum);
      summary.lse_log2[r] = ptx::fma(reference_[r], scale_, ptx::log2(sum * kHeadroom));
    }
    return summary;
  }

 private:
  static constexpr bool kSpeculative = kMode == SoftmaxMode::speculative;
  static constexpr bool kWideRange = Element::kExponentBits == 8;

  // A guess holds while the weights stay under kSumLimit. fp16 ends at 2^16. bf16 could go far
  // higher, but weight times V must fit fp32 too. So its weights start 2^32 too small instead: the
  // scores can then rise by 54 doublings, and V may be anywhere from 2^-100 to 2^100.
  static constexpr int kSumLimitLog2 = kWideRange ? 22 : 15;
  static constexpr float kSumLimit = 1 << kSumLimitLog2;
  static constexpr int kHeadroomLog2 = kSpeculative && kWideRange ? 32 : 0;
  static constexpr float kHeadroom = u64(1) << kHeadroomLog2;
  // Rows that keep missing have wide scores. They stay lazy, which costs less than missing.
  static constexpr int kMaxMisses = 2;
  // How many doublings the maximum may run ahead of the reference before it is followed.
  static constexpr float kSlackLog2 = kSpeculative ? kHeadroomLog2 + kSumLimitLog2 - 2 : 8;
  // Up to here reference * scale rounds by at most 2^-15. Far above, that rounding error alone
  // would push exp2 out of range.
  static constexpr float kFusableLog2 = 1024;

  FA_DEVICE bool is_far_ahead(PerRow<float> peak) const {
    const float lead = ptx::max(peak[0] - reference_[0], peak[1] - reference_[1]);
    return ptx::any_lane(lead * scale_ > kSlackLog2);
  }

  // Returns the factor that brings sums made against the old reference up to the new one.
  FA_DEVICE PerRow<float> follow(PerRow<float> peak) {
    PerRow<float> factor;
    FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
      const bool rises = peak[r] > reference_[r];
      factor[r] = rises ? ptx::exp2((reference_[r] - peak[r]) * scale_) : 1;
      reference_[r] = ptx::max(reference_[r], peak[r]);
      total_[r] *= factor[r];
    }
    fusable_ = is_fusable();
    return factor;
  }

  FA_DEVICE bool is_fusable() const {
    const float largest = ptx::max(ptx::abs(reference_[0]), ptx::abs(reference_[1]));
    return !ptx::any_lane(largest * scale_ > kFusableLog2);
  }

  // Right for any reference: a huge one, or -inf in a row that has not met a key yet.
  FA_DEVICE void weigh_carefully(Scores& scores, Weights& weights) {
    PerRow<float> left_to_subtract = reference_;
    if (!fusable_) [[unlikely]] {
      scores.for_each([&](float& score, int r, int) {
        score -= reference_[r] == -ptx::infinity() ? 0 : reference_[r];
      });
      left_to_subtract = {};
    }
    add_to_total(exponentiate(scores, left_to_subtract, weights));
    may_guess_ = fusable_ && misses_ < kMaxMisses;
  }

  // Returns this lane's share of each row's sum. Leaves the scores intact, for a second try.
  FA_DEVICE PerRow<float> exponentiate(const Scores& scores, PerRow<float> reference,
                                       Weights& weights) const {
    const auto weight = [&](int r, int c) {
      if constexpr (!kFusedScale) {
        return ptx::exp2((scores.at(r, c) - reference[r]) * scale_ - kHeadroomLog2);
      }
      const float shift = ptx::fma(-reference[r], scale_, -kHeadroomLog2);
      return ptx::exp2(ptx::fma(scores.at(r, c), scale_, shift));
    };
    PerRow<float> sums;
    FA_UNROLL for (int c = 0; c < Scores::kLaneCols; c += 2) {
      FA_UNROLL for (int r = 0; r < kLaneRows; r++) {
        const float left = weight(r, c), right = weight(r, c + 1);
        weights.pair(r, c) = ptx::pack<Element>(left, right);
        sums[r] = c == 0 ? left + right : sums[r] + left + right;
      }
    }
    return sums;
  }

  FA_DEVICE void add_to_total(PerRow<float> sums) {
    FA_UNROLL for (int r = 0; r < kLaneRows; r++)
      total_[r] += sums[r];
  }

  float scale_;
  PerRow<float> reference_;
  PerRow<float> total_;  // this lane's share; the quad adds them up only at the end
  int misses_;
  bool fusable_, may_guess_;
};

}  // namespace fa
