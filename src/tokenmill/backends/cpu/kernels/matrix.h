// How weights and the activations that meet them are laid out.
//
// Both are rows of 32-bit words, each holding the two or four numbers that one lane multiplies
// and sums in one instruction. Weights are stored in panels of two vectors of outputs: word k of
// all those outputs, then word k + 1. In a gated matrix the first vector gates the second.
#pragma once

#include "runtime.h"

// From FORMAT_BYTES on, weights are quantized (see codes.h), and the name is the activations'.
// The last three are bytes too, which AVX-512 VNNI has quicker ways with; see blocks.c. Levels
// from a table are centered on every x86.
enum {
    FORMAT_BF16, FORMAT_INT16, FORMAT_INT8, FORMAT_BYTES, FORMAT_SHORTS, FORMAT_FLOATS,
    FORMAT_CENTERED, FORMAT_WIDE, FORMAT_PAIRS,
};
#define IS_BYTES(format) (format == FORMAT_BYTES || format >= FORMAT_CENTERED)
#define HAS_QUICK_BYTES (LANES == 16 && HAS_VNNI)
// Zen 4 and 5 have bf16, and so they never take what is tuned for these.
#define IS_INTEL_AVX512 (LANES == 16 && !HAS_BF16)
enum {
    FACTOR_NONE, FACTOR_UINT4, FACTOR_ODD4, FACTOR_UINT8, FACTOR_INT8,
    FACTOR_FP8, FACTOR_FP16, FACTOR_BF16, FACTOR_FP32,
};
enum { SOURCE_FP32, SOURCE_FP16, SOURCE_BF16 };

#define BLOCK_COLUMNS 32
#define CHUNK_COLUMNS 256
#define CHUNK_BLOCKS (CHUNK_COLUMNS / BLOCK_COLUMNS)
#define NUM_FACTORS 4

// One value serves `1 << shift` groups. A chunk's values start at `offset` bytes for each output.
typedef struct {
    int32_t type, shift, offset;
} Factor;

// A quantized weight is (level - zero) * unit * factors 0 and 1, less factors 2 and 3 multiplied.
// A level is a code, or its entry in the table. quantized.py mirrors this.
typedef struct {
    // `width` counts the columns as they are kept. A block that is split has two groups of 16.
    int32_t bits, width, max_level, is_split, has_table, factor_bytes;
    float zero, unit;
    Factor factors[NUM_FACTORS];
    // Sixteen bytes over and over, or for FORMAT_FLOATS sixteen floats.
    uint8_t table[64];
    // Null, or for each kept column the input that it meets, or -1 for none.
    const int32_t *order;
    // Null, or the codebook whose indices are kept in place of the codes. See codebook.h.
    const uint32_t *entries;
    // Of the factors. Set by tokenmill_pack_codes.
    int32_t kind;
    // What a cell of 8 codes takes, and with a codebook what it holds.
    int32_t cell_bits, num_lookups, index_bits, has_signs;
} Codes;

// linear.py mirrors this field for field.
struct Matrix {
    int32_t format, num_inputs, num_outputs, is_gated, activation;
    float soft_cap, gate_alpha, gate_limit;
    // That of a gated matrix's second half starts at padded(num_outputs).
    const float *bias;
    // Null, or for each input: a weight is its stored value times the spread, plus the mean.
    const float *means, *spreads;
    // Set by tokenmill_pack.
    uint32_t *panels;
    float *scales;
    Codes codes;
};

#define PANEL (2 * LANES)

// Activations are stored a tile of rows at a time, in blocks of one cache line of each row.
#define BLOCK_WORDS 16

// The block of a grouped row holds this many words of numbers, then the word that its 16-bit sums
// start from, then the word of their scales. See groups.c.
#define HAS_GROUPS (MACHINE_LANES == 8 || (MACHINE_LANES == 16 && !HAS_VNNI))
#define GROUP_WORDS 8
#define GROUP_START GROUP_WORDS
#define GROUP_SCALE (GROUP_WORDS + 1)
// AVX-VNNI sums whole words, so there each of the two groups has its own half of the words, and
// its own start and scale. The numbers are those of AVX2, and so are the results.
#define GROUP_PASSES (HAS_VNNI ? 2 : 1)

// x86 multiplies unsigned by signed bytes, so there int8 weights are stored plus 128.
#define INT8_WEIGHT_SHIFT (LANES >= 8 ? 128 : 0)

// For quantized weights, a row's block holds 32 numbers and then this many words about them.
#define TAIL_WORDS 4

#define MAX_TILE_ROWS 12
#define MAX_BLOCK_ROWS 6
// Without instructions for bytes the loops are long, so that tall tiles would only slow the build.
#define HAS_BYTE_DOT (LANES > 4 || HAS_DOTPROD)
// AVX-VNNI has 16 registers, and keeps the sums of a block's two groups apart.
#define BLOCK_ROWS(format)                                                                         \
    (!HAS_BYTE_DOT ? 2 : IS_BYTES(format) && LANES == 8 && HAS_VNNI ? 3 : MAX_BLOCK_ROWS)

// A row's numbers are `scale` times its integers. Its sums start from `start`, and `shift` is
// added to its results.
typedef struct {
    float scale, shift;
    int32_t start;
} RowScale;

INLINE int num_words(const Matrix *matrix) {
    return padded(matrix->num_inputs) / (matrix->format == FORMAT_INT8 ? 4 : 2);
}

INLINE bool is_grouped(int format) { return HAS_GROUPS && format == FORMAT_INT8; }

INLINE bool is_quantized(int format) { return format >= FORMAT_BYTES; }

INLINE bool is_bytes(int format) { return IS_BYTES(format); }

