// How lanes wait for each other.
#pragma once

#include "machine/state.h"

namespace fa::emulator {

// Suspends this lane until the list is woken. `waits_for` may hold one %d, for `id`.
void sleep_on(Sleepers& sleepers, const char* waits_for, int id = 0);
void wake(Sleepers& sleepers);

// Ends the launch, leaving every lane where it is.
[[noreturn]] void abandon_launch();

// True in the last lane to arrive, which must then scatter(). The others return after that.
bool gather(const char* instruction, void* operands);
void scatter();

// An instruction that the 32 lanes execute together: `execute` runs once, for all of them.
template <class Execute>
void as_warp(const char* instruction, void* operands, Execute execute) {
  if (!gather(instruction, operands)) return;
  execute();
  scatter();
}

// What a gathered lane passed to as_warp().
template <class Operands>
Operands& operands_of(int lane_index, const Warp& of = warp()) {
  return *static_cast<Operands*>(of.lanes[lane_index].operands);
}

}  // namespace fa::emulator
