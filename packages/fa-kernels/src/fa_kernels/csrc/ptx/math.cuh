// Scalar arithmetic, and conversions between fp32 and pairs of 16-bit floats.
#pragma once

#include "ptx/base.cuh"

namespace fa::ptx {

FA_DEVICE float infinity() { return __int_as_float(0x7f800000); }
FA_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
FA_DEVICE float abs(float x) { return fabsf(x); }
// Returns the other argument if one is NaN.
FA_DEVICE float max(float a, float b) { return fmaxf(a, b); }

// One instruction each on the special-function unit. The first three are good to about 2^-22 and
// flush subnormals to zero; tanh is good to 2^-11.
FA_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FA_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FA_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FA_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FA_DEVICE float multiply_toward_zero(float a, float b) { return __fmul_rz(a, b); }

FA_DEVICE float truncate_to_bf16(float x) { return __int_as_float(__float_as_int(x) >> 16 << 16); }

// Rounds to nearest. `low` is the element at the lower address.
template <class Element>
FA_DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.%3x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low), "C"(Element::kPtxName));
  return pair;
}

template <class Element>
FA_DEVICE Float2 unpack(u32 pair) {
  Float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.%3 %0, low; cvt.f32.%3 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair), "C"(Element::kPtxName));
  return values;
}

// The low `count` bits set. Counts from 32 up give all ones.
FA_DEVICE u32 low_bits(u32 count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(count));
  return bits;
}

// Each hex digit of `selector` picks one of the eight bytes of low and high. With 8 added, it gives
// that byte's top bit eight times.
FA_DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

}  // namespace fa::ptx
