// The inner loops for quantized weights. A block's sum is exact in integers, and each output adds
// its blocks in order, whatever rows lie beside it and whether or not they were unpacked first.
#include "codebook.h"
#include "tile.h"

// As many chunks are unpacked at once as stay in the L1 cache while the rows pass by.
#define SLAB_CHUNKS (LANES == 16 ? 2 : 4)
// Up to this many tiles unpack for themselves, and prefetch a little ahead in the same panel.
#define FEW_TILES 2

// What turns a stored number into a level. Those of a codebook go through the table too.
enum { NO_TABLE, TABLE, CODEBOOK };

// The constants that give a loop its code.
typedef struct {
    int format, bits, kind;
    int table;
    bool is_split;
    int num_rows;
} Shape;

// Some blocks of one panel, and of one tile of rows.
typedef struct {
    const Codes *codes;
    // `gap` words come before each chunk's blocks. They are read if the loop knows their kind.
    const uint32_t *weights, *rows;
    const Affine *groups;
    int num_blocks, gap, stride;
    // Each block prefetches a few times, this many bytes apart.
    uintptr_t ahead, ahead_step;
    Floats (*totals)[2];
} Run;

typedef void Loop(Run *run);

typedef struct {
    Words bytes;
    const uint8_t *floats;
} Table;

INLINE Words weight_word(Shape shape, const uint32_t *block, int half, int k, Table table) {
    if (shape.format == FORMAT_FLOATS && shape.table) {
        Words word = (Words)load(block + half * LANES);
        return (Words)look_up_floats(table.floats, word >> (k % 4 * 8 + k / GROUP_COLUMNS * 4));
    }
    if (shape.format == FORMAT_FLOATS)
        return (Words)load_fp8((const uint8_t *)block + k * PANEL + half * LANES);
    bool widens = shape.format == FORMAT_SHORTS;
    Words word = unpack_word(shape.bits, block + half * LANES, widens ? k / 2 : k);
    if (shape.table == CODEBOOK) word = cell_word(block + half * LANES, k);
    if (shape.table) word = look_up(table.bytes, word);
    typedef uint16_t Shorts __attribute__((vector_size(LANES * 4)));
    return !widens ? word : k % 2 ? (Words)((Shorts)word >> 8) : word & 0x00ff00ff;
}

INLINE Words add_product(int format, bool is_first, Words sum, Words w, Words x) {
    if (format == FORMAT_FLOATS) return (Words)mul_add((Floats)w, (Floats)x, (Floats)sum);
    if (format == FORMAT_SHORTS) return dot_int16(sum, w, x);
    return is_first ? multiply_int8(w, x) : dot_int8(sum, w, x);
}

// `total` plus a group's sum times its integer scale.
INLINE Words add_scaled(int format, bool is_first, Words total, Words sum, uint32_t scale) {
    if (LANES == 4 || format == FORMAT_WIDE) return (is_first ? (Words){0} : total) + sum * scale;
    if (is_first) return multiply_int16(sum, splat_word(scale));
    return dot_int16(total, sum, splat_word(scale));
}

INLINE Floats block_sum(Shape shape, const Words sums[2], const uint32_t *tail, int group) {
    if (shape.format == FORMAT_FLOATS) return (Floats)sums[0];
    Words sum = sums[0];
    if (is_bytes(shape.format)) {
        Words first = sums[IS_PAIRED ? 0 : group];
        sum = add_scaled(shape.format, true, sum, first, tail[AT_SCALES + group]);
        if (!IS_PAIRED && !shape.is_split)
            sum = add_scaled(shape.format, false, sum, sums[1], tail[AT_SCALES + 1]);
    }
    return __builtin_convertvector((Ints)sum, Floats);
}

INLINE void add_words(Shape shape, const uint32_t *block, const uint32_t *x, int k, Table table,
                      Words sums[][2][2]) {
    bool is_apart = is_bytes(shape.format) && !IS_PAIRED;
    int group = is_apart ? k / (CODE_WORDS / 2) : 0;
    bool is_first = k == group * CODE_WORDS / 2 && !is_centered(shape.format);
    Words w[] = {weight_word(shape, block, 0, k, table), weight_word(shape, block, 1, k, table)};
    UNROLL for (int row = 0; row < shape.num_rows; row++) {
        Words word = splat_word(x[row * block_words(shape.format) + k]);
        UNROLL for (int half = 0; half < 2; half++)
            sums[row][half][group] =
                add_product(shape.format, is_first, sums[row][half][group], w[half], word);
    }
}

