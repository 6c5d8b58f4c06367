// Activations for quantized weights, in blocks of 32 columns.
//
// As bytes, each group of 16 has a scale of its own, which is an integer times the row's. The sum
// of a group's products fits 16 bits, so one multiply both scales and widens it.
#include "codes.h"

#define LEAST_PEAK 1e-15f

// The block's columns, in the weights' order.
INLINE const float *gather(const Codes *codes, const float *in, int start, float *spare) {
    if (!codes->order) return in + start;
    for (int at = 0; at < BLOCK_COLUMNS; at++) {
        int column = codes->order[start + at];
        spare[at] = column < 0 ? 0 : in[column];
    }
    return spare;
}

// The least step at which a group's numbers fit bytes, and its sum with any levels fits 16 bits.
INLINE float least_step(const float *group, int max_level) {
    Floats peak = {0}, above = {0}, below = {0};
    UNROLL for (int at = 0; at < GROUP_COLUMNS; at += LANES) {
        Floats x = load(group + at);
        peak = larger(peak, magnitude(x));
        above += larger(x, splat(0));
        below -= smaller(x, splat(0));
    }
    float step = max_lanes(peak)[0] * (1.0f / 127);
    if (LANES == 4 || max_level * 127 * GROUP_COLUMNS <= INT16_MAX) return step;
    // Rounding adds at most a half for each number.
    float most = INT16_MAX / max_level - GROUP_COLUMNS / 2 - 1;
    return MAX(step, larger(sum_lanes(above), sum_lanes(below))[0] / most);
}

// Rounds `count` numbers to multiples of `step`, and gives the sum of the integers.
INLINE float round_numbers(const float *x, int count, float step, int32_t *numbers) {
    Floats inverse = splat(1 / step), total = {0};
    UNROLL for (int at = 0; at < count; at += LANES) {
        Floats rounded = mul_add(load(x + at), inverse, splat(ROUNDER));
        total += rounded - ROUNDER;
        store(numbers + at, (Floats)((Words)rounded - (Words)splat(ROUNDER)));
    }
    return sum_lanes(total)[0];
}

INLINE void write_bytes(const int32_t *numbers, uint32_t *to) {
#if IS_PAIRED
    __m256i x[4];
    memcpy(x, numbers, sizeof x);
    __m256i low = _mm256_packs_epi32(x[0], x[1]), high = _mm256_packs_epi32(x[2], x[3]);
    __m256i both = _mm256_packs_epi16(low, high);
    both = _mm256_unpacklo_epi16(both, _mm256_srli_si256(both, 8));
    _mm256_storeu_si256((__m256i *)to, _mm256_permute4x64_epi64(both, 0xd8));
#else
    for (int at = 0; at < BLOCK_COLUMNS; at++) ((int8_t *)to)[at] = numbers[at];
#endif
}

// `tail` holds the two groups' least steps.
INLINE void write_byte_block(const Codes *codes, const float *x, float unit, uint32_t *block) {
    uint32_t *tail = block + CODE_WORDS, scales[2];
    int32_t numbers[BLOCK_COLUMNS];
    float steps[2], sums[2];
    memcpy(steps, tail, sizeof steps);
    UNROLL for (int group = 0; group < 2; group++) {
        int at = group * GROUP_COLUMNS;
        scales[group] = (int)(steps[group] / unit) + 1;
        sums[group] = round_numbers(x + at, GROUP_COLUMNS, scales[group] * unit, numbers + at);
        sums[group] *= scales[group];
    }
    write_bytes(numbers, block);
    if (IS_PAIRED) scales[1] <<= 16;
    if (IS_PAIRED && !codes->is_split) scales[0] |= scales[1];
    if (!codes->is_split) sums[0] += sums[1];
    memcpy(tail + AT_SCALES, scales, sizeof scales);
    memcpy(tail + AT_SUMS, sums, sizeof sums);
}

// A word of weights is widened to two: its bytes 0 and 2, and then 1 and 3.
INLINE void write_short_block(const float *x, float unit, uint32_t *block) {
    int32_t numbers[BLOCK_COLUMNS];
    float sum = round_numbers(x, BLOCK_COLUMNS, unit, numbers);
    for (int k = 0; k < BLOCK_COLUMNS / 2; k++) {
        const int32_t *first = numbers + 2 * k - k % 2;
        block[k] = (uint16_t)first[0] | (uint32_t)first[2] << 16;
    }
    memcpy(block + BLOCK_COLUMNS / 2 + AT_SUMS, &sum, sizeof sum);
}

INLINE void write_float_block(const float *x, uint32_t *block) {
    Floats total = {0};
    UNROLL for (int at = 0; at < BLOCK_COLUMNS; at += LANES) total += load(x + at);
    float sum = sum_lanes(total)[0];
    memcpy(block, x, BLOCK_COLUMNS * sizeof *x);
    memcpy(block + BLOCK_COLUMNS + AT_SUMS, &sum, sizeof sum);
}

float write_blocks(const Matrix *matrix, const float *in, uint32_t *blocks, int stride) {
    const Codes codes = matrix->codes;
    const int format = matrix->format;
    float spare[BLOCK_COLUMNS], largest = LEAST_PEAK;
    Floats peak = splat(LEAST_PEAK), poison = {0};
    uint32_t *block = blocks;
    for (int start = 0; start < codes.width; start += BLOCK_COLUMNS, block += stride) {
        const float *x = gather(&codes, in, start, spare);
        UNROLL for (int at = 0; at < BLOCK_COLUMNS; at += LANES) {
            peak = larger(peak, magnitude(load(x + at)));
            poison = (Floats)((Ints)poison | (Ints)(load(x + at) * 0));
        }
        if (format != FORMAT_BYTES) continue;
        float steps[] = {least_step(x, codes.max_level),
                         least_step(x + GROUP_COLUMNS, codes.max_level)};
        memcpy(block + CODE_WORDS, steps, sizeof steps);
        largest = MAX(largest, MAX(steps[0], steps[1]));
    }
    // The results of a row that is not finite are NaN, whatever its blocks hold.
    if (sum_lanes(poison)[0] != 0 || !isfinite(largest)) return NAN;

    // A block's scaled sum must fit 32 bits, also where a group's does not fit 16.
    int most = INT32_MAX / (127 * BLOCK_COLUMNS * MIN(codes.max_level, 128));
    float unit = largest / ((LANES > 4 ? INT16_MAX : MIN(most, INT16_MAX)) - 2);
    if (format != FORMAT_BYTES) unit = format == FORMAT_SHORTS ? max_lanes(peak)[0] / INT16_MAX : 1;
    block = blocks;
    for (int start = 0; start < codes.width; start += BLOCK_COLUMNS, block += stride) {
        const float *x = gather(&codes, in, start, spare);
        if (format == FORMAT_BYTES) write_byte_block(&codes, x, unit, block);
        else if (format == FORMAT_SHORTS) write_short_block(x, unit, block);
        else write_float_block(x, block);
    }
    return unit;
}
