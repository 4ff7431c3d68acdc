// The warpgroup that feeds the consumers. One warp takes tickets and streams Q and dO, running
// ahead into the next key block. Another loads that block's K and V the moment they are let go.
#pragma once

#include "backward/hopper/pipeline.cuh"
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
  }

 private:
  FA_DEVICE void schedule_and_load_steps() {
    const Schedule<Config, Traits> schedule{params_.common};
    auto ring = Shared::step_ring();
    while (true) {
      const int ticket = ptx::uniform(ptx::lane_index() == 0 ? schedule.take_ticket() : 0);
      if (ticket >= params_.common.tickets) break;
      const KeyBlock block = schedule.block_of(ticket);
      if (!block) continue;
      queue_.push(block);
      Step step = schedule.first_step(block);
      FA_NO_UNROLL for (int left = block.steps; left > 0; left--) {
        load_step(ring, block.sequence, step, schedule.stats_of(block, step));
        step = schedule.step_after(block, step);
      }
    }
    queue_.push(KeyBlock{});
  }

  FA_DEVICE void load_step(typename Shared::StepRing& ring, const Sequence& sequence,
                           const Step& step, const RowStats* stats) const {
    const RowRun rows{sequence.batch, step.head, sequence.q_start + step.first_query, step.rows};
    const auto q = Shared::q(ring.stage());
    const auto d_o = Shared::d_o(ring.stage());
    if (Config::prefetch && ptx::elect_one()) {
      params_.q.template prefetch<decltype(q)>(rows);
      params_.d_o.template prefetch<decltype(d_o)>(rows);
    }
    const auto notes = ring.acquire_empty();
    if (ptx::elect_one()) {
      const u32 full = ring.full_barrier();
      ptx::store_shared(notes.address, step);
      ptx::mbarrier_arrive_expecting(full, q.kBytes + d_o.kBytes + notes.stats().kBytes);
      params_.q.template load<Config::B_r>(q, 0, rows, full);
      params_.d_o.template load<Config::B_r>(d_o, 0, rows, full);
      ptx::bulk_load(notes.stats().address, stats, notes.stats().kBytes, full);
    }
    ring.advance();
  }

  FA_DEVICE void load_keys_and_values() {
    auto k_ring = Shared::k_ring();
    auto v_ring = Shared::v_ring();
    while (const KeyBlock block = queue_.wait_for_front()) {
      if (block.steps > 0) {
        // There is no room for them yet, but from L2 they arrive while dK and dV are stored.
        if (ptx::elect_one()) {
          params_.k.template prefetch<typename Shared::KTile>(key_run(block));
          params_.v.template prefetch<typename Shared::VTile>(key_run(block));
        }
        load_tile(params_.v, v_ring, key_run(block));
        load_tile(params_.k, k_ring, key_run(block));
      }
      queue_.pop();
    }
  }

  template <class Tile>
  static FA_DEVICE void load_tile(const RowMap& map, Ring<Tile, 1>& ring, RowRun rows) {
    const Tile tile = ring.acquire_empty();
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(ring.full_barrier(), Tile::kBytes);
      map.load<Tile::kRows>(tile, 0, rows, ring.full_barrier());
    }
    ring.advance();
  }

  const MappedParams& params_;
  typename Shared::Queue queue_ = Shared::queue();
};

}  // namespace fa::backward::hopper
