// A warpgroup that computes 64 rows of attention.
//
// Its products run one block apart: each turn multiplies the next block's Q K^T and this block's
// P V, and between turns it exponentiates. Blocks go from last to first, so the one that the
// sequence's end or the diagonal cuts comes first, where the softmax has to be careful anyway.
// Every consumer takes one turn for each block of the tile, but multiplies only those it can see.
#pragma once

#include "arch/sm90/ping_pong.cuh"
#include "arch/sm90/trace.cuh"
#include "kernels/forward/hopper/params.cuh"
#include "kernels/forward/hopper/pipeline.cuh"
#include "kernels/forward/query_rows.cuh"

namespace fa::forward::hopper {

template <class Config, class Traits>
class Consumer {
  static_assert(!Config::overlap_items || Config::persistent, "overlap_items needs persistent");
  static_assert(!(Traits::pack_gqa || Traits::split_kv) || !Config::tma_store,
                "pack_gqa and split_kv need tma_store off");

  using Element = typename Config::Element;
  using Shared = Pipeline<Config, Traits>;
  using Output = OutputElement<Element>;
  using Rows = QueryRows<Output, Traits>;
  using Softmax = Either<Shared::kFp8, Fp8Softmax<Config::B_c, Config::softmax, !Traits::no_lse>,
                         OnlineSoftmax<Element, Config::B_c, Config::softmax>>;
  using Inputs = FragmentInputs<Traits, Config::B_c, false>;
  using Program = ProgramOf<Traits>;

  // A program needs only the scores, so it can run during P V, unless a bias crowds the registers.
  static constexpr bool kModifiesEarly =
      Traits::program && Program::kInlined && Program::kScoreEntryBytes == 0;

 public:
  // `warp` counts from the first warp of the first consumer.
  FA_DEVICE Consumer(const Params& params, int warp)
      : params_(params),
        warp_(warp),
        trace_(params.trace, warp),
        turn_(warp / kWarpgroupWarps),
        q_ring_(Shared::q_ring(consumer(), q_tiles())),
        softmax_(ScoreModifier<Traits>::scale_log2(params.problem)) {}

  FA_DEVICE void run() {
    // The products overwrite both, but CUDA 12 serialises every wgmma if they start undefined.
    scores_.clear();
    out_.clear();
    trace_.mark(Phase::wait_for_data);
    while (const Work work = queue_.wait_for_front().work) {
      const Range own = queue_.own_steps(consumer());
      skip_steps(work.steps.end - own.end);
      if (own.size() == 0) {
        queue_.pop();
        continue;
      }
      start_item();
      while (true) {
        walk_blocks();
        if (!can_cross()) break;
        cross_to_next_item();
      }
      finish_item();
    }
    if constexpr (Config::tma_store) Shared::staging(warp_).wait_until_free();
    trace_.mark(Phase::done);
  }

 private:
  // ldmatrix reads Q if it is to stay in registers, and otherwise wgmma does.
  static FA_DEVICE u32 q_tiles() {
    return Config::q_in_registers ? ptx::shared_base() : Shared::wgmma_tiles();
  }

  FA_DEVICE int consumer() const { return warp_ / kWarpgroupWarps; }
  // FP8 has no registers for addresses that are worked out once and kept. A shuffle prevents that.
  FA_DEVICE int fresh_warp() const { return Shared::kFp8 ? ptx::uniform(warp_) : warp_; }
  FA_DEVICE Work current_work() const { return queue_.front().work; }
  FA_DEVICE Work next_work() const { return queue_.rest().wait_for_front().work; }

  FA_DEVICE int steps_to_skip_at_end() const {
    return kBoundedLeft<Traits> ? steps_.begin - current_work().steps.begin : 0;
  }

  // Whether the very next block is another item's, and this warpgroup's to multiply.
  FA_DEVICE bool can_cross() const {
    if (!Config::overlap_items || steps_to_skip_at_end() > 0) return false;
    const Work next = next_work();
    return next && queue_.rest().own_steps(consumer()).end == next.steps.end;
  }

