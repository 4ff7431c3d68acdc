// Named barriers and mbarriers. Both pass on what their arrivals know to those who wait.
#include <utility>

#include "machine/internals.h"
#include "machine/partner.h"

namespace fa::emulator {

namespace {

constexpr int kMbarrierBytes = 8;
constexpr int kMaxMbarrierCount = (1 << 20) - 1;

void open_if_complete(NamedBarrier& barrier) {
  if (barrier.arrived < barrier.expected) return;
  for (Lane* sleeper : barrier.sleepers) sleeper->warp->clock.learn(barrier.clock);
  wake(barrier.sleepers);
  barrier.arrived = 0;
  barrier.clock = {};
}

// Returns whether the warp has to sleep until the barrier opens.
bool arrive_at(NamedBarrier& barrier, int threads, bool wait) {
  barrier.expected = threads;
  barrier.arrived += kLanes;
  publish_to(barrier.clock);
  if (barrier.arrived < threads) return wait;
  if (wait) warp().clock.learn(barrier.clock);
  open_if_complete(barrier);
  return false;
}

void arrive_at(int id, int threads, bool wait) {
  NamedBarrier& barrier = block().barriers[id];
  if (barrier.arrived && barrier.expected != threads) {
    fault(kIllegal, "counts %d threads at barrier %d, where others count %d", threads, id,
          barrier.expected);
  }
  if (arrive_at(barrier, threads, wait)) sleep_on(barrier.sleepers, "barrier %d", id);
}

int live_cluster_threads() {
  return (block().live_warps + (block().partner ? block().partner->live_warps : 0)) * kLanes;
}

Mbarrier& mbarrier_at(u32 address) {
  require_hopper("mbarrier");
  block().shared.load(address, kMbarrierBytes, kMbarrierBytes);  // it must not race with the init
  const auto found = block().mbarriers.find(address);
  if (found == block().mbarriers.end()) {
    fault(kRace, "uses the mbarrier at shared offset %u before it is initialised",
          block().shared.offset_of(address));
  }
  return found->second;
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  barrier.phase++;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.completed = barrier.gathering;
  wake(barrier.sleepers);
}

void count_landed(Mbarrier& barrier, int bytes) {
  barrier.missing_bytes -= bytes;
  barrier.gathering.seen[barrier.agent] = block().now++;
  end_phase_if_complete(barrier);
}

void land_oldest_load(Mbarrier& barrier) {
  for (const Piece& piece : barrier.loads.front()) {
    land(piece, barrier.agent);
    if (barrier.loads_are_cp_async) block().shared.require_readers_fence(piece.shared);
  }
  count_landed(barrier, barrier.loads.front().size() * kChunkBytes);
  barrier.loads.pop_front();
}

}  // namespace

void sync_block() {
  as_warp("bar.sync 0", nullptr, [] { arrive_at(0, block().live_warps * kLanes, true); });
}

// Each block counts the arrivals of both.
void sync_cluster() {
  require_hopper("barrier.cluster");
  as_warp("barrier.cluster", nullptr, [] {
    const int threads = live_cluster_threads();
    if (block().partner) in_partner([&] { arrive_at(block().cluster_barrier, threads, false); });
    NamedBarrier& barrier = block().cluster_barrier;
    if (arrive_at(barrier, threads, true)) sleep_on(barrier.sleepers, "the cluster's barrier");
  });
}

void open_barriers_after_exit() {
  block().barriers[0].expected = block().live_warps * kLanes;
  open_if_complete(block().barriers[0]);
  for (Block* each : {&block(), block().partner}) {
    if (!each) continue;
    each->cluster_barrier.expected = live_cluster_threads();
    open_if_complete(each->cluster_barrier);
  }
}

void named_barrier(int id, int threads, bool wait) {
  if (id < 1 || id >= kNamedBarriers || threads <= 0 || threads % kLanes) {
    fault(kIllegal, "names barrier %d with %d threads; it takes 1 to 15, and whole warps", id,
          threads);
  }
  as_warp(wait ? "bar.sync" : "bar.arrive", nullptr, [&] { arrive_at(id, threads, wait); });
}

void mbarrier_init(u32 address, int arrivals) {
  require_hopper("mbarrier");
  if (arrivals < 1 || arrivals > kMaxMbarrierCount) {
    fault(kIllegal, "initialises an mbarrier for %d arrivals", arrivals);
  }
  block().shared.store(address, kMbarrierBytes, kMbarrierBytes);
  const int agent = kFirstCopyAgent + block().mbarriers.size() % (kAgents - kFirstCopyAgent);
  block().mbarriers[address] = {agent, arrivals, arrivals};
}

void mbarrier_init_fence() {
  require_hopper("fence.mbarrier_init");
  for (auto& [address, barrier] : block().mbarriers) barrier.init_fenced = true;
}

void mbarrier_arrive(u32 address, int expected_bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (barrier.missing_arrivals == 0) {
    fault(kMissingWait,
          "arrives at the mbarrier at shared offset %u, whose phase has all its arrivals and "
          "still lacks %d bytes",
          block().shared.offset_of(address), barrier.missing_bytes);
  }
  publish_to(barrier.gathering);
  barrier.missing_arrivals--;
  barrier.missing_bytes += expected_bytes;
  if (!barrier.loads.empty()) wake(barrier.sleepers);
  end_phase_if_complete(barrier);
}

void mbarrier_arrive_in_partner(u32 address) {
  require_partner("a remote arrival");
  in_partner([&] { mbarrier_arrive(in_other_rank(address), 0); });
}

// The word lands at once, as a write that only the barrier orders, and claims its whole chunk.
void send_to_partner(u32 address, int word, u32 barrier_address) {
  require_partner("st.async");
  in_partner([&] {
    Mbarrier& barrier = mbarrier_at(in_other_rank(barrier_address));
    const u32 chunk = in_other_rank(address);
    block().shared.begin_async_write(chunk);
    std::memcpy(block().shared.end_async_write(chunk, barrier.agent), &word, sizeof word);
    count_landed(barrier, sizeof word);
  });
}

void mbarrier_wait(u32 address, u32 parity) {
  Mbarrier& barrier = mbarrier_at(address);
  if (parity > 1) fault(kIllegal, "waits for parity %u, which must be 0 or 1", parity);
  while (barrier.phase % 2 == parity) {
    if (barrier.missing_arrivals == 0 && !barrier.loads.empty()) {
      land_oldest_load(barrier);
    } else {
      sleep_on(barrier.sleepers, "the mbarrier at shared offset %d",
               block().shared.offset_of(address));
    }
  }
  warp().clock.learn(barrier.completed);
}

void load_at_wait(u32 address, std::vector<Piece> pieces) {
  Mbarrier& barrier = mbarrier_at(address);
  if (!barrier.init_fenced) {
    fault(kMissingFence, "hands an mbarrier to TMA, but no mbarrier_init_fence() follows its init");
  }
  for (const Piece& piece : pieces) block().shared.begin_async_write(piece.shared);
  barrier.loads.push_back(std::move(pieces));
  barrier.loads_are_cp_async = false;
  wake(barrier.sleepers);
}

void copy_async_hold(u32 address) {
  Mbarrier& barrier = mbarrier_at(address);
  if (lane().copies.empty()) return;
  barrier.missing_bytes += lane().copies.size() * kChunkBytes;
  barrier.loads.push_back(std::exchange(lane().copies, {}));
  barrier.loads_are_cp_async = true;
}

}  // namespace fa::emulator