INLINE bool is_centered(int format) {
    return LANES > 4 && (format == FORMAT_CENTERED || format == FORMAT_WIDE);
}

INLINE int block_words(int format) {
    int bytes = is_bytes(format) ? 1 : format == FORMAT_SHORTS ? 2 : 4;
    return is_quantized(format) ? BLOCK_COLUMNS * bytes / 4 + TAIL_WORDS : BLOCK_WORDS;
}

INLINE int factor_words(const Codes *codes) { return codes->factor_bytes * PANEL / 4; }

// Of a panel's block of weights.
INLINE int packed_words(const Codes *codes) { return codes->cell_bits * (PANEL / 8); }

INLINE int chunk_words(const Codes *codes) {
    return factor_words(codes) + CHUNK_BLOCKS * packed_words(codes);
}

INLINE int64_t panel_words(const Matrix *matrix) {
    const Codes *codes = &matrix->codes;
    if (!is_quantized(matrix->format)) return (int64_t)num_words(matrix) * PANEL;
    return ceil_div(codes->width, CHUNK_COLUMNS) * factor_words(codes) +
           codes->width / BLOCK_COLUMNS * packed_words(codes);
}

// The words that one row of activations takes.
INLINE int row_words(const Matrix *matrix) {
    if (is_quantized(matrix->format))
        return matrix->codes.width / BLOCK_COLUMNS * block_words(matrix->format);
    return num_words(matrix) * (is_grouped(matrix->format) ? BLOCK_WORDS / GROUP_WORDS : 1);
}

INLINE int outputs_per_panel(const Matrix *matrix) { return matrix->is_gated ? LANES : PANEL; }

INLINE int num_panels(const Matrix *matrix) {
    return ceil_div(matrix->num_outputs, outputs_per_panel(matrix));
}

INLINE uint32_t *panel_of(const Matrix *matrix, int panel) {
    return matrix->panels + panel * panel_words(matrix);
}

// As many rows as the registers hold sums for.
INLINE int max_tile_rows(int format) {
    if (is_quantized(format)) return BLOCK_ROWS(format);
    if (LANES == 4 && format == FORMAT_INT8) return HAS_DOTPROD ? 8 : 4;
    return LANES == 16 ? 12 : 6;
}

// Tiles are of even height: 8 and 8 rows are quicker than 12 and 4.
INLINE int tile_height(const Matrix *matrix, int num_rows) {
    // Intel's cores are slow to store, and with four rows the totals stay in registers too.
    bool keeps_totals = IS_INTEL_AVX512 && HAS_VNNI && is_bytes(matrix->format);
    if (keeps_totals && matrix->format != FORMAT_PAIRS && num_rows > 2 * MAX_BLOCK_ROWS) return 4;
    return ceil_div(num_rows, ceil_div(num_rows, max_tile_rows(matrix->format)));
}

// An encoded batch holds its rows' scales, and then its tiles.
INLINE RowScale *scales_in(Rows encoded) { return (RowScale *)encoded.data; }

INLINE uint32_t *tile_in(Rows encoded, int num_rows, int first_row) {
    int64_t scale_words = ceil_div(num_rows * sizeof(RowScale), 64) * BLOCK_WORDS;
    int64_t tile_words = (int64_t)first_row * row_words(encoded.encoded_for);
    return (uint32_t *)encoded.data + scale_words + tile_words;
}

// Where word `k` of a tile's first row lies. The next row's is BLOCK_WORDS further on.
INLINE int word_in_tile(int height, int k) {
    return (k - k % BLOCK_WORDS) * height + k % BLOCK_WORDS;
}

// Where word 0 of any row lies.
INLINE uint32_t *row_in(Rows encoded, int num_rows, int height, int row) {
    int words = block_words(encoded.encoded_for->format);
    return tile_in(encoded, num_rows, row - row % height) + row % height * words;
}

// Whether rows that were encoded for one serve the other too.
INLINE bool same_encoding(const Matrix *a, const Matrix *b) {
    return a->format == b->format && a->num_inputs == b->num_inputs && a->means == b->means &&
           a->codes.order == b->codes.order && a->codes.is_split == b->codes.is_split &&
           a->codes.max_level == b->codes.max_level && a->codes.zero == b->codes.zero;
}

// From a block whose words each hold two numbers of both groups, and back if `is_undone`.
INLINE Words part_groups(Words block, bool is_undone) {
#if LANES == 8 && HAS_VNNI
    const __m256i part = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    if (!is_undone)
        return (Words)_mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)block, part), 0xd8);
    __m256i x = _mm256_permute4x64_epi64((__m256i)block, 0xd8);
    return (Words)_mm256_unpacklo_epi16(x, _mm256_srli_si256(x, 8));
#else
    return block;
#endif
}

// `x` is overwritten with the row's words. It must be zero from `width` to the padded width.
RowScale encode(int format, float *x, int width);
// Writes a row of the call's output, which is encoded. `in` may be `scratch`.
void write_encoded(const Call *call, int row, const float *in, float *scratch);
// The inverse of `encode`, for one output's weights. Writes the padded width.
void decode_weights(const Matrix *matrix, int output, float *x);
// Rounds a row in place, so that a token's own embedding gives the same bits as the token.
void round_like_weights(const Matrix *matrix, float *x);

// Only for a grouped format. The least step at which this row's groups are short enough as weights.
float least_weight_step(const float *x, int width);
// Writes a row of activations, as blocks `stride` words apart, and gives its scale.
float write_groups(const float *x, int width, uint32_t *blocks, int stride);

// Only for quantized weights: as `write_groups`, and as `decode_weights`.
float write_blocks(const Matrix *matrix, const float *in, uint32_t *blocks, int stride);
void decode_codes(const Matrix *matrix, int output, float *x);
