// The forward kernel for Hopper: one warpgroup copies tiles with TMA, and one to four others
// multiply them with wgmma. Read consumer.cuh for the maths and producer.cuh for the supply.
// Heads above 256 have their own consumers, in wide_consumer.cuh.
#pragma once

#include "kernels/forward/hopper/consumer.cuh"
#include "kernels/forward/hopper/producer.cuh"
#include "kernels/forward/hopper/wide_consumer.cuh"
#include "ptx/kernel.cuh"
#include "ptx/launch_order.cuh"

namespace fa::forward::hopper {

template <class Config, class Traits>
struct Kernel {
  using Params = hopper::Params;
  using Shared = Pipeline<Config, Traits>;

  // An FP8 cache takes one more warpgroup, which widens it. That one comes last.
  static constexpr int kWideners = Traits::fp8_cache;
  static constexpr int kThreads = (1 + Shared::kConsumers + kWideners) * kWarpgroupThreads;
  static constexpr int kMinCtasPerSm = 1;
  static constexpr int kSharedBytes = Shared::kBytes;

  // A CTA starts with equal shares of an SM's registers, and the producer hands over what it can
  // spare. Two warpgroups have plenty as it is.
  static constexpr bool kTradesRegisters = Shared::kConsumers + kWideners > 1;
  static constexpr int kEqualShare = 65536 / kThreads / 8 * 8;
  static constexpr int kProducerRegisters = Shared::kConsumers <= 2 ? 40 : 32;
  static constexpr int kWidenerRegisters = 56;
  static constexpr int kSpareRegisters =
      kEqualShare - kProducerRegisters + kWideners * (kEqualShare - kWidenerRegisters);
  static constexpr int kConsumerRegisters =
      kTradesRegisters ? min(kEqualShare + kSpareRegisters / Shared::kConsumers, 248) : kEqualShare;

  using Element = typename Config::Element;
  static constexpr int kSumsCols = Shared::kValueCols + kIsFp8<Element> * kSumCols + Config::B_c;
  static constexpr int kOperandCols = Config::B_c + Shared::kRegisterQCols;
  static constexpr int kFragmentRegisters = kSumsCols / 2 + kOperandCols * sizeof(Element) / 8;
  static_assert(kFragmentRegisters + (kTradesRegisters ? 24 : 16) <= kConsumerRegisters,
                "fragment registers must fit");

  static FA_DEVICE void run(const Params& params) {
    const int warp = ptx::warp_index();
    if (warp == 0 && ptx::elect_one()) Shared::init();
    if (warp == 1 && ptx::elect_one()) prefetch_maps(params);
    if constexpr (Traits::kv_cache && Traits::split_kv && !Traits::varlen) {
      params.new_rows.append<Traits, kThreads>(params.problem);
    }
    ptx::sync_cta();
    if (is_in_cluster()) ptx::sync_cluster();  // the partner's barriers are ready too
    if constexpr (Traits::block_list) ptx::wait_for_previous_kernel();  // the lists
    if constexpr (Traits::split_kv) {
      if (warp == kSpareWarp) take_head_start(params);
      ptx::wait_for_previous_kernel();  // the plan
      ptx::let_next_kernel_start();     // the merge
    }

    if (warp < kWarpgroupWarps) {
      if constexpr (kTradesRegisters) ptx::shrink_registers<kProducerRegisters>();
      produce(params, warp);
    } else if (kWideners && warp >= kWarpgroupWarps + Shared::kConsumerWarps) {
      if constexpr (kWideners) {
        ptx::shrink_registers<kWidenerRegisters>();
        Relay<Config, Traits>::widen_cache(warp % kWarpgroupWarps);
      }
    } else {
      consume(params, warp);
    }
  }

 private:
  static constexpr int kSpareWarp = 3;  // of the producer

  // The planner decides for each launch, so that lengths never change the kernel.
  static FA_DEVICE bool is_in_cluster() { return Config::multicast && ptx::cluster_size() == 2; }

  // A planned kernel has neither trait. Trading registers would make the producer wait for this.
  static FA_DEVICE void take_head_start(const Params& params) {
    constexpr bool kMayBePlanned = !Traits::kv_cache && !Traits::varlen;
    if constexpr (kMayBePlanned && !kTradesRegisters && !kIsFp8<Element> && !Shared::kGathersKeys) {
      using KTile = decltype(Shared::k_inbox().slot());
      using VTile = decltype(Shared::v_inbox().slot());
      params.head_start.prefetch<Traits, KTile, VTile>(params.problem, params.k, params.v);
    }
  }

  static FA_DEVICE void consume(const Params& params, int warp) {
    constexpr int kForLeader = Config::q_in_registers ? 8 : 0;  // from a wide head's follower
    if constexpr (!kIsWide<Config>) {
      if constexpr (kTradesRegisters) ptx::grow_registers<kConsumerRegisters>();
      Consumer<Config, Traits>(params, warp - kWarpgroupWarps).run();
    } else if (warp < 2 * kWarpgroupWarps) {
      ptx::grow_registers<kConsumerRegisters + kForLeader>();
      Leader<Config, Traits>(params, warp - kWarpgroupWarps).run();
    } else {
      ptx::grow_registers<kConsumerRegisters - kForLeader>();
      Follower<Config, Traits>(params, warp - 2 * kWarpgroupWarps).run();
    }
  }

  static FA_DEVICE void produce(const Params& params, int warp) {
    if (is_in_cluster()) {
      Producer<Config, Traits, 2>(params).run(warp);
      ptx::sync_cluster();  // neither CTA exits while the other may still reach into it
    } else {
      Producer<Config, Traits, 1>(params).run(warp);
    }
  }

  static FA_DEVICE void prefetch_maps(const Params& params) {
    if constexpr (!Shared::kGathersQ) ptx::tma_prefetch_map(params.q.map);
    if constexpr (!Shared::kGathersKeys) {
      ptx::tma_prefetch_map(params.k.map);
      ptx::tma_prefetch_map(params.v.map);
    }
    if constexpr (Config::tma_store) ptx::tma_prefetch_map(params.o.map);
  }
};

}  // namespace fa::forward::hopper