  FA_DEVICE void skip_steps(int count) {
    FA_NO_UNROLL for (; count > 0; count--) {
      k_ring_.skip();
      turn_.sit_out();
      v_ring_.skip();
    }
  }

  FA_DEVICE void start_item() {
    take_q();
    wait_for_turn();
    trace_.mark(Phase::wait_for_data);
    issue_qk(k_ring_.acquire());
    turn_.pass();
    softmax_of_first_block();
  }

  FA_DEVICE void walk_blocks() {
    walk_.for_each(steps_.without_last(), [&](Visit visit) {
      inputs_.draw(params_.problem, corner_of(visit.block));
      const auto keys = k_ring_.acquire();
      wait_for_turn();
      issue_qk(keys);
      issue_pv(v_ring_.acquire(), visit.step + 1);
      turn_.pass();
      inputs_.move_to(params_.problem, corner_of(visit.block));
      await_qk<1>(visit.step);
      if constexpr (kModifiesEarly) modify_scores(visit);
      await_pv<0>();
      softmax_of(visit);
    });
  }

  // One item's last P V and the next one's first Q K^T share a turn, so the tensor cores stay
  // busy while the finished rows leave.
  FA_DEVICE void cross_to_next_item() {
    if constexpr (Config::q_in_registers) take_q();
    wait_for_turn();
    issue_pv(v_ring_.acquire(), steps_.begin);
    if constexpr (!Config::q_in_registers) take_q();
    issue_qk(k_ring_.acquire());
    turn_.pass();
    trace_.mark(Phase::multiply);
    await_and_write_rows<1>();
    softmax_of_first_block();
  }

  // If a skipped block comes next, the last P V goes in its turn. Otherwise it needs none.
  FA_DEVICE void finish_item() {
    const int skipped = steps_to_skip_at_end();
    const bool in_turn = skipped > 0 || (Config::overlap_items && next_work());
    if (Config::ping_pong && in_turn) trace_.mark(Phase::wait_for_turn);
    if (in_turn) turn_.borrow();
    issue_pv(v_ring_.acquire(), steps_.begin);
    if (in_turn) turn_.pass();
    await_and_write_rows<0>();
    skip_steps(skipped);
  }

  FA_DEVICE void wait_for_turn() {
    if constexpr (Config::ping_pong) trace_.mark(Phase::wait_for_turn);
    turn_.wait();
  }

  FA_DEVICE void take_q() {
    if constexpr (Config::q_in_registers) {
      q_ring_.acquire().load(q_, fresh_warp() % kWarpgroupWarps * kFragmentRows);
    } else {
      q_ring_.acquire();
      if constexpr (Shared::kGathersQ) ptx::async_proxy_fence();
    }
  }

  template <class Tile>
  FA_DEVICE void issue_qk(Tile keys) {
    trace_.mark(Phase::multiply);
    if constexpr (Shared::kGathersKeys) ptx::async_proxy_fence();
    if constexpr (Config::q_in_registers) ptx::pin(q_.slices);
    ptx::wgmma_fence();
    if constexpr (Config::q_in_registers) {
      multiply_transposed<Element>(scores_, q_, keys);
    } else {
      auto queries = q_ring_.slot();
      ptx::pin(queries.address);  // or its descriptors are hoisted, and crowd out all else
      multiply_transposed<Element>(scores_, queries, keys);
    }
    ptx::wgmma_commit();
    trace_.mark(Phase::wait_for_data);
  }

  // An item's first product overwrites the output, which saves clearing it. See also rescale().
  template <class Tile>
  FA_DEVICE void issue_pv(Tile values, int step) {
    trace_.mark(Phase::multiply);
    if constexpr (Shared::kGathersKeys) ptx::async_proxy_fence();
    if (owes_rescale_) [[unlikely]] {
      out_.scale_rows(owed_factor_);
      owes_rescale_ = false;
    }
    begin_products(out_.values, weights_.slices);
    const bool accumulate = step != (Shared::kFp8 ? this_span_ : steps_.end - 1);
    if constexpr (Traits::fp8_cache && Shared::kValueCols == 256) {
      multiply_in_halves(out_, weights_, values, accumulate);
    } else {
      multiply(out_, weights_, values, accumulate);
    }
    ptx::wgmma_commit();
  }

