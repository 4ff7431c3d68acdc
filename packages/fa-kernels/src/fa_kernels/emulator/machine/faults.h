// Reports of what a kernel did wrong.
#pragma once

#include <string>

#include "machine/state.h"

namespace fa::emulator {

// The kinds of fault. docs/emulator.md explains each.
constexpr char kOutOfBounds[] = "out of bounds";
constexpr char kMisaligned[] = "misaligned";
constexpr char kRace[] = "race";
constexpr char kMissingWait[] = "missing wait";
constexpr char kMissingFence[] = "missing fence";
constexpr char kDeadlock[] = "deadlock";
constexpr char kDivergence[] = "divergence";
constexpr char kIllegal[] = "illegal instruction";

inline std::string fault_report;

[[gnu::format(printf, 1, 2)]] std::string format(const char* text, ...);

// Ends the launch. The text goes on from "Thread 5 (warp 0) of block 2 ".
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] void fault(const char* kind, const char* text,
                                                              ...);

// Says what every lane is waiting for.
void report_deadlock();

}  // namespace fa::emulator
