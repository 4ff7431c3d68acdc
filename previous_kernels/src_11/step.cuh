// Step 11: step 8's addressing for the output.
//
// Problem: a thread stores 32 pairs per fragment of O to shared memory, and still swizzles each
// address from scratch.
//
// Idea: those addresses are one position and constant shifts too. Eight XORs serve them all.
#pragma once

#include "previous_kernels/src_10/step.cuh"

namespace fa::ladder::src_11 {

template <class Config, class Final>
struct Step : src_10::Step<Config, Final> {
  static FA_DEVICE void stage_pair(auto tile, Position own, Position shift, u32 pair) {
    ptx::store_shared(Final::address(tile, own, shift), pair);
  }
};

}  // namespace fa::ladder::src_11
