// Exchanges within a warp, and the block's pool of registers.
#include "machine/faults.h"
#include "machine/scheduler.h"

namespace fa::emulator {

u64 shuffle(u64 value, int source_lane) {
  struct Exchange {
    u64 given, taken;
    u32 source;
  } mine{value, 0, u32(source_lane) % kLanes};
  as_warp("shfl.sync", &mine, [] {
    for (int i = 0; i < kLanes; i++) {
      Exchange& exchange = operands_of<Exchange>(i);
      exchange.taken = operands_of<Exchange>(exchange.source).given;
    }
  });
  return mine.taken;
}

bool any_lane(bool predicate) {
  as_warp("vote.sync", &predicate, [] {
    bool any = false;
    for (int i = 0; i < kLanes; i++) any |= operands_of<bool>(i);
    for (int i = 0; i < kLanes; i++) operands_of<bool>(i) = any;
  });
  return predicate;
}

void sync_warp() {
  as_warp("bar.warp.sync", nullptr, [] {});
}

void set_registers(int per_thread, bool grow) {
  require_hopper("setmaxnreg");
  as_warp("setmaxnreg", nullptr, [&] {
    const int wanted = per_thread - warp().registers;
    if (grow ? wanted < 0 : wanted > 0) {
      fault(kIllegal, "cannot %s from %d registers to %d", grow ? "grow" : "shrink",
            warp().registers, per_thread);
    }
    while (wanted > block().spare_registers) {
      sleep_on(block().register_sleepers, "%d more registers per thread", wanted);
    }
    block().spare_registers -= wanted;
    warp().registers = per_thread;
    wake(block().register_sleepers);
  });
}

void count_softmax(bool is_miss) {
  Counters& counters = grid().launch.counters;
  (is_miss ? counters.softmax_misses : counters.softmax_guesses) += lane().index == 0;
}

}  // namespace fa::emulator