// The share of word k in prefetching `step` bytes. Unpacked weights do not say how many those are.
// AVX-512 spreads the lines over the words, since Zen 5 drops part of a burst.
INLINE void prefetch_for_word(Shape shape, int k, uintptr_t ahead, int64_t step) {
    if (HAS_WINDOWS) {
        prefetch_in_window(ahead, k);
        for (int64_t at = 64 * WINDOW_PAGES; !k && at < step; at += 64 * WINDOW_PAGES)
            UNROLL for (int page = 0; page < WINDOW_PAGES; page++)
                prefetch_in_window(ahead + at, page);
        return;
    }
    const int lines = ceil_div((shape.bits == 8 ? 2 : shape.bits + 1) * PANEL * 4, 64);
    UNROLL for (int line = 0; line < lines; line++) {
        if (k == (LANES == 16 ? line * CODE_WORDS / lines : 0)) prefetch(ahead + 64 * line);
    }
    for (int64_t at = 64 * lines; !k && shape.bits == 8 && at < step; at += 64)
        prefetch(ahead + at);
}

// Or the compiler loads a whole block first, and prefetches in one burst.
INLINE void keep_order(const uint32_t **block, uintptr_t *ahead) {
    if (HAS_WINDOWS) __asm__("" : "+r"(*block));
    else __asm__("" : "+r"(*block), "+r"(*ahead));
}

INLINE void sum_block(Shape shape, const uint32_t *block, const uint32_t *x, Table table,
                      uintptr_t ahead, int64_t step, Words sums[][2][2]) {
    const int num_words = block_words(shape.format) - TAIL_WORDS;
    UNROLL for (int row = 0; row < shape.num_rows; row++) UNROLL for (int at = 0; at < 4; at++) {
        const uint32_t *starts = x + row * block_words(shape.format) + num_words + AT_SUMS;
        sums[row][at / 2][at % 2] = splat_word(is_centered(shape.format) ? starts[at % 2] : 0);
    }
    if (is_bytes(shape.format) || (shape.format == FORMAT_SHORTS && shape.num_rows == 1)) {
        UNROLL for (int k = 0; k < num_words; k++) {
            prefetch_for_word(shape, k, ahead, step);
            if (LANES == 16) keep_order(&block, &ahead);
            add_words(shape, block, x, k, table, sums);
        }
    } else {
        UNROLL for (int k = 0; k < CODE_WORDS; k++) prefetch_for_word(shape, k, ahead, step);
        // A word of a table's codes holds four columns of each group.
        const int groups = shape.format == FORMAT_FLOATS && shape.table ? 2 : 1;
        for (int k = 0; k < num_words / groups; k += 4)
            UNROLL for (int at = 0; at < 4 * groups; at++)
                add_words(shape, block + k * CODE_WORDS / num_words * PANEL, x + k,
                          at % 4 + at / 4 * GROUP_COLUMNS, table, sums);
    }
}

INLINE void add_block(Shape shape, const Words sums[][2][2], const Affine *groups,
                      const uint32_t *x, Floats totals[][2]) {
    const Floats first_scales[] = {groups->scales[0], groups->scales[1]};
    UNROLL for (int row = 0; row < shape.num_rows; row++) {
        const uint32_t *tail = x + (row + 1) * block_words(shape.format) - TAIL_WORDS;
        Floats total[] = {totals[row][0], totals[row][1]};
        UNROLL for (int group = 0; group <= shape.is_split; group++) {
            Floats row_sum = (Floats)splat_word(tail[AT_SUMS + group]);
            UNROLL for (int half = 0; half < 2; half++) {
                Floats scale = group ? groups[group].scales[half] : first_scales[half];
                Floats sum = block_sum(shape, sums[row][half], tail, group);
                total[half] = mul_add(sum, scale, total[half]);
                if (is_centered(shape.format)) continue;
                total[half] = mul_add(row_sum, groups[group].offsets[half], total[half]);
            }
        }
        totals[row][0] = total[0];
        totals[row][1] = total[1];
    }
}

