// Scalar arithmetic. The special functions are exact here, but flush subnormals as a GPU does.
#pragma once

#include "machine/instructions.h"

namespace fa::ptx {

inline float infinity() { return __builtin_inff(); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }

inline float multiply_toward_zero(float a, float b) {
  const float nearest = a * b;
  const bool rounded_away = abs(nearest) > __builtin_fabs(double(a) * b);
  return rounded_away ? __builtin_bit_cast(float, __builtin_bit_cast(u32, nearest) - 1) : nearest;
}

inline float truncate_to_bf16(float x) {
  return __builtin_bit_cast(float, __builtin_bit_cast(u32, x) >> 16 << 16);
}

inline float exp2(float x) { return emulator::exp2(x); }
inline float log2(float x) { return emulator::log2(x); }
inline float reciprocal(float x) { return emulator::reciprocal(x); }
inline float tanh(float x) { return emulator::tanh(x); }

template <class Element>
u32 pack(float low, float high) {
  return emulator::pack(emulator::kFormatOf<Element>, low, high);
}

template <class Element>
Float2 unpack(u32 pair) {
  return emulator::unpack(emulator::kFormatOf<Element>, pair);
}

inline u32 low_bits(u32 count) { return count < 32 ? (1u << count) - 1 : ~0u; }

inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 bytes = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const u32 byte = (u64(high) << 32 | low) >> selector % 8 * 8 & 0xff;
    bytes |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return bytes;
}

}  // namespace fa::ptx
