// Heads up to 128 wide: each consumer warpgroup has 64 of the block's 128 keys, and their dK and
// dV. Only dQ needs all keys, so the two swap dS through shared memory and compute half of dQ each.
#pragma once

#include "kernels/backward/hopper/consumer.cuh"

namespace fa::backward::hopper {

template <class Config, class Traits>
class SplitKeys : Consumer<Config, Traits> {
  using Base = Consumer<Config, Traits>;
  using Base::k_ring_, Base::steps_, Base::trace_, Base::v_ring_;
  using typename Base::DqPiece, typename Base::Element, typename Base::Rounded;
  using typename Base::Scores, typename Base::Shared;
  static constexpr bool kIsCrowded = Base::Gradient::kIsCrowded;
  static_assert(Config::B_r * Config::d_head == 2 * kWarpgroupRows * kPieceCols,
                "a tile of dQ must be two 64 x 64 pieces");

 public:
  FA_DEVICE SplitKeys(const MappedParams& params, int warp) : Base(params, warp) {}

  FA_DEVICE void run() {
    this->for_each_block([&](int steps) {
      dk_.clear();
      dv_.clear();
      if (steps > 0) {
        v_ring_.acquire();
        if constexpr (Shared::kHoldsV) v_ring_.slot().load(values_, this->key_row());
        k_ring_.acquire();
        if constexpr (Config::late_dq) {
          late_step<false>(steps == 1);
          FA_NO_UNROLL for (steps--; steps > 0; steps--)
            late_step<true>(steps == 1);
          last_dq();
        } else {
          FA_NO_UNROLL for (; steps > 0; steps--)
            step(steps == 1);
        }
      }
      this->with_permit([&] {
        this->deliver_dv(dv_);
        this->deliver_dk(dk_);
      });
    });
  }

 private:
  // The tensor cores run dV while we wait for the other warpgroup's dS, and dK while we deliver dQ.
  FA_DEVICE void step(bool last) {
    Scores gains, d_weights;
    Rounded weights = start_step(gains, d_weights);
    Rounded d_scores = write_ds(gains, d_weights, weights);
    ptx::async_proxy_fence();
    announce_ds(last);

    DqPiece dq;
    Base::issue_update(dv_, weights, Shared::d_o(steps_.stage()));
    await_ds();
    issue_dq(dq);
    Base::issue_update(dk_, d_scores, Shared::q(steps_.stage()));
    await_products<1>(dv_.values, weights.slices, dq.values);
    if (last) k_ring_.release();
    this->deliver_dq(dq, across(), this->await_dq_permit());
    trace_.mark(Phase::multiply);
    await_products<0>(dk_.values, d_scores.slices);
    this->release_step();
  }

  // With late_dq, the dQ of the step before goes first. Its dS has long been there, and both dV and
  // dK run while we deliver it. Those two read little from shared memory, which leaves room for
  // that.
  template <bool kOwesDq>
  FA_DEVICE void late_step(bool last) {
    Scores gains, d_weights;
    Rounded weights = start_step(gains, d_weights);
    if constexpr (kOwesDq) await_ds();
    Rounded d_scores = write_ds(gains, d_weights, weights);

    DqPiece dq;
    if constexpr (kOwesDq) issue_dq(dq);
    Base::issue_update(dv_, weights, Shared::d_o(steps_.stage()));
    Base::issue_update(dk_, d_scores, Shared::q(steps_.stage()));
    ptx::async_proxy_fence();
    if constexpr (kOwesDq) {
      const bool finishes = this->await_dq_permit();
      await_products<2>(dq.values);
      announce_ds(last);
      this->deliver_dq(dq, across(), finishes);
    } else {
      announce_ds(last);
    }
    trace_.mark(Phase::multiply);
    await_products<0>(dv_.values, weights.slices, dk_.values, d_scores.slices);
    this->release_step();
  }

  FA_DEVICE void last_dq() {
    DqPiece dq;
    await_ds();
    issue_dq(dq);
    await_products<0>(dq.values);
    k_ring_.release();
    this->deliver_dq(dq, across(), this->await_dq_permit());
  }

  // Issues S and dP, and returns P. Some modifiers need dP's registers until P is done.
  FA_DEVICE Rounded start_step(Scores& gains, Scores& d_weights) {
    steps_.acquire();
    this->issue_s(gains, shift_);
    if constexpr (!kIsCrowded) issue_dp(d_weights);
    const Rounded weights = this->template recompute_weights<kIsCrowded ? 0 : 1, false>(gains);
    if constexpr (kIsCrowded) issue_dp(d_weights);
    return weights;
  }

  FA_DEVICE void issue_dp(Scores& d_weights) {
    if constexpr (Shared::kHoldsV) {
      ptx::pin(values_.slices);
      Base::issue_dp(d_weights, values_, delta_);
    } else {
      Base::issue_dp(d_weights, this->own_rows(v_ring_.slot()), delta_);
    }
  }

  // dS goes to one of two buffers. This one is free: every warp has since announced another dS, and
  // had finished reading this one by then.
  FA_DEVICE Rounded write_ds(const Scores& gains, Scores& d_weights, Rounded& weights) {
    trace_.mark(Phase::multiply);
    await_products<0>(d_weights.values);
    trace_.mark(Phase::softmax);
    const Rounded d_scores = this->gradient().score_gradients(gains, d_weights, this->place());
    this->store_rows(Shared::ds(parity_), d_scores);
    // Only now, so that the compiler need not round P while dP takes its registers.
    this->gradient().inputs.drop(weights);
    return d_scores;
  }

  // After a proxy fence.
  FA_DEVICE void announce_ds(bool last) {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(Shared::ds_barrier());
    parity_ ^= 1;
    if (last) v_ring_.release();
  }

  // These two are about the dS that was announced last.
  FA_DEVICE void await_ds() {
    trace_.mark(Phase::wait_for_turn);
    ptx::mbarrier_wait(Shared::ds_barrier(), parity_ ^ 1);
  }

  FA_DEVICE void issue_dq(DqPiece& dq) {
    Base::issue_dq(dq, Shared::ds(parity_ ^ 1), this->warpgroup() - across(), across());
  }

  // Which panel of dQ's columns is this warpgroup's. If there is just one, they divide its rows.
  FA_DEVICE int across() const { return Config::B_r > kWarpgroupRows ? 0 : this->warpgroup(); }

  Accumulator<kHeadWidth<Config, Traits>> dk_;
  Accumulator<Shared::kValueCols> dv_;
  Operand<Element, Shared::kValueCols> values_;  // v_in_registers
  // Made anew in each step, these would cause NVRTC 13.5 to serialise the products.
  typename Base::Picker shift_ = StatTerms::picker(StatTerms::kShift);
  typename Base::Picker delta_ = StatTerms::picker(StatTerms::kDelta);
  u32 parity_ = 0;
};

}  // namespace fa::backward::hopper
