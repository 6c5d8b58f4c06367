// Activations for quantized weights, in blocks of 32 columns.
//
// As bytes, each group of 16 has a scale of its own, which is an integer times the row's. The sum
// of a group's products fits 16 bits, so one multiply both scales and widens it.
//
// What limits a prompt is the multiplies beside the 8 that a block's products take: 4 for bytes.
// Centered blocks take 3, since weights with no mins have a zero that sums can start from. So do
// wide ones, whose sums are scaled in 32 bits. Pairs take 2: they are for Q4_K, whose own scales
// are integers, and have one scale for 64 columns.
//
// Centered sums also leave the activations more of their 16 bits, which IQ2's levels need.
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
// Levels run from `-low` to `high`.
INLINE float least_step(const float *group, int count, int low, int high) {
    Floats peak = {0}, above = {0}, below = {0};
    UNROLL for (int at = 0; at < count; at += LANES) {
        Floats x = load(group + at);
        peak = larger(peak, magnitude(x));
        above += larger(x, splat(0));
        below -= smaller(x, splat(0));
    }
    float step = max_lanes(peak)[0] * (1.0f / 127);
    if (LANES == 4 || MAX(low, high) * 127 * count <= INT16_MAX) return step;
    // Rounding adds at most a half for each number.
    float most = INT16_MAX / MAX(low, high) - count / 2 - 1;
    if (low) return MAX(step, sum_lanes(above + below)[0] / most);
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
#elif LANES == 16
    UNROLL for (int at = 0; at < BLOCK_COLUMNS; at += LANES) {
        __m128i bytes = _mm512_cvtepi32_epi8((__m512i)load(numbers + at));
        _mm_storeu_si128((__m128i *)(to + at / 4), bytes);
    }
#else
    for (int at = 0; at < BLOCK_COLUMNS; at++) ((int8_t *)to)[at] = numbers[at];
#endif
}

// `tail` holds the two groups' least steps.
INLINE void write_byte_block(int format, const Codes *codes, const float *x, float unit,
                             uint32_t *block) {
    uint32_t *tail = block + CODE_WORDS, scales[2];
    int32_t numbers[BLOCK_COLUMNS];
    float steps[2], sums[2];
    memcpy(steps, tail, sizeof steps);
    UNROLL for (int group = 0; group < 2; group++) {
        int at = group * GROUP_COLUMNS;
        scales[group] = (int)(steps[group] / unit) + 1;
        sums[group] = round_numbers(x + at, GROUP_COLUMNS, scales[group] * unit, numbers + at);
        sums[group] *= is_centered(format) ? -codes->zero : scales[group];
    }
    write_bytes(numbers, block);
    if (IS_PAIRED) scales[1] <<= 16;
    if (IS_PAIRED && !codes->is_split) scales[0] |= scales[1];
    memcpy(tail + AT_SCALES, scales, sizeof scales);
    if (is_centered(format)) {
        uint32_t starts[] = {(int32_t)sums[0], (int32_t)sums[1]};
        if (IS_PAIRED) starts[0] = (starts[0] & 0xffff) | starts[1] << 16;
        memcpy(tail + AT_SUMS, starts, sizeof starts);
        return;
    }
    if (!codes->is_split) sums[0] += sums[1];
    memcpy(tail + AT_SUMS, sums, sizeof sums);
}

