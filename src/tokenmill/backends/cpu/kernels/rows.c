// The small kernels that work on one row: embedding, norm, sums, gates and copies.
#include "activation.h"
#include "matrix.h"

static void adapt_embedding(const Embedding *layer, const Step *step, int row, float *x) {
    int sequence = owner_of(step->row_starts, step->num_sequences, row);
    int slot = step->adapter_slots[sequence];
    const LoraTable *adapter = slot == NO_SLOT ? NULL : layer->slots[slot];
    int width = layer->table->num_inputs;
    for (int rank = 0; adapter && rank < adapter->rank; rank++) {
        float low = adapter->a[(int64_t)step->token_ids[row] * adapter->rank + rank];
        Floats scaled = splat(low * step->adapter_scales[sequence] * layer->scale);
        const float *b = adapter->b + rank * padded(width);
        for (int at = 0; low != 0 && at < width; at += LANES)
            store(x + at, mul_add(load(b + at), scaled, load(x + at)));
    }
}

void embed_row(const Call *call, int row, char *scratch) {
    const Embedding *layer = call->op->layer;
    const Step *step = call->step;
    float *x = row_of(call->op->out, row);
    int width = call->op->out.width, id = step->token_ids[row];
    if (step->given && step->given[row] && layer->given_start >= 0) {
        memcpy(x, step->given[row] + layer->given_start, width * sizeof *x);
        round_like_weights(layer->table, x);
    } else if (id < 0 || id >= layer->table->num_outputs) {
        memset(x, 0, width * sizeof *x);
    } else {
        decode_weights(layer->table, id, x);
        for (int at = 0; at < width; at += LANES) store(x + at, load(x + at) * layer->scale);
        if (layer->slots && step->adapter_slots) adapt_embedding(layer, step, row, x);
    }
    if (!layer->positions) return;
    const float *learned = layer->positions + (int64_t)step->positions[row] * width;
    for (int at = 0; at < width; at += LANES) store(x + at, load(x + at) + load(learned + at));
}

void normalize(const Norm *norm, const float *x, float *out, int width) {
    Floats total = {0}, squares = {0};
    for (int at = 0; norm->is_centered && at < width; at += LANES)
        total += load_within(x, at, width, 0);
    float mean = sum_lanes(total)[0] / width;
    for (int at = 0; at < width; at += LANES) {
        Floats v = load_within(x, at, width, mean) - mean;
        squares = mul_add(v, v, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares)[0] / width + norm->eps);
    const float *weight = norm->weight, *bias = norm->bias;
    for (int at = 0; at < width; at += LANES) {
        Floats v = (load(x + at) - mean) * scale * load(weight + at);
        store(out + at, bias ? v + load(bias + at) : v);
    }
}

void norm_row(const Call *call, int row, char *scratch) {
    const Op *op = call->op;
    const float *x = row_of(op->in, row);
    int width = op->in.width;
    if (op->residual.data) {
        float *sum = row_of(op->residual, row);
        for (int at = 0; at < width; at += LANES) store(sum + at, load(sum + at) + load(x + at));
        x = sum;
    }
    float *out = op->out.encoded_for ? (float *)scratch : row_of(op->out, row);
    normalize(op->layer, x, out, width);
    if (op->out.encoded_for) write_encoded(call, row, out, out);
}

void squares_row(const Call *call, int row, char *scratch) {
    const QkNorm *layer = call->op->layer;
    for (int part = 0; part < 2; part++) {
        Floats squares = {0};
        for (int at = layer->starts[part], end = layer->starts[part + 1]; at < end; at += LANES) {
            Floats v = load_within(row_of(call->op->in, row), at, end, 0);
            squares = mul_add(v, v, squares);
        }
        row_of(call->op->out, row)[part] = sum_lanes(squares)[0] * layer->shares[part];
    }
}

// Each part overwrites what the last one wrote past its end.
void rescale_row(const Call *call, int row, char *scratch) {
    const Op *op = call->op;
    const QkNorm *layer = op->layer;
    const float *x = row_of(op->in, row);
    float *out = row_of(op->out, row);
    for (int part = 0; part < 2; part++) {
        float scale = 1 / sqrtf(row_of(op->second, row)[part] + layer->eps);
        for (int at = layer->starts[part]; at < layer->starts[part + 1]; at += LANES)
            store(out + at, load(x + at) * scale * load(layer->weight + at));
    }
    int values = layer->starts[2];
    memcpy(out + values, x + values, (op->in.width - values) * sizeof *x);
}

void select_row(const Call *call, int row, char *scratch) {
    const Op *op = call->op;
    const float *x = row_of(op->in, call->step->logit_rows[row]);
    memcpy(row_of(op->out, row), x, op->in.width * sizeof *x);
}

void add_row(const Call *call, int row, char *scratch) {
    const Op *op = call->op;
    float scale = ((const Elementwise *)op->layer)->scale, *out = row_of(op->out, row);
    const float *x = row_of(op->in, row), *y = op->second.data ? row_of(op->second, row) : NULL;
    for (int at = 0; at < op->in.width; at += LANES)
        store(out + at, (y ? load(x + at) + load(y + at) : load(x + at)) * scale);
}

INLINE Floats open_gate(const Elementwise *layer, Floats x) {
    return layer->is_sigmoid ? times_sigmoid(splat(1), x) : activate(layer->activation, x);
}

void gate_row(const Call *call, int row, char *scratch) {
    const Op *op = call->op;
    const float *x = row_of(op->in, row), *gates = row_of(op->second, row);
    float *out = row_of(op->out, row);
    Floats first = open_gate(op->layer, splat(gates[0]));
    for (int at = 0; at < op->in.width; at += LANES) {
        Floats factor = op->second.width == 1 ? first : open_gate(op->layer, load(gates + at));
        store(out + at, load(x + at) * factor);
    }
}

void join_row(const Call *call, int row, char *scratch) {
    const Op *op = call->op;
    float *out = row_of(op->out, row);
    memcpy(out, row_of(op->in, row), op->in.width * sizeof *out);
    memcpy(out + op->in.width, row_of(op->second, row), op->second.width * sizeof *out);
}

// Hidden states are kept in bf16, which has the range of a residual stream.
static uint16_t *hidden_state(const Call *call, int row, int position, int width) {
    const Step *step = call->step;
    const PoolPart *pool = call->op->layer;
    int64_t sequence = owner_of(step->row_starts, step->num_sequences, row);
    int page = step->page_table[sequence * step->table_width + position / PAGE_SIZE];
    return (uint16_t *)(pool->start + page * pool->stride) + position % PAGE_SIZE * width;
}

void keep_row(const Call *call, int row, char *scratch) {
    int width = call->op->in.width;
    const float *x = row_of(call->op->in, row);
    uint16_t *kept = hidden_state(call, row, call->step->positions[row], width);
    for (int at = 0; at < width; at++) {
        uint32_t bits;
        memcpy(&bits, x + at, sizeof bits);
        kept[at] = (bits + 0x8000) >> 16;
    }
}

void recall_row(const Call *call, int row, char *scratch) {
    int width = call->op->out.width, position = call->step->positions[row];
    float *x = memset(row_of(call->op->out, row), 0, width * sizeof *x);
    if (!position) return;
    const uint16_t *kept = hidden_state(call, row, position - 1, width);
    for (int at = 0; at < width; at++) {
        uint32_t bits = (uint32_t)kept[at] << 16;
        memcpy(x + at, &bits, sizeof bits);
    }
}