INLINE void sum_run(Shape shape, Run *run) {
    const uint32_t *block = run->weights, *x = run->rows;
    const Affine *groups = run->groups;
    const Table table = {(Words)load(run->codes->table), run->codes->table};
    const int64_t stride = run->stride, step = run->ahead_step;
    const bool in_registers = shape.num_rows <= (IS_INTEL_AVX512 ? 4 : 2);
    const int size = shape.table == CODEBOOK ? packed_words(run->codes) : shape.bits * PANEL;
    _Alignas(64) Cells cells[2];
    uintptr_t ahead = run->ahead;
    Floats own[4][2], (*totals)[2] = in_registers ? own : run->totals;
    UNROLL for (int at = 0; at < 2 * shape.num_rows * in_registers; at++)
        own[at / 2][at % 2] = run->totals[at / 2][at % 2];
    for (int left = run->num_blocks; left > 0; left -= CHUNK_BLOCKS) {
        const uint8_t *chunk = (const uint8_t *)block;
        const Affine shared = chunk_factors(shape.kind, run->codes, chunk);
        block += run->gap;
        for (int64_t at = 0; at < MIN(left, CHUNK_BLOCKS); at++) {
            Words sums[MAX_BLOCK_ROWS][2][2];
            const uint32_t *codes = block;
            if (shape.table == CODEBOOK)
                codes = next_cells(run->codes, block, at, MIN(left, CHUNK_BLOCKS), cells);
            sum_block(shape, codes, x, table, ahead, step, sums);
            Affine known[2];
            if (shape.kind)
                known[0] = group_factors(shape.kind, &shared, chunk, at << shape.is_split);
            if (shape.kind && shape.is_split)
                known[1] = group_factors(shape.kind, &shared, chunk, 2 * at + 1);
            add_block(shape, sums, shape.kind ? known : groups, x, totals);
            groups += 1 + shape.is_split, block += size, x += stride, ahead += step;
            // Or the compiler keeps the totals in registers too, and spills the sums.
            if (!in_registers) __asm__("" ::: "memory");
        }
    }
    UNROLL for (int at = 0; at < 2 * shape.num_rows * in_registers; at++)
        run->totals[at / 2][at % 2] = own[at / 2][at % 2];
    run->ahead = ahead;
}

// One row, and whole panels whose factors are of a known kind. They take turns block by block,
// since the bus is busiest with several streams at once.
INLINE void sum_abreast(Shape shape, const Codes *codes, const Band *band) {
    const uint32_t *block = band->weights, *x = band->rows;
    const int64_t apart = band->panel_stride;
    const int gap = factor_words(codes);
    Floats totals[MAX_ABREAST][1][2] = {0};
    for (int left = codes->width / BLOCK_COLUMNS; left > 0; left -= CHUNK_BLOCKS) {
        const uint32_t *chunk = block;
        Affine shared[MAX_ABREAST];
        UNROLL for (int panel = 0; panel < MAX_ABREAST; panel++)
            shared[panel] = chunk_factors(shape.kind, codes, (uint8_t *)(chunk + panel * apart));
        block += gap;
        for (int64_t at = 0; at < MIN(left, CHUNK_BLOCKS); at++) {
            UNROLL for (int panel = 0; panel < MAX_ABREAST; panel++) {
                const uint8_t *factors = (const uint8_t *)(chunk + panel * apart);
                uintptr_t ahead = (uintptr_t)(block + panel * apart) + AHEAD_BYTES;
                Words sums[1][2][2];
                sum_block(shape, block + panel * apart, x, (Table){0}, ahead, 0, sums);
                Affine known[2];
                UNROLL for (int group = 0; group <= shape.is_split; group++)
                    known[group] = group_factors(shape.kind, shared + panel, factors,
                                                 (at << shape.is_split) + group);
                add_block(shape, sums, known, x, totals[panel]);
                // Or the compiler keeps the row's words for the next panel, and spills.
                __asm__("" : "+r"(x));
            }
            block += shape.bits * PANEL, x += block_words(shape.format);
        }
    }
    memcpy(band->sums, totals, sizeof totals);
}

