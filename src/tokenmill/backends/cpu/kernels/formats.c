// From rows of floats to the words of each number format, and back.
#include "matrix.h"

// Two rows of this length have a dot product below 2^31, with room for rounding.
#define INT16_LENGTH 46000.0f
#define MAX_MIX_WIDTH 512

static int mix_width(int width) { return MIN(width & -width, MAX_MIX_WIDTH); }

// A Walsh-Hadamard transform of each block. Done to both sides it only scales a dot product, by
// the block's width, and it spreads out the few huge activations that int8 would choke on.
static void mix(float *x, int width) {
    for (int at = 0; at < width; at += 4 * LANES) {
        Floats v[4];
        UNROLL for (int i = 0; i < 4; i++) {
            v[i] = load(x + at + i * LANES);
            UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
                Floats sign = choose((lane_ids() & distance) != 0, splat(-1), splat(1));
                v[i] = mul_add(v[i], sign, swap_lanes(v[i], distance));
            }
        }
        Floats a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
        store(x + at, a + c);
        store(x + at + LANES, b + d);
        store(x + at + 2 * LANES, a - c);
        store(x + at + 3 * LANES, b - d);
    }
    for (int distance = 4 * LANES; distance < mix_width(width); distance *= 2)
        for (int block = 0; block < width; block += 2 * distance)
            for (int at = block; at < block + distance; at += LANES) {
                Floats a = load(x + at), b = load(x + at + distance);
                store(x + at, a + b);
                store(x + at + distance, a - b);
            }
}

// The step between two integers. NaN for a row that is not finite, so that its results are NaN.
static float step_size(int format, const float *x, int width) {
    Floats peak[2] = {0}, squares[2] = {0};
    for (int at = 0; at < width; at += 2 * LANES) UNROLL for (int i = 0; i < 2; i++) {
        Floats v = load(x + at + i * LANES);
        peak[i] = larger(peak[i], magnitude(v));
        squares[i] = mul_add(v, v, squares[i]);
    }
    float largest = MAX(max_lanes(larger(peak[0], peak[1]))[0], 1e-15f);
    float length = sqrtf(sum_lanes(squares[0] + squares[1])[0]);
    if (!isfinite(length)) return NAN;
    if (is_grouped(format)) return fmaxf(largest / 127, least_weight_step(x, width));
    return format == FORMAT_INT8 ? largest / 127 : MAX(largest / 32767, length / INT16_LENGTH);
}

