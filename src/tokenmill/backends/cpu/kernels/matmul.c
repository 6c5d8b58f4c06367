// Linear layers: dividing products among the threads, and turning their sums into outputs.
#include "activation.h"
#include "tile.h"

// From this many rows for each thread, rows stay on their core and each core reads all weights.
#define OWN_ROWS 60

typedef struct {
    const Call *call;
    const Matrix *matrix;
    int height, num_tiles, num_panels;
    // A task is a bundle of panels, `num_bundles` apart and read abreast, for part of the rows.
    int num_bundles, num_parts, first_task;
} Product;

// Products whose tasks are laid end to end.
typedef struct {
    const Product *products;
    int count, num_tasks, num_threads;
} Schedule;

// Two vectors of outputs, before the activation.
INLINE void scale_sums(const Matrix *matrix, int panel, const Words sums[2], RowScale row,
                       const Call *call, int row_index, Floats y[2]) {
    const float *deltas = call->deltas ? call->deltas[row_index] : NULL;
    UNROLL for (int half = 0; half < 2; half++) {
        y[half] = (Floats)sums[half];
        if (is_quantized(matrix->format)) {
            y[half] *= row.scale;
        } else if (matrix->format != FORMAT_BF16) {
            Floats scales = load(matrix->scales + panel * PANEL + half * LANES) * row.scale;
            y[half] = mul_add(__builtin_convertvector((Ints)sums[half], Floats), scales,
                              splat(row.shift));
        }
        int to_half = matrix->is_gated ? padded(matrix->num_outputs) : LANES;
        int output = panel * outputs_per_panel(matrix) + half * to_half;
        if (matrix->bias) y[half] += load(matrix->bias + output);
        if (!deltas) continue;
        if (call->rescalings && call->rescalings[row_index].gains) {
            Rescaling by = call->rescalings[row_index];
            int at = call->op->first_output + output;
            Floats added = mul_add(load(by.gains + at), y[half], load(by.shifts + at));
            y[half] = mul_add(added, splat(by.scale), y[half]);
        }
        y[half] += load(deltas + output);
    }
}

