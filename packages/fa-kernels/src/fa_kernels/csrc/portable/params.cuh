// The portable forward kernel's argument. fa_kernels/planning/params.py mirrors it.
#pragma once

#include "common/schedule.cuh"

namespace fa::portable {

struct ForwardParams {
  Problem problem;
  Schedule schedule;  // a block takes one tile, so no columns are paired
};

}  // namespace fa::portable
