// Quantized weights: into panels, once, at load, and out of them again.
#include "codes.h"

#define FOR_TYPE(type, statement)                                                                  \
    switch (type) {                                                                                \
        case FACTOR_UINT4: { const int TYPE = FACTOR_UINT4; statement; } break;                    \
        case FACTOR_UINT8: { const int TYPE = FACTOR_UINT8; statement; } break;                    \
        case FACTOR_INT8: { const int TYPE = FACTOR_INT8; statement; } break;                      \
        case FACTOR_FP8: { const int TYPE = FACTOR_FP8; statement; } break;                        \
        case FACTOR_FP16: { const int TYPE = FACTOR_FP16; statement; } break;                      \
        case FACTOR_BF16: { const int TYPE = FACTOR_BF16; statement; } break;                      \
        case FACTOR_FP32: { const int TYPE = FACTOR_FP32; statement; } break;                      \
    }

INLINE void multiply_factor(int type, bool is_min, const uint8_t *values, int shift, int first,
                            int end, const Floats by[2], Floats zero, Affine *groups) {
    for (int group = first; group < end; group++) UNROLL for (int half = 0; half < 2; half++) {
        Floats value = load_factor(type, values, group >> shift, half) * by[half];
        if (is_min) {
            groups[group].offsets[half] -= value;
        } else {
            groups[group].scales[half] = value;
            groups[group].offsets[half] = value * zero;
        }
    }
}

INLINE void expand_pair(const Codes *codes, bool is_min, const uint8_t *chunk, Affine *groups) {
    const Factor fine = codes->factors[2 * is_min], coarse = codes->factors[2 * is_min + 1];
    const int count = CHUNK_BLOCKS << codes->is_split;
    const Floats zero = splat(-codes->zero), unit = splat(is_min ? 1 : codes->unit);
    for (int first = 0; first < count; first += 1 << coarse.shift) {
        Floats by[2] = {unit, unit};
        FOR_TYPE(coarse.type, UNROLL for (int half = 0; half < 2; half++) by[half] *=
                 load_factor(TYPE, chunk + coarse.offset * PANEL, first >> coarse.shift, half))
        FOR_TYPE(fine.type, multiply_factor(TYPE, is_min, chunk + fine.offset * PANEL, fine.shift,
                                            first, first + (1 << coarse.shift), by, zero, groups))
    }
}

INLINE void expand_known(int kind, const Codes *codes, const uint8_t *chunk, Affine *groups) {
    const Affine shared = chunk_factors(kind, codes, chunk);
    const int count = CHUNK_BLOCKS << (kind == SPLIT_SCALES);
    UNROLL for (int group = 0; group < count; group++) {
        Affine own = group_factors(kind, &shared, chunk, group);
        UNROLL for (int half = 0; half < 2; half++) {
            groups[group].scales[half] = own.scales[half];
            groups[group].offsets[half] = own.offsets[half];
        }
    }
}

void expand_factors(const Codes *codes, const uint8_t *chunk, Affine *groups) {
    if (codes->kind == ONE_SCALE) return expand_known(ONE_SCALE, codes, chunk, groups);
    if (codes->kind == ZERO_POINTS) return expand_known(ZERO_POINTS, codes, chunk, groups);
    if (codes->kind == SCALES_AND_MINS) return expand_known(SCALES_AND_MINS, codes, chunk, groups);
    if (codes->kind == SPLIT_SCALES) return expand_known(SPLIT_SCALES, codes, chunk, groups);
    expand_pair(codes, false, chunk, groups);
    if (codes->factors[2].type != FACTOR_NONE) expand_pair(codes, true, chunk, groups);
}

INLINE void unpack(int bits, const uint8_t *table, const uint32_t *block, int count, uint32_t *to) {
    const Words entries = table ? (Words)load(table) : (Words){0};
    for (; count--; block += bits * PANEL, to += CODE_WORDS * PANEL)
        UNROLL for (int half = 0; half < PANEL; half += LANES) {
            Words words[CODE_WORDS];
            UNROLL for (int k = 0; k < CODE_WORDS; k++) words[k] = unpack_word(bits, block + half, k);
            UNROLL for (int k = 0; k < CODE_WORDS; k++)
                store(to + k * PANEL + half, (Floats)(table ? look_up(entries, words[k]) : words[k]));
        }
}

