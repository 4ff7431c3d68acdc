// Counts each event once for a warp. emulate() reports the totals.
#pragma once

#include "machine/instructions.h"

namespace fa::ptx {

enum class Event { softmax_guess, softmax_miss };

inline void count_event(Event event) { emulator::count_softmax(event == Event::softmax_miss); }

}  // namespace fa::ptx
