// Short convolutions, the gated delta rule and Mamba-2. All take a row at a time, so a row's bits
// do not depend on where a step ends.
//
// A state slot holds the convolution's last inputs, and then each value head's matrix. A task is
// some channels or one head of one sequence, so no task reads what another one writes.
#include "activation.h"
#include "runtime.h"

#define TASK_CHANNELS 256
#define ROWS_AHEAD 4

// The matrix's columns are independent. A strip of them is [key dimension][column], and stays in
// the L1 cache for a block of rows.
#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * LANES)
#define BLOCK_ROWS 8

static int history_floats(const Recurrent *layer) {
    return (layer->num_taps - 1) * padded(layer->num_channels);
}

static int matrix_floats(const Recurrent *layer) { return layer->key_dim * layer->value_width; }

// Null for no slot.
static float *state_in(const Recurrent *layer, const int32_t *slots, int index, int64_t offset) {
    if (!slots || slots[index] == NO_SLOT) return NULL;
    return (float *)(layer->pool.start + slots[index] * layer->pool.stride) + offset;
}

// A row of q, k and v after the convolution. The last head's strip may read past its end.
static int mixed_stride(const Recurrent *layer) {
    return padded(layer->num_channels) + ROW_ALIGN + 16;
}

static float *mixed_row(const Call *call, int row) {
    return (float *)call->runtime->workspace + (int64_t)row * mixed_stride(call->op->layer);
}

static void convolve(const void *work, int task, int thread) {
    const Call *call = work;
    const Step *step = call->step;
    const Recurrent *layer = call->op->layer;
    int sequence = task % step->num_sequences, first = task / step->num_sequences * TASK_CHANNELS;
    int channels = layer->num_channels, count = MIN(TASK_CHANNELS, channels - first);
    int history = layer->num_taps - 1, bytes = padded(count) * sizeof(float);
    bool is_gated = !layer->key_dim;
    const float *taps = layer->convolution + first, *bias = layer->convolution_bias;

    // The inputs that a row reads, oldest first. The buffers take turns.
    float *window[history + 1];
    const float *saved = state_in(layer, step->state_reads, sequence, first);
    for (int tap = 0; tap <= history; tap++) {
        window[tap] = (float *)call->runtime->scratch[thread] + tap * TASK_CHANNELS;
        if (saved && tap < history) memcpy(window[tap], saved + tap * padded(channels), bytes);
        else memset(window[tap], 0, bytes);
    }
    for (int row = step->row_starts[sequence]; row < step->row_starts[sequence + 1]; row++) {
        const float *in = row_of(call->op->in, row) + first;
        float *out = (is_gated ? row_of(call->op->out, row) : mixed_row(call, row)) + first;
        float *oldest = window[0], *newest = window[history];
        for (int part = 0; part < (is_gated ? 3 : 1) && row + ROWS_AHEAD < call->num_rows; part++)
            prefetch_span(in + ROWS_AHEAD * call->op->in.stride + part * channels, 4 * count);
        for (int at = 0; at < count; at += LANES) {
            store(newest + at, is_gated ? load(in + at) * load(in + channels + at) : load(in + at));
            Floats sum = bias ? load(bias + first + at) : splat(0);
            for (int tap = 0; tap <= history; tap++)
                sum = mul_add(load(window[tap] + at), load(taps + tap * channels + at), sum);
            store(out + at,
                  is_gated ? sum * load(in + 2 * channels + at) : activate(ACTIVATION_SILU, sum));
        }
        float *slot = state_in(layer, step->state_writes, row, first);
        for (int tap = 0; tap < history; tap++) {
            window[tap] = window[tap + 1];
            if (slot) memcpy(slot + tap * padded(channels), window[tap], bytes);
        }
        window[history] = oldest;
    }
}

typedef struct {
    const Recurrent *layer;
    const Call *call;
    int head;
    // For each row of a block: the delta rule's q and k at their lengths, and the result.
    float *scaled, *results;
    // The matrix after a row that has no slot to write.
    float *spare;
} Head;

