// Step 13: walk the blocks from last to first.
//
// Problem: counting up, the loop and the prefetch both test against the number of blocks, which has
// to stay in a register.
//
// Idea: the softmax does not care about order. Count down, and both tests compare with a constant.
// The portable kernel gains more: a sequence's one partial block is then the peeled one.
#pragma once

#include "previous_kernels/src_12/step.cuh"

namespace fa::ladder::src_13 {

template <class Config, class Final>
struct Step : src_12::Step<Config, Final> {
  static FA_DEVICE int first_block(const Warp<Config>& warp) { return warp.key_blocks - 1; }
  static FA_DEVICE int next_block(int block) { return block - 1; }
  static FA_DEVICE bool is_block(const Warp<Config>&, int block) { return block >= 0; }
};

}  // namespace fa::ladder::src_13
