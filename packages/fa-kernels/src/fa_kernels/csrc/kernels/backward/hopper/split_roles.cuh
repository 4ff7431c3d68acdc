// Wider heads, where dK and dV of 64 keys do not both fit in a warpgroup's registers. Both
// warpgroups have the same 64 keys. The first computes S, P and dV, and hands the gains to the
// second, which computes dP, dS and dK. They share the columns of dQ, unless a second kernel
// makes it.
#pragma once

#include "kernels/backward/hopper/consumer.cuh"

namespace fa::backward::hopper {

template <class Config, class Traits>
class SplitRoles : Consumer<Config, Traits> {
  using Base = Consumer<Config, Traits>;
  using Base::k_ring_, Base::steps_, Base::trace_, Base::v_ring_;
  using typename Base::DqPiece, typename Base::Element, typename Base::Rounded;
  using typename Base::Scores, typename Base::Shared;
  static_assert(Config::B_r == kWarpgroupRows && Config::B_c == kWarpgroupRows);
  static_assert(!Base::Gradient::kKeepsScores, "the warpgroup that has dP has no scores");

 public:
  FA_DEVICE SplitRoles(const MappedParams& params, int warp) : Base(params, warp) {}

  FA_DEVICE void run() {
    if (this->warpgroup() == 0) {
      this->for_each_block([&](int steps) {
        Accumulator<Shared::kValueCols> dv;
        dv.clear();
        if (steps > 0) k_ring_.acquire();
        FA_NO_UNROLL for (; steps > 0; steps--)
          value_step(dv, steps == 1);
        this->with_permit([&] { this->deliver_dv(dv); });
      });
    } else {
      this->for_each_block([&](int steps) {
        Accumulator<Base::kWidth> dk;
        dk.clear();
        if (steps > 0) {
          v_ring_.acquire();
          if (!Config::dq_kernel) k_ring_.acquire();
        }
        FA_NO_UNROLL for (; steps > 0; steps--)
          key_step(dk, steps == 1);
        this->with_permit([&] { this->deliver_dk(dk); });
      });
    }
  }

 private:
  // Each of the two tiles is read between its barrier and the other's, so one of each is enough.
  // With dq_kernel nothing comes back, so each stage has its own gains and barrier.
  static constexpr int kGainsReady = 1, kDsReady = 2;
  static constexpr int kParties = 2 * kWarpgroupThreads;
  FA_DEVICE int gains_slot() const { return Config::dq_kernel ? steps_.stage() : 0; }
  FA_DEVICE auto gains_tile() const { return Shared::ds(gains_slot()); }
  static FA_DEVICE auto ds_tile() { return Shared::ds(1); }

  static constexpr int kPanels = Shared::QTile::kPanels;
  static constexpr int kValuePanels = kPanels / 2;  // of dQ, for the first warpgroup

  FA_DEVICE void value_step(Accumulator<Shared::kValueCols>& dv, bool last) {
    Rounded weights = make_weights();
    trace_.mark(Phase::multiply);
    Base::issue_update(dv, weights, Shared::d_o(steps_.stage()));
    if constexpr (Config::dq_kernel) {
      if (last) k_ring_.release();
      end_step(dv, weights);
    } else {
      meet_at_ds();
      trace_.mark(Phase::multiply);
      end_step(dv, weights);
      DqPiece dq[kValuePanels];
      issue_pieces(dq, 0);
      deliver_pieces<0>(dq, 0, last);
    }
  }

  FA_DEVICE void key_step(Accumulator<Base::kWidth>& dk, bool last) {
    Rounded d_scores = make_ds(last);
    const auto issue_dk = [&] { Base::issue_update(dk, d_scores, Shared::q(steps_.stage())); };
    DqPiece dq[kPanels - kValuePanels];
    if constexpr (Config::dq_kernel) {
      trace_.mark(Phase::multiply);
      issue_dk();
      this->store_ds(d_scores);
      end_step(dk, d_scores);
    } else if constexpr (!kIsWide<Config>) {  // dK runs while dQ is delivered
      share_ds(d_scores);
      issue_pieces(dq, kValuePanels);
      issue_dk();
      deliver_pieces<1>(dq, kValuePanels, last);
      trace_.mark(Phase::multiply);
      end_step(dk, d_scores);
    } else {  // there is only one tile of Q, so dK goes first, and the next step loads during dQ
      share_ds(d_scores);
      issue_dk();
      trace_.mark(Phase::multiply);
      end_step(dk, d_scores);
      issue_pieces(dq, kValuePanels);
      deliver_pieces<0>(dq, kValuePanels, last);
    }
  }

  FA_DEVICE Rounded make_weights() {
    steps_.acquire();
    Scores scores;
    auto shift = StatTerms::picker(StatTerms::kShift);
    this->issue_s(scores, shift);
    const Rounded weights = this->template recompute_weights<0>(scores);
    this->store_rows(gains_tile(), to_operand<Element>(scores));
    ptx::barrier_arrive(kGainsReady + gains_slot(), kParties);
    return weights;
  }

  FA_DEVICE Rounded make_ds(bool last) {
    steps_.acquire();
    Scores d_weights;
    auto delta = StatTerms::picker(StatTerms::kDelta);
    this->issue_dp(d_weights, this->own_rows(v_ring_.slot()), delta);
    this->gradient().prepare(this->place());
    await_products<0>(d_weights.values);
    if (last) v_ring_.release();

    trace_.mark(Phase::wait_for_turn);
    ptx::barrier_wait(kGainsReady + gains_slot(), kParties);
    trace_.mark(Phase::softmax);
    return this->gradient().score_gradients(load_gains(), d_weights, this->place(),
                                            this->half() == 0);
  }

  FA_DEVICE void share_ds(const Rounded& d_scores) {
    this->store_rows(ds_tile(), d_scores);
    ptx::async_proxy_fence();
    meet_at_ds();
  }

  FA_DEVICE void meet_at_ds() {
    trace_.mark(Phase::wait_for_turn);
    ptx::barrier_wait(kDsReady, kParties);
  }

  // Waits for dV or dK.
  template <int kCols>
  FA_DEVICE void end_step(Accumulator<kCols>& gradient, Rounded& left) {
    await_products<0>(gradient.values, left.slices);
    this->release_step();
  }

  template <int kPieces>
  FA_DEVICE void issue_pieces(DqPiece (&dq)[kPieces], int first_panel) {
    FA_UNROLL for (int i = 0; i < kPieces; i++)
      this->issue_dq(dq[i], ds_tile(), 0, first_panel + i);
  }

  FA_DEVICE Scores load_gains() const {
    Rounded rounded;
    gains_tile().load(rounded, this->key_row());
    return to_accumulator(rounded);
  }

  // One or two pieces, after which kLater more groups were issued.
  template <int kLater, int kPieces>
  FA_DEVICE void deliver_pieces(DqPiece (&dq)[kPieces], int first_panel, bool last) {
    const bool finishes = this->await_dq_permit();
    if constexpr (kPieces == 2) {
      await_products<kLater + 1>(dq[0].values);
      this->template deliver_dq<false>(dq[0], first_panel, finishes);
      if constexpr (Config::bulk_dq) this->await_dq_permit();
    }
    trace_.mark(Phase::multiply);
    await_products<kLater>(dq[kPieces - 1].values);
    if (last) k_ring_.release();
    this->deliver_dq(dq[kPieces - 1], first_panel + kPieces - 1, finishes);
  }
};

}  // namespace fa::backward::hopper
