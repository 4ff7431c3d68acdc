// With folded_stats, the tensor cores subtract each query's shift from S and its delta from dP.
//
// Queries are columns here, so every lane would otherwise load two floats for each of its columns,
// through shared memory, which is what binds the kernel. Instead both products get one more slice.
// Its right operand has each number as three bf16 terms, and its left operand has ones to pick
// them.
#pragma once

#include "kernels/backward/workspace.cuh"

namespace fa::backward {

// Whether only the scale stands between S and the exponent, and nothing between dP and delta.
template <class Traits>
constexpr bool kIsPlain = !(Traits::softcap || Traits::alibi || Traits::signed_scale ||
                            Traits::program || Traits::dropout);
template <class Config, class Traits>
constexpr bool kFoldsStats = Config::folded_stats && kIsPlain<Traits> && !kIsWide<Config>;

// One query's row of the right operand.
struct alignas(16) StatTerms {
  // Three terms that sum to a float exactly, and a fourth that no product picks.
  struct Terms {
    u32 pairs[2];

    static FA_DEVICE Terms of(float x, float fourth = 0) {
      const float high = ptx::truncate_to_bf16(x), middle = ptx::truncate_to_bf16(x - high);
      return {ptx::pack<bf16>(high, middle), ptx::pack<bf16>(x - high - middle, fourth)};
    }
  };
  enum Field { kShift, kDelta };

  Terms shift;  // -shift / scale. Its fourth term is not 0 if the strip has references
  Terms delta;  // -delta

  // The left operand, whose every row picks one field. A lane holds one pair of each row.
  static FA_DEVICE Operand<bf16, kSliceCols> picker(Field field) {
    const int pair = ptx::lane_index() % 4;
    const u32 ones = pair / 2 == field ? ptx::pack<bf16>(1, pair % 2 == 0) : 0;
    return {{{ones, ones, 0, 0}}};
  }
};

// The StatTerms of a tile of queries in shared memory, and then the address of its RowStats. Those
// hold what was not folded, which is nothing unless a strip has references.
template <int kQueries>
struct FoldedStats {
  static constexpr int kStrips = kQueries / kFragmentRows;
  static constexpr int kBytes = kQueries * sizeof(StatTerms);

  u32 address;

  FA_DEVICE u32 rest_address() const { return address + kBytes; }

  // For wgmma: unswizzled, in groups of eight rows. A row's second eight columns are its first
  // again.
  FA_DEVICE u64 descriptor() const { return u64(8 * sizeof(StatTerms) / 16) << 32 | address / 16; }

  FA_DEVICE bool has_references() const {
    const u32 strip = address + ptx::lane_index() % kStrips * kFragmentRows * sizeof(StatTerms);
    return ptx::any_lane(ptx::load_shared<u32>(strip + sizeof(u32)) >> 16);
  }

  // It leaves exponents, so `scale` becomes 1.
  FA_DEVICE void subtract_references(Accumulator<kQueries>& scores, float& scale) const {
    const RowStats* rest = ptx::load_shared<const RowStats*>(rest_address());
    scores.for_each([&](float& score, int, int c) {
      const auto entry = [&](const Floats<4>(&field)[4]) {
        return ptx::load_global(&field[ptx::lane_index() % 4].values[c % 4]);
      };
      score = RowStats::below(entry(rest[c / 4].reference), score);
      score = ptx::fma(score, scale, -entry(rest[c / 4].shift));
    });
    scale = 1;
  }

  static FA_DEVICE float exponent(float score, float scale, int) { return score * scale; }
  static FA_DEVICE float less_delta(float d_weight, int) { return d_weight; }
};

}  // namespace fa::backward
