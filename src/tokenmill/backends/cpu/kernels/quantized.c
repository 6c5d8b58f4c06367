// The inner loops for quantized weights. A block's sum is exact in integers, and each output adds
// its blocks in order, whatever rows lie beside it and whether or not they were unpacked first.
#include "codes.h"
#include "tile.h"

#define CHUNK_BLOCKS (CHUNK_COLUMNS / BLOCK_COLUMNS)
// As many chunks are unpacked at once as stay in the L1 cache while the rows pass by.
#ifndef SLAB_CHUNKS
#define SLAB_CHUNKS (LANES == 16 ? 2 : 4)
#endif
#ifndef AHEAD_BYTES
#define AHEAD_BYTES 1536
#endif

// The constants that give a loop its code.
typedef struct {
    int format, bits, num_rows;
    bool has_table, is_split;
} Shape;

// Some blocks of one panel, and of one tile of rows.
typedef struct {
    const uint32_t *weights, *rows;
    const Affine *groups;
    const uint8_t *table;
    int num_blocks, stride;
    // Each block prefetches `lines` cache lines.
    uintptr_t ahead;
    int lines;
    Floats (*totals)[2];
} Run;

INLINE Words weight_word(Shape shape, const uint32_t *block, int half, int k, Words table) {
    if (shape.format == FORMAT_FLOATS)
        return (Words)load_fp8((const uint8_t *)block + k * PANEL + half * LANES);
    bool widens = shape.format == FORMAT_SHORTS;
    Words word = unpack_word(shape.bits, block + half * LANES, widens ? k / 2 : k);
    if (shape.has_table) word = look_up(table, word);
    typedef uint16_t Shorts __attribute__((vector_size(LANES * 4)));
    return !widens ? word : k % 2 ? (Words)((Shorts)word >> 8) : word & 0x00ff00ff;
}

INLINE Words add_product(int format, bool is_first, Words sum, Words w, Words x) {
    if (format == FORMAT_FLOATS) return (Words)mul_add((Floats)w, (Floats)x, (Floats)sum);
    if (format == FORMAT_SHORTS) return dot_int16(sum, w, x);
    return is_first ? multiply_int8(w, x) : dot_int8(sum, w, x);
}

// `total` plus a group's sum times its integer scale.
INLINE Words add_scaled(bool is_first, Words total, Words sum, uint32_t scale) {
    if (LANES == 4) return (is_first ? (Words){0} : total) + sum * scale;
    return is_first ? multiply_int16(sum, splat_word(scale)) : dot_int16(total, sum, splat_word(scale));
}

INLINE Floats block_sum(Shape shape, const Words sums[2], const uint32_t *tail, int group) {
    if (shape.format == FORMAT_FLOATS) return (Floats)sums[0];
    Words sum = sums[0];
    if (shape.format == FORMAT_BYTES) {
        sum = add_scaled(true, sum, sums[IS_PAIRED ? 0 : group], tail[AT_SCALES + group]);
        if (!IS_PAIRED && !shape.is_split) sum = add_scaled(false, sum, sums[1], tail[AT_SCALES + 1]);
    }
    return __builtin_convertvector((Ints)sum, Floats);
}

INLINE void add_words(Shape shape, const uint32_t *block, const uint32_t *x, int k, Words table,
                      Words sums[][2][2]) {
    bool is_apart = shape.format == FORMAT_BYTES && !IS_PAIRED;
    int group = is_apart ? k / (CODE_WORDS / 2) : 0;
    bool is_first = k == group * CODE_WORDS / 2;
    Words w[] = {weight_word(shape, block, 0, k, table), weight_word(shape, block, 1, k, table)};
    UNROLL for (int row = 0; row < shape.num_rows; row++) {
        Words word = splat_word(x[row * block_words(shape.format) + k]);
        UNROLL for (int half = 0; half < 2; half++)
            sums[row][half][group] =
                add_product(shape.format, is_first, sums[row][half][group], w[half], word);
    }
}

