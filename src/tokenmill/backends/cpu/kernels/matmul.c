// Linear layers. Each output is one lane's sum over k in order, whatever rows lie beside it.
#include "matrix.h"

#if LANES == 16
INLINE Words dot_int16(Words sum, Words w, Words x) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
INLINE Words dot_int8(Words sum, Words w, Words x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
#elif LANES == 8
INLINE Words dot_int16(Words sum, Words w, Words x) {
    // Without this, the compiler multiplies ahead and runs out of registers.
    Words product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(w), "x"(x));
    return sum;
}
INLINE Words dot_int8(Words sum, Words w, Words x) {
    // The weight's sign moves to the activation: 2 * 127 * 127 does not saturate 16 bits.
    __m256i sizes = _mm256_abs_epi8((__m256i)w), signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)w);
    return dot_int16(sum, (Words)_mm256_maddubs_epi16(sizes, signed_x), splat_word(0x00010001));
}
#elif defined(__aarch64__)
INLINE Words dot_int16(Words sum, Words w, Words x) {
    int16x8_t a = (int16x8_t)w, b = (int16x8_t)x;
    return sum + (Words)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
INLINE Words dot_int8(Words sum, Words w, Words x) {
    int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (Words)vpadalq_s16((int32x4_t)sum, pairs);
}
#else
INLINE Words dot_fields(int bits, Words sum, Words w, Words x) {
    UNROLL for (int shift = 0; shift < 32; shift += bits)
        sum += (Words)(((Ints)(w << shift) >> (32 - bits)) * ((Ints)(x << shift) >> (32 - bits)));
    return sum;
}
INLINE Words dot_int16(Words sum, Words w, Words x) { return dot_fields(16, sum, w, x); }
INLINE Words dot_int8(Words sum, Words w, Words x) { return dot_fields(8, sum, w, x); }
#endif

INLINE Words dot(int format, Words sum, Words w, Words x) {
    if (format == FORMAT_BF16) return (Words)dot_bf16((Floats)sum, (Floats)w, (Floats)x);
    return format == FORMAT_INT16 ? dot_int16(sum, w, x) : dot_int8(sum, w, x);
}

typedef struct {
    const uint32_t *weights, *rows;
    const RowScale *scales;
    int num_words, height;
    // The tiles of one panel prefetch the next panel between them, which keeps the bus busy.
    uintptr_t ahead, ahead_step;
    Words sums[MAX_TILE_ROWS][2];
} Tile;

INLINE void sum_rows(int format, int num_rows, Tile *tile) {
    Words sums[MAX_TILE_ROWS][2];
    UNROLL for (int row = 0; row < num_rows; row++)
        sums[row][0] = sums[row][1] = splat_word(tile->scales[row].start);
    const uint32_t *w = tile->weights, *end = w + (int64_t)tile->num_words * PANEL;
    uintptr_t ahead = tile->ahead, step = tile->ahead_step;
    for (const uint32_t *x = tile->rows; w < end; x += tile->height * BLOCK_WORDS) {
        _Pragma("GCC unroll 2") for (int k = 0; k < BLOCK_WORDS; k++, w += PANEL) {
            UNROLL for (int line = 0; line < ceil_div(PANEL * 4, 64); line++, ahead += step)
                prefetch(ahead);
            Words first = (Words)load(w), second = (Words)load(w + LANES);
            UNROLL for (int row = 0; row < num_rows; row++) {
                Words word = splat_word(x[row * BLOCK_WORDS + k]);
                sums[row][0] = dot(format, sums[row][0], first, word);
                sums[row][1] = dot(format, sums[row][1], second, word);
            }
        }
    }
    UNROLL for (int row = 0; row < num_rows; row++) {
        tile->sums[row][0] = sums[row][0];
        tile->sums[row][1] = sums[row][1];
    }
    tile->ahead = ahead;
}

// Constant arguments give each row count a loop of its own, with every sum in a register.
INLINE void sum_in_format(int format, int num_rows, Tile *tile) {
#define ROWS(n) case n: if (n <= max_tile_rows(format)) sum_rows(format, n, tile); break;
    switch (num_rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
    }
}

static __attribute__((noinline)) void sum_tile(int format, int num_rows, Tile *tile) {
    if (format == FORMAT_INT8) sum_in_format(FORMAT_INT8, num_rows, tile);
    else if (format == FORMAT_INT16) sum_in_format(FORMAT_INT16, num_rows, tile);
    else if (HAS_BF16) sum_in_format(FORMAT_BF16, num_rows, tile);
}

INLINE Floats activate(int activation, Floats x) {
    if (activation == ACTIVATION_NONE) return x;
    // Both are x times a sigmoid. GELU's is of 2 sqrt(2 / pi) (x + 0.044715 x^3).
    Floats inner = x;
    if (activation == ACTIVATION_GELU_TANH)
        inner = x * mul_add(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f));
    return x / (1 + power_of_two(inner * -LOG2_E));
}