// Each has a name, the most rows that it is built for, and a shape. Those of 8 bits and any
// factors serve any matrix, once unpacked. The others unpack in registers, which is quicker for a
// few rows.
#define LOOPS(X)                                                                                   \
    X(q8_0, 6, FORMAT_WIDE, 8, ONE_SCALE, NO_TABLE, false)                                         \
    X(wide, 6, FORMAT_WIDE, 8, ANY_FACTORS, NO_TABLE, false)                                       \
    X(centered, 6, FORMAT_CENTERED, 8, ANY_FACTORS, NO_TABLE, false)                               \
    X(centered_split, 6, FORMAT_CENTERED, 8, ANY_FACTORS, NO_TABLE, true)                          \
    X(bytes, 6, FORMAT_BYTES, 8, ANY_FACTORS, NO_TABLE, false)                                     \
    X(split, 6, FORMAT_BYTES, 8, ANY_FACTORS, NO_TABLE, true)                                      \
    X(shorts, 6, FORMAT_SHORTS, 8, ANY_FACTORS, NO_TABLE, false)                                   \
    X(floats, 6, FORMAT_FLOATS, 8, ANY_FACTORS, NO_TABLE, false)                                   \
    X(nf4, 6, FORMAT_FLOATS, 4, ANY_FACTORS, TABLE, false)                                         \
    X(q4_0, 6, CENTERED, 4, ONE_SCALE, NO_TABLE, false)                                            \
    X(int4, 6, FORMAT_BYTES, 4, ZERO_POINTS, NO_TABLE, false)                                      \
    X(q4_k, 6, FORMAT_BYTES, 4, SCALES_AND_MINS, NO_TABLE, false)                                  \
    X(q5_k, 1, FORMAT_BYTES, 5, SCALES_AND_MINS, NO_TABLE, false)                                  \
    X(q6_k, 4, CENTERED, 6, SPLIT_SCALES, NO_TABLE, true)                                          \
    X(q3_k, 1, CENTERED, 3, SPLIT_SCALES, NO_TABLE, true)                                          \
    X(q2_k, 1, FORMAT_BYTES, 2, ANY_FACTORS, NO_TABLE, true)                                       \
    X(any4, 3, FORMAT_BYTES, 4, ANY_FACTORS, NO_TABLE, false)                                      \
    X(any5, 1, FORMAT_BYTES, 5, ANY_FACTORS, NO_TABLE, false)                                      \
    X(any6, 1, CENTERED, 6, ANY_FACTORS, NO_TABLE, false)                                          \
    X(mxfp4, 1, TABLED, 4, ANY_FACTORS, TABLE, false)                                                  \
    X(nvfp4, 1, TABLED, 4, ANY_FACTORS, TABLE, true)                                                   \
    X(q1_0, 1, TABLED, 1, ANY_FACTORS, TABLE, false)                                                   \
    X(ternary, 1, CENTERED, 2, ANY_FACTORS, NO_TABLE, false)                                       \
    X(iq2_s, 1, TABLED, 3, ANY_FACTORS, TABLE, true)                                                   \
    X(cells, 2, TABLED, 4, ANY_FACTORS, CODEBOOK, false)                                               \
    X(split_cells, 2, TABLED, 4, ANY_FACTORS, CODEBOOK, true)                                          \
    X(centered4, 3, FORMAT_CENTERED, 4, ANY_FACTORS, NO_TABLE, false)                              \
    X(centered5, 1, FORMAT_CENTERED, 5, ANY_FACTORS, NO_TABLE, false)                              \
    X(iq4, 1, HAS_QUICK_BYTES ? FORMAT_WIDE : FORMAT_SHORTS, 4, ANY_FACTORS, TABLE, false)
#define CENTERED (HAS_QUICK_BYTES ? FORMAT_CENTERED : FORMAT_BYTES)
#define TABLED (LANES > 4 ? FORMAT_CENTERED : FORMAT_BYTES)

#define IS_BUILT(rows, most, format, bits, kind, table, ...)                                       \
    (rows <= most && rows <= BLOCK_ROWS((format)) &&                                               \
     (HAS_BYTE_DOT || bits == 8 || (format) == FORMAT_FLOATS) &&                                   \
     (LANES > 4 || (format) != FORMAT_SHORTS) &&                                                   \
     (HAS_QUICK_BYTES || (format) < FORMAT_CENTERED ||                                             \
      (LANES > 4 && (format) == FORMAT_CENTERED && (bits == 8 || table != NO_TABLE))))
#define DEFINE_LOOP(rows, name, most, ...)                                                         \
    static void name##_##rows(Run *run) {                                                          \
        const Shape shape = {__VA_ARGS__, rows};                                                   \
        if (!IS_BUILT(rows, most, __VA_ARGS__)) return;                                            \
        sum_run(shape, run);                                                                       \
    }
#define NAME_LOOP(rows, name, ...) IS_BUILT(rows, __VA_ARGS__) ? name##_##rows : NULL,
#define EACH_HEIGHT(X, ...)                                                                        \
    X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__)                                          \
    X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
#define IS_ABREAST(format, bits, kind, ...)                                                        \
    (MAX_ABREAST > 1 && kind != ANY_FACTORS && (format) < FORMAT_CENTERED)
#define DEFINE_LOOPS(name, most, ...)                                                              \
    EACH_HEIGHT(DEFINE_LOOP, name, most, __VA_ARGS__)                                              \
    static void name##_abreast(const Codes *codes, const Band *band) {                             \
        if (IS_ABREAST(__VA_ARGS__)) sum_abreast((Shape){__VA_ARGS__, 1}, codes, band);            \
    }
