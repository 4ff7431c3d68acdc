// What comes to shared memory with each step's Q and dO.
#pragma once

#include "kernels/backward/folded_stats.cuh"
#include "kernels/backward/schedule.cuh"

namespace fa::backward {

// The RowStats of a tile of queries.
template <int kQueries>
struct SharedStats {
  static constexpr int kStrips = kQueries / kFragmentRows;
  static constexpr int kBytes = kStrips * sizeof(RowStats);

  u32 address;

  // For a lane's column c. Four of them come in one load, which the compiler shares.
  FA_DEVICE float exponent(float score, float scale, int c) const {
    return ptx::fma(score, scale, -entry(0, c));
  }
  FA_DEVICE float less_delta(float d_weight, int c) const { return d_weight - entry(1, c); }

  FA_DEVICE void subtract_references(Accumulator<kQueries>& scores, float) const {
    scores.for_each([&](float& score, int, int c) { score = RowStats::below(entry(2, c), score); });
  }

  FA_DEVICE bool has_references() const {
    const u32 strip = address + ptx::lane_index() % kStrips * sizeof(RowStats);
    return ptx::any_lane(ptx::load_shared<int>(strip + 3 * kFieldBytes));
  }

 private:
  static constexpr int kFieldBytes = sizeof(RowStats::shift);

  FA_DEVICE float entry(int field, int c) const {
    const u32 own = address + ptx::lane_index() % 4 * sizeof(Floats<4>);
    const u32 four = own + c / 4 * sizeof(RowStats) + field * kFieldBytes;
    return ptx::load_shared<Floats<4>>(four).values[c % 4];
  }
};

// The extra work that a step needs. It is the same in every lane.
struct SlowPaths {
  bool references, mask;
};

// Registers are scarce, so a Step is worked out once and then read here wherever it is needed.
template <int kQueries, bool kFolded = false>
struct StepInfo {
  using Stats = Either<kFolded, FoldedStats<kQueries>, SharedStats<kQueries>>;
  // An operand's rows should not straddle the banks' lines of 128 bytes.
  static constexpr int kBytes = Stats::kBytes + (kFolded ? 128 : sizeof(Step));
  u32 address;

  FA_DEVICE Stats stats() const { return {address}; }
  FA_DEVICE u32 step_address() const { return address + kBytes - sizeof(Step); }
  FA_DEVICE Step step() const { return ptx::load_shared<Step>(step_address()); }

  FA_DEVICE SlowPaths slow_paths() const {
    return {stats().has_references(), ptx::any_lane(step().masked)};
  }
};

}  // namespace fa::backward
