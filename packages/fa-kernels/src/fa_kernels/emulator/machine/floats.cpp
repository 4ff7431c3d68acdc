// 16-bit floats, and the special-function unit.
#include "machine/floats.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace fa::emulator {

namespace {

constexpr u16 kCanonicalNan = 0x7fff;
constexpr int kFp16Shift = 13;                 // how many more mantissa bits fp32 has
constexpr u32 kFp16Rebias = (127 - 15) << 23;  // and how much larger its exponent bias is

// Drops `shift` bits, rounding to nearest and ties to even.
u32 round_off(u32 bits, int shift) {
  return (bits + (1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

u16 narrow(Format format, float x) {
  if (std::isnan(x)) return kCanonicalNan;
  const u32 bits = std::bit_cast<u32>(x);
  if (format == Format::bf16) return round_off(bits, 16);
  const u16 sign = bits >> 16 & 0x8000;
  const float size = std::fabs(x);
  if (size >= 0x1p16f) return sign | 0x7c00;
  // Beside 0.5 the last place of fp32 is 2^-24, as in a subnormal fp16, so the addition rounds.
  if (size < 0x1p-14f) return sign | u16(std::bit_cast<u32>(size + 0.5f));
  return sign | round_off(std::bit_cast<u32>(size) - kFp16Rebias, kFp16Shift);
}

// Selects with masks, so that loops over it are vectorised.
inline float widen_fp16(u32 half) {
  const int size = half & 0x7fff;
  const u32 is_special = -u32(size >= 0x7c00), is_subnormal = -u32(size < 0x400);
  const u32 normal = (size << kFp16Shift) + kFp16Rebias + (is_special & kFp16Rebias);
  const u32 subnormal = std::bit_cast<u32>(size * 0x1p-24f);
  return std::bit_cast<float>((half ^ size) << 16 | (is_subnormal & subnormal) |
                              (~is_subnormal & normal));
}

float flush(float x) { return std::fabs(x) < FLT_MIN ? std::copysign(0.f, x) : x; }

}  // namespace

void widen(Format format, const u16* __restrict from, float* __restrict to, int count) {
  if (format == Format::bf16) {
    for (int i = 0; i < count; i++) to[i] = std::bit_cast<float>(u32(from[i]) << 16);
  } else {
    for (int i = 0; i < count; i++) to[i] = widen_fp16(from[i]);
  }
}

void multiply_add(float* __restrict d, const float* a, const float* b, int width) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  constexpr int kRowsAtOnce = 8;  // independent sums that fit the host's registers
  for (int col = 0; col < width; col += 8) {
    for (int top = 0; top < kSlice; top += kRowsAtOnce) {
      Eight sums[kRowsAtOnce] = {};
      for (int k = 0; k < kSlice; k++) {
        const Eight b_row = *reinterpret_cast<const Eight*>(b + k * width + col);
        for (int r = 0; r < kRowsAtOnce; r++) sums[r] += a[(top + r) * kSlice + k] * b_row;
      }
      for (int r = 0; r < kRowsAtOnce; r++) {
        *reinterpret_cast<Eight*>(d + (top + r) * width + col) += sums[r];
      }
    }
  }
}

u32 pack(Format format, float low, float high) {
  return narrow(format, low) | u32(narrow(format, high)) << 16;
}

Float2 unpack(Format format, u32 pair) {
  const u16 halves[] = {u16(pair), u16(pair >> 16)};
  float values[2];
  widen(format, halves, values, 2);
  return {values[0], values[1]};
}

// The first test only spares the library its slow path, which masked scores would take.
float exp2(float x) { return x < -127 ? 0 : flush(std::exp2(x)); }
float log2(float x) { return std::log2(flush(x)); }
float reciprocal(float x) { return flush(1 / flush(x)); }
float tanh(float x) { return std::tanh(x); }

}  // namespace fa::emulator
