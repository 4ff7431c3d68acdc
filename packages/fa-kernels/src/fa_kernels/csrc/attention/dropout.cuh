// Which weights dropout removes. That depends only on the seed and the position, so the backward
// pass draws the same again, whatever its tiles.
//
// One word holds 32 decisions: those of queries g and g + 8 in a square of 16 queries and 16 keys,
// with key k of the second query at bit 16 + k. Each lane draws one word for every 64 columns, and
// shuffles hand the bits to the lanes that need them, in either pass's layout.
#pragma once

#include "attention/program.cuh"
#include "ptx/global.cuh"
#include "ptx/wgmma.cuh"

namespace fa {

// Philox4x32 with seven rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
// Its key is 0, which needs no registers. The seed goes into the counter instead.
FA_DEVICE Chunk philox(Chunk counter) {
  FA_UNROLL for (u32 round = 0; round < 7; round++) {
    auto [a, b, c, d] = counter.words;
    // Or the compiler widens them, and multiplies 64 bits. The first products are left alone: those
    // of the seed and the query are the same for a whole row.
    if (round > 0) ptx::pin(c);
    if (round > 1) ptx::pin(a);
    const u64 first = u64(a) * 0xD2511F53u, second = u64(c) * 0xCD9E8D57u;
    counter = {u32(second >> 32) ^ b ^ round * 0x9E3779B9u, u32(second),
               u32(first >> 32) ^ d ^ round * 0xBB67AE85u, u32(first)};
  }
  return counter;
}

template <int kCols, bool kTransposed>
class DroppedWeights {
 public:
  // Once for each head.
  FA_DEVICE void read_seed(const Problem& problem, Position at) {
    const u64 seed = ptx::load_unchanging(problem.dropout_seed);
    seed_[0] = u32(seed) ^ at.head, seed_[1] = u32(seed >> 32) ^ at.batch;
    if constexpr (!kTransposed)
      seed_[0] = ptx::uniform(seed_[0]), seed_[1] = ptx::uniform(seed_[1]);
  }

  FA_DEVICE void draw(const Problem& problem, Corner<kTransposed> corner) {
    FA_UNROLL for (int i = 0; i < kWords; i++) {
      const int slice = 4 * i + ptx::lane_index() % 4;
      words_[i] = draw_word(problem, corner.moved(0, slice * kSliceCols), lane_row(0));
      if constexpr (!kTransposed) ptx::pin(words_[i]);  // or the work sinks into the softmax
    }
  }

  template <class Element>
  FA_DEVICE void clear(Operand<Element, kCols>& weights) const {
    for_each_pair([&](int r, int c, u32 even, u32 odd, int byte) {
      weights.pair(r, c) &= ~ptx::pick_bytes(even, odd, 0xcc88 + 0x1111 * byte);
    });
  }

  FA_DEVICE void clear(Accumulator<kCols>& values) const {
    for_each_pair([&](int r, int c, u32 even, u32 odd, int byte) {
      if (even >> (8 * byte + 7) & 1) values.at(r, c) = 0;
      if (odd >> (8 * byte + 7) & 1) values.at(r, c + 1) = 0;
    });
  }

 private:
  static constexpr int kSlices = kCols / kSliceCols, kWords = ceil_div(kSlices, 4);

  // Each weight has a random byte, spread over eight words, and is dropped if that is below
  // dropout_byte. One instruction for each word compares all 32. The weights that tie share a
  // further draw, which makes the rate exact.
  FA_DEVICE u32 draw_word(const Problem& problem, Position square, int row) const {
    Chunk bits[2];
    FA_UNROLL for (int i = 0; i < 2; i++) {
      bits[i] = philox({u32(square.key + i), u32(square.query + row), seed_[0], seed_[1]});
    }
    const u32 tie = (bits[0].words[0] * 0x9E3779B9u + bits[1].words[3]) >> 16;
    u32 below = tie < problem.dropout_tie ? ~0u : 0;
    FA_UNROLL for (int i = 0; i < 8; i++) {
      const u32 zeros = ~bits[i / 4].words[i % 4], ones = problem.dropout_byte.bits[i];
      below = (zeros & ones) | (below & (zeros | ones));
    }
    return below;
  }

  // Calls visit(r, c, even, odd, byte). The top bit of that byte of `even` decides column c, and
  // that of `odd` column c + 1.
  template <class Visit>
  FA_DEVICE void for_each_pair(Visit visit) const {
    FA_UNROLL for (int slice = 0; slice < kSlices; slice++) {
      const auto word_of = [&](int row) {
        return ptx::shuffle(words_[slice / 4], 4 * row + slice % 4);
      };
      u32 even, odd;
      if constexpr (kTransposed) {
        even = word_of(lane_column()) << (7 - lane_row(0));
        odd = word_of(lane_column() + 1) << (7 - lane_row(0));
      } else {
        odd = word_of(lane_row(0)) << (6 - lane_column());
        even = odd << 1;
      }
      FA_UNROLL for (int half = 0; half < 2; half++) {
        FA_UNROLL for (int r = 0; r < kLaneRows; r++)
          visit(r, 4 * slice + 2 * half, even, odd, kTransposed ? 2 * half + r : 2 * r + half);
      }
    }
  }

  u32 seed_[2], words_[kWords];
};

}  // namespace fa