INLINE void add_block(Shape shape, const uint32_t *block, const Affine *groups, const uint32_t *x,
                      Words table, Floats totals[][2]) {
    const int num_words = block_words(shape.format) - TAIL_WORDS;
    Words sums[MAX_BLOCK_ROWS][2][2];
    UNROLL for (int row = 0; row < shape.num_rows; row++) UNROLL for (int at = 0; at < 4; at++)
        sums[row][at / 2][at % 2] = (Words){0};
    if (shape.format == FORMAT_BYTES || shape.bits < 8) {
        UNROLL for (int k = 0; k < num_words; k++) add_words(shape, block, x, k, table, sums);
    } else {
        for (int k = 0; k < num_words; k += 4) UNROLL for (int at = 0; at < 4; at++)
            add_words(shape, block + k * CODE_WORDS / num_words * PANEL, x + k, at, table, sums);
    }
    UNROLL for (int row = 0; row < shape.num_rows; row++) {
        const uint32_t *tail = x + row * block_words(shape.format) + num_words;
        UNROLL for (int half = 0; half < 2; half++) {
            Floats total = totals[row][half];
            UNROLL for (int group = 0; group <= shape.is_split; group++) {
                Floats row_sum = (Floats)splat_word(tail[AT_SUMS + group]);
                total = mul_add(row_sum, groups[group].offsets[half], total);
                total = mul_add(block_sum(shape, sums[row][half], tail, group),
                                groups[group].scales[half], total);
            }
            totals[row][half] = total;
        }
    }
}

INLINE void sum_run(Shape shape, Run *run) {
    const uint32_t *block = run->weights, *x = run->rows;
    const Affine *groups = run->groups, *end = groups + (run->num_blocks << shape.is_split);
    const Words table = shape.has_table ? (Words)load(run->table) : (Words){0};
    const int64_t stride = run->stride, lines = run->lines;
    uintptr_t ahead = run->ahead;
    Floats own[1][2] = {{run->totals[0][0], run->totals[0][1]}};
    Floats(*totals)[2] = shape.num_rows == 1 ? own : run->totals;
    for (; groups < end; groups += 1 + shape.is_split, block += shape.bits * PANEL, x += stride) {
        for (int line = 0; line < lines; line++, ahead += 64) prefetch(ahead);
        add_block(shape, block, groups, x, table, totals);
        // Or the compiler keeps the totals in registers too, and spills the sums.
        if (shape.num_rows > 1) __asm__("" ::: "memory");
    }
    if (shape.num_rows == 1) memcpy(run->totals, own, sizeof own);
    run->ahead = ahead;
}

#define LOOP(...) sum_run((Shape){__VA_ARGS__}, run)

INLINE void sum_in_format(int format, bool is_split, int num_rows, Run *run) {
#define ROWS(rows)                                                                                 \
    case rows:                                                                                     \
        if (rows <= max_tile_rows(format)) LOOP(format, 8, rows, false, is_split);                 \
        break;
    switch (num_rows) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
}

// For 8-bit levels.
static __attribute__((noinline)) void sum_levels(const Matrix *matrix, int num_rows, Run *run) {
    if (matrix->format == FORMAT_FLOATS) sum_in_format(FORMAT_FLOATS, false, num_rows, run);
    else if (LANES > 4 && matrix->format == FORMAT_SHORTS)
        sum_in_format(FORMAT_SHORTS, false, num_rows, run);
    else if (matrix->codes.is_split) sum_in_format(FORMAT_BYTES, true, num_rows, run);
    else sum_in_format(FORMAT_BYTES, false, num_rows, run);
}

INLINE void sum_packed_bytes(const Codes *codes, bool is_split, Run *run) {
    if (codes->has_table) LOOP(FORMAT_BYTES, 4, 1, true, is_split);
    else if (codes->bits == 4) LOOP(FORMAT_BYTES, 4, 1, false, is_split);
    else if (codes->bits == 2) LOOP(FORMAT_BYTES, 2, 1, false, is_split);
    else if (codes->bits == 3) LOOP(FORMAT_BYTES, 3, 1, false, is_split);
    else if (codes->bits == 5) LOOP(FORMAT_BYTES, 5, 1, false, is_split);
    else LOOP(FORMAT_BYTES, 6, 1, false, is_split);
}

