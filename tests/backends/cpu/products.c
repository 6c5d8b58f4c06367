// Multiplies in each format, with no Python, so that it can run under an emulator. For each it
// prints the name, the relative error, how many rows changed with their batch, and a hash.
#include <stdio.h>
#include <stdlib.h>

#include "codes.h"

enum { INPUTS = 576, OUTPUTS = 43, ROWS = 27, STRIDE = 128, GROUPS = INPUTS / 16 };

Runtime *tokenmill_open(int num_threads);
void tokenmill_run(const Runtime *, const Op *, int num_ops, const Step *);
int64_t tokenmill_encoded_floats(const Matrix *, int max_rows);
bool tokenmill_pack(Runtime *, Matrix *, const void *weights, const void *ups, int source);
bool tokenmill_pack_codes(Runtime *, Matrix *, const Source *);

static Runtime *runtime;
static float x[ROWS + 1][INPUTS], weights[OUTPUTS][INPUTS];

static float uniform(void) { return rand() % 2001 / 1000.0f - 1; }

static void multiply(const Matrix *matrix, int first, int count, float out[][STRIDE]) {
    Rows encoded = {tokenmill_allocate(runtime, 4 * tokenmill_encoded_floats(matrix, count))};
    encoded.encoded_for = matrix;
    Op ops[] = {
        {OP_ENCODE, .layer = matrix, .in = {x[first], INPUTS, INPUTS}, .out = encoded},
        {OP_MATMUL, .layer = matrix, .in = encoded, .out = {out[first], STRIDE, OUTPUTS}},
    };
    tokenmill_run(runtime, ops, 2, &(Step){.num_rows = count});
}

static void report(const char *name, const Matrix *matrix) {
    static float whole[ROWS][STRIDE], part[ROWS][STRIDE], decoded[INPUTS];
    double errors = 0, squares = 0;
    uint32_t hash = 0, num_changed = 0;
    multiply(matrix, 0, ROWS, whole);
    for (int output = 0; output < OUTPUTS; output++) {
        decode_weights(matrix, output, decoded);
        for (int row = 0; row < ROWS; row++) {
            double right = 0, from_table = 0;
            for (int at = 0; at < INPUTS; at++) {
                right += x[row][at] * weights[output][at];
                from_table += x[row][at] * decoded[at];
            }
            errors += MAX(pow(whole[row][output] - right, 2), pow(from_table - right, 2));
            squares += right * right;
            hash = hash * 31 + *(uint32_t *)&whole[row][output];
        }
    }
    for (int count = 1; count <= ROWS / 2; count++) {
        multiply(matrix, count, count, part);
        for (int row = count; row < 2 * count; row++)
            num_changed += memcmp(part[row], whole[row], OUTPUTS * sizeof(float)) != 0;
    }
    printf("%s %g %u %x\n", name, sqrt(errors / squares), num_changed, hash);
}

static void try_floats(const char *name, int format) {
    Matrix matrix = {format, INPUTS, OUTPUTS};
    for (int at = 0; at < OUTPUTS * INPUTS; at++) weights[at / INPUTS][at % INPUTS] = uniform();
    if (tokenmill_pack(runtime, &matrix, weights, NULL, SOURCE_FP32)) report(name, &matrix);
}

static float fp8(int code) {
    int exponent = code >> 3 & 15;
    return ldexpf((exponent ? 8 : 0) + (code & 7), MAX(exponent, 1) - 10) * (code & 128 ? -1 : 1);
}

