// The two products of attention on FP8, and the layout of V that the second one needs.
#pragma once

#include "arch/sm90/matmul.cuh"
#include "ptx/wgmma_fp8.cuh"

namespace fa::sm90 {

// d = a b^T
template <class Element, int kN, int kK>
  requires kIsFp8<Element>
FA_DEVICE void multiply_transposed(Accumulator<kN>& d, const Operand<Element, kK>& a,
                                   SharedTile<Element, kN, kK> b) {
  FA_UNROLL for (int slice = 0; slice < a.kSlices; slice++)
    ptx::wgmma_fp8<kN>(d.values, a.slices[slice], column_slice(b, slice), slice > 0);
}

template <class Element, int kM, int kN, int kK>
  requires kIsFp8<Element>
FA_DEVICE void multiply_transposed(Accumulator<kN>& d, SharedTile<Element, kM, kK> a,
                                   SharedTile<Element, kN, kK> b) {
  FA_UNROLL for (int slice = 0; slice < kK / kSliceWidth<fp8>; slice++)
    ptx::wgmma_fp8<kN>(d.values, column_slice(a, slice), column_slice(b, slice), slice > 0);
}

// P V has this many columns more than V. Each is the sum of the weights.
constexpr int kSumCols = 8;

// FP8 wgmma cannot transpose, so it needs V with the keys of a column next to each other. This is
// its layout without a swizzle: cores of 8 columns by 16 keys, 128 bytes each, keys first. A core's
// keys are in the order 0 1 8 9 2 3 10 11 ..., in which a quad holds the weights. After V's columns
// come kSumCols columns of ones.
template <int kKeys, int kCols>
struct TransposedValues {
  static_assert(kKeys % kSliceWidth<fp8> == 0, "with FP8, B_c must be a multiple of 32");
  static constexpr int kCoreBytes = 128;
  static constexpr int kEightColsBytes = 8 * kKeys;
  static constexpr int kBytes = (kCols + kSumCols) * kKeys;

  u32 address;

  // In global memory, a head's blocks follow each other. One of zeros comes last, for tiles that
  // see no key.
  static FA_DEVICE i64 offset_of(i64 head_in_batch, int seq_k, int block) {
    return (head_in_batch * (ceil_div(seq_k, kKeys) + 1) + block) * kBytes;
  }

  // Once for each slot, by a whole warp.
  FA_DEVICE void fill_ones() const {
    constexpr u32 kFourOnes = 0x38383838;
    for (int at = ptx::lane_index() * 4; at < kEightColsBytes; at += 4 * kWarpSize) {
      ptx::store_shared(address + kCols * kKeys + at, kFourOnes);
    }
  }

  // By a whole warp, in pieces of 32 keys by 16 columns: those of the even or the odd sixteens.
  // Loads run kAhead pieces ahead of stores.
  //
  // ldmatrix transposes pairs of bytes, so a lane gets two columns of two keys. From the registers
  // of keys 0-7 and 8-15, one byte permute then collects four keys of one column. The upper half of
  // the warp takes the odd column first, which spreads each stmatrix over all banks.
  template <int kAhead>
  FA_DEVICE void fill_half(SharedTile<fp8, kKeys, kCols> values, int half) const {
    constexpr int kAcross = kCols / 32, kPieces = kKeys / 32 * kAcross;
    const u32 lane = ptx::lane_index();
    const u32 first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
    const u32 own_col = 16 * half + lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
    const u32 source = values.at(lane, 16 * half);
    const u32 target =
        address + own_col / 8 * kEightColsBytes + lane / 16 * kCoreBytes + own_col % 8 * 16;
    u32 pairs[kPieces][4];
    FA_UNROLL for (int next = 0; next < kPieces + kAhead; next++) {
      if (next < kPieces) {
        const int key = next % (kKeys / 32) * 32, col = next / (kKeys / 32) * 32;
        const int offset = col / values.kPanelCols * values.kPanelBytes + key * kPanelRowBytes;
        ptx::load_matrices_transposed(pairs[next], (source ^ values.in_panel(col)) + offset);
      }
      if (const int piece = next - kAhead; piece >= 0) {
        const int key = piece % (kKeys / 32) * 32, col = piece / (kKeys / 32) * 32;
        const u32* in = pairs[piece];
        const u32 out[] = {
            ptx::pick_bytes(in[0], in[1], first), ptx::pick_bytes(in[0], in[1], second),
            ptx::pick_bytes(in[2], in[3], first), ptx::pick_bytes(in[2], in[3], second)};
        ptx::store_matrices(target + col / 8 * kEightColsBytes + key / 16 * kCoreBytes, out);
      }
    }
  }

  FA_DEVICE u64 describe(int slice, int first_col) const {
    constexpr u32 kNextKeys = kCoreBytes / 16 << 16;
    constexpr u64 kNextCols = u64(kEightColsBytes / 16) << 32;
    const int offset = 2 * slice * kCoreBytes + first_col / 8 * kEightColsBytes;
    return kNextCols | (address / 16 + kNextKeys + offset / 16);
  }
};

// d = a b, or d += a b. Wide heads take two instructions, since one has 256 columns at most.
template <int kN, int kK>
FA_DEVICE void multiply(Accumulator<kN + kSumCols>& d, const Operand<fp8, kK>& a,
                        TransposedValues<kK, kN> b, bool accumulate) {
  constexpr int kFirst = kN > 128 ? 128 : 0;
  FA_UNROLL for (int slice = 0; slice < a.kSlices; slice++) {
    const bool adds = accumulate || slice > 0;
    if constexpr (kFirst > 0) {
      ptx::wgmma_fp8<kFirst>(d.values, a.slices[slice], b.describe(slice, 0), adds);
    }
    ptx::wgmma_fp8<kN + kSumCols - kFirst>(d.values + kFirst / 2, a.slices[slice],
                                           b.describe(slice, kFirst), adds);
  }
}

}  // namespace fa::sm90
