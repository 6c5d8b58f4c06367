// int8 without VNNI, summed in 16-bit lanes, which takes about half the instructions of 32-bit ones.
//
// A lane sums one group of 16 neighbouring products, and is then widened by a multiply that also
// applies that group's own activation scale. Three bounds keep every sum exact:
// - A group's sum fits 16 bits, because it is at most the product of the two sides' lengths. The
//   weights' shift makes it wrap on the way, and the sum starts from minus that shift's share.
// - vpmaddubsw never saturates, because two activations that it pairs add up to 128 at most.
// - The total fits 32 bits, because the scales of a row's groups add up to less than 2^16.

// A block is 8 words on AVX-512 too.
#if defined(__AVX2__)
#define LANES 8
#endif

#include "matrix.h"

#if HAS_GROUPS

// Rounding adds at most 2 to each length, and (220 + 2) * (145 + 2) is below 2^15.
#define WEIGHT_LENGTH 220.0f
#define ACTIVATION_LENGTH 145.0f
#define PAIR_SUM 127.0f
#define MAX_SCALE 32000.0f
#define MAX_SCALE_SUM 65000.0f

// Four vectors of floats make one block: the first two are its low group, and the others its high.
#define BLOCK_FLOATS (4 * LANES)

// As in `encode`, those vectors lie one of the machine's apart. So on AVX-512 two blocks interleave.
INLINE const float *block_at(const float *x, int at) {
    int rest = at % (4 * MACHINE_LANES);
    return x + at - rest + rest / 4;
}

// A figure of the low group stands in the even lanes, and that of the high group in the odd ones.
INLINE Floats alternate(Floats low, Floats high) { return _mm256_blend_ps(low, high, 0xaa); }

INLINE Floats combine(bool is_sum, Floats a, Floats b) { return is_sum ? a + b : larger(a, b); }

INLINE Floats reduce_groups(bool is_sum, Floats low, Floats high) {
    Floats x = combine(is_sum, alternate(low, high), _mm256_permute_ps(alternate(high, low), 0xb1));
    x = combine(is_sum, x, _mm256_permute_ps(x, 0x4e));
    return combine(is_sum, x, _mm256_permute2f128_ps(x, x, 1));
}

INLINE Floats squares(const float *group) {
    Floats a = load(group), b = load(group + MACHINE_LANES);
    return mul_add(a, a, b * b);
}

INLINE Floats lengths(const float *block) {
    return _mm256_sqrt_ps(reduce_groups(true, squares(block), squares(block + 2 * MACHINE_LANES)));
}

// The largest size that a pair's two products can add up to, for weights from 0 to 1.
INLINE Floats pair_sums(const float *group) {
    Floats a = load(group), b = load(group + MACHINE_LANES);
    return larger(magnitude(a + b), larger(magnitude(a), magnitude(b)));
}

float least_weight_step(const float *x, int width) {
    Floats longest = {0};
    for (int at = 0; at < width; at += BLOCK_FLOATS)
        longest = larger(longest, lengths(block_at(x, at)));
    return fmaxf(longest[0], longest[1]) / WEIGHT_LENGTH;
}

INLINE Floats least_steps(const float *block) {
    Floats pairs = reduce_groups(false, pair_sums(block), pair_sums(block + 2 * MACHINE_LANES));
    return larger(pairs * (1 / PAIR_SUM), lengths(block) * (1 / ACTIVATION_LENGTH));
}

// What the weights' shift adds to the block's two sums, negated.
INLINE uint32_t start_of(Words numbers) {
    __m256i x = _mm256_maddubs_epi16(_mm256_set1_epi8((char)INT8_WEIGHT_SHIFT), (__m256i)numbers);
    __m128i sum = _mm_add_epi16(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    sum = _mm_add_epi16(sum, _mm_shuffle_epi32(sum, 0x4e));
    sum = _mm_add_epi16(sum, _mm_shuffle_epi32(sum, 0xb1));
    return _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sum));
}

float write_groups(const float *x, int width, uint32_t *blocks, int stride) {
    Floats largest = splat(1e-15f), total = {0};
    uint32_t *block = blocks;
    for (int at = 0; at < width; at += BLOCK_FLOATS, block += stride) {
        Floats steps = least_steps(block_at(x, at));
        store(block, steps);
        largest = larger(largest, steps);
        total += steps;
    }
    // Each group's scale is rounded up, by at most 1.
    float unit = (total[0] + total[1]) / (MAX_SCALE_SUM - 2 * width / BLOCK_FLOATS);
    if (!isfinite(unit)) unit = NAN;
    else unit = MAX(unit, MAX(largest[0], largest[1]) / MAX_SCALE);

    block = blocks;
    for (int at = 0; at < width; at += BLOCK_FLOATS, block += stride) {
        Floats scales = _mm256_floor_ps(mul_add(load(block), splat(1 / unit), splat(1)));
        Floats inverses = 1 / (scales * unit);
        Floats halves[] = {_mm256_moveldup_ps(inverses), _mm256_movehdup_ps(inverses)};
        Words numbers = {0}, whole_scales = (Words)(scales + ROUNDER) & 0xffff;
        UNROLL for (int i = 0; i < 4; i++) {
            Floats floats = load(block_at(x, at) + i * MACHINE_LANES);
            Words rounded = (Words)mul_add(floats, halves[i / 2], splat(ROUNDER));
            numbers |= (rounded & 0xff) << 8 * i;
        }
        store(block, (Floats)part_groups(numbers, false));
        uint32_t start = start_of(numbers);
        UNROLL for (int pass = 0; pass < GROUP_PASSES; pass++) {
            block[GROUP_START + 2 * pass] = start >> 16 * pass;
            block[GROUP_SCALE + 2 * pass] = whole_scales[pass];
        }
        if (GROUP_PASSES == 1) block[GROUP_SCALE] |= whole_scales[1] << 16;
    }
    return unit;
}

#else

float least_weight_step(const float *x, int width) { __builtin_trap(); }
float write_groups(const float *x, int width, uint32_t *blocks, int stride) { __builtin_trap(); }

#endif