  // kLater counts the products that were issued after the one awaited.
  template <int kLater>
  FA_DEVICE void await_qk(int step) {
    await_products<kLater>(scores_.values);
    k_ring_.release();
    if (!Config::q_in_registers && step == steps_.begin) q_ring_.release();
  }

  template <int kLater>
  FA_DEVICE void await_pv() {
    await_products<kLater>(out_.values, weights_.slices);
    v_ring_.release();
  }

  FA_DEVICE void softmax_of_first_block() {
    const Work work = current_work();
    const Rows rows = rows_of(work);
    steps_ = queue_.own_steps(consumer());
    this_span_ = steps_.end - 1, next_span_ = second_span();
    walk_ = work.walk<Traits, Config::B_c>(params_.problem, warp_ * kFragmentRows, kFragmentRows);
    mask_ = rows.mask();
    modifiers_ = rows.modifiers();
    if constexpr (Traits::descaled) {
      softmax_ = Softmax(ScoreModifier<Traits>::scale_log2(queue_.front().scale));
    }

    const Visit visit = walk_.at(steps_.end - 1);
    inputs_ = modifiers_.template prepare<Config::B_c>(params_.problem, visit);
    trace_.mark(Phase::multiply);
    await_qk<0>(visit.step);
    trace_.mark(Phase::softmax);
    const bool lends_q_slot = Shared::kSumsBorrowQ && has_second_span();
    if (Config::q_in_registers && !lends_q_slot) q_ring_.release();
    modify_scores(visit);
    const bool is_last = (visit.block + 1) * Config::B_c > work.sequence.seq_k;
    if (Traits::block_list ? kHasMask<Traits> || is_last : visit.masked)
      mask_.apply(scores_, visit.block * Config::B_c);
    softmax_.start(scores_, weights_);
    inputs_.drop(weights_);
    trace_.mark(Phase::wait_for_data);
  }

  FA_DEVICE Position corner_of(int block) const {
    return modifiers_.corner_at(block * Config::B_c);
  }

  // The next block's bias is then on its way during the softmax and the products.
  FA_DEVICE void modify_scores(Visit visit) {
    modifiers_.apply(params_.problem, scores_, visit, inputs_);
    if (visit.step > steps_.begin) {
      inputs_.request(params_.problem, corner_of(visit.next_block));
      modifiers_.request_mask(inputs_, visit.next_slot);
    }
  }

  FA_DEVICE void softmax_of(Visit visit) {
    trace_.mark(Phase::softmax);
    const bool masked = kHasMask<Traits> && visit.masked;
    if constexpr (!kModifiesEarly) modify_scores(visit);
    if (masked) [[unlikely]] {
      mask_.apply(scores_, visit.block * Config::B_c);
    }
    if (Shared::kFp8 && visit.step == next_span_) [[unlikely]] {
      start_span(visit.step);
    } else {
      softmax_.update(scores_, weights_, masked, [&](PerRow<float> factor) { rescale(factor); });
    }
    inputs_.drop(weights_);
    trace_.mark(Phase::wait_for_data);
  }

  // A rare rescale would make this warpgroup late for its turn. So it waits until that turn's
  // Q K^T is under way.
  FA_DEVICE void rescale(PerRow<float> factor) {
    // These have no registers for a debt.
    constexpr bool kIsCrowded = Traits::program || (Shared::kSumsBorrowQ && !Traits::no_lse);
    if constexpr (Config::softmax == SoftmaxMode::plain || kIsCrowded) {
      out_.scale_rows(factor);
    } else {
      owed_factor_ = factor;
      owes_rescale_ = true;
    }
  }

