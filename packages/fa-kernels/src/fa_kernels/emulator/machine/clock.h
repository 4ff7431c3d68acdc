// Vector clocks, which tell whether barriers order two accesses, whichever happened to run first.
#pragma once

#include <algorithm>
#include <vector>

#include "ptx/base.cuh"

namespace fa::emulator {

// An agent is whatever accesses shared memory on its own: a warp, a warpgroup's tensor cores, or
// the copies that report to one mbarrier.
constexpr int kFirstTensorCoreAgent = 32, kFirstCopyAgent = 40, kAgents = 128;

// For each agent, the time up to which its accesses are known to be over.
struct Clock {
  u32 seen[kAgents] = {};
  std::vector<u32> seen_in_partner;  // empty while nothing is known of the cluster's other block

  void learn(const Clock& other) {
    for (int i = 0; i < kAgents; i++) seen[i] = std::max(seen[i], other.seen[i]);
    if (other.seen_in_partner.empty()) return;
    seen_in_partner.resize(kAgents);
    for (int i = 0; i < kAgents; i++) {
      seen_in_partner[i] = std::max(seen_in_partner[i], other.seen_in_partner[i]);
    }
  }

  Clock for_partner() const {
    Clock mirrored{{}, {std::begin(seen), std::end(seen)}};
    std::ranges::copy(seen_in_partner, mirrored.seen);
    return mirrored;
  }

  // Only for this block's agents.
  void keep_common(const Clock& other) {
    for (int i = 0; i < kAgents; i++) seen[i] = std::min(seen[i], other.seen[i]);
  }
};

}  // namespace fa::emulator
