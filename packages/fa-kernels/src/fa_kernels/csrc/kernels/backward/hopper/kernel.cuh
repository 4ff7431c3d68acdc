// The main backward kernel for Hopper. One CTA on each SM works through blocks of keys: a
// producer warpgroup copies tiles with TMA, and two consumers multiply them with wgmma.
#pragma once

#include "kernels/backward/hopper/producer.cuh"
#include "kernels/backward/hopper/split_keys.cuh"
#include "kernels/backward/hopper/split_roles.cuh"
#include "ptx/kernel.cuh"

namespace fa::backward::hopper {

template <class Config, class Traits>
struct Kernel {
  using Params = MappedParams;
  using Shared = Pipeline<Config, Traits>;

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kMinCtasPerSm = 1;
  static constexpr int kSharedBytes = Shared::kBytes;
  static constexpr int kProducerRegisters = kIsWide<Config> || Config::dq_kernel ? 40 : 24;
  static constexpr int kConsumerRegisters = kProducerRegisters == 40 ? 232 : 240;

  static FA_DEVICE void run(const Params& params) {
    const int warp = ptx::warp_index();
    if (warp == 0 && ptx::elect_one()) Shared::init();
    ptx::sync_cta();

    if (warp < kWarpgroupWarps) {
      ptx::shrink_registers<kProducerRegisters>();
      Producer<Config, Traits>(params).run(warp);
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      if constexpr (Shared::kSplitsKeys) {
        SplitKeys<Config, Traits>(params, warp - kWarpgroupWarps).run();
      } else {
        SplitRoles<Config, Traits>(params, warp - kWarpgroupWarps).run();
      }
    }
  }
};

}  // namespace fa::backward::hopper
