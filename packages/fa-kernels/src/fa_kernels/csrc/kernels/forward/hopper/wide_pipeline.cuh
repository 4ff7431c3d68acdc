// The shared memory of a wide head, whose two consumers share 64 rows: the follower has the
// output's first columns, and the leader the others. wide_consumer.cuh has their roles.
//
// A ring's slot is one role's part of a tile, so that it is refilled the moment it has been
// multiplied. A block's parts follow each other through the K ring and through the V ring, the
// leader's first.
//
// A latent cache's values are the first 512 columns of its keys, and are loaded once. The K ring
// then has only the leader's parts, with the 64 further columns, and the V ring the follower's.
//
// With q_in_registers the follower takes 384 columns in place of 256. The leader then has registers
// for the same columns of Q, which reach it through a slot of the V ring before each item. The
// shared memory that they would take gives that ring, whose slots are busy longest, a third stage.
#pragma once

#include "kernels/forward/hopper/pipeline.cuh"

namespace fa::forward::hopper {

enum Role { kLeader, kFollower };

// A reader's cursor over one role's parts, which are kStride slots apart.
template <class Slots, int kStride>
class Parts {
 public:
  FA_DEVICE Parts(Slots ring, Role role) : ring_(ring) {
    if (kStride == 2 && role == kFollower) ring_.advance();
  }

  FA_DEVICE auto acquire() const { return ring_.acquire(); }

  FA_DEVICE void release() {
    ring_.release();
    if constexpr (kStride == 2) ring_.advance();
  }

  // Moves on, and leaves it to a later reader to release the slot.
  FA_DEVICE void leave() {
    FA_UNROLL for (int slot = 0; slot < kStride; slot++)
      ring_.advance();
  }

 private:
  Slots ring_;
};

// What the leader tells the follower: a block's weights, as a tile for wgmma, and for each row what
// the output so far is to be multiplied by. `warp` counts within the warpgroup.
template <class Element, int kKeys>
struct Message {
  using Weights = SharedTile<Element, kWarpgroupRows, kKeys>;
  static constexpr int kBytes = Weights::kBytes + kWarpgroupThreads * sizeof(Float2);

  u32 address;

  FA_DEVICE Weights weights() const { return {address}; }
  FA_DEVICE Weights weights_for_wgmma() const { return {without_rank(address)}; }

  FA_DEVICE void write(int warp, const Operand<Element, kKeys>& own) const {
    FA_UNROLL for (int slice = 0; slice < own.kSlices; slice++)
      ptx::store_matrices(weights().slice_address(warp * kFragmentRows, slice), own.slices[slice]);
  }

  FA_DEVICE void write(int warp, PerRow<float> factor) const {
    ptx::store_shared(factor_at(warp), Float2{factor[0], factor[1]});
  }

  FA_DEVICE PerRow<float> factor(int warp) const {
    const Float2 factor = ptx::load_shared<Float2>(factor_at(warp));
    return {factor.x, factor.y};
  }

 private:
  FA_DEVICE u32 factor_at(int warp) const {
    return address + Weights::kBytes + (warp * kWarpSize + ptx::lane_index()) * sizeof(Float2);
  }
};

template <class Config, class Traits>
  requires kIsWide<Config>
struct Pipeline<Config, Traits> {
  static_assert(Config::B_r == kWarpgroupRows, "B_r must be 64 with a wide head");
  static_assert(Config::stages % 2 == 0, "stages must be even with a wide head");
  static_assert(!Config::q_in_registers || (kIsLatent<Config> && Config::B_c == kWarpgroupRows),
                "with a wide head, q_in_registers needs a latent cache and a B_c of 64");

  using Element = typename Config::Element;
  static constexpr int kConsumers = 2;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kFollowerCols = Config::q_in_registers ? 384 : kHalfWidth;
  static constexpr int kValueCols = 2 * kHalfWidth - kFollowerCols;  // the leader's
  static constexpr int kRegisterQCols = Config::q_in_registers ? kFollowerCols : 0;
  static constexpr int kValueStages = Config::stages + Config::q_in_registers;

  static FA_DEVICE constexpr int first_col(int role) { return role == kLeader ? kFollowerCols : 0; }
  static constexpr Range kKeyParts{kLeader, kIsLatent<Config> ? kLeader + 1 : kConsumers};
  static constexpr Range kValueParts{kIsLatent<Config> ? kFollower : kLeader, kConsumers};

