// The gated delta rule, in its recurrent form: a row's bits do not depend on where a step ends.
//
// A task is one value head of one sequence. Its part of a state slot is its matrix, and then its
// own copy of the convolution's last inputs, so no task reads what another one writes.
#include "activation.h"
#include "runtime.h"

// The matrix's columns are independent. A strip of them is [key dimension][column], and stays in
// the L1 cache for a block of rows.
#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * LANES)
#define BLOCK_ROWS 8

typedef struct {
    const GatedDelta *layer;
    const Call *call;
    int head;
    // Rows of q, k and v: before the convolution, led by the earlier rows that it reads, and after.
    float *inputs, *mixed;
    float *results;
    // The matrix after a row that has no slot to write.
    float *spare;
} Head;

// What one row does to the matrix.
typedef struct {
    const float *q, *k, *v;
    float decay, beta;
    float *matrix;
} Update;

static int num_channels(const GatedDelta *layer) {
    return 2 * layer->key_width + layer->value_width;
}

static int matrix_floats(const GatedDelta *layer) { return layer->key_dim * layer->value_width; }
static int history_floats(const GatedDelta *layer) {
    return (layer->num_taps - 1) * num_channels(layer);
}

// Null for no slot.
static float *state_in(const Head *head, const int32_t *slots, int index) {
    const GatedDelta *layer = head->layer;
    if (!slots || slots[index] == NO_SLOT) return NULL;
    float *heads = (float *)(layer->pool.start + slots[index] * layer->pool.stride);
    return heads + (int64_t)head->head * (matrix_floats(layer) + history_floats(layer));
}

static void copy_padded(const float *from, int count, int width, float *to) {
    memcpy(to, from, count * sizeof *to);
    memset(to + count, 0, (width - count) * sizeof *to);
}

static void scale_to_length(float *x, int width, float length) {
    Floats squares = {0};
    for (int at = 0; at < width; at += LANES)
        squares = mul_add(load(x + at), load(x + at), squares);
    float scale = length / sqrtf(sum_lanes(squares)[0] + 1e-6f);
    for (int at = 0; at < width; at += LANES) store(x + at, load(x + at) * scale);
}

// Convolves a row, which is number `index` of its block, and saves the inputs if it has a slot.
static Update prepare_row(const Head *head, int row, int index) {
    const GatedDelta *layer = head->layer;
    int h = head->head, channels = num_channels(layer), key_width = layer->key_width;
    int keys = layer->num_key_heads * layer->key_dim;
    int values = layer->num_value_heads * layer->value_dim;
    int key_start = h / (layer->num_value_heads / layer->num_key_heads) * layer->key_dim;
    const float *in = row_of(head->call->op->in, row), *b = in + 2 * (keys + values);
    float *window = head->inputs + index * channels, *newest = window + history_floats(layer);
    copy_padded(in + key_start, layer->key_dim, key_width, newest);
    copy_padded(in + keys + key_start, layer->key_dim, key_width, newest + key_width);
    copy_padded(in + 2 * keys + h * layer->value_dim, layer->value_dim, layer->value_width,
                newest + 2 * key_width);

    float *q = head->mixed + index * channels, *k = q + key_width;
    const float *taps = layer->convolution + (int64_t)h * layer->num_taps * channels;
    for (int at = 0; at < channels; at += LANES) {
        Floats sum = {0};
        for (int tap = at; tap < layer->num_taps * channels; tap += channels)
            sum = mul_add(load(window + tap), load(taps + tap), sum);
        store(q + at, activate(ACTIVATION_SILU, sum));
    }
    scale_to_length(q, key_width, 1 / sqrtf(layer->key_dim));
    scale_to_length(k, key_width, 1);

    float *slot = state_in(head, head->call->step->state_writes, row);
    if (slot) memcpy(slot + matrix_floats(layer), window + channels, history_floats(layer) * 4);
    float time = b[layer->num_value_heads + h] + layer->time_bias[h];
    float softplus = time > 20 ? time : log1pf(expf(time));
    float decay = expf(layer->decay_rates[h] * softplus), beta = 1 / (1 + expf(-b[h]));
    return (Update){q, k, k + key_width, decay, beta, slot ? slot : head->spare};
}

