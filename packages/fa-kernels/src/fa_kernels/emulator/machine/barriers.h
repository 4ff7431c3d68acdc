// What the rest of the machine needs of the barriers.
#pragma once

#include "machine/state.h"

namespace fa::emulator {

// sync_block() and sync_cluster() do not wait for warps that have exited.
void open_barriers_after_exit();

// Leaves a load with its mbarrier. It lands when a thread cannot go on without it.
void load_at_wait(u32 barrier, std::vector<Piece> pieces);

}  // namespace fa::emulator
