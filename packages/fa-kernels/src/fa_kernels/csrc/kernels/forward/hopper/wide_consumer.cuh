// The consumers of a wide head. 64 rows of its output are half of an SM's registers, so two
// warpgroups share their columns. The leader makes the weights, and mails them to the follower.
//
//   leader     | P V |    Q K^T    | softmax | P V |    Q K^T    | softmax |
//   follower                       |   P V   |                   |   P V   |
//
// With ping_pong the leader holds each block's message back until the next Q K^T is issued. The
// follower's product then fills the one gap that the leader leaves on the tensor cores.
#pragma once

#include "arch/sm90/trace.cuh"
#include "kernels/forward/hopper/params.cuh"
#include "kernels/forward/hopper/wide_pipeline.cuh"
#include "kernels/forward/query_rows.cuh"

namespace fa::forward::hopper {

// What both roles do: multiply the weights by their part of V, and write their part of O.
template <class Config, class Traits, Role kRole>
class OutputPart {
 protected:
  using Element = typename Config::Element;
  using Shared = Pipeline<Config, Traits>;
  using Rows = QueryRows<Element, Traits>;
  static constexpr int kCols = kRole == kLeader ? Shared::kValueCols : Shared::kFollowerCols;

  // `warp` counts within the warpgroup.
  FA_DEVICE OutputPart(const Params& params, int warp)
      : params_(params), warp_(warp), trace_(params.trace, consumer_warp()) {
    out_.clear();  // CUDA 12 serialises every wgmma if it starts undefined
  }

  template <class Attend>
  FA_DEVICE void for_each_item(Attend attend) {
    trace_.mark(Phase::wait_for_data);
    while (queue_.wait_for_front()) {
      attend(queue_.own_steps(0));
      queue_.pop();
      trace_.mark(Phase::wait_for_data);
    }
    if constexpr (Config::tma_store) wait_for_staging();
    trace_.mark(Phase::done);
  }

  // Waits for a tile that wgmma is to read.
  template <class Cursor>
  FA_DEVICE auto acquire(const Cursor& cursor) const {
    trace_.mark(Phase::wait_for_data);
    const auto tile = cursor.acquire();
    if constexpr (Shared::kGathersKeys) ptx::async_proxy_fence();
    trace_.mark(Phase::multiply);
    return tile;
  }

  // An item's first product overwrites the output, which saves clearing it.
  template <class Weights>
  FA_DEVICE void issue_pv(const Weights& weights, bool first) {
    const SharedTile<Element, Config::B_c, kCols> values{acquire(values_).address};
    begin_products(out_.values);
    if constexpr (kCols > kHalfWidth) {
      multiply_in_halves(out_, weights, values, !first);
    } else {
      multiply(out_, weights, values, !first);
    }
    ptx::wgmma_commit();
  }

  // kLater counts the groups of products that were issued since.
  template <int kLater>
  FA_DEVICE void await_pv() {
    await_products<kLater>(out_.values);
    values_.release();
  }

  FA_DEVICE void write_rows(const Work& work, PerRow<float> inverse_sum) {
    trace_.mark(Phase::store);
    constexpr int kPieceCols = kCols > kHalfWidth ? 128 : kCols;  // all at once would spill
    FA_UNROLL for (int piece = 0; piece < kCols / kPieceCols; piece++) {
      auto& out = reinterpret_cast<Accumulator<kPieceCols>*>(&out_)[piece];
      const int first_col = Shared::first_col(kRole) + piece * kPieceCols;
      if constexpr (Config::tma_store) {
        Shared::staging(consumer_warp())
            .store(params_.o, query_run<Config>(work, first_row()),
                   round_output<Element>(out, inverse_sum), first_col);
      } else {
        rows_of(work).template store_output<kIsLatent<Config>>(out, inverse_sum, first_col);
      }
    }
    if constexpr (Config::q_in_registers) out_.clear();  // or it would keep its registers meanwhile
  }

  // With Q in registers, none are left for hoisted addresses. A shuffle prevents the hoisting.
  FA_DEVICE int first_row() const {
    return (Config::q_in_registers ? ptx::uniform(warp_) : warp_) * kFragmentRows;
  }
  FA_DEVICE int consumer_warp() const { return kRole * kWarpgroupWarps + warp_; }
  FA_DEVICE Rows rows_of(const Work& work) const { return {params_.problem, work, first_row()}; }

