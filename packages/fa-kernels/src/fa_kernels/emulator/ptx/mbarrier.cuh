// Barriers that count arrivals and bytes.
#pragma once

#include "machine/instructions.h"

namespace fa::ptx {

constexpr int kMbarrierBytes = 8;

inline void mbarrier_init(u32 barrier, int arrivals) { emulator::mbarrier_init(barrier, arrivals); }
inline void mbarrier_init_fence() { emulator::mbarrier_init_fence(); }
inline void mbarrier_arrive(u32 barrier) { emulator::mbarrier_arrive(barrier, 0); }

inline void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  emulator::mbarrier_arrive(barrier, bytes);
}

inline void mbarrier_wait(u32 barrier, u32 parity) { emulator::mbarrier_wait(barrier, parity); }

}  // namespace fa::ptx
