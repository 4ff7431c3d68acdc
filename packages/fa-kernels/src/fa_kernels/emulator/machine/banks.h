// Counts wavefronts. Shared memory has 32 banks of four bytes, and each serves one word at a time.
#pragma once

#include "machine/state.h"

namespace fa::emulator {

// One instruction of a warp. Lanes that take no part have 0 bytes.
void count_wavefronts(const BankAccess (&accesses)[kLanes]);

// Lanes run one after another, so their own accesses are noted first, and matched up by their order
// once the warp has come together.
void note_lane_access(u32 address, int bytes);
void count_lane_accesses();

}  // namespace fa::emulator
