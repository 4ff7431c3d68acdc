// The asynchronous tensor-core product of sm_90a, issued by a warpgroup (four warps):
//
//   d (64 x N, fp32) = a (64 x 16) * b (16 x N) + (accumulate ? d : 0),   N = 16, 32, ... 256.
//
// Warp w holds rows 16w to 16w+15 of d, laid out as for mma.sync. b is in shared memory, named by a
// 64-bit descriptor; a is too, or else in registers. A shared operand is stored with the 16-long
// reduction axis contiguous, unless it is marked as transposed.
#pragma once

#include "ptx/base.cuh"
#include "ptx/wgmma_operands.cuh"

namespace fa::ptx {

// Orders this thread's register writes before the wgmmas that follow.
FA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of wgmmas.
FA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest kPending groups. Until then their registers are off limits.
template <int kPending>
FA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that a wgmma goes on using its registers after it is issued. Pinning
// them beside a fence or a wait keeps their reads and writes on the right side of it.
FA_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FA_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
FA_DEVICE void pin(T (&values)[kCount]) {
  FA_UNROLL for (T& value : values)
    pin(value);
}

// clang-format off
// Pieces of the instruction, each given the numbers of the eight inputs. The first two inputs are
// the same in both forms.
#define FA_PREDICATE(accumulate, ...) "{ .reg .pred add; setp.ne.b32 add, %" #accumulate ", 0; "
#define FA_TYPES(accumulate, type, ...) ".f32.%" #type ".%" #type " "
#define FA_A_IN_REGISTERS(accumulate, type, a0, a1, a2, a3, b, transpose_b) \
  ", {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", add, 1, 1, %" #transpose_b "; }"
#define FA_A_IN_SHARED(accumulate, type, a, b, transpose_a, transpose_b, ...) \
  ", %" #a ", %" #b ", add, 1, 1, %" #transpose_a ", %" #transpose_b "; }"

#define FA_INSTRUCTION(width, n, INPUTS)                                  \
  FA_EIGHT_##n(FA_PREDICATE) "wgmma.mma_async.sync.aligned.m64n" #width "k16" \
  FA_EIGHT_##n(FA_TYPES) FA_ACCUMULATOR_NAMES(n) FA_EIGHT_##n(INPUTS)

#define FA_DEFINE_WGMMA(width, n)                                                          \
  template <class Element, bool kTransposeB>                                               \
  FA_DEVICE void wgmma(float (&d)[width / 2], const u32 (&a)[4], u64 b, bool accumulate) { \
    asm volatile(FA_INSTRUCTION(width, n, FA_A_IN_REGISTERS)                               \
                 : FA_ACCUMULATOR_BINDINGS(n)                                              \
                 : "r"(int(accumulate)), "C"(Element::kPtxName), "r"(a[0]), "r"(a[1]),     \
                   "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kTransposeB)));                   \
  }                                                                                        \
  template <class Element, bool kTransposeA, bool kTransposeB>                             \
  FA_DEVICE void wgmma(float (&d)[width / 2], u64 a, u64 b, bool accumulate) {             \
    asm volatile(FA_INSTRUCTION(width, n, FA_A_IN_SHARED)                                  \
                 : FA_ACCUMULATOR_BINDINGS(n)                                              \
                 : "r"(int(accumulate)), "C"(Element::kPtxName), "l"(a), "l"(b),           \
                   "n"(int(kTransposeA)), "n"(int(kTransposeB)));                          \
  }

FA_DEFINE_WGMMA(16, 1)  FA_DEFINE_WGMMA(32, 2)  FA_DEFINE_WGMMA(48, 3)  FA_DEFINE_WGMMA(64, 4)
FA_DEFINE_WGMMA(80, 5)  FA_DEFINE_WGMMA(96, 6)  FA_DEFINE_WGMMA(112, 7)  FA_DEFINE_WGMMA(128, 8)
FA_DEFINE_WGMMA(144, 9)  FA_DEFINE_WGMMA(160, 10)  FA_DEFINE_WGMMA(176, 11)  FA_DEFINE_WGMMA(192, 12)
FA_DEFINE_WGMMA(208, 13)  FA_DEFINE_WGMMA(224, 14)  FA_DEFINE_WGMMA(240, 15)
FA_DEFINE_WGMMA(256, 16)
// clang-format on

}  // namespace fa::ptx
