// What Python hands to the machine, and gets back. abi.py reads these structs.
#pragma once

#include "machine/instructions.h"

namespace fa::emulator {

constexpr int kMaxRank = 5;

// The bytes of one tensor argument: runs of `run_bytes`, repeated along `rank` strided axes.
struct Region {
  u64 begin, end, run_bytes;
  i64 rank;
  u64 sizes[kMaxRank], strides[kMaxRank];  // largest stride first
};

// What the 128 opaque bytes of a tensor map hold here.
struct TensorMapFields {
  u64 address;
  u64 dims[kMaxRank], strides[kMaxRank];  // the first stride is the element size
  u32 box[kMaxRank];
  u32 rank, swizzle_bytes;
};

struct Counters {
  u64 shared_wavefronts, bank_conflicts;
  u64 softmax_guesses, softmax_misses;
};

struct Launch {
  const KernelEntry* kernel;
  const char* params;
  const Region* regions;
  u64 seed;
  int params_bytes, region_count, blocks, cluster_size, sm_count, is_hopper;
  Counters counters;
};

// Returns null, or a fault: its kind on the first line, and then its description.
extern "C" const char* fa_emulate(Launch* launch);

}  // namespace fa::emulator
