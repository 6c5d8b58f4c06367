// Reads quantized weights out of their panels.
#include "codebook.h"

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
            UNROLL for (int k = 0; k < CODE_WORDS; k++) {
                words[k] = unpack_word(bits, block + half, k);
                if (table) words[k] = look_up(entries, words[k]);
            }
            UNROLL for (int k = 0; k < CODE_WORDS; k++)
                store(to + k * PANEL + half, (Floats)words[k]);
        }
}

void unpack_blocks(const Codes *codes, const uint32_t *blocks, int count, uint32_t *levels) {
    const uint8_t *table = codes->has_table ? codes->table : NULL;
    if (codes->entries) look_up_blocks(codes, blocks, count, levels);
    else if (codes->bits == 1) unpack(1, table, blocks, count, levels);
    else if (table && codes->bits == 2) unpack(2, table, blocks, count, levels);
    else if (table && codes->bits == 3) unpack(3, table, blocks, count, levels);
    else if (table) unpack(4, table, blocks, count, levels);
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
    const uint32_t *panel = panel_of(matrix, output / PANEL), *from = panel;
    uint32_t plain[chunk_words(codes)];
    Affine groups[CHUNK_COLUMNS / GROUP_COLUMNS];
    uint32_t words[CODE_WORDS * PANEL];
    const uint8_t *bytes = (const uint8_t *)words;
    const bool has_floats = matrix->format == FORMAT_FLOATS && codes->has_table;
    memset(x, 0, padded(matrix->num_inputs) * sizeof *x);
    for (int start = 0; start < codes->width; start += BLOCK_COLUMNS, from += packed_words(codes)) {
        if (start % CHUNK_COLUMNS == 0) {
            from = panel + start / CHUNK_COLUMNS * chunk_words(codes);
            if (matrix->format == FORMAT_PAIRS) {
                from = memcpy(plain, from, sizeof plain);
                reorder_pairs(plain, true);
            }
            expand_factors(codes, (const uint8_t *)from, groups);
            from += factor_words(codes);
        }
        if (has_floats) unpack(4, NULL, from, 1, words);
        else unpack_blocks(codes, from, 1, words);
        for (int at = 0; at < BLOCK_COLUMNS; at++) {
            uint8_t byte = bytes[(at / 4 * PANEL + output % PANEL) * 4 + at % 4];
            float level = INT8_WEIGHT_SHIFT ? byte : (int8_t)byte;
            if (has_floats) level = ((const float *)codes->table)[byte];
            else if (matrix->format == FORMAT_FLOATS)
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
