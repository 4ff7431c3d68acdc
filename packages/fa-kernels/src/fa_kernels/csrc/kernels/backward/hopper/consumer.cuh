// What a consumer warp can do. split_keys.cuh and split_roles.cuh put it in order.
#pragma once

#include "arch/sm90/trace.cuh"
#include "kernels/backward/hopper/pipeline.cuh"
#include "ptx/bulk.cuh"

namespace fa::backward::hopper {

// Issues some products as one group.
template <class Products>
FA_DEVICE void issue(Products products) {
  ptx::wgmma_fence();
  products();
  ptx::wgmma_commit();
}

template <class Config, class Traits>
class Consumer {
 protected:
  using Element = typename Config::Element;
  using Shared = Pipeline<Config, Traits>;
  using Scores = Accumulator<Config::B_r>;
  using Rounded = Operand<Element, Config::B_r>;
  static constexpr int kWidth = Shared::kWidth, kDqCols = min(kWidth, kPieceCols);
  using Picker = Operand<bf16, kSliceCols>;
  using DqPiece = Accumulator<kDqCols>;
  using Gradient = ScoreGradient<Element, Traits, Config::B_r, typename Shared::Info::Stats>;

  FA_DEVICE Consumer(const MappedParams& params, int warp)
      : trace_(params.trace, warp), params_(params), warp_(warp) {}

  FA_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
  FA_DEVICE int key_row() const { return warp_ * kFragmentRows % Config::B_c; }

  // Of a wide head: which of the gradients' columns are being computed.
  FA_DEVICE int half() const { return queue_.front().half; }
  FA_DEVICE int half_col() const { return half() * kHalfWidth; }

  // Calls process(steps) for each key block.
  template <class Process>
  FA_DEVICE void for_each_block(Process process) {
    trace_.mark(Phase::wait_for_data);
    while (ptx::uniform(bool(queue_.wait_for_front()))) {
      process(ptx::uniform(queue_.front().steps()));
      queue_.pop();
      trace_.mark(Phase::wait_for_data);
    }
    wait_for_staging();
    trace_.mark(Phase::done);
  }

  // S^T = K Q^T and dP^T = V dO^T, for this warpgroup's keys. Only folded_stats uses the picker,
  // which must outlast the product.
  FA_DEVICE void issue_s(Scores& s, Picker& shift) {
    issue_scores(s, own_rows(k_ring_.slot()), Shared::q(steps_.stage()), shift);
  }

  template <class Values>
  FA_DEVICE void issue_dp(Scores& dp, const Values& values, Picker& delta) {
    issue_scores(dp, values, Shared::d_o(steps_.stage()), delta);
  }

  template <class Tile>
  FA_DEVICE Tile own_rows(Tile tile) const {
    if constexpr (Shared::kSplitsKeys)
      tile.address += warpgroup() * kWarpgroupRows * kPanelRowBytes;
    ptx::pin(tile.address);  // or its descriptors are hoisted out of the loop, and spill
    return tile;
  }

  // d += a b: dV from P^T and dO, or dK from dS^T and Q.
  template <int kCols, class Right>
  static FA_DEVICE void issue_update(Accumulator<kCols>& d, Rounded& a, Right b) {
    ptx::pin(a.slices);
    issue([&] { multiply(d, a, b, true); });
  }

  // The 64 x 64 piece of dS K at these panels of queries and of columns.
  FA_DEVICE void issue_dq(DqPiece& dq, typename Shared::DsTile ds, int down, int across) const {
    trace_.mark(Phase::multiply);
    using Panel = SharedTile<Element, Config::B_c, kPieceCols>;
    Panel left{ds.panel(down)}, right{k_ring_.slot().half(half()).panel(across)};
    ptx::pin(right.address);
    issue([&] {
      FA_UNROLL for (int slice = 0; slice < Config::B_c / kSliceCols; slice++) {
        ptx::wgmma<Element, true, true>(dq.values, row_slice(left, slice), row_slice(right, slice),
                                        slice > 0);
      }
    });
  }

  FA_DEVICE Gradient gradient() { return {params_.common.problem, steps_.slot().stats(), inputs_}; }

  FA_DEVICE auto place() const {
    return [this] { return Place::of(queue_.front(), steps_.slot().step(), key_row(), 0); };
  }

