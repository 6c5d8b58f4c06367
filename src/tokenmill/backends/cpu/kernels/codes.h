// How quantized weights are laid out. They keep their checkpoint's codes and scales.
//
// A panel is a run of chunks of 256 columns. A chunk holds its factors, and then its blocks of 32
// columns, of which the last chunk may have fewer. Unpacked, a block is 8 words of each output.
#pragma once

#include "dot.h"
#include "matrix.h"

#define CODE_WORDS (BLOCK_COLUMNS / 4)
#define GROUP_COLUMNS (BLOCK_COLUMNS / 2)

// x86 scales a group's sum as a 16-bit number. Wider levels would leave activations too few bits.
#define MAX_NARROW_LEVEL 95

// Without a dot product of bytes, a word is summed in two 16-bit halves, one for each group.
#define IS_PAIRED (LANES >= 8 && !HAS_VNNI)

// What follows the numbers in a block of activations: the integer scale of each group of 16, and
// its scaled sum. For weights with one scale to a block, the first sum is that of both groups.
// Centered blocks have, in place of the sums, the integers that the groups' products start from.
enum { AT_SCALES, AT_SUMS = 2 };
// What follows the first of a pair of blocks: their scale, both their sums in 16 bits, the unit
// of the sums of the whole chunk, and what their products start from.
enum { AT_PAIR_SCALE, AT_PAIR_SUMS, AT_SUMS_UNIT, AT_PAIR_START };

// For a group of columns of a panel: a weight is its level times the scale, plus the offset.
typedef struct {
    Floats scales[2], offsets[2];
} Affine;

typedef struct {
    int32_t start, bits, run;
} Plane;

// A checkpoint's matrix, or one half of a gated one. quantized.py mirrors this.
typedef struct {
    const uint8_t *codes;
    int64_t row_bytes;
    // As `CodeBlocks`, or zeros for a byte to each code and for the blocks of a `Codebook`.
    int32_t block_codes, block_bytes, flip;
    Plane planes[2];
    struct {
        // In the type that is kept, and with a byte for each 4-bit value.
        const uint8_t *values;
        int64_t row_bytes;
        // For each value that is kept of a row, which of these it is.
        const int64_t *groups;
    } factors[NUM_FACTORS];
} Source;

// Gives an `Affine` for each group of the chunk.
void expand_factors(const Codes *codes, const uint8_t *chunk, Affine *groups);
// Makes blocks of 8-bit levels out of these.
void unpack_blocks(const Codes *codes, const uint32_t *blocks, int count, uint32_t *levels);
// Turns a chunk of Q4_K into the layout of pairs.c, or back.
void reorder_pairs(uint32_t *chunk, bool is_undone);

// Which of a block's columns is this byte of word k.
INLINE int column_in_block(int format, int k, int byte) {
    if (!IS_PAIRED || !is_bytes(format)) return 4 * k + byte;
    return byte / 2 * GROUP_COLUMNS + 2 * k + byte % 2;
}

INLINE Words in_each_byte(uint32_t x) { return splat_word(x * 0x01010101u); }

// Packed, a block is `bits` words. Each has one word of codes in the low bits of its bytes, and
// the other codes run through the high bits. This finds the piece that starts at a code's `bit`.
typedef struct {
    int word, shift, length;
} Piece;

INLINE Piece piece_of(int bits, int k, int bit) {
    if (k < bits) return (Piece){k, 0, bits};
    int spare = 8 - bits, at = (k - bits) * bits + bit;
    return (Piece){at / spare, bits + at % spare - bit, MIN(spare - at % spare, bits - bit)};
}

// Word k of one vector of outputs.
INLINE Words unpack_word(int bits, const uint32_t *block, int k) {
    if (bits == 8) return (Words)load(block + k * PANEL);
    Words codes = {0};
    int next = 0;
    UNROLL for (int bit = 0; bit < bits; bit++) {
        if (bit != next) continue;
        Piece piece = piece_of(bits, k, bit);
        Words word = (Words)load(block + piece.word * PANEL);
        word = piece.shift < 0 ? word << -piece.shift : word >> piece.shift;
        codes |= word & in_each_byte(((1u << piece.length) - 1) << bit);
        next += piece.length;
    }
    return codes;
}

// `table` has its 16 bytes over and over.
INLINE Words look_up(Words table, Words codes) {
#if LANES == 16
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif LANES == 8
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
    uint8_t *bytes = (uint8_t *)&codes;
    for (int at = 0; at < 16; at++) bytes[at] = ((const uint8_t *)&table)[bytes[at]];
    return codes;
#endif
}

// Only the lowest four bits of each word count.
INLINE Floats look_up_floats(const uint8_t *table, Words codes) {
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)codes, load(table));
#elif LANES == 8
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), (__m256i)codes),
                            _mm256_permutevar8x32_ps(load(table + 32), (__m256i)codes),
                            (Floats)(codes << 28));
#else
    const float *levels = (const float *)table;
    codes &= 15;
    return (Floats){levels[codes[0]], levels[codes[1]], levels[codes[2]], levels[codes[3]]};
#endif
}

