// The Hopper backward kernel's argument, and the shared memory through which its warps talk.
#pragma once

#include "arch/sm90/matmul.cuh"
#include "arch/sm90/output_staging.cuh"
#include "arch/sm90/work_queue.cuh"
#include "kernels/backward/score_gradient.cuh"

namespace fa::backward::hopper {

using namespace sm90;

struct MappedParams {
  RowMap q, d_o;         // boxes of B_r rows
  RowMap k, v;           // boxes of B_c rows
  RowMap d_q, d_k, d_v;  // boxes of 16 rows
  Params common;
  u32* trace;
};

constexpr int kConsumers = 2;
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kPieceCols = 64;  // dQ is computed in pieces of 64 x 64

// The rows of K, V or their gradients from `offset` rows into the block to the sequence's end.
FA_DEVICE RowRun key_run(const KeyBlock& block, int offset = 0) {
  return {block.sequence.kv_batch, block.kv_head, block.sequence.k_start + block.first_key + offset,
          block.keys() - offset};
}

// The same for Q, dO or dQ, from `offset` rows into a step's tile.
FA_DEVICE RowRun query_run(const KeyBlock& block, const Step& step, int offset = 0) {
  return {block.sequence.batch, step.head, block.sequence.q_start + step.first_query + offset,
          step.rows - offset};
}

// A wide head's block of keys is two items, each for one half of the gradients' columns.
template <bool kIsHalf>
struct Item : KeyBlock {
  static constexpr int half = 0;

  static FA_DEVICE Item of(const KeyBlock& block, int) { return {block}; }
};

template <>
struct Item<true> : KeyBlock {
  int half;

  static FA_DEVICE Item of(const KeyBlock& block, int ticket) { return {block, ticket % 2}; }
};

// S and dP need all of a wide head's columns. So in each step the other half of Q and dO passes
// through their tiles first, a panel at a time, and the own half follows and stays for dK and dV.
template <class Config, class Traits>
struct Pipeline {
  using Element = typename Config::Element;
  static constexpr int kWidth = kHeadWidth<Config, Traits> / kHalves<Config>;
  static constexpr int kValueCols = kValueWidth<Config, Traits> / kHalves<Config>;
  static_assert(!kIsWide<Config> || Config::stages == 1, "a wide head needs stages 1");
  static constexpr bool kSplitsKeys = Config::B_c == 2 * kWarpgroupRows;
  static constexpr bool kFolds = kFoldsStats<Config, Traits>;
  // Only a native width leaves the registers.
  static constexpr bool kHoldsV =
      Config::v_in_registers && kIsPlain<Traits> && kWidth < Config::d_head;

  using QTile = SharedTile<Element, Config::B_r, kWidth>;
  using DoTile = SharedTile<Element, Config::B_r, kValueCols>;
  using KTile = SharedTile<Element, Config::B_c, kHeadWidth<Config, Traits>>;
  using VTile = SharedTile<Element, Config::B_c, kValueWidth<Config, Traits>>;
  using DsTile = SharedTile<Element, Config::B_c, Config::B_r>;

  using Info = StepInfo<Config::B_r, kFolds>;
  using StepRing = Ring<Info, Config::stages>;
  using KRing = Ring<KTile, Config::k_stages>;
  using VRing = Ring<VTile, 1>;
  // Only for a wide head. A slot is a panel of Q's tile, and stands for the same of dO's too.
  using PanelRing = Ring<SharedTile<Element, Config::B_r, kPieceCols>, kHalfWidth / kPieceCols>;
  using Queue = WorkQueue<Item<kIsWide<Config>>, 3>;
  using Steps =
      Schedule<Config, Traits, Config::late_clear, Config::fused_convert, Config::dq_kernel>;
  using DqSums = StripSums<Config::d_head, 4>;
  using DkvSums = StripSums<Config::d_head + kValueWidth<Config, Traits>, 4>;

  // A sum warp fills this slot to let its consumer deliver a result. For dQ it says of which step.
  struct Permit {
    static constexpr int kBytes = sizeof(Step);
    u32 address;

    FA_DEVICE Step step() const { return ptx::load_shared<Step>(address); }
  };
  using Permits = Ring<Permit, 1>;

  // A consumer's share of a tile of dQ: 64 rows, and some columns.
  static FA_DEVICE int first_dq_strip(int consumer) {
    return Config::B_r > kWarpgroupRows ? consumer * kWarpgroupWarps : 0;
  }

  static FA_DEVICE Range dq_cols(int consumer) {
    constexpr int kMiddle = QTile::kPanels / 2 * kPieceCols;
    if (Config::B_r > kWarpgroupRows) return {0, kWidth};
    return consumer == 0 ? Range{0, kMiddle} : Range{kMiddle, kWidth};
  }

