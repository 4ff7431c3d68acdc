// Step 14: a cache hint for the output.
//
// Problem: an ordinary store may take a line in L1, though this SM never reads O again.
//
// Idea: say so. The store is one 128-bit instruction with L1::no_allocate. The loads need no such
// change, because cp.async.cg has bypassed L1 since step 1.
#pragma once

#include "previous_kernels/src_13/step.cuh"

namespace fa::ladder::src_14 {

template <class Config, class Final>
struct Step : src_13::Step<Config, Final> {
  static FA_DEVICE void store_chunk(Chunk* global, const Chunk& chunk) {
    ptx::store_global_streaming(global, chunk);
  }
};

}  // namespace fa::ladder::src_14