// Gives each cell an entry of its own, and leaves the blocks of a `Codebook` in place of the codes.
static void index_codes(Codes *codes, uint8_t stored[][INPUTS]) {
    static uint32_t entries[OUTPUTS * INPUTS / 8];
    codes->entries = entries;
    codes->cell_bits = 20, codes->index_bits = 12, codes->num_lookups = codes->has_signs = 1;
    for (int output = 0; output < OUTPUTS; output++) {
        uint8_t blocks[INPUTS / 32][12] = {0};
        for (int at = 0; at < INPUTS; at++) {
            uint16_t code = stored[output][at], index = (output * INPUTS + at) / 8;
            entries[index] |= (uint32_t)(code & 14) << (at % 4 * 8 + at % 8 / 4 * 4);
            memcpy(blocks[at / 32] + at % 32 / 8 * 2, &index, sizeof index);
            blocks[at / 32][8 + at % 32 / 8] |= (code & 1) << at % 8;
        }
        memcpy(stored[output], blocks, sizeof blocks);
    }
}

enum { PLAIN, TABLE, CODEBOOK };

static void try_codes(const char *name, int format, int bits, bool is_split, int kind) {
    const bool has_table = kind != PLAIN, has_codebook = kind == CODEBOOK;
    static uint8_t stored[OUTPUTS][INPUTS];
    static float scales[OUTPUTS][GROUPS];
    int64_t groups[2 * GROUPS];
    int max_level = has_table ? 240 : (1 << bits) - 1, shift = 3 + is_split;
    Matrix matrix = {format, INPUTS, OUTPUTS};
    Codes *codes = &matrix.codes;
    *codes = (Codes){bits, INPUTS, max_level, is_split, has_table, 32 << is_split, max_level / 2, 1,
                     {{FACTOR_FP32}, {.shift = shift}, {.shift = shift}, {.shift = shift}}};
    codes->cell_bits = 8 * bits;
    if (format == FORMAT_FLOATS) codes->zero = 0, codes->unit = has_table ? 1 : 256;
    for (int at = 0; at < sizeof codes->table; at++) codes->table[at] = at * 7 % 16 * 16;
    float *floats = (float *)codes->table;
    for (int at = 0; at < 16 && format == FORMAT_FLOATS; at++) floats[at] = uniform();
    for (int at = 0; at < 2 * GROUPS; at++) groups[at] = at % GROUPS;
    for (int output = 0; output < OUTPUTS; output++) {
        for (int group = 0; group < GROUPS; group++) scales[output][group] = uniform();
        for (int at = 0; at < INPUTS; at++) {
            int code = stored[output][at] = rand() % (1 << bits);
            float level = (has_table ? codes->table[code] : code) - codes->zero;
            if (format == FORMAT_FLOATS) level = has_table ? floats[code] : fp8(code);
            weights[output][at] = level * scales[output][at / (32 >> is_split)];
        }
    }
    if (has_codebook) index_codes(codes, stored);
    Source source = {stored[0], INPUTS, .factors = {{(uint8_t *)scales, sizeof *scales, groups}}};
    if (tokenmill_pack_codes(runtime, &matrix, &source)) report(name, &matrix);
}

int main(void) {
    runtime = tokenmill_open(2);
    for (int at = 0; at < ROWS * INPUTS; at++) x[at / INPUTS][at % INPUTS] = uniform();
    try_floats("int16", FORMAT_INT16);
    try_floats("int8", FORMAT_INT8);
    try_codes("2-bit", FORMAT_BYTES, 2, true, PLAIN);
    try_codes("4-bit", FORMAT_BYTES, 4, false, PLAIN);
    try_codes("5-bit", FORMAT_BYTES, 5, false, PLAIN);
    try_codes("6-bit", FORMAT_BYTES, 6, true, PLAIN);
    try_codes("8-bit", FORMAT_BYTES, 8, false, PLAIN);
    try_codes("table", FORMAT_BYTES, 4, false, TABLE);
    try_codes("1-bit", FORMAT_BYTES, 1, false, TABLE);
    try_codes("codebook", FORMAT_BYTES, 4, false, CODEBOOK);
    try_codes("fp8", FORMAT_FLOATS, 8, false, PLAIN);
    try_codes("floats", FORMAT_FLOATS, 4, false, TABLE);
}
