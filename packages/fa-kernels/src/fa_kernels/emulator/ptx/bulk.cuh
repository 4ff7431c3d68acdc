// Copies of runs of bytes, which happen only at their waits.
#pragma once

#include "ptx/tma.cuh"

namespace fa::ptx {

inline void bulk_load(u32 destination, const void* source, int bytes, u32 barrier,
                      Evict = Evict::normally) {
  emulator::bulk_load(destination, source, bytes, barrier);
}

inline void bulk_multicast(u32 destination, const void* source, int bytes, u32 barrier) {
  emulator::bulk_multicast(destination, source, bytes, barrier);
}

inline void bulk_store(void* destination, u32 source, int bytes) {
  emulator::bulk_store(destination, source, bytes, false);
}

inline void bulk_add(float* destination, u32 source, int bytes) {
  emulator::bulk_store(destination, source, bytes, true);
}

inline void global_proxy_fence() { emulator::require_hopper("fence.proxy.async"); }

}  // namespace fa::ptx
