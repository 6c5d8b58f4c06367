// A linear layer in which each head has a matrix of its own. All are multiplied in one round.
#include "matrix.h"

// Fewer pairs of a row and a head than this are not worth handing to another thread.
#define MIN_TASK_ITEMS 16

typedef struct {
    const Call *call, *products;
    int num_tasks;
} Round;

static int64_t operand_floats(const PerHead *layer, int num_rows) {
    return padded(tokenmill_encoded_floats(*layer->matrices, num_rows));
}

// Also copies what is not multiplied.
static void encode_heads(const void *work, int task, int thread) {
    const Round *round = work;
    const Call *call = round->call;
    const Op *op = call->op;
    const PerHead *layer = op->layer;
    int num_heads = layer->num_heads, num_items = call->num_rows * num_heads;
    int end = share_start(num_items, task + 1, round->num_tasks);
    for (int item = share_start(num_items, task, round->num_tasks); item < end; item++) {
        int row = item / num_heads, head = item % num_heads;
        const Op *product = round->products[head].op;
        const float *x = row_of(op->in, row) + head * (layer->num_passed + product->in.width);
        float *out = row_of(product->out, row);
        memcpy(out - layer->num_passed, x, layer->num_passed * sizeof *x);
        if (head == num_heads - 1 && op->second.data)
            memcpy(out + product->out.width, row_of(op->second, row), op->second.width * sizeof *x);
        Call encoding = {call->runtime, call->step, &(Op){.out = product->in}, call->num_rows};
        write_encoded(&encoding, row, x + layer->num_passed,
                      (float *)call->runtime->scratch[thread]);
    }
}

void multiply_heads(const Call *call) {
    const Runtime *runtime = call->runtime;
    const PerHead *layer = call->op->layer;
    Op ops[layer->num_heads];
    Call products[layer->num_heads];
    for (int head = 0; head < layer->num_heads; head++) {
        const Matrix *matrix = layer->matrices[head];
        float *operand = (float *)runtime->workspace + head * operand_floats(layer, call->num_rows);
        // Outputs come in whole panels, so none is written over the next head's.
        Rows out = {call->op->out.data, call->op->out.stride, matrix->num_outputs};
        out.data += head * (layer->num_passed + out.width) + layer->num_passed;
        Rows in = {operand, 0, matrix->num_inputs, matrix};
        ops[head] = (Op){.kind = OP_MATMUL, .layer = matrix, .in = in, .out = out};
        products[head] = (Call){runtime, call->step, ops + head, call->num_rows};
    }
    int most_tasks = ceil_div(call->num_rows * layer->num_heads, MIN_TASK_ITEMS);
    Round round = {call, products, MIN(most_tasks, 8 * runtime->num_threads)};
    pool_run(runtime->pool, encode_heads, &round, round.num_tasks);
    matmul(products, layer->num_heads);
}

int64_t heads_workspace_bytes(const PerHead *layer, int max_rows) {
    return layer->num_heads * operand_floats(layer, max_rows) * sizeof(float);
}
