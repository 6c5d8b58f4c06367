// Linear layers. Each output is one lane's sum over k in order, whatever rows lie beside it.
#include "dot.h"
#include "matrix.h"

// With one tile of rows, the bus is kept busiest by prefetching this far ahead in the same panel.
#define NEAR_BYTES 4096
// Zen 3 reads 40% quicker from several panels abreast, and for a lone row with no prefetch at all.
#define MAX_ABREAST (LANES == 8 ? 3 : 1)
#define ABREAST_NEAR_BYTES 768
// From this many rows for each thread, rows stay on their core and each core reads all weights.
#define OWN_ROWS 60

typedef struct {
    const uint32_t *weights, *rows;
    const RowScale *scales;
    int num_words, height;
    // Words from one panel to the next that is read abreast of it.
    int64_t panel_stride;
    // The tiles of one panel prefetch the next panel between them, which keeps the bus busy.
    uintptr_t ahead, ahead_step;
    // All rows of the first panel, then those of the next.
    Words sums[MAX_ABREAST * MAX_TILE_ROWS][2];
} Tile;

// Adds one word of each row times that word of each panel's outputs.
INLINE void add_word(int format, int num_rows, int abreast, const uint32_t *w, int64_t panel_stride,
                     const uint32_t *x, Words sums[][2]) {
    UNROLL for (int panel = 0; panel < abreast; panel++) {
        const uint32_t *words = w + panel * panel_stride;
        if (abreast > 1 && num_rows > 1) prefetch((uintptr_t)words + ABREAST_NEAR_BYTES);
        Words first = (Words)load(words), second = (Words)load(words + LANES);
        UNROLL for (int row = 0; row < num_rows; row++) {
            Words word = splat_word(x[row * BLOCK_WORDS]);
            int at = panel * num_rows + row;
            sums[at][0] = dot(format, sums[at][0], first, word);
            sums[at][1] = dot(format, sums[at][1], second, word);
        }
    }
}

INLINE void sum_rows(int format, int num_rows, int abreast, Tile *tile) {
    Words sums[MAX_TILE_ROWS][2];
    UNROLL for (int at = 0; at < abreast * num_rows; at++)
        sums[at][0] = sums[at][1] =
            splat_word(format == FORMAT_INT8 ? tile->scales[at % num_rows].start : 0);
    const uint32_t *w = tile->weights, *end = w + (int64_t)tile->num_words * PANEL;
    uintptr_t ahead = tile->ahead, step = tile->ahead_step;
    for (const uint32_t *x = tile->rows; w < end; x += tile->height * BLOCK_WORDS) {
        _Pragma("GCC unroll 2") for (int k = 0; k < BLOCK_WORDS; k++, w += PANEL) {
            UNROLL for (int line = 0; line < ceil_div(PANEL * 4, 64); line++, ahead += step)
                if (abreast == 1) prefetch(ahead);
            add_word(format, num_rows, abreast, w, tile->panel_stride, x + k, sums);
        }
    }
    UNROLL for (int at = 0; at < abreast * num_rows; at++) {
        tile->sums[at][0] = sums[at][0];
        tile->sums[at][1] = sums[at][1];
    }
    tile->ahead = ahead;
}

// The registers hold one block's 16-bit sums; see groups.c. The totals stay in the tile, so panels
// that do not fit the registers side by side take turns.
INLINE void sum_groups(int num_rows, int abreast, int num_turns, Tile *tile) {
    const int num_sums = abreast * num_rows;
    for (int turn = 0; turn < num_turns; turn++)
        memset(tile->sums + turn * num_sums, 0, num_sums * sizeof *tile->sums);
    const uint32_t *w = tile->weights, *end = w + (int64_t)tile->num_words * PANEL;
    uintptr_t ahead = tile->ahead, step = tile->ahead_step;
    const int64_t panel_stride = tile->panel_stride, block_stride = tile->height * BLOCK_WORDS;
    for (const uint32_t *x = tile->rows; w < end; x += block_stride, w += GROUP_WORDS * PANEL) {
        for (int turn = 0; turn < num_turns; turn++) {
            const uint32_t *words = w + turn * panel_stride;
            if (num_turns > 1) ahead = (uintptr_t)(words + GROUP_WORDS * PANEL);
            Words sums[MAX_TILE_ROWS][2], (*totals)[2] = tile->sums + turn * num_sums;
            UNROLL for (int at = 0; at < num_sums; at++)
                sums[at][0] = sums[at][1] =
                    splat_word(x[at % num_rows * BLOCK_WORDS + GROUP_START]);
            UNROLL for (int k = 0; k < GROUP_WORDS; k++, words += PANEL, ahead += step) {
                if (abreast == 1) prefetch(ahead);
                add_word(FORMAT_INT8, num_rows, abreast, words, panel_stride, x + k, sums);
            }
            UNROLL for (int at = 0; at < num_sums; at++) {
                Words scales = splat_word(x[at % num_rows * BLOCK_WORDS + GROUP_SCALE]);
                totals[at][0] = dot_int16(totals[at][0], sums[at][0], scales);
                totals[at][1] = dot_int16(totals[at][1], sums[at][1], scales);
            }
            // Or the compiler keeps the totals in registers too, and spills the sums.
            __asm__("" ::: "memory");
        }
    }
    tile->ahead = ahead;
}

