// The forward kernel's tile shapes, and the shared memory through which its warps talk.
#pragma once

#include "hopper/cluster.cuh"
#include "hopper/item_queue.cuh"
#include "hopper/output_stage.cuh"

namespace fa::hopper {

constexpr int kMaxSharedBytes = 227 * 1024;

template <class Config, class Traits>
struct Pipeline {
  static_assert(Config::B_r % 64 == 0 && Config::B_r <= 256, "B_r must be 64, 128, 192 or 256");
  static_assert(Config::B_c >= 32 && Config::B_c <= 256, "B_c must be from 32 to 256");
  static_assert(Config::stages >= 1 && Config::stages <= 8, "stages must be from 1 to 8");

  static constexpr int kConsumers = Config::B_r / kWarpgroupRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kValueCols = kValueWidth<Config, Traits>;

  // Each consumer has a Q slot of its own, so neither waits for the other to finish an item.
  using QRing = Ring<SharedTile<kWarpgroupRows, Config::d_head>, Config::double_q ? 2 : 1>;
  using KRing = Ring<SharedTile<Config::B_c, Config::d_head>, Config::stages>;
  using VRing = Ring<SharedTile<Config::B_c, kValueCols>, Config::stages>;
  using Queue = ItemQueue<Config, Traits>;

 private:
  static constexpr int kControlBytes = 1024;
  static constexpr int kKOffset = kConsumers * QRing::kBytes;
  static constexpr int kVOffset = kKOffset + KRing::kBytes;
  static constexpr int kQueueOffset = kVOffset + VRing::kBytes;
  static constexpr int kClusterOffset = kQueueOffset + Queue::kBytes;
  static constexpr int kKBarriers = kClusterOffset + Cluster<Config::stages>::kBytes;
  static constexpr int kVBarriers = kKBarriers + KRing::kBarrierBytes;
  static constexpr int kQBarriers = kVBarriers + VRing::kBarrierBytes;
  static constexpr int kStageOffset = kQueueOffset + kControlBytes;
  static_assert(kQBarriers + kConsumers * QRing::kBarrierBytes <= kStageOffset);

  // As much of a row of O as there is room for: all, half, or one panel.
  static constexpr int kRoomCols = (kMaxSharedBytes - kStageOffset) / (Config::B_r * kElementBytes);
  static constexpr int kHalfCols = kValueCols == 256 ? 128 : kPanelCols;
  static constexpr int kStageCols = kValueCols <= kRoomCols  ? kValueCols
                                    : kHalfCols <= kRoomCols ? kHalfCols
                                                             : kPanelCols;

 public:
  using Stage = OutputStage<typename Config::Element, kStageCols>;

  static constexpr int kBytes =
      kStageOffset + (Config::tma_store ? kConsumerWarps * Stage::kBytes : 0);
  static_assert(kBytes <= kMaxSharedBytes, "the tiles must fit in shared memory");

  static FA_DEVICE QRing q_ring(int consumer, u32 tiles = at(0)) {
    return {tiles + consumer * QRing::kBytes, at(kQBarriers + consumer * QRing::kBarrierBytes)};
  }
  static FA_DEVICE KRing k_ring(u32 tiles = at(0)) { return {tiles + kKOffset, at(kKBarriers)}; }
  static FA_DEVICE VRing v_ring(u32 tiles = at(0)) { return {tiles + kVOffset, at(kVBarriers)}; }
  static FA_DEVICE Cluster<Config::stages> cluster() { return {at(kClusterOffset)}; }
  static FA_DEVICE Queue queue() { return Queue{WorkQueue<Item>{at(kQueueOffset)}}; }
  static FA_DEVICE Stage stage(int warp) { return Stage{at(kStageOffset + warp * Stage::kBytes)}; }

  // Where the tiles start for wgmma. A rank would spill into the next field of its descriptors.
  static FA_DEVICE u32 wgmma_tiles() { return Config::multicast ? without_rank(at(0)) : at(0); }

  // By one thread, before a block barrier.
  static FA_DEVICE void init() {
    constexpr int kFollowingLoaders = Traits::pack_gqa ? 1 : 2;  // of V, and of Q if there is one
    queue().init(kConsumerWarps + kFollowingLoaders);
    for (int consumer = 0; consumer < kConsumers; consumer++)
      q_ring(consumer).init(kWarpgroupWarps);
    k_ring().init(kConsumerWarps);
    v_ring().init(kConsumerWarps);
    if constexpr (Config::multicast) cluster().init();
    ptx::mbarrier_init_fence();
  }

 private:
  static FA_DEVICE u32 at(int offset) { return ptx::shared_base() + offset; }
};

}  // namespace fa::hopper
