// What the parts of the machine call of each other. instructions.h has what kernels call.
#pragma once

#include <cstring>

#include "machine/faults.h"
#include "machine/scheduler.h"

namespace fa::emulator {

// banks.cpp

// One instruction of a warp. Lanes that take no part have 0 bytes.
void count_wavefronts(const BankAccess (&accesses)[kLanes]);
// Lanes run one after another, so their own accesses are noted first, and matched up by their order
// once the warp has come together.
void note_lane_access(u32 address, int bytes);
void count_lane_accesses();

// barriers.cpp

// sync_block() and sync_cluster() do not wait for warps that have exited.
void open_barriers_after_exit();
// Leaves a load with its mbarrier. It lands when a thread cannot go on without it.
void load_at_wait(u32 barrier, std::vector<Piece> pieces);

// global_memory.cpp

void check_global(const char* verb, const void* address, int bytes, int alignment);

// Completes one chunk of a copy to shared memory. What lies outside the tensor becomes zeros.
inline void land(const Piece& piece, int agent) {
  char* destination = block().shared.end_async_write(piece.shared, agent);
  if (piece.bytes == kChunkBytes) {
    std::memcpy(destination, piece.global, kChunkBytes);
  } else {
    std::fill(std::copy_n(piece.global, piece.bytes, destination), destination + kChunkBytes, 0);
  }
}

// tma.cpp

// At the end of a block: its shared memory must be free of copies, and its stores reach memory.
void finish_bulk_copies();

}  // namespace fa::emulator
