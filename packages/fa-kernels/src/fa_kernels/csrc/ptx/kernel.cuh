// The entry point of a kernel: a struct with Params, kThreads, kMinBlocksPerSm and run().
#pragma once

#define FA_KERNEL(symbol, Kernel)                                                         \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocksPerSm) \
      symbol(const __grid_constant__ Kernel::Params params) {                             \
    Kernel::run(params);                                                                  \
  }