INLINE Ints widen_bytes(bool is_signed, const uint8_t *from) {
#if LANES == 16
    __m128i x = _mm_loadu_si128((const __m128i *)from);
    return (Ints)(is_signed ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
#elif LANES == 8
    __m128i x = _mm_loadl_epi64((const __m128i *)from);
    return (Ints)(is_signed ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
#else
    Ints x = {from[0], from[1], from[2], from[3]};
    return is_signed ? (x ^ 128) - 128 : x;
#endif
}

// FP8 e4m3 over 256, which is what its bits mean in fp16. Its block holds column after column.
INLINE Floats load_fp8(const uint8_t *from) {
#if LANES == 16
    Halves x = (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 8
    Halves x = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from));
#else
    Halves x = __builtin_convertvector(widen_bytes(true, from), Halves);
#endif
    return widen_fp16(x << 7 & 0xbf80);
}

// The bytes that a panel's values of one group take.
INLINE int group_bytes(int type) {
    int bits = type <= FACTOR_ODD4 ? 4 : type <= FACTOR_FP8 ? 8 : type == FACTOR_FP32 ? 32 : 16;
    return PANEL * bits / 8;
}

INLINE Floats load_factor(int type, const uint8_t *values, int64_t group, int half) {
    const uint8_t *from = values + group * group_bytes(type);
    if (type == FACTOR_UINT4)
        return __builtin_convertvector(widen_bytes(false, from) >> 4 * half & 15, Floats);
    if (type == FACTOR_ODD4) {
        Ints both = widen_bytes(false, from), odd = half ? both >> 3 : both << 1;
        return __builtin_convertvector((odd & 30) | 1, Floats);
    }
    from += half * group_bytes(type) / 2;
    if (type == FACTOR_FP32) return load(from);
    if (type == FACTOR_FP16) return load_fp16(from);
    if (type == FACTOR_FP8) return load_fp8(from) * 256;
    if (type != FACTOR_BF16)
        return __builtin_convertvector(widen_bytes(type == FACTOR_INT8, from), Floats);
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

// Runs the statement with `TYPE` as a constant, or not at all for FACTOR_NONE.
#define FOR_TYPE(type, statement)                                                                  \
    switch (type) {                                                                                \
        case FACTOR_UINT4: { const int TYPE = FACTOR_UINT4; statement; } break;                    \
        case FACTOR_ODD4: { const int TYPE = FACTOR_ODD4; statement; } break;                      \
        case FACTOR_UINT8: { const int TYPE = FACTOR_UINT8; statement; } break;                    \
        case FACTOR_INT8: { const int TYPE = FACTOR_INT8; statement; } break;                      \
        case FACTOR_FP8: { const int TYPE = FACTOR_FP8; statement; } break;                        \
        case FACTOR_FP16: { const int TYPE = FACTOR_FP16; statement; } break;                      \
        case FACTOR_BF16: { const int TYPE = FACTOR_BF16; statement; } break;                      \
        case FACTOR_FP32: { const int TYPE = FACTOR_FP32; statement; } break;                      \
    }

// The commonest sets of factors have code of their own, which gives what `expand_factors` does.
// They are those of Q4_0 and Q8_0, of int4, of Q4_K, and of Q6_K.
enum { ANY_FACTORS, ONE_SCALE, ZERO_POINTS, SCALES_AND_MINS, SPLIT_SCALES };

INLINE int kind_of_factors(const Codes *codes) {
    static const Factor known[][NUM_FACTORS] = {
        [ONE_SCALE] = {{FACTOR_FP16}, {.shift = 3}, {.shift = 3}, {.shift = 3}},
        [ZERO_POINTS] = {{FACTOR_FP16}, {.shift = 3}, {FACTOR_UINT4, 0, 16}, {FACTOR_FP16}},
        [SCALES_AND_MINS] = {{FACTOR_UINT8}, {FACTOR_FP16, 3, 8}, {FACTOR_UINT8, 0, 10},
                             {FACTOR_FP16, 3, 18}},
        [SPLIT_SCALES] = {{FACTOR_INT8}, {FACTOR_FP16, 4, 16}, {.shift = 4}, {.shift = 4}},
    };
    for (int kind = ONE_SCALE; kind <= SPLIT_SCALES && codes->unit == 1; kind++)
        if (!memcmp(codes->factors, known[kind], sizeof *known))
            return codes->factors[2].type && codes->zero ? ANY_FACTORS : kind;
    return ANY_FACTORS;
}

// What all groups of a chunk share.
INLINE Affine chunk_factors(int kind, const Codes *codes, const uint8_t *chunk) {
    Affine shared = {.offsets = {splat(-codes->zero), splat(-codes->zero)}};
    UNROLL for (int half = 0; half < 2; half++) {
        if (kind == SPLIT_SCALES) {
            shared.scales[half] = load_factor(FACTOR_FP16, chunk + 16 * PANEL, 0, half);
        } else if (kind == SCALES_AND_MINS) {
            shared.scales[half] = load_factor(FACTOR_FP16, chunk + 8 * PANEL, 0, half);
            shared.offsets[half] = -load_factor(FACTOR_FP16, chunk + 18 * PANEL, 0, half);
        }
    }
    return shared;
}

INLINE Affine group_factors(int kind, const Affine *shared, const uint8_t *chunk, int64_t group) {
    Affine own;
    UNROLL for (int half = 0; half < 2; half++) {
        Floats scale, min;
        if (kind == SCALES_AND_MINS) {
            scale = load_factor(FACTOR_UINT8, chunk, group, half) * shared->scales[half];
            min = load_factor(FACTOR_UINT8, chunk + 10 * PANEL, group, half);
        } else if (kind == SPLIT_SCALES) {
            min = scale = load_factor(FACTOR_INT8, chunk, group, half) * shared->scales[half];
        } else {
            min = scale = load_factor(FACTOR_FP16, chunk, group, half);
        }
        own.scales[half] = scale;
        own.offsets[half] = min * shared->offsets[half];
        if (kind == ZERO_POINTS)
            own.offsets[half] = load_factor(FACTOR_UINT4, chunk + 16 * PANEL, group, half) * -scale;
    }
    return own;
}
