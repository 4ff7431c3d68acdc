// The portable forward kernel's argument. fa_kernels/problem/params.py reads it.
#pragma once

#include "kernels/forward/schedule.cuh"

namespace fa::forward::portable {

struct Params {
  Problem problem;
  Schedule schedule;  // a CTA takes one tile, so no stacks are paired
};

}  // namespace fa::forward::portable
