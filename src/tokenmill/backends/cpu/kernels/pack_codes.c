// Puts a checkpoint's quantized matrix into panels, once, at load.
#include "codebook.h"

typedef uint8_t Group __attribute__((vector_size(GROUP_COLUMNS)));
typedef uint64_t GroupHalves __attribute__((vector_size(GROUP_COLUMNS)));

// Where a plane has its bits of a group's codes, from the start of their chunk.
typedef struct {
    int byte, shift;
} Place;
typedef Place Places[2][CHUNK_COLUMNS / GROUP_COLUMNS];

typedef struct {
    const Matrix *matrix;
    const Source *sources;
    Places places[2];
} Packing;

static void find_places(const Source *source, Places places) {
    for (int plane = 0; plane < 2 && source->planes[plane].bits; plane++)
        for (int at = 0; at < CHUNK_COLUMNS; at += GROUP_COLUMNS) {
            int bits = source->planes[plane].bits, run = source->planes[plane].run;
            int start = source->planes[plane].start;
            start += at / source->block_codes * source->block_bytes;
            int code = at % source->block_codes, per_byte = 8 / bits;
            places[plane][at / GROUP_COLUMNS] = (Place){
                start + code / (run * per_byte) * run + code % run, code / run % per_byte * bits};
        }
}

INLINE GroupHalves read_plane(const uint8_t *chunk, Place place, int bits, int run) {
    const uint64_t ones = 0x0101010101010101;
    const uint8_t *from = chunk + place.byte;
    GroupHalves x = {0};
    if (run == 8) {
        memcpy(&x, from, 8);
        return (GroupHalves){x[0], x[0] >> 4} & 15 * ones;
    }
    if (run == 1 && bits == 2) {
        x = (GroupHalves){from[0] | (uint64_t)from[1] << 32, from[2] | (uint64_t)from[3] << 32};
        x = (x | x << 12) & 0x000f000f000f000f;
        return (x | x << 6) & 3 * ones;
    }
    if (run == 1) {
        x = (GroupHalves){from[0] * ones, from[1] * ones} & 0x8040201008040201;
        return (GroupHalves)((Group)x != 0) & ones;
    }
    memcpy(&x, from, sizeof x);
    return x >> place.shift & ((1u << bits) - 1) * ones;
}

// Gives a byte for each code of a chunk that lies in a file's blocks.
INLINE const uint8_t *read_codes(const Source *source, const Places places, const uint8_t *chunk,
                                 int count, Group *restrict codes) {
    const Plane low = source->planes[0], high = source->planes[1];
    for (int group = 0; group < 2 * count; group++) {
        GroupHalves x = read_plane(chunk, places[0][group], low.bits, low.run);
        if (high.bits) x |= read_plane(chunk, places[1][group], high.bits, high.run) << low.bits;
        codes[group] = (Group)x ^ (uint8_t)source->flip;
    }
    return (const uint8_t *)codes;
}

INLINE void pack_factor(int type, const Source *source, int which, int output, int column,
                        int first, int count, uint8_t *to) {
    const int size = ceil_div(group_bytes(type), PANEL);
    const uint8_t *row = source->factors[which].values + output * source->factors[which].row_bytes;
    const int64_t *groups = source->factors[which].groups + first;
    for (int at = 0; at < count; at++, to += group_bytes(type)) {
        if (type > FACTOR_ODD4) memcpy(to + column * size, row + groups[at] * size, size);
        else to[column % LANES] |= row[groups[at]] >> (type == FACTOR_ODD4) << 4 * (column / LANES);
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
                    part = piece.shift < 0 ? part >> -piece.shift : part << piece.shift;
                    packed[piece.word] |= part;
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
                int first = start / CHUNK_COLUMNS * kept;
                FOR_TYPE(factor.type, pack_factor(TYPE, source, which, output, column, first, kept,
                                                  (uint8_t *)to + factor.offset * PANEL))
            }
            const uint8_t *row = source->codes + output * source->row_bytes;
            if (codes->entries) {
                row += start / BLOCK_COLUMNS * (8 * codes->num_lookups + 4);
                pack_indices(codes, row, count, column, to + factor_words(codes));
                continue;
            }
            Group read[CHUNK_COLUMNS / GROUP_COLUMNS];
            if (source->block_codes) {
                int chunk_bytes = CHUNK_COLUMNS / source->block_codes * source->block_bytes;
                row += start / CHUNK_COLUMNS * chunk_bytes;
                // The processor does not follow this many rows by itself.
                prefetch_span(row + chunk_bytes, chunk_bytes);
                row = read_codes(source, packing->places[column / per_panel], row, count, read);
            } else {
                row += start;
            }
            // A table of floats has its codes in the plain order.
            int format = matrix->format;
            if (format == FORMAT_FLOATS && codes->has_table) format = FORMAT_SHORTS;
            if (is_bytes(format)) spread_codes(FORMAT_BYTES, row, count, column, words);
            else spread_codes(format, row, count, column, words);
        }
        to += factor_words(codes);
        Words none = {0};
        if (codes->entries) {}
        else if (bits == 1) pack_blocks(1, none, words, count, to);
        else if (bits == 2) pack_blocks(2, none, words, count, to);
        else if (bits == 3) pack_blocks(3, none, words, count, to);
        else if (bits == 4) pack_blocks(4, none, words, count, to);
        else if (bits == 5) pack_blocks(5, none, words, count, to);
        else if (bits == 6) pack_blocks(6, none, words, count, to);
        else pack_blocks(8, in_each_byte(is_flipped(matrix) << 7), words, count, to);
        if (matrix->format == FORMAT_PAIRS) reorder_pairs(to - factor_words(codes), false);
        to += count * packed_words(codes);
    }
}

static int quickest_format(const Codes *codes) {
    bool is_wide = LANES > 4 && codes->max_level > MAX_NARROW_LEVEL;
    bool centers = HAS_QUICK_BYTES || (LANES > 4 && codes->has_table && !is_wide);
    if (centers && codes->factors[2].type == FACTOR_NONE)
        return is_wide ? FORMAT_WIDE : FORMAT_CENTERED;
    if (HAS_QUICK_BYTES && codes->kind == SCALES_AND_MINS && codes->bits == 4 &&
        !codes->has_table && !codes->is_split && codes->width % CHUNK_COLUMNS == 0)
        return FORMAT_PAIRS;
    return is_wide ? FORMAT_SHORTS : FORMAT_BYTES;
}

// There are two sources if the matrix is gated. False when out of memory.
EXPORT bool tokenmill_pack_codes(Runtime *runtime, Matrix *matrix, const Source *sources) {
    Codes *codes = &matrix->codes;
    codes->kind = kind_of_factors(codes);
    if (matrix->format == FORMAT_BYTES) matrix->format = quickest_format(codes);
    if (is_flipped(matrix)) {
        codes->zero -= 128;
        store(codes->table, (Floats)((Words)load(codes->table) ^ in_each_byte(128)));
        codes->kind = kind_of_factors(codes);
    }
    matrix->panels = tokenmill_allocate(runtime, num_panels(matrix) * panel_words(matrix) * 4);
    if (!matrix->panels || !reserve_scratch(runtime, matrix_scratch_bytes(matrix))) return false;
    Packing packing = {matrix, sources};
    for (int half = 0; half <= matrix->is_gated; half++)
        find_places(sources + half, packing.places[half]);
    pool_run(runtime->pool, pack_panel, &packing, num_panels(matrix));
    return true;
}