void unpack_blocks(const Codes *codes, const uint32_t *blocks, int count, uint32_t *levels) {
    if (codes->has_table) unpack(4, codes->table, blocks, count, levels);
    else if (codes->bits == 2) unpack(2, NULL, blocks, count, levels);
    else if (codes->bits == 3) unpack(3, NULL, blocks, count, levels);
    else if (codes->bits == 4) unpack(4, NULL, blocks, count, levels);
    else if (codes->bits == 5) unpack(5, NULL, blocks, count, levels);
    else if (codes->bits == 6) unpack(6, NULL, blocks, count, levels);
    else memcpy(levels, blocks, count * BLOCK_COLUMNS * PANEL);
}

void decode_codes(const Matrix *matrix, int output, float *x) {
    const Codes *codes = &matrix->codes;
    const int half = output % PANEL / LANES, lane = output % LANES;
    const uint32_t *from = panel_of(matrix, output / PANEL);
    Affine groups[CHUNK_COLUMNS / GROUP_COLUMNS];
    uint32_t words[CODE_WORDS * PANEL];
    const uint8_t *bytes = (const uint8_t *)words;
    memset(x, 0, padded(matrix->num_inputs) * sizeof *x);
    for (int start = 0; start < codes->width; start += BLOCK_COLUMNS, from += codes->bits * PANEL) {
        if (start % CHUNK_COLUMNS == 0) {
            expand_factors(codes, (const uint8_t *)from, groups);
            from += factor_words(codes);
        }
        unpack_blocks(codes, from, 1, words);
        for (int at = 0; at < BLOCK_COLUMNS; at++) {
            uint8_t byte = bytes[(at / 4 * PANEL + output % PANEL) * 4 + at % 4];
            float level = INT8_WEIGHT_SHIFT ? byte : (int8_t)byte;
            if (matrix->format == FORMAT_FLOATS)
                level = load_fp8(bytes + at * PANEL + half * LANES)[lane];
            int column = start + column_in_block(matrix->format, at / 4, at % 4);
            int in_halves = column % CHUNK_COLUMNS / GROUP_COLUMNS;
            const Affine *group = groups + (in_halves >> !codes->is_split);
            if (codes->order) column = codes->order[column];
            if (column < 0) continue;
            x[column] = level * group->scales[half][lane] + group->offsets[half][lane];
        }
    }
}

typedef struct {
    const Matrix *matrix;
    const Source *sources;
} Packing;

INLINE void pack_factor(int type, const Source *source, int which, int output, int column,
                        int first, int count, uint8_t *to) {
    const int size = ceil_div(group_bytes(type), PANEL);
    const uint8_t *row = source->factors[which].values + output * source->factors[which].row_bytes;
    const int64_t *groups = source->factors[which].groups + first;
    for (int at = 0; at < count; at++, to += group_bytes(type)) {
        if (type == FACTOR_UINT4) to[column % LANES] |= row[groups[at]] << 4 * (column / LANES);
        else memcpy(to + column * size, row + groups[at] * size, size);
    }
}

// Copies one output's codes to its lane of unpacked blocks.
INLINE void spread_codes(int format, const uint8_t *row, int count, int column, uint32_t *words) {
    if (format == FORMAT_FLOATS) {
        for (int at = 0; at < count * BLOCK_COLUMNS; at++)
            ((uint8_t *)words)[at * PANEL + column] = row[at];
        return;
    }
    for (words += column; count--; row += BLOCK_COLUMNS)
        UNROLL for (int k = 0; k < CODE_WORDS; k++, words += PANEL) {
            uint16_t low, high;
            memcpy(&low, row + column_in_block(format, k, 0), sizeof low);
            memcpy(&high, row + column_in_block(format, k, 2), sizeof high);
            *words = low | (uint32_t)high << 16;
        }
}