// A lone row unpacks in registers.
static __attribute__((noinline)) void sum_packed(const Matrix *matrix, Run *run) {
    const Codes *codes = &matrix->codes;
    if (codes->bits == 8) sum_levels(matrix, 1, run);
    else if (LANES > 4 && matrix->format == FORMAT_SHORTS) LOOP(FORMAT_SHORTS, 4, 1, true, false);
    else if (codes->is_split) sum_packed_bytes(codes, true, run);
    else sum_packed_bytes(codes, false, run);
}

static void sum_lone_row(const Matrix *matrix, const Band *band) {
    const Codes *codes = &matrix->codes;
    const int num_blocks = codes->width / BLOCK_COLUMNS;
    Affine groups[2 * CHUNK_BLOCKS];
    Run run = {.groups = groups, .table = codes->table};
    run.stride = band->height * block_words(matrix->format);
    run.lines = ceil_div(chunk_words(codes) * 4, 64 * CHUNK_BLOCKS);
    for (int first = 0; first < num_blocks; first += CHUNK_BLOCKS) {
        run.num_blocks = MIN(CHUNK_BLOCKS, num_blocks - first);
        run.rows = band->rows + first * run.stride;
        const uint32_t *chunk = band->weights + first / CHUNK_BLOCKS * chunk_words(codes);
        for (int panel = 0; panel < band->abreast; panel++, chunk += band->panel_stride) {
            expand_factors(codes, (const uint8_t *)chunk, groups);
            run.weights = chunk + factor_words(codes);
            run.ahead = (uintptr_t)chunk + AHEAD_BYTES;
            run.totals = (Floats(*)[2])band->sums + panel;
            sum_packed(matrix, &run);
        }
    }
}

void sum_band(const Matrix *matrix, const Band *band) {
    memset(band->sums, 0, band->abreast * band->num_rows * sizeof *band->sums);
    if (band->num_rows == 1) return sum_lone_row(matrix, band);
    const Codes *codes = &matrix->codes;
    const int num_blocks = codes->width / BLOCK_COLUMNS, height = band->height;
    const int num_tiles = ceil_div(band->num_rows, height), words = row_words(matrix);
    const int slab_blocks = (num_tiles > 1 ? SLAB_CHUNKS : 1) * CHUNK_BLOCKS;
    Affine groups[SLAB_CHUNKS * 2 * CHUNK_BLOCKS];
    _Alignas(64) uint32_t levels[SLAB_CHUNKS * CHUNK_COLUMNS / 4 * PANEL];
    Run run = {.weights = levels, .groups = groups, .stride = height * block_words(matrix->format)};
    const int lines = ceil_div(chunk_words(codes) * 4, 64 * CHUNK_BLOCKS * num_tiles);
    const uint32_t *chunk = band->weights;
    for (int first = 0; first < num_blocks; first += slab_blocks) {
        run.num_blocks = MIN(slab_blocks, num_blocks - first);
        for (int at = 0; at < run.num_blocks; at += CHUNK_BLOCKS, chunk += chunk_words(codes)) {
            expand_factors(codes, (const uint8_t *)chunk, groups + (at << codes->is_split));
            unpack_blocks(codes, chunk + factor_words(codes), MIN(CHUNK_BLOCKS, run.num_blocks - at),
                          levels + at * CODE_WORDS * PANEL);
        }
        // The tiles prefetch the next slab between them.
        uintptr_t next = (uintptr_t)(first + slab_blocks < num_blocks ? chunk : band->following);
        run.ahead = num_tiles > 1 ? next : (uintptr_t)chunk + AHEAD_BYTES;
        uintptr_t end = run.ahead + slab_blocks / CHUNK_BLOCKS * chunk_words(codes) * 4;
        for (int row = 0; row < band->num_rows; row += height) {
            run.lines = run.ahead < end ? lines : 0;
            run.rows = band->rows + (int64_t)row * words + first * run.stride;
            run.totals = (Floats(*)[2])band->sums + row;
            sum_levels(matrix, MIN(height, band->num_rows - row), &run);
        }
    }
}