// What one row does to the matrix.
typedef struct {
    const float *q, *k, *v;
    float decay, strength;
    float *matrix;
} Update;

static float *matrix_in(const Head *head, const int32_t *slots, int index) {
    int64_t before = (int64_t)head->head * matrix_floats(head->layer);
    return state_in(head->layer, slots, index, history_floats(head->layer) + before);
}

static const float *scale_to_length(const float *x, int width, float length, float *out) {
    Floats squares = {0};
    for (int at = 0; at < width; at += LANES) {
        Floats part = load_within(x, at, width, 0);
        squares = mul_add(part, part, squares);
    }
    float scale = length / sqrtf(sum_lanes(squares)[0] + 1e-6f);
    for (int at = 0; at < width; at += LANES) store(out + at, load(x + at) * scale);
    return out;
}

// For a row that is number `index` of its block.
static Update prepare_row(const Head *head, int row, int index) {
    const Recurrent *layer = head->layer;
    int h = head->head, heads = layer->num_value_heads, key_dim = layer->key_dim;
    int keys = layer->num_key_heads * key_dim;
    const float *mixed = mixed_row(head->call, row), *in = row_of(head->call->op->in, row);
    const float *q = mixed + h / (heads / layer->num_key_heads) * key_dim, *k = q + keys;
    const float *v = mixed + 2 * keys + h * layer->value_dim;
    const float *a = in + head->call->op->in.width - heads + h;
    // What this row needs last, and what the next block's needs first.
    prefetch_span(in + layer->num_channels + h * layer->value_dim, 4 * layer->value_dim);
    if (row + BLOCK_ROWS < head->call->num_rows) {
        int ahead = BLOCK_ROWS * mixed_stride(layer);
        prefetch_span(q + ahead, 4 * key_dim), prefetch_span(k + ahead, 4 * key_dim);
        prefetch_span(v + ahead, 4 * layer->value_dim);
        prefetch_span(a + BLOCK_ROWS * head->call->op->in.stride, 4);
    }

    float time = *a + layer->time_bias[h];
    time = time > 20 ? time : log1pf(expf(time));
    float *slot = matrix_in(head, head->call->step->state_writes, row);
    Update update = {q, k, v, expf(layer->decay_rates[h] * time), time, slot ? slot : head->spare};
    if (layer->skips) return update;
    float *scaled = head->scaled + 2 * index * padded(key_dim);
    update.q = scale_to_length(q, key_dim, 1 / sqrtf(key_dim), scaled);
    update.k = scale_to_length(k, key_dim, 1, scaled + padded(key_dim));
    update.strength = 1 / (1 + expf(-a[-heads]));
    return update;
}

// `from` may be `to`.
INLINE void update_strip(const Recurrent *layer, Update update, int column, const float *from,
                         float *to, float *result, bool is_cold) {
    int key_dim = layer->key_dim;
    Floats recalled[STRIP_VECTORS] = {0}, change[STRIP_VECTORS], sums[STRIP_VECTORS] = {0};
    for (int i = 0; i < (layer->skips ? 0 : key_dim); i++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) recalled[v] =
            mul_add(load(from + i * STRIP + v * LANES), splat(update.k[i]), recalled[v]);
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
        change[v] = load(update.v + column + v * LANES) - recalled[v] * update.decay;
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) change[v] *= update.strength;
    for (int i = 0; i < key_dim; i++, from += STRIP, to += STRIP) {
        if (is_cold) prefetch_span(from + key_dim * STRIP, STRIP * sizeof(float));
        Floats k = splat(update.k[i]), q = splat(update.q[i]);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            Floats entry = mul_add(k, change[v], load(from + v * LANES) * update.decay);
            store(to + v * LANES, entry);
            sums[v] = mul_add(entry, q, sums[v]);
        }
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) store(result + column + v * LANES, sums[v]);
}

