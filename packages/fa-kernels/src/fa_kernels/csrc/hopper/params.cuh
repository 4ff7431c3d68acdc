// The Hopper forward kernel's argument. fa_kernels/planning/params.py mirrors it.
#pragma once

#include "common/schedule.cuh"
#include "hopper/row_map.cuh"

namespace fa::hopper {

struct ForwardParams {
  RowMap q;     // boxes of 64 rows; unused with pack_gqa
  RowMap k, v;  // boxes of B_c rows, or of page_rows
  RowMap o;     // boxes of 16 rows; unused without tma_store
  Problem problem;
  Schedule schedule;
};

}  // namespace fa::hopper