// Constant arguments give each shape a loop of its own, with every sum in a register.
INLINE void sum_in_format(int format, int num_rows, int abreast, Tile *tile) {
    int num_turns = 1;
    if (is_grouped(format) && num_rows > 1) num_turns = abreast, abreast = 1;
#define SHAPE(rows, panels)                                                                        \
    case panels * MAX_TILE_ROWS + rows:                                                            \
        if (panels > MAX_ABREAST || rows * panels > max_tile_rows(format)) break;                  \
        if (!is_grouped(format)) sum_rows(format, rows, panels, tile);                             \
        else if (rows == 1) sum_groups(1, panels, 1, tile);                                        \
        else if (panels == 1) sum_groups(rows, 1, num_turns, tile);                                \
        break;
    switch (abreast * MAX_TILE_ROWS + num_rows) {
        SHAPE(1, 1) SHAPE(2, 1) SHAPE(3, 1) SHAPE(4, 1) SHAPE(5, 1) SHAPE(6, 1)
        SHAPE(7, 1) SHAPE(8, 1) SHAPE(9, 1) SHAPE(10, 1) SHAPE(11, 1) SHAPE(12, 1)
        SHAPE(1, 2) SHAPE(2, 2) SHAPE(3, 2) SHAPE(1, 3) SHAPE(2, 3)
    }
}

static __attribute__((noinline)) void sum_tile(int format, int num_rows, int abreast, Tile *tile) {
    if (format == FORMAT_INT8) sum_in_format(FORMAT_INT8, num_rows, abreast, tile);
    else if (format == FORMAT_INT16) sum_in_format(FORMAT_INT16, num_rows, abreast, tile);
    else if (HAS_BF16) sum_in_format(FORMAT_BF16, num_rows, abreast, tile);
}

INLINE Floats activate(int activation, Floats x) {
    if (activation == ACTIVATION_NONE) return x;
    // Both are x times a sigmoid. GELU's is of 2 sqrt(2 / pi) (x + 0.044715 x^3).
    Floats inner = x;
    if (activation == ACTIVATION_GELU_TANH)
        inner = x * mul_add(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f));
    return x / (1 + power_of_two(inner * -LOG2_E));
}

typedef struct {
    Call call;
    int height, num_tiles, num_panels;
    // A task is a bundle of panels, `num_bundles` apart and read abreast, for part of the rows.
    int num_bundles, num_parts, num_tasks;
} Product;

// Two vectors of outputs, before the activation.
INLINE void scale_sums(const Matrix *matrix, int panel, const Words sums[2], RowScale row,
                       Floats y[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        int column = panel * PANEL + half * LANES;
        y[half] = (Floats)sums[half];
        if (matrix->format != FORMAT_BF16) {
            Floats scales = load(matrix->scales + column) * row.scale;
            y[half] = mul_add(__builtin_convertvector((Ints)sums[half], Floats), scales,
                              splat(row.shift));
        }
        if (matrix->bias) y[half] += load(matrix->bias + column);
    }
}

static void finish_tile(const Product *product, int panel, const Tile *tile, int first_row,
                        int num_rows) {
    const Op *op = product->call.op;
    const Matrix matrix = *(const Matrix *)op->layer;
    const bool adds = op->residual.data;
    const Rows rows = adds ? op->residual : op->out;
    int column = panel * outputs_per_panel(&matrix);
    float *out = row_of(rows, first_row) + column;
    int stride = rows.stride;
    if (rows.encoded_for) {
        uint32_t *words = tile_in(rows, product->call.num_rows, first_row);
        out = (float *)words + word_in_tile(product->height, column / 2);
        stride = BLOCK_WORDS;
    }
    int first_sum = panel / product->num_bundles * num_rows;
    for (int row = 0; row < num_rows; row++, out += stride) {
        Floats y[2];
        scale_sums(&matrix, panel, tile->sums[first_sum + row], tile->scales[row], y);
        y[0] = activate(matrix.activation, y[0]);
        if (matrix.is_gated) y[0] *= y[1];
        else y[1] = activate(matrix.activation, y[1]);
        UNROLL for (int half = 0; half < 2; half++) {
            if (matrix.soft_cap) y[half] = soft_cap(y[half], matrix.soft_cap);
            if (adds) y[half] += load(out + half * LANES);
        }
        if (rows.encoded_for) {
            Floats words = narrow_bf16(y[0], y[1]);
            if (matrix.is_gated) memcpy(out, &words, sizeof words / 2);
            else store(out, words);
        } else {
            store(out, y[0]);
            if (!matrix.is_gated) store(out + LANES, y[1]);
        }
    }
}