  // Waits for S, after which kLater more groups were issued, and returns P.
  template <int kLater, bool kDrops = true>
  FA_DEVICE Rounded recompute_weights(Scores& scores) {
    const auto info = steps_.slot();
    const SlowPaths slow_paths = info.slow_paths();
    gradient().prepare(place());
    await_products<kLater>(scores.values);
    trace_.mark(Phase::softmax);
    return gradient().template recompute_weights<kDrops>(scores, slow_paths, place());
  }

  FA_DEVICE void store_rows(typename Shared::DsTile tile, const Rounded& rows) const {
    FA_UNROLL for (int slice = 0; slice < Rounded::kSlices; slice++) {
      ptx::store_matrices(tile.slice_address(key_row(), slice), rows.slices[slice]);
    }
  }

  // Waits until a piece of dQ may be delivered, and returns whether this CTA finishes its sum.
  FA_DEVICE bool await_dq_permit() {
    await_permit();
    return Config::fused_convert && ptx::any_lane(permits_.slot().step().dq.finishes);
  }

  // Delivers this warp's strip of a piece. Without bulk_dq, a step's pieces share one permit.
  template <bool kLastPiece = true>
  FA_DEVICE void deliver_dq(DqPiece& dq, int across, bool finishes) {
    const int col = across * kPieceCols, cols = kWidth % kDqCols ? kWidth - col : kDqCols;
    if (Config::bulk_dq && !finishes) {
      stage_dq(dq, cols);
    } else {
      contribute_dq(dq, half_col() + col, cols, finishes);
    }
    if (Config::bulk_dq || kLastPiece) report_delivery();
  }

  // With dq_kernel: sends this warp's strip of dS to the slab.
  FA_DEVICE void store_ds(const Rounded& d_scores) const {
    using Strip = SharedTile<Element, kFragmentRows, Config::B_r>;
    const Strip strip{Shared::staging(warp_)};
    wait_for_staging();
    FA_UNROLL for (int slice = 0; slice < Rounded::kSlices; slice++)
      ptx::store_matrices(strip.slice_address(0, slice), d_scores.slices[slice]);
    ptx::async_proxy_fence();
    ptx::sync_warp();
    if (ptx::elect_one()) {
      const i64 index = steps_.slot().step().first_strip + warp_ % kWarpgroupWarps;
      ptx::bulk_store(params_.common.slab.data + index * Strip::kBytes, strip.address,
                      Strip::kBytes);
      ptx::tma_store_commit();
    }
  }

  // Calls deliver() once dK and dV of this key block may be added to their sums or stored.
  template <class Deliver>
  FA_DEVICE void with_permit(Deliver deliver) {
    await_permit();
    if (ptx::any_lane(key_row() < queue_.front().keys())) deliver();
    report_delivery();
  }

  FA_DEVICE void deliver_dk(Accumulator<kWidth>& dk) const {
    if (sum_parts(dk, half_col())) {
      store_scaled(params_.d_k, key_run(queue_.front(), key_row()), dk, half_col());
    }
  }

  FA_DEVICE void deliver_dv(Accumulator<Shared::kValueCols>& dv) const {
    if (sum_parts(dv, Config::d_head + half_col())) {
      store(params_.d_v, key_run(queue_.front(), key_row()), dv, half_col());
    }
  }

  // All lanes must have read the step's info.
  FA_DEVICE void release_step() {
    ptx::sync_warp();
    steps_.release();
    if constexpr (kIsWide<Config>) {
      auto panels = Shared::panel_ring();
      FA_UNROLL for (int panel = 0; panel < Shared::QTile::kPanels; panel++)
        panels.release();
    }
    trace_.mark(Phase::wait_for_data);
  }

  [[no_unique_address]] Trace<Traits::trace> trace_;
  typename Shared::StepRing steps_ = Shared::step_ring();
  typename Shared::KRing k_ring_ = Shared::k_ring();
  typename Shared::VRing v_ring_ = Shared::v_ring();

 private:
  template <class Left, class Right>
  FA_DEVICE void issue_scores(Scores& d, const Left& a, Right b, Picker& picker) {
    trace_.mark(Phase::multiply);
    if constexpr (kIsWide<Config>) {
      stream_scores(d, a, b);
    } else {
      if constexpr (Shared::kFolds) ptx::pin(picker.slices);
      issue([&] {
        multiply_transposed<Element>(d, a, b);
        if constexpr (Shared::kFolds) {
          const u64 terms = steps_.slot().stats().descriptor();
          ptx::wgmma<bf16, false>(d.values, picker.slices[0], terms, true);
        }
      });
    }
  }

