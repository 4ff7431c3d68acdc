// The two products, made of m16n8k16 tensor-core instructions.
#pragma once

#include "previous_kernels/src_1/fragment_load.cuh"
#include "ptx/mma.cuh"

namespace fa::ladder::src_1 {

// What a warp needs for 16 steps along the reduction axis.
template <int kFragments, int kCols>
struct Slice {
  Square left[kFragments], right[kCols / 16];
};

FA_DEVICE void assign(Square& to, const Square& from) {
  FA_UNROLL for (int word = 0; word < 4; word++)
    to[word] = from[word];
}

template <class Config, class Final>
struct Matmul {
  static constexpr int kFragments = Warp<Config>::kFragments;

  // One MMA: fragment i of the result, columns 8n to 8n + 7.
  static FA_DEVICE void mma(auto& result, const auto& slice, int i, int n) {
    const u32* right = slice.right[n / 2] + n % 2 * 2;
    ptx::mma<typename Config::Element>(result[i].values + 4 * n, slice.left[i], right[0], right[1]);
  }

  template <int kRows, int kCols>
  static FA_DEVICE void multiply_slice(auto& result, const Slice<kRows, kCols>& slice) {
    FA_UNROLL for (int i = 0; i < kRows; i++) {
      FA_UNROLL for (int n = 0; n < kCols / 8; n++)
        mma(result, slice, i, n);
    }
  }

  // Loads both operands whole, then multiplies. kTiles, the config's load count, is 0 so far.
  template <int kSlices, int kTiles>
  static FA_DEVICE void accumulate(auto& result, auto load_slice) {
    decltype(load_slice(0)) slices[kSlices];
    FA_UNROLL for (int s = 0; s < kSlices; s++)
      slices[s] = load_slice(s);
    FA_UNROLL for (int s = 0; s < kSlices; s++)
      Final::multiply_slice(result, slices[s]);
  }

  // Q is the same for every block of keys, so if it is loaded whole it is loaded once.
  static FA_DEVICE void keep_queries(Warp<Config>& warp) {
    if constexpr (Config::Q_mma_load_K_tiles != 0) return;
    FA_UNROLL for (int i = 0; i < kFragments; i++) {
      FA_UNROLL for (int s = 0; s < kHeadSize / 16; s++) {
        Final::load_q(warp.queries[i].slices[s], warp, {16 * i, 16 * s});
      }
    }
  }

  // scores = Q K^T
  static FA_DEVICE void multiply_qk(const Warp<Config>& warp, Scores<Config>& scores) {
    FA_UNROLL for (auto& fragment : scores)
      fragment.clear();
    Final::template accumulate<kHeadSize / 16, Config::K_mma_load_K_tiles>(scores, [&](int s) {
      Slice<kFragments, Config::B_c> slice;
      FA_UNROLL for (int i = 0; i < kFragments; i++) {
        if constexpr (Config::Q_mma_load_K_tiles == 0) {
          assign(slice.left[i], warp.queries[i].slices[s]);
        } else {
          Final::load_q(slice.left[i], warp, {16 * i, 16 * s});
        }
      }
      FA_UNROLL for (int j = 0; j < Config::B_c / 16; j++) {
        Final::load_k(slice.right[j], warp, {16 * j, 16 * s});
      }
      return slice;
    });
  }

  // out += P V. The softmax leaves P in the very registers where an MMA expects its left operand.
  static FA_DEVICE void multiply_pv(Warp<Config>& warp, const Weights<Config>& weights) {
    Final::template accumulate<Config::B_c / 16, Config::V_mma_load_K_tiles>(warp.out, [&](int s) {
      Slice<kFragments, kHeadSize> slice;
      FA_UNROLL for (int i = 0; i < kFragments; i++)
        assign(slice.left[i], weights[i].slices[s]);
      FA_UNROLL for (int j = 0; j < kHeadSize / 16; j++) {
        Final::load_v(slice.right[j], warp, {16 * s, 16 * j});
      }
      return slice;
    });
  }
};

}  // namespace fa::ladder::src_1