  const Params& params_;
  const int warp_;
  Trace<Traits::trace> trace_;
  typename Shared::Queue queue_ = Shared::queue();
  typename Shared::Mailbox mailbox_ = Shared::mailbox();
  decltype(Shared::template value_parts<kRole>()) values_ = Shared::template value_parts<kRole>();
  Accumulator<kCols> out_;
};

// It gets a message for each block, and then one whose factor normalises the rows.
template <class Config, class Traits>
class Follower : OutputPart<Config, Traits, kFollower> {
  using Base = OutputPart<Config, Traits, kFollower>;
  using Base::mailbox_, Base::out_, Base::trace_;

 public:
  FA_DEVICE Follower(const Params& params, int warp) : Base(params, warp) {}

  FA_DEVICE void run() {
    this->for_each_item([&](Range steps) {
      if constexpr (Config::q_in_registers) this->values_.leave();  // that slot holds Q
      FA_NO_UNROLL for (int step = steps.begin; step < steps.end; step++) {
        const PerRow<float> factor = receive_factor();
        ptx::async_proxy_fence();  // here, because the leader has no time for it
        if (ptx::any_lane(factor[0] != 1 || factor[1] != 1)) [[unlikely]] {
          out_.scale_rows(factor);
        }
        this->issue_pv(mailbox_.slot().weights_for_wgmma(), step == steps.begin);
        this->template await_pv<0>();
        mailbox_.release();
      }
      const PerRow<float> inverse_sum = receive_factor();
      ptx::sync_warp();
      mailbox_.release();
      this->write_rows(this->queue_.front().work, inverse_sum);
    });
  }

 private:
  FA_DEVICE PerRow<float> receive_factor() {
    trace_.mark(Phase::wait_for_turn);
    return mailbox_.acquire().factor(this->warp_);
  }
};

template <class Config, class Traits>
class Leader : OutputPart<Config, Traits, kLeader> {
  static_assert(!Config::overlap_items && !Config::double_q,
                "a wide head has no overlap_items or double_q");
  static_assert(!(Traits::pack_gqa || Traits::split_kv) || !Config::tma_store,
                "pack_gqa and split_kv need tma_store off");

  using Base = OutputPart<Config, Traits, kLeader>;
  using Base::mailbox_, Base::params_, Base::queue_, Base::trace_, Base::warp_;
  using typename Base::Element, typename Base::Shared;
  using Softmax = OnlineSoftmax<Element, Config::B_c, Config::softmax>;
  template <Role kRole>
  using KeyParts = decltype(Shared::template key_parts<kRole>());

 public:
  FA_DEVICE Leader(const Params& params, int warp)
      : Base(params, warp), softmax_(ScoreModifier<Traits>::scale_log2(params.problem)) {
    scores_.clear();
  }

  FA_DEVICE void run() {
    this->for_each_item([&](Range steps) {
      start_item();
      attend<true>(walk_.at(steps.end - 1), steps);
      walk_.for_each(steps.without_last(), [&](Visit visit) { attend<false>(visit, steps); });
      finish_item(steps);
    });
  }

 private:
  FA_DEVICE void start_item() {
    const Work work = queue_.front().work;
    const auto rows = this->rows_of(work);
    walk_ = work.walk<Traits, Config::B_c>(params_.problem, this->first_row(), kFragmentRows);
    mask_ = rows.mask();
    modifiers_ = rows.modifiers();
    if constexpr (Config::q_in_registers) {
      Shared::with_rank(other_keys_.acquire()).load(q_, this->first_row());
      ptx::sync_warp();
      other_keys_.release();
    }
    q_ring_.acquire();
    if constexpr (Shared::kGathersQ) ptx::async_proxy_fence();
  }

  // The block before's P V, then this block's scores and weights.
  template <bool kFirst>
  FA_DEVICE void attend(Visit visit, Range steps) {
    if constexpr (!kFirst) issue_pv(visit.step == steps.end - 2);
    issue_qk<kLeader>(own_keys_, [&] {
      if constexpr (!kFirst) await_pv<1>();
    });
    issue_qk<kFollower>(other_keys_, [&] {
      if constexpr (!kFirst && Config::ping_pong) write_message();
      if constexpr (!kIsLatent<Config>) await_products<1>();
      finish_with(own_keys_);
    });
    if constexpr (!kFirst && Config::ping_pong) mailbox_.publish();
    const auto inputs = modifiers_.template prepare<Config::B_c>(params_.problem, visit);
    await_products<0>(scores_.values);
    finish_with(other_keys_);
    if (visit.step == steps.begin) q_ring_.release();

    trace_.mark(Phase::softmax);
    modifiers_.apply(params_.problem, scores_, visit, inputs);
    const bool masked =
        kFirst ? Traits::block_list || visit.masked : kHasMask<Traits> && visit.masked;
    if (masked) [[unlikely]] {
      mask_.apply(scores_, visit.block * Config::B_c);
    }
    factor_ = {1, 1};
    if constexpr (kFirst) {
      softmax_.start(scores_, weights_);
    } else {
      softmax_.update(scores_, weights_, masked,
                      [&](PerRow<float> factor) { this->out_.scale_rows(factor_ = factor); });
    }
    inputs.drop(weights_);
    if constexpr (!Config::ping_pong) send_message();
  }

