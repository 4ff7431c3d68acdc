// Two CTAs that walk the same keys share their loads: CTA 0 reads K for both, and CTA 1 V.
// That halves the traffic out of L2, and at the power limit the energy saved becomes speed.
//
// The schedule of a launch in clusters gives tickets 2n and 2n + 1 the same blocks of keys, so the
// producers of both CTAs make the same calls in the same order.
#pragma once

#include "arch/sm90/ring.cuh"
#include "arch/sm90/row_map.cuh"
#include "ptx/bulk.cuh"
#include "ptx/cluster.cuh"

namespace fa::sm90 {

FA_DEVICE u32 without_rank(u32 shared_address) { return shared_address % (1 << 24); }

// It serves rings of up to kStages slots.
template <int kStages>
class Cluster {
  // A word for the ticket, then barriers: the ticket's "full", and "room" for it and each stage.
  static constexpr int kTicketBytes = 16;
  static constexpr int kBarriers = 2 + kStages;

 public:
  static constexpr int kKeySender = 0, kValueSender = 1;
  static constexpr int kBytes = kTicketBytes + kBarriers * ptx::kMbarrierBytes;

  FA_DEVICE Cluster(u32 address) : address_(address) {}

  FA_DEVICE void init() const {
    for (int i = 0; i < kBarriers; i++) ptx::mbarrier_init(barrier(i), 1);
  }

  // Fills the ring's next slot in both CTAs, once it is free in both. The sender calls send(tile).
  template <class Tile, int kRingStages, class Send>
  FA_DEVICE void fill(int sender, Ring<Tile, kRingStages>& ring, Send send) {
    static_assert(kRingStages <= kStages);
    const Tile tile = ring.acquire_empty();
    if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(ring.full_barrier(), Tile::kBytes);
    if (may_send(sender, stage_room(ring.stage()), room_laps_ >> ring.stage() & 1)) send(tile);
    room_laps_ ^= 1 << ring.stage();
    ring.advance();
  }

  template <class Tile, int kRingStages>
  FA_DEVICE void load_tile(int sender, const RowMap& map, Ring<Tile, kRingStages>& ring,
                           RowRun rows) {
    fill(sender, ring, [&](Tile tile) {
      if (ptx::elect_one()) map.multicast<Tile::kRows>(tile, 0, rows, ring.full_barrier());
    });
  }

  template <class Tile>
  FA_DEVICE void load_bytes(int sender, const void* source, Ring<Tile, kStages>& ring) {
    fill(sender, ring, [&](Tile tile) {
      if (ptx::elect_one())
        ptx::bulk_multicast(tile.address, source, Tile::kBytes, ring.full_barrier());
    });
  }

  // CTA 0 calls take(), and both get its result. `lap` is the parity of the takes so far.
  template <class Take>
  FA_DEVICE int share_ticket(u32 lap, Take take) const {
    if (may_send(kKeySender, ticket_room(), lap)) {
      const int ticket = take();
      if (ptx::elect_one()) ptx::send_to_partner(address_, ticket, ticket_full());
      return ticket;
    }
    if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(ticket_full(), sizeof(int));
    ptx::mbarrier_wait(ticket_full(), lap);
    return ptx::uniform(ptx::load_shared<int>(address_));
  }

 private:
  // The receiver reports that it has room and goes on. The sender waits for that report.
  static FA_DEVICE bool may_send(int sender, u32 room, u32 lap) {
    if (ptx::cluster_rank() != sender) {
      if (ptx::elect_one()) ptx::mbarrier_arrive_in_partner(room);
      return false;
    }
    ptx::mbarrier_wait(room, lap);
    return true;
  }

  FA_DEVICE u32 barrier(int i) const { return address_ + kTicketBytes + i * ptx::kMbarrierBytes; }
  FA_DEVICE u32 ticket_full() const { return barrier(0); }
  FA_DEVICE u32 ticket_room() const { return barrier(1); }
  FA_DEVICE u32 stage_room(int stage) const { return barrier(2 + stage); }

  u32 address_;
  u32 room_laps_ = 0;  // a bit for each stage. They lag the ring's when a CTA fills a slot alone
};

}  // namespace fa::sm90
