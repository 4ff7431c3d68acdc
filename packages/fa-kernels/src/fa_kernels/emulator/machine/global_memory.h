// Global memory is the host's own. A kernel may touch only the tensors of its launch.
#pragma once

#include <cstring>

#include "machine/state.h"

namespace fa::emulator {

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

}  // namespace fa::emulator
