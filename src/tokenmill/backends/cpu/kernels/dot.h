// One multiply-and-add of words, for each number format and instruction set.
#pragma once

#include "matrix.h"

#if LANES == 16
INLINE Words dot_int16(Words sum, Words w, Words x) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
INLINE Words dot_int8(Words sum, Words w, Words x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
#elif LANES == 8
INLINE Words dot_int16(Words sum, Words w, Words x) {
    // Without this, the compiler multiplies ahead and runs out of registers.
    Words product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(w), "x"(x));
    return sum;
}
// Each word of `sum` is two 16-bit sums. groups.c says why they fit.
INLINE Words dot_int8(Words sum, Words w, Words x) {
    Words product;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(w), "x"(x));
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
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (Words)vpadalq_s16((int32x4_t)sum, pairs);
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

// The same, with nothing to add to.
#if LANES == 8 && !HAS_VNNI
INLINE Words multiply_int16(Words w, Words x) {
    __asm__ volatile("vpmaddwd %2, %1, %0" : "=x"(w) : "x"(w), "x"(x));
    return w;
}
INLINE Words multiply_int8(Words w, Words x) {
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=x"(w) : "x"(w), "x"(x));
    return w;
}
#else
INLINE Words multiply_int16(Words w, Words x) { return dot_int16((Words){0}, w, x); }
INLINE Words multiply_int8(Words w, Words x) { return dot_int8((Words){0}, w, x); }
#endif

INLINE Words dot(int format, Words sum, Words w, Words x) {
    if (format == FORMAT_BF16) return (Words)dot_bf16((Floats)sum, (Floats)w, (Floats)x);
    return format == FORMAT_INT16 ? dot_int16(sum, w, x) : dot_int8(sum, w, x);
}
