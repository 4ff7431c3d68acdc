// The forward kernel's tile shapes, and the shared memory through which its warps talk.
#pragma once

#include "arch/sm90/cluster.cuh"
#include "arch/sm90/fp8_sums.cuh"
#include "arch/sm90/output_staging.cuh"
#include "kernels/forward/hopper/item_queue.cuh"

namespace fa::forward::hopper {

// wide_pipeline.cuh takes its place for heads above 256.
template <class Config, class Traits>
struct Pipeline {
  static_assert(Config::B_r % 64 == 0 && Config::B_r <= 256, "B_r must be 64, 128, 192 or 256");
  static_assert(Config::B_c >= 32 && Config::B_c <= 256, "B_c must be from 32 to 256");
  static_assert(Config::stages >= 1 && Config::stages <= 8, "stages must be from 1 to 8");

  using Element = typename Config::Element;
  static constexpr int kConsumers = Config::B_r / kWarpgroupRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kValueCols = kValueWidth<Config, Traits>;
  static constexpr int kRegisterQCols = Config::q_in_registers ? kHeadWidth<Config, Traits> : 0;

  // Each consumer has a Q slot of its own, so neither waits for the other to finish an item.
  using QRing = Ring<SharedTile<Element, kWarpgroupRows, kHeadWidth<Config, Traits>>,
                     Config::double_q ? 2 : 1>;

  // The producer fills the inboxes, and the consumers read the rings. They are one and the same
  // unless FP8 tiles need a relay: see relay.cuh.
  static constexpr bool kFp8 = kIsFp8<Element>;
  static constexpr bool kTransposesValues = kFp8 && !Traits::transposed_v;
  static constexpr bool kRelaysKeys = Traits::fp8_cache;
  static constexpr bool kRelaysValues = kRelaysKeys || kTransposesValues;
  static constexpr int kRelayWarps = 2;  // for each ring that has a relay
  static constexpr int kRingStages = Traits::fp8_cache ? 2 : Config::stages;
  template <class T, int kCols>
  using Block = SharedTile<T, Config::B_c, kCols>;
  using KInbox =
      Ring<Block<KeyElement<Config, Traits>, kHeadWidth<Config, Traits>>, Config::stages>;
  using VInbox = Ring<Block<KeyElement<Config, Traits>, kValueCols>, Config::stages>;
  using KRing = Ring<Block<Element, kHeadWidth<Config, Traits>>, kRingStages>;
  using VRing =
      Ring<Either<kFp8, TransposedValues<Config::B_c, kValueCols>, Block<Element, kValueCols>>,
           kRingStages>;
  using Queue = ItemQueue<Config, Traits>;

  // The parts in which a block of K or V is loaded, each into a slot of its own.
  static constexpr Range kKeyParts{0, 1}, kValueParts{0, 1};
  static FA_DEVICE constexpr int first_col(int) { return 0; }

  // Packed heads and small pages are no boxes for TMA.
  static constexpr bool kGathersQ = Traits::pack_gqa;
  static constexpr bool kGathersKeys = Traits::page_rows == 1;

 private:
  static constexpr int kControlBytes = 1024;
  static constexpr int kKOffset = kConsumers * QRing::kBytes;
  static constexpr int kVOffset = kKOffset + KRing::kBytes;
  static constexpr int kKInboxOffset = kVOffset + ceil_div(VRing::kBytes, 1024) * 1024;
  static constexpr int kVInboxOffset = kKInboxOffset + kRelaysKeys * KInbox::kBytes;
  static constexpr int kQueueOffset = kVInboxOffset + kRelaysValues * VInbox::kBytes;
  static constexpr int kClusterOffset = kQueueOffset + Queue::kBytes;
  static constexpr int kKBarriers = kClusterOffset + Cluster<Config::stages>::kBytes;
  static constexpr int kVBarriers = kKBarriers + KRing::kBarrierBytes;
  static constexpr int kQBarriers = kVBarriers + VRing::kBarrierBytes;
  static constexpr int kStagingOffset = kQueueOffset + kControlBytes;
  static constexpr int kKInboxBarriers = kQBarriers + kConsumers * QRing::kBarrierBytes;
  static constexpr int kVInboxBarriers = kKInboxBarriers + kRelaysKeys * KInbox::kBarrierBytes;
  static_assert(kVInboxBarriers + kRelaysValues * VInbox::kBarrierBytes <= kStagingOffset);