// A word takes the same lane of neighbouring vectors. Any order does, if both sides use it.
INLINE RowScale encode_integers(int format, int bits, float *x, int width) {
    float step = step_size(format, x, width);
    Floats inverse = splat(1 / step);
    Words total = {0};
    for (int at = 0, to = 0; at < width; to += LANES) {
        Words word = {0};
        UNROLL for (int shift = 0; shift < 32; shift += bits, at += LANES) {
            Words rounded = (Words)mul_add(load(x + at), inverse, splat(ROUNDER));
            total += rounded - (Words)splat(ROUNDER);
            word |= (rounded & ((1u << bits) - 1)) << shift;
        }
        store(x + to, (Floats)(is_grouped(format) ? part_groups(word, false) : word));
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += total[lane];
    return (RowScale){step, 0, format == FORMAT_INT8 ? (int32_t)(-sum * INT8_WEIGHT_SHIFT) : 0};
}

RowScale encode(int format, float *x, int width) {
    width = padded(width);
    if (format == FORMAT_INT16) return encode_integers(FORMAT_INT16, 16, x, width);
    if (format == FORMAT_INT8) {
        mix(x, width);
        RowScale row = encode_integers(FORMAT_INT8, 8, x, width);
        row.scale /= sqrtf(mix_width(width));
        return row;
    }
    for (int at = 0; at < width; at += 2 * LANES)
        store(x + at / 2, narrow_bf16(load(x + at), load(x + at + LANES)));
    return (RowScale){.scale = 1};
}

void decode_weights(const Matrix *matrix, int output, float *x) {
    if (is_quantized(matrix->format)) return decode_codes(matrix, output, x);
    const uint32_t *column = panel_of(matrix, output / PANEL) + output % PANEL;
    int count = num_words(matrix), width = padded(matrix->num_inputs);
    if (matrix->format == FORMAT_BF16) {
        for (int k = 0; k < count; k++) {
            uint32_t pair[] = {column[k * PANEL] << 16, column[k * PANEL] & 0xffff0000};
            memcpy(x + 2 * k, pair, sizeof pair);
        }
        return;
    }
    bool is_int8 = matrix->format == FORMAT_INT8;
    int bits = is_int8 ? 8 : 16;
    float scale = matrix->scales[output] / (is_int8 ? sqrtf(mix_width(width)) : 1);
    for (int k = 0, at = 0; k < count; k += LANES) {
        Words word;
        for (int lane = 0; lane < LANES; lane++) word[lane] = column[(k + lane) * PANEL];
        if (is_int8) word = part_groups(word, true) ^ INT8_WEIGHT_SHIFT * 0x01010101u;
        for (int shift = 32 - bits; shift >= 0; shift -= bits, at += LANES) {
            Ints values = (Ints)(word << shift) >> (32 - bits);
            store(x + at, __builtin_convertvector(values, Floats) * scale);
        }
    }
    if (is_int8) mix(x, width);
    for (int at = 0; matrix->means && at < width; at += LANES)
        store(x + at, mul_add(load(x + at), load(matrix->spreads + at), load(matrix->means + at)));
}

void round_like_weights(const Matrix *matrix, float *x) {
    // In int8 that would cost real accuracy, and bf16 tables are exact.
    if (matrix->format != FORMAT_INT16) return;
    int width = padded(matrix->num_inputs);
    memset(x + matrix->num_inputs, 0, (width - matrix->num_inputs) * sizeof *x);
    float step = step_size(FORMAT_INT16, x, width);
    for (int at = 0; at < width; at += LANES)
        store(x + at, (mul_add(load(x + at), splat(1 / step), splat(ROUNDER)) - ROUNDER) * step);
}

void write_encoded(const Call *call, int row, const float *in, float *x) {
    Rows out = call->op->out;
    const Matrix *matrix = out.encoded_for;
    int width = matrix->num_inputs, count = num_words(matrix);
    int height = tile_height(matrix, call->num_rows);
    uint32_t *to = row_in(out, call->num_rows, height, row);
    if (is_quantized(matrix->format)) {
        float unit = write_blocks(matrix, in, to, height * block_words(matrix->format));
        scales_in(out)[row] = (RowScale){.scale = unit};
        return;
    }

    for (int at = 0; at < padded(width); at += LANES) store(x + at, load_within(in, at, width, 0));
    Floats shift = {0};
    for (int at = 0; matrix->means && at < width; at += LANES) {
        shift = mul_add(load(x + at), load(matrix->means + at), shift);
        store(x + at, load(x + at) * load(matrix->spreads + at));
    }
    if (is_grouped(matrix->format)) {
        width = padded(width);
        mix(x, width);
        float step = write_groups(x, width, to, height * BLOCK_WORDS);
        scales_in(out)[row] = (RowScale){step / sqrtf(mix_width(width)), sum_lanes(shift)[0], 0};
        return;
    }
    RowScale scale = encode(matrix->format, x, width);
    scale.shift = sum_lanes(shift)[0];
    if (matrix->format != FORMAT_BF16) scales_in(out)[row] = scale;
    for (int k = 0; k < count; k += BLOCK_WORDS)
        memcpy(to + word_in_tile(height, k), x + k, BLOCK_WORDS * sizeof *to);
}

void encode_row(const Call *call, int row, char *scratch) {
    write_encoded(call, row, row_of(call->op->in, row), (float *)scratch);
}

int64_t matrix_scratch_bytes(const Matrix *matrix) {
    return (int64_t)padded(matrix->num_inputs) * sizeof(float);
}

// The floats that an encoded batch takes, with its scales and its last tile filled up.
EXPORT int64_t tokenmill_encoded_floats(const Matrix *matrix, int max_rows) {
    return (int64_t)(max_rows + MAX_TILE_ROWS) * (row_words(matrix) + sizeof(RowScale) / 4);
}