  // With FP8, out_ and the softmax cover only a span of keys, and the sums those before it.
  FA_DEVICE int second_span() const { return next_span<Config::B_c>(steps_.end - 1); }
  FA_DEVICE bool has_second_span() const { return second_span() >= steps_.begin; }

  FA_DEVICE void start_span(int step) {
    if constexpr (Shared::kFp8) {
      const Softmax ended = softmax_;
      softmax_.start_span(scores_, weights_);  // first, since that frees the scores' registers
      const bool is_first = step == second_span();
      if (Config::tma_store && is_first) Shared::staging(warp_).wait_until_free();
      Shared::sums(fresh_warp()).add(out_, ended, is_first, exact_weight_);
      this_span_ = step, next_span_ = next_span<Config::B_c>(step);
    }
  }

  template <int kLater>
  FA_DEVICE void await_and_write_rows() {
    if constexpr (Shared::kFp8) {
      await_pv<kLater>();
      trace_.mark(Phase::store);
      Accumulator<Shared::kValueCols> out;
      const RowSummary summary =
          Shared::sums(fresh_warp()).finish(out_, softmax_, !has_second_span(), exact_weight_, out);
      if (Shared::kSumsBorrowQ && has_second_span()) {
        ptx::async_proxy_fence();
        ptx::sync_warp();
        q_ring_.release();
      }
      write_rows(out, summary);
      out_.clear();  // or it would keep its registers meanwhile, as the next product's input
    } else {
      // The row sums take a long chain of shuffles, which the last product hides.
      RowSummary summary = softmax_.finish();
      ptx::pin(summary.inverse_sum[0]);
      ptx::pin(summary.inverse_sum[1]);
      await_pv<kLater>();
      trace_.mark(Phase::store);
      write_rows(out_, summary);
    }
  }

  FA_DEVICE void write_rows(Accumulator<Shared::kValueCols>& out, RowSummary summary) {
    const Work work = current_work();
    const Rows rows = rows_of(work);
    float v_descale = 1;
    if constexpr (Traits::descaled) v_descale = queue_.front().v_descale;
    summary = rows.adjusted(summary, v_descale);
    if constexpr (Config::tma_store) {
      Shared::staging(fresh_warp())
          .store(params_.o, query_run<Config>(work, warp_ * kFragmentRows),
                 round_output<Output>(out, summary.inverse_sum));
    } else {
      rows.store_output(out, summary.inverse_sum);
    }
    rows.store_lse(summary);  // last, or the staging buffer's fence would wait for it
    queue_.pop();
    trace_.mark(Phase::wait_for_data);
  }

  FA_DEVICE Rows rows_of(const Work& work) const {
    return {params_.problem, work, warp_ * kFragmentRows};
  }

  const Params& params_;
  const int warp_;
  Trace<Traits::trace> trace_;
  PingPong<Shared::kConsumers, Config::ping_pong> turn_;
  typename Shared::Queue queue_ = Shared::queue();
  typename Shared::QRing q_ring_;
  typename Shared::KRing k_ring_ = Shared::k_ring(Shared::wgmma_tiles());
  typename Shared::VRing v_ring_ = Shared::v_ring(Shared::wgmma_tiles());

  Range steps_;
  int this_span_, next_span_;          // the steps that start them
  PerRow<float> exact_weight_;         // of the spans before, for the log-sum-exp
  KeyWalk<Traits, Config::B_c> walk_;  // of this warp's rows
  KeyMask<Traits> mask_;
  RowModifiers<Traits> modifiers_;
  Inputs inputs_;
  Softmax softmax_;
  PerRow<float> owed_factor_;
  bool owes_rescale_ = false;

  Operand<Element, kHeadWidth<Config, Traits>> q_;
  typename Softmax::Scores scores_;
  typename Softmax::Weights weights_;
  Accumulator<Shared::kValueCols + Shared::kFp8 * kSumCols> out_;
};

}  // namespace fa::forward::hopper