static void finish_tile(const Product *product, int panel, const Words sums[][2], int first_row,
                        int num_rows) {
    const Call *call = product->call;
    const Matrix matrix = *product->matrix;
    const bool adds = call->op->residual.data;
    const Rows rows = adds ? call->op->residual : call->op->out;
    const RowScale *scales = scales_in(call->op->in) + first_row;
    int column = panel * outputs_per_panel(&matrix);
    float *out = row_of(rows, first_row) + column;
    int stride = rows.stride;
    if (rows.encoded_for) {
        uint32_t *words = tile_in(rows, call->num_rows, first_row);
        out = (float *)words + word_in_tile(product->height, column / 2);
        stride = BLOCK_WORDS;
    }
    for (int row = 0; row < num_rows; row++, out += stride) {
        Floats y[2];
        scale_sums(&matrix, panel, sums[row], scales[row], call, first_row + row, y);
        if (matrix.is_gated) {
            y[0] = apply_gate(matrix.activation, matrix.gate_alpha, matrix.gate_limit, y[0], y[1]);
        } else {
            y[0] = activate(matrix.activation, y[0]);
            y[1] = activate(matrix.activation, y[1]);
        }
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

// `all_panels` counts those of every product that runs with this one.
static int num_bundles(const Matrix *matrix, int num_rows, int all_panels, int num_threads) {
    int in_registers = max_tile_rows(matrix->format) / num_rows;
    bool takes_turns = is_grouped(matrix->format) && in_registers;
    int abreast = takes_turns ? MAX_ABREAST : MIN(MAX_ABREAST, in_registers);
    if (is_quantized(matrix->format)) abreast = in_registers ? MAX_ABREAST : 1;
    int for_balance = all_panels / (2 * num_threads);
    return ceil_div(num_panels(matrix), MAX(1, MIN(abreast, for_balance)));
}

static const Product *product_of(const Schedule *schedule, int task) {
    int low = 0;
    for (int high = schedule->count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (schedule->products[middle].first_task <= task) low = middle;
        else high = middle;
    }
    return schedule->products + low;
}

// The weights that this thread will most likely want after those of `task`.
static const uint32_t *weights_after(const Schedule *schedule, int task, int thread) {
    int num_threads = schedule->num_threads;
    int share_end = share_start(schedule->num_tasks, thread + 1, num_threads);
    const Product *last = schedule->products + schedule->count - 1;
    const Matrix *next = last->call->op->upcoming;
    if (task + 1 == share_end && next) {
        int bundles = num_bundles(next, last->call->num_rows, num_panels(next), num_threads);
        int first = share_start(bundles * last->num_parts, thread, num_threads);
        return panel_of(next, first % bundles);
    }
    task = MIN(task + 1, schedule->num_tasks - 1);
    const Product *product = product_of(schedule, task);
    return panel_of(product->matrix, (task - product->first_task) % product->num_bundles);
}

static void multiply_quantized(const Product *product, int panel, int abreast, int first_row,
                               int end_row, const uint32_t *following) {
    const Call *call = product->call;
    const Matrix *matrix = product->matrix;
    Words sums[MAX_BAND_ROWS][2];
    Band band = {panel_of(matrix, panel), following, .height = product->height, abreast, sums};
    band.panel_stride = product->num_bundles * panel_words(matrix);
    const int most = MAX_BAND_ROWS - MAX_BAND_ROWS % band.height;
    for (int row = first_row; row < end_row; row += most) {
        band.num_rows = MIN(most, end_row - row);
        band.rows = tile_in(call->op->in, call->num_rows, row);
        sum_band(matrix, &band);
        for (int each = 0; each < abreast; each++)
            finish_tile(product, panel + each * product->num_bundles, 
                        sums + each * band.num_rows, row, band.num_rows);
    }
}

static void multiply_bundle(const void *work, int task, int thread) {
    const Schedule *schedule = work;
    const Product *product = product_of(schedule, task);
    const Call *call = product->call;
    const Matrix *matrix = product->matrix;
    int panel = (task - product->first_task) % product->num_bundles;
    int part = (task - product->first_task) / product->num_bundles;
    int abreast = ceil_div(product->num_panels - panel, product->num_bundles);
    int first = share_start(product->num_tiles, part, product->num_parts);
    int end = share_start(product->num_tiles, part + 1, product->num_parts);
    const uint32_t *following = weights_after(schedule, task, thread);
    const bool is_pairs = matrix->format == FORMAT_PAIRS;
    if (is_quantized(matrix->format) && !is_pairs) {
        int end_row = MIN(end * product->height, call->num_rows);
        return multiply_quantized(product, panel, abreast, first * product->height, end_row,
                                  following);
    }

    Tile tile;
    tile.weights = panel_of(matrix, panel);
    tile.num_words = panel_words(matrix) / PANEL;
    tile.height = product->height;
    tile.panel_stride = (int64_t)product->num_bundles * tile.num_words * PANEL;
    tile.ahead_step = ceil_div(MIN(PANEL * 4, 64), end - first);
    tile.following = (uintptr_t)following;
    tile.end = end - first == 1 ? (uintptr_t)panel_of(matrix, panel + 1) : 0;
    tile.ahead = (uintptr_t)tile.weights + (is_pairs ? AHEAD_BYTES : NEAR_BYTES);
    if (!tile.end) tile.ahead = tile.following;
    if (HAS_WINDOWS && tile.end && tile.ahead > tile.end) tile.ahead += tile.following - tile.end;

    for (int each = panel; each < product->num_panels; each += product->num_bundles)
        if (matrix->format != FORMAT_BF16 && !is_pairs)
            prefetch_span(matrix->scales + each * PANEL, PANEL * sizeof(float));

    const Rows out = call->op->residual.data ? call->op->residual : call->op->out;
    const int width = outputs_per_panel(matrix);
    for (int row = first * tile.height; row < end * tile.height; row += tile.height) {
        int num_rows = MIN(tile.height, call->num_rows - row);
        for (int each = row; !out.encoded_for && each < row + num_rows; each++)
            prefetch_span(row_of(out, each) + panel * width, width * sizeof(float));
        tile.rows = tile_in(call->op->in, call->num_rows, row);
        tile.scales = scales_in(call->op->in) + row;
        if (is_pairs) sum_pairs(num_rows, &tile);
        else sum_tile(matrix->format, num_rows, abreast, &tile);
        for (int each = 0; each < abreast; each++)
            finish_tile(product, panel + each * product->num_bundles, tile.sums + each * num_rows,
                        row, num_rows);
    }
    if (!HAS_WINDOWS && end - first == 1 && following != panel_of(matrix, panel + 1))
        prefetch_span(following, NEAR_BYTES);
}

void matmul(const Call *calls, int count) {
    int num_threads = calls->runtime->num_threads, all_panels = 0, num_tasks = 0;
    for (int at = 0; at < count; at++) all_panels += num_panels(calls[at].op->layer);
    Product products[count];
    for (int at = 0; at < count; at++) {
        const Matrix *matrix = calls[at].op->layer;
        int num_rows = calls[at].num_rows;
        Product *product = products + at;
        *product = (Product){calls + at, matrix, .height = tile_height(matrix, num_rows)};
        product->num_tiles = ceil_div(num_rows, product->height);
        product->num_panels = num_panels(matrix);
        product->num_bundles = num_bundles(matrix, num_rows, all_panels, num_threads);
        int for_balance = ceil_div(4 * num_threads, all_panels);
        // Many products are spread over the threads as they are.
        int for_locality = count < 4 ? MIN(num_rows / OWN_ROWS, num_threads) : 1;
        product->num_parts = MIN(MAX(for_balance, for_locality), product->num_tiles);
        product->first_task = num_tasks;
        num_tasks += product->num_bundles * product->num_parts;
    }
    Schedule schedule = {products, count, num_tasks, num_threads};
    pool_run(calls->runtime->pool, multiply_bundle, &schedule, num_tasks);
}