static int num_bundles(const Matrix *matrix, const Call *call) {
    int in_registers = max_tile_rows(matrix->format) / call->num_rows;
    bool takes_turns = is_grouped(matrix->format) && in_registers;
    int abreast = takes_turns ? MAX_ABREAST : MIN(MAX_ABREAST, in_registers);
    int for_balance = num_panels(matrix) / (2 * call->runtime->num_threads);
    return ceil_div(num_panels(matrix), MAX(1, MIN(abreast, for_balance)));
}

// The first weights of the next matrix that this thread will most likely want.
static const uint32_t *upcoming(const Product *product, int thread) {
    const Call *call = &product->call;
    int bundles = num_bundles(call->op->upcoming, call);
    int task = share_start(bundles * product->num_parts, thread, call->runtime->num_threads);
    return panel_of(call->op->upcoming, task % bundles);
}

static void multiply_bundle(const void *work, int task, int thread) {
    const Product *product = work;
    const Call *call = &product->call;
    const Matrix *matrix = call->op->layer;
    int panel = task % product->num_bundles, part = task / product->num_bundles;
    int abreast = ceil_div(product->num_panels - panel, product->num_bundles);
    int first = share_start(product->num_tiles, part, product->num_parts);
    int end = share_start(product->num_tiles, part + 1, product->num_parts);
    int share_end = share_start(product->num_tasks, thread + 1, call->runtime->num_threads);
    bool is_last = task + 1 == share_end;

    Tile tile;
    tile.weights = panel_of(matrix, panel);
    tile.num_words = num_words(matrix);
    tile.height = product->height;
    tile.panel_stride = (int64_t)product->num_bundles * tile.num_words * PANEL;
    tile.ahead_step = ceil_div(MIN(PANEL * 4, 64), end - first);
    if (end - first == 1) tile.ahead = (uintptr_t)tile.weights + NEAR_BYTES;
    else if (is_last) tile.ahead = (uintptr_t)upcoming(product, thread);
    else tile.ahead = (uintptr_t)panel_of(matrix, (panel + 1) % product->num_panels);

    for (int each = panel; each < product->num_panels; each += product->num_bundles)
        if (matrix->format != FORMAT_BF16)
            prefetch_span(matrix->scales + each * PANEL, PANEL * sizeof(float));

    Rows residual = call->op->residual;
    for (int row = first * tile.height; row < end * tile.height; row += tile.height) {
        int num_rows = MIN(tile.height, call->num_rows - row);
        for (int each = row; residual.data && each < row + num_rows; each++)
            prefetch_span(row_of(residual, each) + panel * PANEL, PANEL * sizeof(float));
        tile.rows = tile_in(call->op->in, call->num_rows, row);
        tile.scales = scales_in(call->op->in) + row;
        sum_tile(matrix->format, num_rows, abreast, &tile);
        for (int each = panel; each < product->num_panels; each += product->num_bundles)
            finish_tile(product, each, &tile, row, num_rows);
    }
    if (is_last && end - first == 1) prefetch_span(upcoming(product, thread), NEAR_BYTES);
}

void matmul(const Call *call) {
    const Matrix *matrix = call->op->layer;
    int num_threads = call->runtime->num_threads;
    Product product = {.call = *call, .height = tile_height(matrix, call->num_rows)};
    product.num_tiles = ceil_div(call->num_rows, product.height);
    product.num_panels = num_panels(matrix);
    product.num_bundles = num_bundles(matrix, call);
    int for_balance = ceil_div(4 * num_threads, product.num_panels);
    int for_locality = MIN(call->num_rows / OWN_ROWS, num_threads);
    product.num_parts = MIN(MAX(for_balance, for_locality), product.num_tiles);
    product.num_tasks = product.num_bundles * product.num_parts;
    pool_run(call->runtime->pool, multiply_bundle, &product, product.num_tasks);
}
