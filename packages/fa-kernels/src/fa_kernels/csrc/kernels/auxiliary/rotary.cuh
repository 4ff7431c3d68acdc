// Rotary position embedding: rotates pairs of a row's columns by angles that depend on its
// position.
#pragma once

#include "attention/problem.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"

namespace fa::auxiliary {

// fa_kernels/problem/params.py reads it.
struct Rotary {
  const void* cos;  // (positions, columns / 2), of the rows' element type
  const void* sin;
  i64 cos_stride, sin_stride;
  int positions;
  int columns;      // those further right are left alone; 0 without rotary
  int interleaved;  // pairs are neighbours, and not column c with c + columns / 2

  // The eight columns of `row` from `column` on, rotated.
  template <class Element>
  FA_DEVICE Chunk load(const Element* row, int column, int position) const {
    Chunk chunk = ptx::load_global(reinterpret_cast<const Chunk*>(row + column));
    if (column >= columns) return chunk;
    position = clamp(position, 0, positions - 1);
    const Element* cosines = static_cast<const Element*>(cos) + position * cos_stride;
    const Element* sines = static_cast<const Element*>(sin) + position * sin_stride;

    if (interleaved) {
      FA_UNROLL for (int word = 0; word < kWords; word += 2) {
        const Float2 c = two(cosines + column / 2 + word), s = two(sines + column / 2 + word);
        chunk.words[word] = rotate<Element>(chunk.words[word], c.x, s.x);
        chunk.words[word + 1] = rotate<Element>(chunk.words[word + 1], c.y, s.y);
      }
    } else {
      const bool first_half = column < columns / 2;
      const int angle = first_half ? column : column - columns / 2;
      const Element* partners = row + (first_half ? column + columns / 2 : angle);
      const float sign = first_half ? -1 : 1;
      FA_UNROLL for (int word = 0; word < kWords; word++) {
        const Float2 c = two(cosines + angle + 2 * word), s = two(sines + angle + 2 * word);
        const Float2 own = ptx::unpack<Element>(chunk.words[word]);
        const Float2 other = two(partners + 2 * word);
        chunk.words[word] = ptx::pack<Element>(own.x * c.x + sign * other.x * s.x,
                                               own.y * c.y + sign * other.y * s.y);
      }
    }
    return chunk;
  }

 private:
  static constexpr int kWords = sizeof(Chunk) / sizeof(u32);

  template <class Element>
  static FA_DEVICE Float2 two(const Element* address) {
    return ptx::unpack<Element>(ptx::load_global(reinterpret_cast<const u32*>(address)));
  }

  template <class Element>
  static FA_DEVICE u32 rotate(u32 pair, float cosine, float sine) {
    const Float2 point = ptx::unpack<Element>(pair);
    return ptx::pack<Element>(point.x * cosine - point.y * sine, point.x * sine + point.y * cosine);
  }
};

}  // namespace fa::auxiliary