  using QRing = Ring<SharedTile<Element, kWarpgroupRows, Config::d_head - kRegisterQCols>, 1>;
  using KRing =
      Ring<SharedTile<Element, Config::B_c, Config::d_head - kFollowerCols>, Config::stages>;
  using VRing = Ring<SharedTile<Element, Config::B_c, kFollowerCols>, kValueStages>;
  using Mailbox = Ring<Message<Element, Config::B_c>, 1>;
  using Queue = ItemQueue<Config, Traits>;
  using Staging = OutputStaging<Element, kPanelWidth<Element>>;

  static constexpr bool kTransposesValues = false;
  static constexpr bool kGathersQ = Traits::pack_gqa;
  static constexpr bool kGathersKeys = Traits::page_rows == 1;

 private:
  static constexpr int kStride = kIsLatent<Config> ? 1 : 2;
  static constexpr int kControlBytes = 1024;
  static constexpr int kKOffset = QRing::kBytes;
  static constexpr int kVOffset = kKOffset + KRing::kBytes;
  static constexpr int kMailOffset = kVOffset + VRing::kBytes;
  static constexpr int kQueueOffset = kMailOffset + Mailbox::kBytes;
  static constexpr int kClusterOffset = kQueueOffset + Queue::kBytes;
  static constexpr int kKBarriers = kClusterOffset + Cluster<kValueStages>::kBytes;
  static constexpr int kVBarriers = kKBarriers + KRing::kBarrierBytes;
  static constexpr int kQBarriers = kVBarriers + VRing::kBarrierBytes;
  static constexpr int kMailBarriers = kQBarriers + QRing::kBarrierBytes;
  static constexpr int kStagingOffset = kQueueOffset + kControlBytes;
  static_assert(kMailBarriers + Mailbox::kBarrierBytes <= kStagingOffset);

 public:
  static constexpr int kBytes =
      kStagingOffset + (Config::tma_store ? kConsumerWarps * Staging::kBytes : 0);
  static_assert(kBytes <= kMaxSharedBytes, "the tiles must fit in shared memory");

  static FA_DEVICE QRing q_ring(int, u32 tiles = at(0)) { return {tiles, at(kQBarriers)}; }
  static FA_DEVICE KRing k_ring(u32 tiles = at(0)) { return {tiles + kKOffset, at(kKBarriers)}; }
  static FA_DEVICE VRing v_ring(u32 tiles = at(0)) { return {tiles + kVOffset, at(kVBarriers)}; }
  static FA_DEVICE KRing k_inbox() { return k_ring(); }
  static FA_DEVICE VRing v_inbox() { return v_ring(); }
  static FA_DEVICE Cluster<kValueStages> cluster() { return {at(kClusterOffset)}; }
  static FA_DEVICE Queue queue() { return Queue{WorkQueue<Item>{at(kQueueOffset)}}; }
  static FA_DEVICE Staging staging(int warp) {
    return Staging{at(kStagingOffset + warp * Staging::kBytes)};
  }
  static FA_DEVICE Mailbox mailbox() { return {at(kMailOffset), at(kMailBarriers)}; }

  // Where the tiles start for wgmma. A rank would spill into the next field of its descriptors.
  static FA_DEVICE u32 wgmma_tiles() { return Config::multicast ? without_rank(at(0)) : at(0); }

  // The same tile for every other instruction.
  template <class Tile>
  static FA_DEVICE Tile with_rank(Tile tile) {
    return {tile.address - wgmma_tiles() + at(0)};
  }

  template <Role kRole>
  static FA_DEVICE auto key_parts() {
    if constexpr (kIsLatent<Config> && kRole == kFollower) {
      return value_parts<kRole>();
    } else {
      return Parts<KRing, kStride>{k_ring(wgmma_tiles()), kRole};
    }
  }

  template <Role kRole>
  static FA_DEVICE auto value_parts() {
    if constexpr (kIsLatent<Config> && kRole == kLeader) {
      return key_parts<kRole>();
    } else {
      return Parts<VRing, kStride>{v_ring(wgmma_tiles()), kRole};
    }
  }

  // By one thread, before a CTA barrier. One warpgroup is the last to read each slot.
  static FA_DEVICE void init() {
    constexpr int kFollowingLoaders = 2;  // of Q and of V
    queue().init(kConsumerWarps + kFollowingLoaders);
    q_ring(0).init(kWarpgroupWarps);
    k_ring().init(kWarpgroupWarps);
    v_ring().init(kWarpgroupWarps);
    mailbox().init(kWarpgroupWarps, kWarpgroupWarps);
    if constexpr (Config::multicast) cluster().init();
    ptx::mbarrier_init_fence();
  }

 private:
  static FA_DEVICE u32 at(int offset) { return ptx::shared_base() + offset; }
};

}  // namespace fa::forward::hopper
