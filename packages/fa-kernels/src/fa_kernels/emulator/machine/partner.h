// How a warp acts on the other block of its cluster.
#pragma once

#include <utility>

#include "machine/faults.h"

namespace fa::emulator {

// Adds what the running warp knows, and all that it has done so far, to a clock of its own block.
inline void publish_to(Clock& clock) {
  clock.learn(warp().clock);
  if (warp().block == &block()) clock.seen[warp().index] = block().now++;  // else, see in_partner
}

// The same place in the partner's shared memory.
inline u32 in_other_rank(u32 address) { return address ^ kRankStride; }

// Calls act() with the partner as the running block, and the warp's clock as that block reads it.
template <class Act>
void in_partner(Act act) {
  Clock published;
  publish_to(published);
  Clock own = std::exchange(warp().clock, published.for_partner());
  running_block = block().partner;
  act();
  running_block = warp().block;
  warp().clock = std::move(own);
}

inline void require_partner(const char* instruction) {
  require_hopper(instruction);
  if (!block().partner) fault(kIllegal, "executes %s in a launch without clusters", instruction);
  if (!block().partner->live_warps) {
    fault(kMissingWait, "executes %s after its partner has exited", instruction);
  }
}

}  // namespace fa::emulator
