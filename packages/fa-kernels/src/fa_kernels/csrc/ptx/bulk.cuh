// TMA without a tensor map (sm_90): one thread moves a run of bytes. Sizes and both addresses are
// multiples of 16.
#pragma once

#include "ptx/tma.cuh"

namespace fa::ptx {

// Counts the bytes on `barrier` as they land.
FA_DEVICE void bulk_load(u32 destination, const void* source, int bytes, u32 barrier,
                         Evict evict = Evict::normally) {
  FA_BULK_COPY(evict, "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes",
               "[%0], [%1], %2, [%3]", "r"(destination), "l"(source), "r"(bytes), "r"(barrier));
}

// The same into both CTAs of a cluster, each of which counts the bytes on its own barrier.
FA_DEVICE void bulk_multicast(u32 destination, const void* source, int bytes, u32 barrier) {
  constexpr u16 kBothRanks = 0b11;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "h"(kBothRanks)
      : "memory");
}

// It joins a group of stores as tma_store() does.
FA_DEVICE void bulk_store(void* destination, u32 source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

// The same, but it adds floats to those that are there, each atomically.
FA_DEVICE void bulk_add(float* destination, u32 source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(source), "r"(bytes)
               : "memory");
}

// Orders this thread's bulk copies after the ordinary accesses to global memory that it knows of.
FA_DEVICE void global_proxy_fence() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace fa::ptx