  FA_DEVICE void finish_item(Range steps) {
    if constexpr (Config::ping_pong) send_message();
    issue_pv(steps.size() == 1);
    const Work work = queue_.front().work;
    const auto rows = this->rows_of(work);
    const RowSummary summary = rows.adjusted(softmax_.finish());
    if constexpr (!Config::tma_store) rows.store_lse(summary);
    await_pv<0>();
    mailbox_.acquire_empty().write(warp_, summary.inverse_sum);
    mailbox_.publish();
    this->write_rows(work, summary.inverse_sum);
    if constexpr (Config::tma_store) rows.store_lse(summary);  // or its fence would wait for this
  }

  FA_DEVICE void issue_pv(bool first) {
    ptx::pin(weights_.slices);
    Base::issue_pv(weights_, first);
  }

  template <int kLater>
  FA_DEVICE void await_pv() {
    Base::template await_pv<kLater>();
    ptx::pin(weights_.slices);
  }

  // Adds one part's share to the scores. The first panel is a group of its own, and `meanwhile` is
  // called after it: that can wait for what came before and free its slot while the panel runs.
  template <Role kRole, class Meanwhile>
  FA_DEVICE void issue_qk(const KeyParts<kRole>& cursor, Meanwhile meanwhile) {
    constexpr int kFirstSlice = (Shared::first_col(kRole) - Shared::kRegisterQCols) / kSliceCols;
    constexpr int kPanelSlices = kPanelWidth<Element> / kSliceCols;
    const auto keys = this->acquire(cursor);
    auto queries = q_ring_.slot();
    ptx::pin(queries.address);  // or its descriptors are hoisted, and crowd out all else
    ptx::wgmma_fence();
    FA_UNROLL for (int slice = 0; slice < keys.kCols / kSliceCols; slice++) {
      const u64 right = column_slice(keys, slice);
      const bool adds = kRole != kLeader || slice > 0;
      if constexpr (Config::q_in_registers && kRole == kFollower) {
        ptx::wgmma<Element, false>(scores_.values, q_.slices[slice], right, adds);
      } else {
        const u64 left = column_slice(queries, kFirstSlice + slice);
        ptx::wgmma<Element, false, false>(scores_.values, left, right, adds);
      }
      if (slice == kPanelSlices - 1) {
        ptx::wgmma_commit();
        meanwhile();
        ptx::wgmma_fence();
      }
    }
    ptx::wgmma_commit();
  }

  // A latent cache's keys stay, as the values.
  template <class Cursor>
  static FA_DEVICE void finish_with(Cursor& keys) {
    kIsLatent<Config> ? keys.leave() : keys.release();
  }

  FA_DEVICE void write_message() const {
    const auto message = mailbox_.acquire_empty();
    message.write(warp_, weights_);
    message.write(warp_, factor_);
  }

  FA_DEVICE void send_message() {
    write_message();
    mailbox_.publish();
  }

  typename Shared::QRing q_ring_ = Shared::q_ring(0, Shared::wgmma_tiles());
  KeyParts<kLeader> own_keys_ = Shared::template key_parts<kLeader>();
  KeyParts<kFollower> other_keys_ = Shared::template key_parts<kFollower>();

  KeyWalk<Traits, Config::B_c> walk_;  // of this warp's rows
  KeyMask<Traits> mask_;
  RowModifiers<Traits> modifiers_;
  Softmax softmax_;
  PerRow<float> factor_;                       // by which the last softmax rescaled the output
  Operand<Element, Shared::kFollowerCols> q_;  // with q_in_registers
  typename Softmax::Scores scores_;
  typename Softmax::Weights weights_;
};

}  // namespace fa::forward::hopper
