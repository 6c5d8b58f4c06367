// One multiply-and-add of words, for each number format and instruction set.
#pragma once

#include "matrix.h"

#if LANES == 16 && HAS_VNNI
INLINE Words dot_int16(Words sum, Words w, Words x) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
INLINE Words dot_int8(Words sum, Words w, Words x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
#elif HAS_VNNI
// Without the prefix these would be AVX-512's instructions of the same names.
INLINE Words dot_int16(Words sum, Words w, Words x) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
    return sum;
}
INLINE Words dot_int8(Words sum, Words w, Words x) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
    return sum;
}
#elif LANES >= 8
INLINE Words dot_int16(Words sum, Words w, Words x) {
    // Without this, the compiler multiplies ahead and runs out of registers.
    Words product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(product)
            : "v"(w), "v"(x));
    return sum;
}
// Each word of `sum` is two 16-bit sums. groups.c says why they fit.
INLINE Words dot_int8(Words sum, Words w, Words x) {
    Words product;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
            : "+v"(sum), "=&v"(product)
            : "v"(w), "v"(x));
    return sum;
}
#elif defined(__aarch64__)
INLINE Words dot_int16(Words sum, Words w, Words x) {
    int16x8_t a = (int16x8_t)w, b = (int16x8_t)x;
    int32x4_t low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
    return sum + (Words)vpaddq_s32(low, vmull_high_s16(a, b));
}
INLINE Words dot_int8(Words sum, Words w, Words x) {
    int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#if HAS_DOTPROD
    return (Words)vdotq_s32((int32x4_t)sum, a, b);
#else
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (Words)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}
#else
INLINE Words dot_fields(int bits, Words sum, Words w, Words x) {
    UNROLL for (int shift = 0; shift < 32; shift += bits)
        sum += (Words)(((Ints)(w << shift) >> (32 - bits)) * ((Ints)(x << shift) >> (32 - bits)));
    return sum;
}
INLINE Words dot_int16(Words sum, Words w, Words x) { return dot_fields(16, sum, w, x); }
INLINE Words dot_int8(Words sum, Words w, Words x) { return dot_fields(8, sum, w, x); }
#endif

#if HAS_I8MM
// Two words of each of two rows, times those two words of four outputs. `left` holds the first
// two outputs of one row and then of the other, and `right` the last two.
INLINE void dot_two_rows(Words *left, Words *right, Words w0, Words w1, const uint32_t *x,
                         int stride) {
    int8x16_t rows = vcombine_s8(vld1_s8((const int8_t *)x), vld1_s8((const int8_t *)(x + stride)));
    uint32x4x2_t outputs = vzipq_u32((uint32x4_t)w0, (uint32x4_t)w1);
    *left = (Words)vmmlaq_s32((int32x4_t)*left, rows, (int8x16_t)outputs.val[0]);
    *right = (Words)vmmlaq_s32((int32x4_t)*right, rows, (int8x16_t)outputs.val[1]);
}
// Turns those into the sums of the first row and of the second.
INLINE void part_rows(Words *left, Words *right) {
    uint64x2_t a = (uint64x2_t)*left, b = (uint64x2_t)*right;
    *left = (Words)vzip1q_u64(a, b);
    *right = (Words)vzip2q_u64(a, b);
}
#else
INLINE void dot_two_rows(Words *left, Words *right, Words w0, Words w1, const uint32_t *x,
                         int stride) { __builtin_trap(); }
INLINE void part_rows(Words *left, Words *right) { __builtin_trap(); }
#endif

// As the dot products, with nothing to add to.
#if LANES >= 8 && !HAS_VNNI
INLINE Words multiply_int16(Words w, Words x) {
    __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(w) : "v"(w), "v"(x));
    return w;
}
INLINE Words multiply_int8(Words w, Words x) {
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(w) : "v"(w), "v"(x));
    return w;
}
#elif LANES == 16
INLINE Words multiply_int16(Words w, Words x) {
    return (Words)_mm512_madd_epi16((__m512i)w, (__m512i)x);
}
INLINE Words multiply_int8(Words w, Words x) { return dot_int8((Words){0}, w, x); }
#else
INLINE Words multiply_int16(Words w, Words x) { return dot_int16((Words){0}, w, x); }
INLINE Words multiply_int8(Words w, Words x) { return dot_int8((Words){0}, w, x); }
#endif

INLINE Words dot(int format, Words sum, Words w, Words x) {
    if (format == FORMAT_BF16) return (Words)dot_bf16((Floats)sum, (Floats)w, (Floats)x);
    return format == FORMAT_INT16 ? dot_int16(sum, w, x) : dot_int8(sum, w, x);
}
