// What generated code is written in. Integers behave as in PyTorch.
#pragma once

#include "attention/matrix_fragment.cuh"
#include "ptx/libm.cuh"
#include "ptx/reduce.cuh"

#define FA_NOT_INLINED __device__ __attribute__((noinline))

namespace fa {

// A long program shares one copy of each long function.
template <auto kFunction, class... Operands>
FA_NOT_INLINED auto outlined(Operands... operands) {
  return kFunction(operands...);
}

// Positions past a sequence's end are evaluated too, so dividing by 0 must not trap. It gives 0.
template <class T>
FA_DEVICE T trunc_divide(T a, T b) {
  return b == 0 ? 0 : b == -1 ? T(0 - u64(a)) : a / b;
}

template <class T>
FA_DEVICE T trunc_remainder(T a, T b) {
  return b == 0 ? 0 : T(u64(a) - u64(trunc_divide(a, b)) * u64(b));  // shares the division
}

template <class T>
FA_DEVICE T floor_divide(T a, T b) {
  return trunc_divide(a, b) - (trunc_remainder(a, b) != 0 && (a < 0) != (b < 0));
}

template <class T>
FA_DEVICE T floor_remainder(T a, T b) {
  const T rest = trunc_remainder(a, b);
  return rest != 0 && (a < 0) != (b < 0) ? rest + b : rest;
}

FA_DEVICE i64 shift_left(i64 a, i64 bits) { return u64(bits) < 64 ? u64(a) << bits : 0; }
FA_DEVICE i64 shift_right(i64 a, i64 bits) { return a >> (u64(bits) < 64 ? bits : 63); }

FA_DEVICE i64 integer_power(i64 base, i64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  u64 power = 1, square = base;
  for (u64 bits = exponent < 0 ? exponent & 1 : exponent; bits; bits /= 2, square *= square)
    power *= bits % 2 ? square : 1;
  return power;
}

// A negative index counts from the end. One that is out of range reads the axis's last entry.
template <bool kMayBeNegative, class T>
FA_DEVICE u32 within(T index, int size) {
  if (kMayBeNegative && index < 0) index += size;
  if constexpr (sizeof(T) == 4) return u32(index) < u32(size - 1) ? index : size - 1;
  return u64(index) < u32(size - 1) ? index : size - 1;
}

template <class T>
FA_DEVICE T load_at(const char* address) {
  return ptx::load_global(reinterpret_cast<const T*>(address));
}

FA_DEVICE float widen_bfloat16(u16 bits) { return ptx::float_from_bits(u32(bits) << 16); }
FA_DEVICE float widen_float16(u16 bits) { return ptx::unpack<fp16>(bits).x; }

template <class Element>
FA_DEVICE float round_to(float x) {
  return ptx::unpack<Element>(ptx::pack<Element>(x, 0)).x;
}

}  // namespace fa
