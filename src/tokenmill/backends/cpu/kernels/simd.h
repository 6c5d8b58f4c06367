// Vectors for each instruction set. The other files are written once, against these.
//
// The build turns off contraction, so a multiply and an add are fused only where `mul_add` says
// so. That keeps the bits equal between the variants of a loop for different row counts.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define MACHINE_LANES 16
#include <immintrin.h>
#elif defined(__AVX2__)
#define MACHINE_LANES 8
#include <immintrin.h>
#else
#define MACHINE_LANES 4
#if defined(__aarch64__)
#include <arm_neon.h>
#endif
#endif

// A file may ask for narrower vectors than the machine's.
#ifndef LANES
#define LANES MACHINE_LANES
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

#if defined(__ARM_FEATURE_DOTPROD)
#define HAS_DOTPROD 1
#else
#define HAS_DOTPROD 0
#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
#define HAS_I8MM 1
#else
#define HAS_I8MM 0
#endif

#if defined(__AVX512BF16__)
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

// With a check on every access, all the copies of a loop would take minutes to compile.
#if defined(__SANITIZE_ADDRESS__)
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOG2_E 1.44269504f

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

// Adding this leaves the nearest integer in a float's low bits.
#define ROUNDER 12582912.0f

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Words splat_word(uint32_t x) { return x + (Words){0}; }
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }

INLINE void prefetch_span(const void *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) prefetch((uintptr_t)start + at);
}

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Ints lane_ids(void) {
    static const int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(ids);
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// The vector at `row + at`, with `fill` from `width` on. Rows are padded, so the read is safe.
INLINE Floats load_within(const float *row, int at, int width, float fill) {
    Floats x = load(row + at);
    return at + LANES <= width ? x : choose(lane_ids() < width - at, x, splat(fill));
}

// `larger` and `smaller` give `b` if either is NaN. `swap_lanes` trades lane i with i ^ distance.
#if LANES == 16
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE unsigned lanes_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE Floats widen_fp16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Halves narrow_fp16(Floats x) { return (Halves)_mm512_cvtps_ph(x, 0); }
INLINE Floats swap_lanes(Floats x, int distance) {
    return _mm512_permutexvar_ps((__m512i)(lane_ids() ^ distance), x);
}
#elif LANES == 8
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE unsigned lanes_at_least(Floats a, Floats b) { return _mm256_movemask_ps((Floats)(a >= b)); }
INLINE Floats widen_fp16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Halves narrow_fp16(Floats x) { return (Halves)_mm256_cvtps_ph(x, 0); }
INLINE Floats swap_lanes(Floats x, int distance) {
    return _mm256_permutevar8x32_ps(x, (__m256i)(lane_ids() ^ distance));
}
#else
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats swap_lanes(Floats x, int d) { return (Floats){x[d], x[1 ^ d], x[2 ^ d], x[3 ^ d]}; }
INLINE unsigned lanes_at_least(Floats a, Floats b) {
    Ints bits = (a >= b) & (Ints){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}
#if defined(__aarch64__)
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats widen_fp16(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Halves narrow_fp16(Floats x) { return (Halves)vcvt_f16_f32(x); }
#else
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats widen_fp16(Halves x) {
    Words bits = __builtin_convertvector(x, Words);
    Ints size = (Ints)(bits & 0x7fff);
    Floats normal = (Floats)((size << 13) + (112 << 23));
    Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24f;
    Floats value = choose(size < 0x400, subnormal, choose(size < 0x7c00, normal, splat(NAN)));
    return (Floats)((Words)value | (bits & 0x8000) << 16);
}
// For NaN, or values within fp16's range.
INLINE Halves narrow_fp16(Floats x) {
    Words size = (Words)x & 0x7fffffff;
    Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Floats subnormal = (Floats)((Words)((Floats)size + 0.5f) & 0x7ff);
    Words bits = (Words)choose((Floats)size < 0x1p-14f, subnormal, (Floats)normal);
    return __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000) | (Words)(x != x), Halves);
}
#endif
#endif

INLINE Floats load_fp16(const void *from) {
    Halves x;
    memcpy(&x, from, sizeof x);
    return widen_fp16(x);
}

#if HAS_BF16 && LANES == 16
// Two vectors as one of bf16, in order: each 32-bit word holds two neighbours.
INLINE Floats narrow_bf16(Floats first, Floats second) {
    return (Floats)_mm512_cvtne2ps_pbh(second, first);
}
INLINE Floats dot_bf16(Floats sum, Floats a, Floats b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
INLINE Floats narrow_bf16(Floats first, Floats second) { __builtin_trap(); }
INLINE Floats dot_bf16(Floats sum, Floats a, Floats b) { __builtin_trap(); }
#endif

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Floats square_root(Floats x) {
#if LANES == 16
    return _mm512_sqrt_ps(x);
#else
    UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
#endif
}

// Both give the result in every lane.
INLINE Floats sum_lanes(Floats x) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) x += swap_lanes(x, distance);
    return x;
}

INLINE Floats max_lanes(Floats x) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
        x = larger(x, swap_lanes(x, distance));
    return x;
}

// 2^x to within 3e-6 of its value. Exactly 1 at 0, and exactly 0 at minus infinity.
INLINE Floats power_of_two(Floats x) {
#if LANES == 16
    Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT), whole = x - rest;
#else
    x = smaller(splat(127), larger(splat(-127), x));
    Floats whole = x + ROUNDER, rest = x - (whole - ROUNDER);
#endif
    Floats y = mul_add(splat(0.00958285322f), rest, splat(0.0559064262f));
    y = mul_add(y, rest, splat(0.240240986f));
    y = mul_add(y, rest, splat(0.693124193f));
    y = mul_add(y, rest, splat(1));
#if LANES == 16
    return _mm512_scalef_ps(y, whole);
#else
    return y * (Floats)(((Words)whole + 127) << 23);
#endif
}

INLINE Floats soft_cap(Floats x, float cap) {
    return cap - 2 * cap / (power_of_two(x * (2 * LOG2_E / cap)) + 1);
}
