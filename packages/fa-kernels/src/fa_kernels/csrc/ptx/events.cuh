// Things that a whole warp does, and that the emulator counts. On a GPU this costs nothing.
#pragma once

#include "ptx/base.cuh"

namespace fa::ptx {

enum class Event { softmax_guess, softmax_miss };

FA_DEVICE void count_event(Event) {}

}  // namespace fa::ptx