 private:
  static constexpr int kVOffset = KRing::kBytes;
  static constexpr int kQOffset = kVOffset + VTile::kBytes;
  static constexpr int kDoOffset = kQOffset + Config::stages * QTile::kBytes;
  static constexpr int kDsOffset = kDoOffset + Config::stages * DoTile::kBytes;
  // Not at the end: memcheck takes folded stats, whose columns repeat, for twice their size.
  static constexpr int kInfoOffset = kDsOffset + 2 * DsTile::kBytes;
  static constexpr int kQueueOffset =
      kInfoOffset + Config::stages * StepInfo<Config::B_r, Config::folded_stats>::kBytes;
  static constexpr int kPermitOffset = kQueueOffset + Queue::kBytes;
  static constexpr int kStepBarriers = kPermitOffset + kConsumers * Permits::kBytes;
  static constexpr int kKBarriers = kStepBarriers + StepRing::kBarrierBytes;
  static constexpr int kVBarriers = kKBarriers + KRing::kBarrierBytes;
  static constexpr int kPermitBarriers = kVBarriers + VRing::kBarrierBytes;
  static constexpr int kDsBarrier = kPermitBarriers + kConsumers * Permits::kBarrierBytes;
  static constexpr int kPanelBarriers = kDsBarrier + ptx::kMbarrierBytes;
  static constexpr int kControlEnd = kQueueOffset + (kIsWide<Config> ? 576 : 448);
  static_assert(kPanelBarriers + (kIsWide<Config> ? PanelRing::kBarrierBytes : 0) <= kControlEnd);
  static constexpr int kStagingOffset = ceil_div(kControlEnd, 1024) * 1024;

 public:
  // Each consumer warp sends its results to global memory through a staging buffer.
  static constexpr int kStagingBytes = Config::d_head >= 256 ? 2048 : 4096;
  static constexpr int kDeliveryCols =
      Config::bulk_dq ? kStagingBytes / (kFragmentRows * sizeof(float)) : Config::d_head;
  static_assert(!Config::fused_convert || kDeliveryCols >= kPieceCols,
                "fused_convert with d_head 256 or 512 needs bulk_dq off");

  static constexpr int kBytes = kStagingOffset + kConsumerWarps * kStagingBytes;
  static_assert(kBytes <= kMaxSharedBytes, "the tiles must fit in shared memory");

  static FA_DEVICE KRing k_ring() { return {at(0), at(kKBarriers)}; }
  static FA_DEVICE VRing v_ring() { return {at(kVOffset), at(kVBarriers)}; }
  static FA_DEVICE StepRing step_ring() { return {at(kInfoOffset), at(kStepBarriers)}; }
  static FA_DEVICE QTile q(int stage) { return {at(kQOffset + stage * QTile::kBytes)}; }
  static FA_DEVICE DoTile d_o(int stage) { return {at(kDoOffset + stage * DoTile::kBytes)}; }
  // A step goes round it twice, so each can start with a new cursor.
  static FA_DEVICE PanelRing panel_ring() { return {at(kQOffset), at(kPanelBarriers)}; }
  static FA_DEVICE DsTile ds(int which) { return {at(kDsOffset + which * DsTile::kBytes)}; }
  static FA_DEVICE u32 ds_barrier() { return at(kDsBarrier); }
  static FA_DEVICE u32 staging(int warp) { return at(kStagingOffset + warp * kStagingBytes); }
  static FA_DEVICE Permits permits(int consumer) {
    return {at(kPermitOffset + consumer * Permits::kBytes),
            at(kPermitBarriers + consumer * Permits::kBarrierBytes)};
  }
  static FA_DEVICE Queue queue() { return Queue{at(kQueueOffset)}; }

  // By one thread, before a CTA barrier.
  static FA_DEVICE void init() {
    queue().init(kConsumerWarps + kWarpgroupWarps);
    step_ring().init(kConsumerWarps + (Config::dq_kernel ? 0 : kConsumers));
    for (int consumer = 0; consumer < kConsumers; consumer++)
      permits(consumer).init(kWarpgroupWarps);
    k_ring().init(Config::dq_kernel ? kWarpgroupWarps : kConsumerWarps);
    v_ring().init(kSplitsKeys ? kConsumerWarps : kWarpgroupWarps);
    ptx::mbarrier_init(ds_barrier(), kConsumerWarps);
    if constexpr (kIsWide<Config>) panel_ring().init(kConsumerWarps);
    ptx::mbarrier_init_fence();
  }

 private:
  static FA_DEVICE u32 at(int offset) { return ptx::shared_base() + offset; }
};

}  // namespace fa::backward::hopper