  // As much of a row of O as there is room for: all, half, or one panel.
  using Output = OutputElement<Element>;
  static constexpr int kRoomCols =
      (kMaxSharedBytes - kStagingOffset) / (Config::B_r * sizeof(Output));
  static constexpr int kAllCols = ceil_div(kValueCols, kPanelWidth<Output>) * kPanelWidth<Output>;
  static constexpr int kHalfCols = kAllCols == 256 ? 128 : kPanelWidth<Output>;
  static constexpr int kStagingCols = kAllCols <= kRoomCols    ? kAllCols
                                      : kHalfCols <= kRoomCols ? kHalfCols
                                                               : kPanelWidth<Output>;

 public:
  using Staging = OutputStaging<Output, kStagingCols>;

  // FP8's sums lie where O is staged after them. If that is too much, they borrow Q's slot as well.
  static constexpr bool kSumsBorrowQ = kFp8 && 2 * (kValueCols + 2) > kRoomCols;
  static_assert(!kSumsBorrowQ ||
                    (Config::q_in_registers && !Config::overlap_items && !Config::double_q),
                "to lend its slot, Q must be in registers, without overlap_items and double_q");
  static constexpr int kQPanels = SharedTile<Element, 8, kHeadWidth<Config, Traits>>::kPanels;
  using Sums = Fp8Sums<kValueCols, kSumsBorrowQ ? kQPanels : 0, !Traits::no_lse>;
  static constexpr int kWarpBytes = kFp8 ? Sums::kBytes : Config::tma_store ? Staging::kBytes : 0;

  static constexpr int kTotalsOffset = kStagingOffset + kConsumerWarps * kWarpBytes;
  static constexpr int kBytes = kTotalsOffset + kFp8 * kConsumerWarps * Sums::kTotalsBytes;
  static_assert(kBytes <= kMaxSharedBytes, "the tiles must fit in shared memory");

  static FA_DEVICE QRing q_ring(int consumer, u32 tiles = at(0)) {
    return {tiles + consumer * QRing::kBytes, at(kQBarriers + consumer * QRing::kBarrierBytes)};
  }
  static FA_DEVICE KRing k_ring(u32 tiles = at(0)) { return {tiles + kKOffset, at(kKBarriers)}; }
  static FA_DEVICE VRing v_ring(u32 tiles = at(0)) { return {tiles + kVOffset, at(kVBarriers)}; }
  static FA_DEVICE KInbox k_inbox() {
    return {at(kRelaysKeys ? kKInboxOffset : kKOffset),
            at(kRelaysKeys ? kKInboxBarriers : kKBarriers)};
  }
  static FA_DEVICE VInbox v_inbox() {
    return {at(kRelaysValues ? kVInboxOffset : kVOffset),
            at(kRelaysValues ? kVInboxBarriers : kVBarriers)};
  }
  static FA_DEVICE Cluster<Config::stages> cluster() { return {at(kClusterOffset)}; }
  static FA_DEVICE Queue queue() { return Queue{WorkQueue<ItemOf<Traits>>{at(kQueueOffset)}}; }
  static FA_DEVICE Staging staging(int warp) {
    return Staging{at(kStagingOffset + warp * kWarpBytes)};
  }
  static FA_DEVICE Sums sums(int warp) {
    const int own_rows = warp % kWarpgroupWarps * kFragmentRows * kPanelRowBytes;
    return {at(kStagingOffset + warp * kWarpBytes),
            at(warp / kWarpgroupWarps * QRing::kBytes + own_rows),
            at(kTotalsOffset + warp * Sums::kTotalsBytes)};
  }

  // Where the tiles start for wgmma. A rank would spill into the next field of its descriptors.
  static FA_DEVICE u32 wgmma_tiles() { return Config::multicast ? without_rank(at(0)) : at(0); }

  // By one thread, before a CTA barrier.
  static FA_DEVICE void init() {
    constexpr int kFollowingLoaders = kTransposesValues ? 1 : 2;  // of Q and of V
    queue().init(kConsumerWarps + kFollowingLoaders + (kRelaysKeys + kRelaysValues) * kRelayWarps);
    for (int consumer = 0; consumer < kConsumers; consumer++)
      q_ring(consumer).init(kWarpgroupWarps);
    k_ring().init(kConsumerWarps, kRelaysKeys ? kRelayWarps : 1);
    v_ring().init(kConsumerWarps, kRelaysValues ? kRelayWarps : 1);
    if constexpr (kRelaysKeys) k_inbox().init(kRelayWarps);
    if constexpr (kRelaysValues) v_inbox().init(kRelayWarps);
    if constexpr (Config::multicast) cluster().init();
    ptx::mbarrier_init_fence();
  }

 private:
  static FA_DEVICE u32 at(int offset) { return ptx::shared_base() + offset; }
};

}  // namespace fa::forward::hopper