static float write_pairs(const Codes *codes, const float *in, uint32_t *block, int stride) {
    float spare[2][BLOCK_COLUMNS];
    Floats poison = {0};
    for (int start = 0; start < codes->width; block += CHUNK_BLOCKS * stride) {
        float sums[CHUNK_BLOCKS], largest = LEAST_PEAK;
        UNROLL for (int pair = 0; pair < CHUNK_BLOCKS; pair += 2) {
            const float *x[2];
            float step = LEAST_PEAK;
            UNROLL for (int at = 0; at < 2; at++, start += BLOCK_COLUMNS) {
                x[at] = gather(codes, in, start, spare[at]);
                float own = least_step(x[at], BLOCK_COLUMNS, 0, 15);
                step = MAX(step, own);
                UNROLL for (int k = 0; k < BLOCK_COLUMNS; k += LANES)
                    poison += load(x[at] + k) * 0;
            }
            UNROLL for (int at = 0; at < 2; at++) {
                int32_t numbers[BLOCK_COLUMNS];
                sums[pair + at] = step * round_numbers(x[at], BLOCK_COLUMNS, step, numbers);
                largest = MAX(largest, fabsf(sums[pair + at]));
                write_bytes(numbers, block + (pair + at) * stride);
            }
            memcpy(block + pair * stride + CODE_WORDS + AT_PAIR_SCALE, &step, sizeof step);
            block[pair * stride + CODE_WORDS + AT_PAIR_START] = sums[pair] < 0 ? 16 : 0;
        }
        float unit = largest / INT16_MAX, inverse = 1 / unit;
        if (!isfinite(unit)) return NAN;
        memcpy(block + CODE_WORDS + AT_SUMS_UNIT, &unit, sizeof unit);
        UNROLL for (int pair = 0; pair < CHUNK_BLOCKS; pair += 2) {
            int16_t both[] = {lrintf(sums[pair] * inverse), lrintf(sums[pair + 1] * inverse)};
            memcpy(block + pair * stride + CODE_WORDS + AT_PAIR_SUMS, both, sizeof both);
        }
    }
    return sum_lanes(poison)[0] + 1;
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
    if (HAS_QUICK_BYTES && format == FORMAT_PAIRS) return write_pairs(&codes, in, blocks, stride);
    // Wide sums need not fit 16 bits.
    const int low = format == FORMAT_CENTERED ? codes.zero : 0;
    const int high = format == FORMAT_WIDE ? 1 : codes.max_level - low;
    float spare[BLOCK_COLUMNS], largest = LEAST_PEAK;
    Floats peak = splat(LEAST_PEAK), poison = {0};
    uint32_t *block = blocks;
    for (int start = 0; start < codes.width; start += BLOCK_COLUMNS, block += stride) {
        const float *x = gather(&codes, in, start, spare);
        UNROLL for (int at = 0; at < BLOCK_COLUMNS; at += LANES) {
            peak = larger(peak, magnitude(load(x + at)));
            poison = (Floats)((Ints)poison | (Ints)(load(x + at) * 0));
        }
        if (!is_bytes(format)) continue;
        float steps[] = {least_step(x, GROUP_COLUMNS, low, high),
                         least_step(x + GROUP_COLUMNS, GROUP_COLUMNS, low, high)};
        memcpy(block + CODE_WORDS, steps, sizeof steps);
        largest = MAX(largest, MAX(steps[0], steps[1]));
    }
    // The results of a row that is not finite are NaN, whatever its blocks hold.
    if (sum_lanes(poison)[0] != 0 || !isfinite(largest)) return NAN;

    // A block's scaled sum must fit 32 bits, also where a group's does not fit 16.
    int most = INT32_MAX / (127 * BLOCK_COLUMNS * MIN(codes.max_level, 128));
    if (LANES > 4 && format != FORMAT_WIDE) most = INT16_MAX;
    float unit = largest / (MIN(most, INT16_MAX) - 2);
    if (!is_bytes(format)) unit = format == FORMAT_SHORTS ? max_lanes(peak)[0] / INT16_MAX : 1;
    block = blocks;
    for (int start = 0; start < codes.width; start += BLOCK_COLUMNS, block += stride) {
        const float *x = gather(&codes, in, start, spare);
        if (is_bytes(format)) write_byte_block(format, &codes, x, unit, block);
        else if (format == FORMAT_SHORTS) write_short_block(x, unit, block);
        else write_float_block(x, block);
    }
    return unit;
}
