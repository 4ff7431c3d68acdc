// Operand lists for wgmma.cuh. Inline PTX names each register by its number, and a wgmma of width
// 16n has 8n accumulators, so the lists are built eight at a time. The next eight numbers, which
// FA_EIGHT_n gives, then belong to the instruction's inputs.
#pragma once

#define FA_EIGHT_0(F) F(0, 1, 2, 3, 4, 5, 6, 7)
#define FA_EIGHT_1(F) F(8, 9, 10, 11, 12, 13, 14, 15)
#define FA_EIGHT_2(F) F(16, 17, 18, 19, 20, 21, 22, 23)
#define FA_EIGHT_3(F) F(24, 25, 26, 27, 28, 29, 30, 31)
#define FA_EIGHT_4(F) F(32, 33, 34, 35, 36, 37, 38, 39)
#define FA_EIGHT_5(F) F(40, 41, 42, 43, 44, 45, 46, 47)
#define FA_EIGHT_6(F) F(48, 49, 50, 51, 52, 53, 54, 55)
#define FA_EIGHT_7(F) F(56, 57, 58, 59, 60, 61, 62, 63)
#define FA_EIGHT_8(F) F(64, 65, 66, 67, 68, 69, 70, 71)
#define FA_EIGHT_9(F) F(72, 73, 74, 75, 76, 77, 78, 79)
#define FA_EIGHT_10(F) F(80, 81, 82, 83, 84, 85, 86, 87)
#define FA_EIGHT_11(F) F(88, 89, 90, 91, 92, 93, 94, 95)
#define FA_EIGHT_12(F) F(96, 97, 98, 99, 100, 101, 102, 103)
#define FA_EIGHT_13(F) F(104, 105, 106, 107, 108, 109, 110, 111)
#define FA_EIGHT_14(F) F(112, 113, 114, 115, 116, 117, 118, 119)
#define FA_EIGHT_15(F) F(120, 121, 122, 123, 124, 125, 126, 127)
#define FA_EIGHT_16(F) F(128, 129, 130, 131, 132, 133, 134, 135)

#define FA_AFTER_FIRST_1(F)
#define FA_AFTER_FIRST_2(F) FA_AFTER_FIRST_1(F) FA_EIGHT_1(F)
#define FA_AFTER_FIRST_3(F) FA_AFTER_FIRST_2(F) FA_EIGHT_2(F)
#define FA_AFTER_FIRST_4(F) FA_AFTER_FIRST_3(F) FA_EIGHT_3(F)
#define FA_AFTER_FIRST_5(F) FA_AFTER_FIRST_4(F) FA_EIGHT_4(F)
#define FA_AFTER_FIRST_6(F) FA_AFTER_FIRST_5(F) FA_EIGHT_5(F)
#define FA_AFTER_FIRST_7(F) FA_AFTER_FIRST_6(F) FA_EIGHT_6(F)
#define FA_AFTER_FIRST_8(F) FA_AFTER_FIRST_7(F) FA_EIGHT_7(F)
#define FA_AFTER_FIRST_9(F) FA_AFTER_FIRST_8(F) FA_EIGHT_8(F)
#define FA_AFTER_FIRST_10(F) FA_AFTER_FIRST_9(F) FA_EIGHT_9(F)
#define FA_AFTER_FIRST_11(F) FA_AFTER_FIRST_10(F) FA_EIGHT_10(F)
#define FA_AFTER_FIRST_12(F) FA_AFTER_FIRST_11(F) FA_EIGHT_11(F)
#define FA_AFTER_FIRST_13(F) FA_AFTER_FIRST_12(F) FA_EIGHT_12(F)
#define FA_AFTER_FIRST_14(F) FA_AFTER_FIRST_13(F) FA_EIGHT_13(F)
#define FA_AFTER_FIRST_15(F) FA_AFTER_FIRST_14(F) FA_EIGHT_14(F)
#define FA_AFTER_FIRST_16(F) FA_AFTER_FIRST_15(F) FA_EIGHT_15(F)

#define FA_NAMES(a, b, c, e, f, g, h, i) \
  "%" #a ", %" #b ", %" #c ", %" #e ", %" #f ", %" #g ", %" #h ", %" #i
#define FA_MORE_NAMES(...) ", " FA_NAMES(__VA_ARGS__)
#define FA_ACCUMULATOR_NAMES(n) "{" FA_EIGHT_0(FA_NAMES) FA_AFTER_FIRST_##n(FA_MORE_NAMES) "}"

#define FA_BINDINGS(a, b, c, e, f, g, h, i) \
  "+f"(d[a]), "+f"(d[b]), "+f"(d[c]), "+f"(d[e]), "+f"(d[f]), "+f"(d[g]), "+f"(d[h]), "+f"(d[i])
#define FA_MORE_BINDINGS(...) , FA_BINDINGS(__VA_ARGS__)
#define FA_ACCUMULATOR_BINDINGS(n) FA_EIGHT_0(FA_BINDINGS) FA_AFTER_FIRST_##n(FA_MORE_BINDINGS)