  // For a wide head, as the panels of b arrive. The two halves are summed apart, so that the result
  // has the same bits whichever of them comes first.
  template <class Tile, class Right>
  FA_DEVICE void stream_scores(Scores& d, Tile a, Right b) const {
    auto panels = Shared::panel_ring();
    // Unrolled, the loops' descriptors are hoisted out of the main loop, and spill.
    const auto multiply_half = [&](Scores& sum, int half, auto then) {
      sum.clear();
      ptx::pin(sum.values);
      FA_NO_UNROLL for (int panel = 0; panel < Right::kPanels; panel++) {
        using Panel = SharedTile<Element, Config::B_c, kPieceCols>;
        const Panel left{a.half(half).panel(panel)}, right{b.panel(panel)};
        panels.acquire();
        issue([&] {
          FA_UNROLL for (int slice = 0; slice < kPieceCols / kSliceCols; slice++) {
            ptx::wgmma<Element, false, false>(sum.values, column_slice(left, slice),
                                              column_slice(right, slice), true);
          }
        });
        then();
      }
    };
    Scores other;
    multiply_half(other, 1 - half(), [&] {
      await_products<0>(other.values);
      panels.release();
    });
    multiply_half(d, half(), [&] { panels.advance(); });
    await_products<0>(d.values);
    d.add(other);
  }

  FA_DEVICE void contribute_dq(DqPiece& dq, int col, int cols, bool finishes) const {
    Step step = permits_.slot().step();
    step.dq.finishes = finishes;
    const int strip = Shared::first_dq_strip(warpgroup()) + warp_ % kWarpgroupWarps;
    if (!ptx::any_lane(strip * kFragmentRows < step.rows)) return;
    typename Shared::DqSums(params_.common.dq_sums, step.first_strip + strip)
        .contribute(step.dq, dq, col, cols);
    if (finishes) {
      store_scaled(params_.d_q, query_run(queue_.front(), step, strip * kFragmentRows), dq, col);
    }
  }

  // Leaves a piece in this warp's staging buffer, for the sum warp to send.
  FA_DEVICE void stage_dq(const DqPiece& dq, int cols) {
    constexpr int kCols = min(Shared::kDeliveryCols, kDqCols);
    FA_UNROLL for (int first = 0; first < kDqCols; first += kCols) {
      if (first > 0) {
        report_delivery();
        await_permit();
      }
      Accumulator<kCols> part;
      part.for_each([&](float& value, int r, int c) { value = dq.at(r, first / 4 + c); });
      wait_for_staging();
      Shared::DqSums::for_each_vector(part, cols, [&](const auto& vector, int offset) {
        ptx::store_shared(Shared::staging(warp_) + offset * sizeof(float), vector);
      });
      ptx::async_proxy_fence();
    }
  }

  FA_DEVICE void await_permit() {
    trace_.mark(Phase::wait_for_turn);
    permits_.acquire();
    trace_.mark(Phase::store);
  }

  FA_DEVICE void report_delivery() {
    ptx::sync_warp();
    permits_.release();
  }

  // Returns whether `part` now holds the whole gradient.
  template <int kCols>
  FA_DEVICE bool sum_parts(Accumulator<kCols>& part, int col) const {
    if (!params_.common.is_cut()) return true;
    const KeyBlock block = queue_.front();
    const i64 strip = block.first_strip<Traits>(params_.common.problem) + key_row() / kFragmentRows;
    typename Shared::DkvSums(params_.common.dkv_sums, strip).contribute(block.dkv, part, col);
    return ptx::any_lane(block.dkv.finishes);
  }

  template <int kCols>
  FA_DEVICE void store_scaled(const RowMap& map, RowRun rows, Accumulator<kCols>& gradient,
                              int first_col = 0) const {
    const float scale = params_.common.problem.scale;
    gradient.scale_rows({scale, scale});
    store(map, rows, gradient, first_col);
  }

  template <int kCols>
  FA_DEVICE void store(const RowMap& map, RowRun rows, const Accumulator<kCols>& gradient,
                       int first_col = 0) const {
    constexpr int kStagingCols = Config::d_head == 128 && kCols > kPieceCols ? 128 : kPieceCols;
    const OutputStaging<Element, kStagingCols> staging{Shared::staging(ptx::uniform(warp_))};
    staging.store(map, rows, to_operand<Element>(gradient), first_col);
  }

  const MappedParams& params_;
  u32 warp_;
  typename Gradient::Inputs inputs_;
  typename Shared::Permits permits_ = Shared::permits(warpgroup());
  typename Shared::Queue queue_ = Shared::queue();
};

}  // namespace fa::backward::hopper