#define LIST_LOOPS(name, most, ...)                                                                \
    {{__VA_ARGS__},                                                                                \
     {EACH_HEIGHT(NAME_LOOP, name, most, __VA_ARGS__)},                                            \
     IS_ABREAST(__VA_ARGS__) ? name##_abreast : NULL},

typedef struct {
    Shape shape;
    Loop *by_height[MAX_BLOCK_ROWS];
    void (*abreast)(const Codes *codes, const Band *band);
} Loops;

LOOPS(DEFINE_LOOPS)
static const Loops all_loops[] = {LOOPS(LIST_LOOPS)};

// Null if there are none.
static const Loops *find_loops(const Matrix *matrix, bool is_packed, int height) {
    const Codes *codes = &matrix->codes;
    const int bits = !is_packed ? 8 : codes->entries ? 4 : codes->bits;
    const int table = !is_packed ? NO_TABLE : codes->entries ? CODEBOOK : codes->has_table;
    const Loops *end = all_loops + sizeof all_loops / sizeof *all_loops;
    for (const Loops *each = all_loops; each < end; each++) {
        const Shape *shape = &each->shape;
        if (shape->format == matrix->format && shape->bits == bits && shape->table == table &&
            shape->is_split == codes->is_split && each->by_height[height - 1] &&
            (shape->kind == ANY_FACTORS || (is_packed && shape->kind == codes->kind)))
            return each;
    }
    return NULL;
}

void sum_band(const Matrix *matrix, const Band *band) {
    const Codes *codes = &matrix->codes;
    const int num_blocks = codes->width / BLOCK_COLUMNS, height = band->height;
    const int num_tiles = ceil_div(band->num_rows, height), words = row_words(matrix);
    const bool is_few = num_tiles <= FEW_TILES;
    const bool stays_packed = is_few || codes->bits == 8 || matrix->format == FORMAT_FLOATS;
    const Loops *loops = stays_packed ? find_loops(matrix, true, height) : NULL;
    const bool unpacks = !loops;
    if (unpacks) loops = find_loops(matrix, false, height);
    if (loops->abreast && band->num_rows == 1 && band->abreast == MAX_ABREAST)
        return loops->abreast(codes, band);

    const int slab_blocks = (is_few ? 1 : SLAB_CHUNKS) * CHUNK_BLOCKS, size = chunk_words(codes);
    const uintptr_t end = (uintptr_t)(band->weights + panel_words(matrix));
    Affine groups[SLAB_CHUNKS * 2 * CHUNK_BLOCKS];
    _Alignas(64) uint32_t levels[SLAB_CHUNKS * CHUNK_COLUMNS / 4 * PANEL];
    Run run = {codes, .groups = groups, .gap = unpacks ? 0 : factor_words(codes)};
    run.stride = height * block_words(matrix->format);
    run.ahead_step = ceil_div(size * 4, CHUNK_BLOCKS * num_tiles);
    memset(band->sums, 0, band->abreast * band->num_rows * sizeof *band->sums);
    for (int first = 0; first < num_blocks; first += slab_blocks) {
        run.num_blocks = MIN(slab_blocks, num_blocks - first);
        const uint32_t *slab = band->weights + first / CHUNK_BLOCKS * size;
        Floats(*totals)[2] = (Floats(*)[2])band->sums;
        for (int panel = 0; panel < band->abreast; panel++, slab += band->panel_stride) {
            const uint32_t *chunk = slab;
            for (int at = 0; !loops->shape.kind && at < run.num_blocks; at += CHUNK_BLOCKS) {
                expand_factors(codes, (const uint8_t *)chunk, groups + (at << codes->is_split));
                if (unpacks)
                    unpack_blocks(codes, chunk + factor_words(codes),
                                  MIN(CHUNK_BLOCKS, run.num_blocks - at),
                                  levels + at * CODE_WORDS * PANEL);
                chunk += size;
            }
            run.weights = unpacks ? levels : slab;
            // Many tiles prefetch the next slab between them.
            const bool is_last = first + slab_blocks >= num_blocks;
            run.ahead = (uintptr_t)(is_last ? band->following : slab + SLAB_CHUNKS * size);
            if (is_few) run.ahead = (uintptr_t)slab + AHEAD_BYTES;
            if (is_few && HAS_WINDOWS && run.ahead >= end)
                run.ahead += (uintptr_t)band->following - end;
            for (int row = 0; row < band->num_rows; row += height) {
                run.rows = band->rows + (int64_t)row * words + first * run.stride;
                run.totals = totals + row;
                loops->by_height[MIN(height, band->num_rows - row) - 1](&run);
            }
            totals += band->num_rows;
        }
    }
}