static void finish_tile(const Op *op, int panel, const Tile *tile, int first_row, int num_rows) {
    const Matrix matrix = *(const Matrix *)op->layer;
    const Rows rows = op->out;
    Floats scales[2], biases[2] = {0};
    UNROLL for (int half = 0; half < 2; half++) {
        if (matrix.format != FORMAT_BF16) scales[half] = load(matrix.scales + panel * PANEL + half * LANES);
        else scales[half] = splat(1);
        if (matrix.bias) biases[half] = load(matrix.bias + panel * PANEL + half * LANES);
    }
    for (int row = 0; row < num_rows; row++) {
        Floats y[2];
        UNROLL for (int half = 0; half < 2; half++) {
            Words sum = tile->sums[row][half];
            if (matrix.format == FORMAT_BF16) y[half] = (Floats)sum + biases[half];
            else y[half] = mul_add(__builtin_convertvector((Ints)sum, Floats),
                                   scales[half] * tile->scales[row].scale, biases[half]);
        }
        float *out = row_of(rows, first_row + row) + panel * outputs_per_panel(&matrix);
        if (matrix.is_gated) {
            store(out, activate(matrix.activation, y[0]) * y[1]);
            continue;
        }
        UNROLL for (int half = 0; half < 2; half++) {
            Floats x = activate(matrix.activation, y[half]);
            store(out + half * LANES, matrix.soft_cap ? soft_cap(x, matrix.soft_cap) : x);
        }
    }
}

typedef struct {
    Call call;
    int height, num_tiles;
    // A panel's rows are split into parts only when there are too few panels for the threads.
    int num_parts, num_tasks;
} Product;

// The weights that this thread will most likely want next.
static const uint32_t *upcoming(const Product *product, int task, int thread) {
    const Op *op = product->call.op;
    int num_threads = product->call.runtime->num_threads;
    if (task + 1 != share_start(product->num_tasks, thread + 1, num_threads) || !op->upcoming)
        return panel_of(op->layer, (task + 1) / product->num_parts);
    return panel_of(op->upcoming, share_start(num_panels(op->upcoming), thread, num_threads));
}

static void multiply_panel(const void *work, int task, int thread) {
    const Product *product = work;
    const Op *op = product->call.op;
    const Matrix *matrix = op->layer;
    int panel = task / product->num_parts, part = task % product->num_parts;
    int first = share_start(product->num_tiles, part, product->num_parts);
    int end = share_start(product->num_tiles, part + 1, product->num_parts);

    Tile tile;
    tile.weights = panel_of(matrix, panel);
    tile.num_words = num_words(matrix);
    tile.height = product->height;
    tile.ahead = (uintptr_t)upcoming(product, task, thread);
    tile.ahead_step = ceil_div(MIN(PANEL * 4, 64), end - first);
    for (int row = first * tile.height; row < end * tile.height; row += tile.height) {
        int num_rows = MIN(tile.height, product->call.num_rows - row);
        tile.rows = tile_in(op->in, matrix, product->call.num_rows, row);
        tile.scales = scales_in(op->in) + row;
        sum_tile(matrix->format, num_rows, &tile);
        finish_tile(op, panel, &tile, row, num_rows);
    }
}

void matmul(const Call *call) {
    const Matrix *matrix = call->op->layer;
    Product product = {.call = *call, .height = tile_height(matrix, call->num_rows)};
    product.num_tiles = ceil_div(call->num_rows, product.height);
    int wanted_parts = ceil_div(4 * call->runtime->num_threads, num_panels(matrix));
    product.num_parts = MIN(wanted_parts, product.num_tiles);
    product.num_tasks = num_panels(matrix) * product.num_parts;
    pool_run(call->runtime->pool, multiply_panel, &product, product.num_tasks);
}
