// Step 7: search the configs.
//
// Problem: the switches interact. Q in registers saves loads but crowds out larger tiles; a second
// buffer hides latency but takes registers too. Turning everything on is not the fastest.
//
// Idea: measure. `fa-bench time --version src_7 --kernels tune` races the candidates. This
// step's default keeps Q in registers and drops the second buffer; the code is that of step 6.
#pragma once

#include "previous_kernels/src_6/step.cuh"

namespace fa::ladder::src_7 {

using src_6::Step;

}  // namespace fa::ladder::src_7
