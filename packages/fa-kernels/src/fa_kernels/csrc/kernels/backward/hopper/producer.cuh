// The warpgroup that feeds the consumers. One warp takes tickets and streams Q and dO, running
// ahead into the next key block. Another loads that block's K and V the moment they are let go.
// The other two are the sum warps.
#pragma once

#include "kernels/backward/hopper/key_load.cuh"
#include "kernels/backward/hopper/sum_warp.cuh"
#include "ptx/bulk.cuh"

namespace fa::backward::hopper {

template <class Config, class Traits>
class Producer {
  using Shared = Pipeline<Config, Traits>;

 public:
  FA_DEVICE explicit Producer(const MappedParams& params) : params_(params) {}

  FA_DEVICE void run(int warp) {
    if (warp == 0) schedule_and_load_steps();
    if (warp == 1) load_keys_and_values();
    if (warp >= 2) SumWarp<Config, Traits>(params_.common, warp - 2).run();
  }

 private:
  FA_DEVICE void schedule_and_load_steps() {
    auto ring = Shared::step_ring();
    while (true) {
      push_next_block(queue_);
      ptx::wait_for_previous_kernel();  // the stats; K and V need not wait
      if constexpr (Config::dq_kernel) ptx::let_next_kernel_start();
      if (!queue_.wait_for_front()) return;
      Step step = schedule().first_step(queue_.front());
      FA_NO_UNROLL for (int left = queue_.front().steps(); left > 0; left--) {
        kIsWide<Config> ? stream_step(ring, step) : load_step(ring, step);
        step = schedule().step_after(queue_.front(), step);
      }
      queue_.pop();
    }
  }

  FA_DEVICE void push_next_block(typename Shared::Queue back) const {
    const int takes = params_.common.tickets + ptx::cta_count();  // each CTA's last comes too late
    while (true) {
      const int ticket = take_ticket(params_.common.ticket_counter, takes);
      if (ticket >= params_.common.tickets) return back.push({});
      const KeyBlock block = schedule().block_of(ticket / kHalves<Config>);
      if (block) return back.push(Item<kIsWide<Config>>::of(block, ticket));
    }
  }

  FA_DEVICE typename Shared::Steps schedule() const { return {params_.common}; }

  FA_DEVICE void load_step(typename Shared::StepRing& ring, const Step& step) const {
    const RowRun rows = query_run(queue_.front(), step);
    const auto q = Shared::q(ring.stage());
    const auto d_o = Shared::d_o(ring.stage());
    const auto info = ring.acquire_empty();
    if (ptx::elect_one()) {
      const u32 full = ring.full_barrier();
      ptx::store_shared(info.step_address(), step);
      const void* stats = find_stats(info, step);
      ptx::mbarrier_arrive_expecting(full, q.kBytes + d_o.kBytes + info.stats().kBytes);
      params_.q.template load<Config::B_r>(q, 0, rows, full);
      params_.d_o.template load<Config::B_r>(d_o, 0, rows, full);
      ptx::bulk_load(info.stats().address, stats, info.stats().kBytes, full);
    }
    ring.advance();
  }

  FA_DEVICE const void* find_stats(typename Shared::Info info, const Step& step) const {
    const i64 strip = schedule().stats_index(queue_.front(), step);
    const RowStats* stats = params_.common.stats + strip;
    if constexpr (Shared::kFolds) {
      ptx::store_shared(info.stats().rest_address(), stats);
      return params_.common.stat_terms + strip * kFragmentRows;
    }
    return stats;
  }

  // A wide head's step: its info, then the panels of the other half, then those of the own half.
  FA_DEVICE void stream_step(typename Shared::StepRing& ring, const Step& step) const {
    const auto info = ring.acquire_empty();
    if (ptx::elect_one()) {
      ptx::store_shared(info.step_address(), step);
      ptx::mbarrier_arrive_expecting(ring.full_barrier(), info.stats().kBytes);
      ptx::bulk_load(info.stats().address, find_stats(info, step), info.stats().kBytes,
                     ring.full_barrier());
    }
    ring.advance();

    auto panels = Shared::panel_ring();
    RowRun rows = query_run(queue_.front(), step);
    FA_NO_UNROLL for (int col = 0; col < Config::d_head; col += kPieceCols) {
      rows.first_col = col ^ (1 - queue_.front().half) * kHalfWidth;
      const auto q = panels.acquire_empty();
      const decltype(q) d_o{Shared::d_o(0).panel(panels.stage())};
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expecting(panels.full_barrier(), 2 * q.kBytes);
        params_.q.template load<Config::B_r>(q, 0, rows, panels.full_barrier());
        params_.d_o.template load<Config::B_r>(d_o, 0, rows, panels.full_barrier());
      }
      panels.advance();
    }
  }

  FA_DEVICE void load_keys_and_values() {
    const Problem& problem = params_.common.problem;
    auto k_ring = Shared::k_ring();
    auto v_ring = Shared::v_ring();
    while (const KeyBlock block = queue_.wait_for_front()) {
      if (block.steps() > 0) {
        // What has no room yet comes as far as L2, and from there while dK and dV are stored.
        if (ptx::elect_one()) {
          if (Config::k_stages == 1)
            params_.k.template prefetch<typename Shared::KTile>(key_run(block));
          params_.v.template prefetch<typename Shared::VTile>(key_run(block));
        }
        if (Config::k_stages > 1) load_block(params_.k, problem.k, problem.d_head, k_ring);
        load_block(params_.v, problem.v, problem.d_value, v_ring);
        if (Config::k_stages == 1) load_block(params_.k, problem.k, problem.d_head, k_ring);
      }
      queue_.pop();
    }
  }

  template <class Ring>
  FA_DEVICE void load_block(const RowMap& map, const TensorRef& tensor, int cols,
                            Ring& ring) const {
    const KeyBlock block = queue_.front();
    const Visibility<Traits> visibility{params_.common.problem, block.sequence};
    load_key_block(map, tensor, cols, ring, visibility, block.kv_head, block.first_key);
  }

  const MappedParams& params_;
  typename Shared::Queue queue_ = Shared::queue();
};

}  // namespace fa::backward::hopper