INLINE void pack_blocks(int bits, Words flip, const uint32_t *from, int count, uint32_t *to) {
    for (; count--; from += CODE_WORDS * PANEL, to += bits * PANEL)
        for (int half = 0; half < PANEL; half += LANES) {
            Words packed[CODE_WORDS] = {0};
            UNROLL for (int k = 0; k < CODE_WORDS; k++) {
                int next = 0;
                UNROLL for (int bit = 0; bit < bits; bit++) {
                    if (bit != next) continue;
                    Piece piece = piece_of(bits, k, bit);
                    Words part = (Words)load(from + k * PANEL + half);
                    part &= in_each_byte(((1u << piece.length) - 1) << bit);
                    packed[piece.word] |= piece.shift < 0 ? part >> -piece.shift : part << piece.shift;
                    next += piece.length;
                }
            }
            UNROLL for (int k = 0; k < bits; k++)
                store(to + k * PANEL + half, (Floats)(packed[k] ^ flip));
        }
}

// Where bytes are multiplied as signed, levels that would not fit are kept less 128.
static bool is_flipped(const Matrix *matrix) {
    return !INT8_WEIGHT_SHIFT && matrix->format == FORMAT_BYTES && matrix->codes.max_level > 127;
}

static void pack_panel(const void *work, int panel, int thread) {
    const Packing *packing = work;
    const Matrix *matrix = packing->matrix;
    const Codes *codes = &matrix->codes;
    const int per_panel = outputs_per_panel(matrix), bits = codes->bits;
    uint32_t *to = panel_of(matrix, panel), words[CHUNK_COLUMNS / 4 * PANEL] = {0};
    for (int start = 0; start < codes->width; start += CHUNK_COLUMNS) {
        int count = MIN(codes->width - start, CHUNK_COLUMNS) / BLOCK_COLUMNS;
        for (int column = 0; column < PANEL; column++) {
            int output = panel * per_panel + column % per_panel;
            if (output >= matrix->num_outputs) continue;
            const Source *source = packing->sources + column / per_panel;
            for (int which = 0; which < NUM_FACTORS; which++) {
                Factor factor = codes->factors[which];
                int kept = CHUNK_BLOCKS << codes->is_split >> factor.shift;
                FOR_TYPE(factor.type,
                         pack_factor(TYPE, source, which, output, column, start / CHUNK_COLUMNS * kept,
                                     kept, (uint8_t *)to + factor.offset * PANEL))
            }
            const uint8_t *row = source->codes + output * source->row_bytes + start;
            if (matrix->format == FORMAT_BYTES) spread_codes(FORMAT_BYTES, row, count, column, words);
            else spread_codes(matrix->format, row, count, column, words);
        }
        to += factor_words(codes);
        Words none = {0};
        if (bits == 2) pack_blocks(2, none, words, count, to);
        else if (bits == 3) pack_blocks(3, none, words, count, to);
        else if (bits == 4) pack_blocks(4, none, words, count, to);
        else if (bits == 5) pack_blocks(5, none, words, count, to);
        else if (bits == 6) pack_blocks(6, none, words, count, to);
        else pack_blocks(8, in_each_byte(is_flipped(matrix) << 7), words, count, to);
        to += count * bits * PANEL;
    }
}

// There are two sources if the matrix is gated. False when out of memory.
EXPORT bool tokenmill_pack_codes(Runtime *runtime, Matrix *matrix, const Source *sources) {
    Codes *codes = &matrix->codes;
    // x86 scales a group's sum as a 16-bit number, which wider levels would overflow.
    if (LANES > 4 && matrix->format == FORMAT_BYTES && codes->max_level > 63)
        matrix->format = FORMAT_SHORTS;
    if (is_flipped(matrix)) {
        codes->zero -= 128;
        store(codes->table, (Floats)((Words)load(codes->table) ^ in_each_byte(128)));
    }
    codes->kind = kind_of_factors(codes);
    matrix->panels = tokenmill_allocate(runtime, num_panels(matrix) * panel_words(matrix) * 4);
    if (!matrix->panels || !reserve_scratch(runtime, matrix_scratch_bytes(matrix))) return false;
    Packing packing = {matrix, sources};
    pool_run(runtime->pool, pack_panel, &packing, num_panels(matrix));
    return true;
}
