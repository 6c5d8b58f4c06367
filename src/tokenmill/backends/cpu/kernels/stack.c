// A stack of matrices, of which the caller has chosen some for each row: experts with no router.
#include "activation.h"
#include "workspace.h"

// Fewer choices than this are not worth handing to another thread.
#define MIN_TASK_CHOICES 8

typedef struct {
    const Runtime *runtime;
    const Matrix *first;
    // With weights, a row of `out` is the weighted sum of as many choices as it has weights.
    const float *x, *weights;
    float *out;
    const int64_t *ids;
    int count, num_choices, choices_per_row, choices_per_sum, gate, num_tasks;
    // For each matrix. A product is filled in only if its size is not 0.
    int32_t *sizes;
    Op *products;
    // Each choice's row in its product, or -1 for an id outside the stack.
    int32_t *places;
} Chosen;

static void scatter(const void *work, int task, int thread) {
    const Chosen *chosen = work;
    float *row = (float *)chosen->runtime->scratch[thread];
    int64_t width = chosen->first->num_inputs;
    int end = share_start(chosen->num_choices, task + 1, chosen->num_tasks);
    for (int at = share_start(chosen->num_choices, task, chosen->num_tasks); at < end; at++) {
        if (chosen->places[at] < 0) continue;
        // The caller's rows have no padding for the encoder to read.
        memcpy(row, chosen->x + at / chosen->choices_per_row * width, width * sizeof *row);
        Op op = {.out = chosen->products[chosen->ids[at]].in};
        Call call = {chosen->runtime, NULL, &op, chosen->sizes[chosen->ids[at]]};
        write_encoded(&call, chosen->places[at], row, row);
    }
}

static void collect(const void *work, int task, int thread) {
    const Chosen *chosen = work;
    int64_t width = chosen->first->num_outputs / (chosen->gate ? 2 : 1);
    int top_k = chosen->choices_per_sum, num_rows = chosen->num_choices / top_k;
    int end = share_start(num_rows, task + 1, chosen->num_tasks);
    for (int row = share_start(num_rows, task, chosen->num_tasks); row < end; row++) {
        float *sum = NULL;
        for (int at = row * top_k; at < (row + 1) * top_k; at++) {
            if (chosen->places[at] < 0) continue;
            float *y = row_of(chosen->products[chosen->ids[at]].out, chosen->places[at]);
            for (int i = 0; chosen->gate && i < width; i += LANES)
                store(y + i, activate(chosen->gate, load(y + i)) * load(y + width + i));
            float *to = sum ? sum : y;
            for (int i = 0; chosen->weights && i < width; i += LANES) {
                Floats before = sum ? load(sum + i) : splat(0);
                store(to + i, mul_add(load(y + i), splat(chosen->weights[at]), before));
            }
            sum = to;
        }
        if (sum) memcpy(chosen->out + row * width, sum, width * sizeof *sum);
        else memset(chosen->out + row * width, 0, width * sizeof *sum);
    }
}

EXPORT void tokenmill_multiply_stack(const Runtime *runtime, const Matrix *const *matrices,
                                     int count, const float *x, const int64_t *ids,
                                     const float *weights, float *out, int num_choices,
                                     int choices_per_row, int choices_per_sum, int gate) {
    unsigned mode = flush_denormals();
    char *unused = runtime->workspace;
    Chosen chosen = {runtime, *matrices, x, weights, out, ids, count, num_choices, choices_per_row};
    chosen.choices_per_sum = choices_per_sum;
    chosen.gate = gate;
    chosen.num_tasks = MIN(ceil_div(num_choices, MIN_TASK_CHOICES), 8 * runtime->num_threads);
    chosen.sizes = memset(take(&unused, count * sizeof(int32_t)), 0, count * sizeof(int32_t));
    chosen.products = take(&unused, count * sizeof(Op));
    chosen.places = take(&unused, num_choices * sizeof(int32_t));
    Call *calls = take(&unused, count * sizeof(Call));
    for (int at = 0; at < num_choices; at++)
        chosen.places[at] = ids[at] >= 0 && ids[at] < count ? chosen.sizes[ids[at]]++ : -1;

    int num_calls = 0;
    for (int index = 0; index < count; index++) {
        int size = chosen.sizes[index];
        if (!size) continue;
        chosen.products[index] = plan_product(&unused, matrices[index], size);
        calls[num_calls++] = (Call){runtime, NULL, chosen.products + index, size};
    }
    pool_run(runtime->pool, scatter, &chosen, chosen.num_tasks);
    if (num_calls) matmul(calls, num_calls);
    pool_run(runtime->pool, collect, &chosen, chosen.num_tasks);
    restore_denormals(mode);
}

EXPORT bool tokenmill_prepare_stack(Runtime *runtime, const Matrix *const *matrices, int count,
                                    int max_choices) {
    int64_t operands = 0, rest = max_choices * (output_stride(*matrices) + 1L) * 4 + 4 * 64;
    for (int index = 0; index < count; index++) {
        operands = MAX(operands, operand_bytes(matrices[index], max_choices));
        rest += operand_bytes(matrices[index], 0) + 64 + sizeof(int32_t) + sizeof(Op) + sizeof(Call);
    }
    return reserve_workspace(runtime, operands + rest);
}
