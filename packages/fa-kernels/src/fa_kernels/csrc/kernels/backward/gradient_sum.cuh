// Adds to the gradient of a tensor that a program reads.
#pragma once

#include "ptx/reduce.cuh"
#include "tiles/fragments.cuh"

namespace fa::backward {

// For a tensor with an entry for each score.
struct GradientScatter {
  FA_DEVICE void add(float* address, float term) const { ptx::add_global(address, {term}); }
};

// Atomics on one address queue up, and many scores may share a slope or an entry of a table. So a
// run of terms for one address is summed first, and so is a warp's last if all its lanes agree.
class GradientSum {
 public:
  FA_DEVICE void add(float* address, float term) {
    if (address != address_) flush();
    address_ = address;
    sum_ += term;
  }

  FA_DEVICE void finish_with(const GradientSum& other) {
    add(other.address_, other.sum_);
    if (!ptx::any_lane(u64(address_) != ptx::shuffle(u64(address_), 0))) {
      FA_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2)
        sum_ += ptx::shuffle_xor(sum_, distance);
      if (ptx::lane_index() > 0) return;
    }
    flush();
  }

 private:
  FA_DEVICE void flush() {
    if (sum_ != 0) ptx::add_global(address_, {sum_});
    sum_ = 0;
  }

  float* address_ = nullptr;
  float sum_ = 0;
};

}  // namespace fa::backward