// `from` may be `to`.
INLINE void update_strip(int key_dim, Update update, int column, const float *from, float *to,
                         float *result) {
    Floats recalled[STRIP_VECTORS] = {0}, change[STRIP_VECTORS], sums[STRIP_VECTORS] = {0};
    for (int i = 0; i < key_dim; i++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
        recalled[v] = mul_add(load(from + i * STRIP + v * LANES), splat(update.k[i]), recalled[v]);
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
        change[v] = load(update.v + column + v * LANES) - recalled[v] * update.decay;
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) change[v] *= update.beta;
    for (int i = 0; i < key_dim; i++, from += STRIP, to += STRIP) {
        // In a decode step the next strip is not in any cache.
        UNROLL for (int at = 0; at < STRIP; at += 16)
            prefetch((uintptr_t)from + (key_dim * STRIP + at) * sizeof(float));
        Floats k = splat(update.k[i]), q = splat(update.q[i]);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            Floats entry = mul_add(k, change[v], load(from + v * LANES) * update.decay);
            store(to + v * LANES, entry);
            sums[v] = mul_add(entry, q, sums[v]);
        }
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) store(result + column + v * LANES, sums[v]);
}

static void finish_row(const Head *head, int row, float *result) {
    const GatedDelta *layer = head->layer;
    int size = layer->value_dim, start = head->head * size;
    int z_start = 2 * layer->num_key_heads * layer->key_dim + layer->num_value_heads * size;
    const float *z = row_of(head->call->op->in, row) + z_start + start;
    normalize(layer->norm, result, result, size);
    for (int at = 0; at < size; at += LANES)
        store(result + at, load(result + at) * activate(ACTIVATION_SILU, load(z + at)));
    memcpy(row_of(head->call->op->out, row) + start, result, size * sizeof *result);
}

// Gives where the matrix is afterwards.
static const float *run_block(const Head *head, const float *matrix, int first_row, int count) {
    const GatedDelta *layer = head->layer;
    Update updates[BLOCK_ROWS];
    for (int i = 0; i < count; i++) updates[i] = prepare_row(head, first_row + i, i);
    for (int column = 0; column < layer->value_width; column += STRIP) {
        int strip = column * layer->key_dim;
        for (int i = 0; i < count; i++) {
            const float *from = i ? updates[i - 1].matrix : matrix;
            update_strip(layer->key_dim, updates[i], column, from + strip,
                         updates[i].matrix + strip, head->results + i * layer->value_width);
        }
    }
    for (int i = 0; i < count; i++)
        finish_row(head, first_row + i, head->results + i * layer->value_width);
    memmove(head->inputs, head->inputs + count * num_channels(layer), history_floats(layer) * 4);
    return updates[count - 1].matrix;
}

static void run_head(const void *work, int task, int thread) {
    const Call *call = work;
    const GatedDelta *layer = call->op->layer;
    // A thread's share of the tasks is some heads of every sequence, long or short.
    int sequence = task % call->step->num_sequences;
    Head head = {layer, call, task / call->step->num_sequences};
    head.inputs = (float *)call->runtime->scratch[thread];
    head.mixed = head.inputs + history_floats(layer) + BLOCK_ROWS * num_channels(layer);
    head.results = head.mixed + BLOCK_ROWS * num_channels(layer);
    head.spare = head.results + BLOCK_ROWS * layer->value_width;

    const float *matrix = state_in(&head, call->step->state_reads, sequence);
    if (matrix) {
        memcpy(head.inputs, matrix + matrix_floats(layer), history_floats(layer) * sizeof(float));
    } else {
        memset(head.inputs, 0, history_floats(layer) * sizeof(float));
        matrix = memset(head.spare, 0, matrix_floats(layer) * sizeof(float));
    }
    int end = call->step->row_starts[sequence + 1];
    for (int row = call->step->row_starts[sequence]; row < end; row += BLOCK_ROWS)
        matrix = run_block(&head, matrix, row, MIN(BLOCK_ROWS, end - row));
}

void gated_delta(const Call *call) {
    const GatedDelta *layer = call->op->layer;
    int count = call->step->num_sequences * layer->num_value_heads;
    pool_run(call->runtime->pool, run_head, call, count);
}

int64_t delta_scratch_bytes(const GatedDelta *layer) {
    int64_t rows = BLOCK_ROWS * (2 * num_channels(layer) + layer->value_width);
    return (history_floats(layer) + rows + matrix_floats(layer)) * sizeof(float);
}