static void finish_row(const Head *head, int row, const float *v, float *result) {
    const Recurrent *layer = head->layer;
    int size = layer->value_dim, start = head->head * size;
    const float *z = row_of(head->call->op->in, row) + layer->num_channels + start;
    if (!layer->skips) normalize(layer->norm, result, result, size);
    for (int at = 0; at < size; at += LANES) {
        Floats y = load(result + at);
        if (layer->skips) y = mul_add(splat(layer->skips[head->head]), load(v + at), y);
        store(result + at, y * activate(ACTIVATION_SILU, load(z + at)));
    }
    memcpy(row_of(head->call->op->out, row) + start, result, size * sizeof *result);
}

// Gives where the matrix is afterwards.
static const float *run_block(const Head *head, const float *matrix, int first_row, int count) {
    const Recurrent *layer = head->layer;
    Update updates[BLOCK_ROWS];
    for (int i = 0; i < count; i++) updates[i] = prepare_row(head, first_row + i, i);
    for (int column = 0; column < layer->value_width; column += STRIP) {
        int strip = column * layer->key_dim;
        for (int i = 0; i < count; i++) {
            const float *from = (i ? updates[i - 1].matrix : matrix) + strip;
            float *to = updates[i].matrix + strip, *result = head->results + i * layer->value_width;
            // A slot's next strip is not in any cache. Two strips would not fit the L1 cache.
            if (!i && matrix != head->spare)
                update_strip(layer, updates[i], column, from, to, result, true);
            else update_strip(layer, updates[i], column, from, to, result, false);
        }
    }
    for (int i = 0; i < count; i++)
        finish_row(head, first_row + i, updates[i].v, head->results + i * layer->value_width);
    return updates[count - 1].matrix;
}

static void run_head(const void *work, int task, int thread) {
    const Call *call = work;
    const Recurrent *layer = call->op->layer;
    // A thread's share of the tasks is some heads of every sequence, long or short.
    int sequence = task % call->step->num_sequences;
    Head head = {layer, call, task / call->step->num_sequences};
    head.scaled = (float *)call->runtime->scratch[thread];
    head.results = head.scaled + BLOCK_ROWS * 2 * padded(layer->key_dim);
    head.spare = head.results + BLOCK_ROWS * layer->value_width;

    const float *matrix = matrix_in(&head, call->step->state_reads, sequence);
    if (!matrix) matrix = memset(head.spare, 0, matrix_floats(layer) * sizeof(float));
    int end = call->step->row_starts[sequence + 1];
    for (int row = call->step->row_starts[sequence]; row < end; row += BLOCK_ROWS)
        matrix = run_block(&head, matrix, row, MIN(BLOCK_ROWS, end - row));
}

// Mamba-2's norm spans the heads of a group, which several threads have made.
static void normalize_groups(const void *work, int row, int thread) {
    const Call *call = work;
    const Recurrent *layer = call->op->layer;
    int size = call->op->out.width / layer->num_key_heads;
    float *x = row_of(call->op->out, row), *normalized = (float *)call->runtime->scratch[thread];
    Norm norm = *layer->norm;
    for (int group = 0; group < layer->num_key_heads; group++, x += size, norm.weight += size) {
        normalize(&norm, x, normalized, size);
        memcpy(x, normalized, size * sizeof *x);
    }
}

void recur(const Call *call) {
    const Recurrent *layer = call->op->layer;
    Pool *pool = call->runtime->pool;
    int num_sequences = call->step->num_sequences;
    pool_run(pool, convolve, call, num_sequences * ceil_div(layer->num_channels, TASK_CHANNELS));
    if (layer->key_dim) pool_run(pool, run_head, call, num_sequences * layer->num_value_heads);
    if (layer->skips) pool_run(pool, normalize_groups, call, call->num_rows);
}

int64_t recurrent_scratch_bytes(const Recurrent *layer) {
    int block = BLOCK_ROWS * (2 * padded(layer->key_dim) + layer->value_width);
    int rows = MAX(layer->num_taps * TASK_CHANNELS, padded(layer->num_channels));
    return MAX(rows, block + matrix_floats(layer)) * sizeof(float);
}

int64_t recurrent_workspace_bytes(const Recurrent *layer, int max_rows) {
    return layer->key_dim ? (int64_t)max_rows * mixed_stride(layer) * sizeof(float) : 0;
}
