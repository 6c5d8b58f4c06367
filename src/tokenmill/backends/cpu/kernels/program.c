// Runs a recorded list of ops: a whole step in one call.
#include <stdlib.h>

#include "matrix.h"

// Fewer rows than this are not worth handing to another thread.
#define MIN_TASK_ROWS 4

// Neighbouring ops that work a row at a time run as one, while the row is in the L1 cache.
typedef struct {
    Call first;
    int num_ops, rows_per_task;
} Chain;

static void run_chain(const void *work, int task, int thread) {
    static RowKernel *const kernels[] = {
        [OP_SQUARES] = squares_row, [OP_RESCALE] = rescale_row,
        [OP_EMBED] = embed_row,   [OP_NORM] = norm_row,   [OP_SELECT] = select_row,
        [OP_ENCODE] = encode_row, [OP_CACHE] = cache_row, [OP_ADD] = add_row,
        [OP_GATE] = gate_row,     [OP_JOIN] = join_row,     [OP_KEEP] = keep_row,
        [OP_RECALL] = recall_row,
    };
    const Chain *chain = work;
    int start = task * chain->rows_per_task;
    Rows in = chain->first.op->in;
    for (int row = start; row < MIN(start + chain->rows_per_task, chain->first.num_rows); row++) {
        // Half of each row was written by another core.
        if (in.data && row + 1 < chain->first.num_rows)
            prefetch_span(row_of(in, row + 1), in.width * sizeof(float));
        for (Call call = chain->first; call.op < chain->first.op + chain->num_ops; call.op++)
            kernels[call.op->kind](&call, row, call.runtime->scratch[thread]);
    }
}

// Returns how many ops it ran.
static int run_row_ops(const Call *call, const Op *end) {
    const Op *op = call->op;
    for (; op < end && op->kind < OP_MATMUL; op++) {
        // It reads what was kept for another row, which another thread may have.
        bool starts_anew = op->kind == OP_RECALL && op != call->op;
        if (starts_anew || op->is_on_logit_rows != call->op->is_on_logit_rows) break;
    }
    int share = ceil_div(call->num_rows, 8 * call->runtime->num_threads);
    Chain chain = {*call, op - call->op, MAX(share, MIN_TASK_ROWS)};
    pool_run(call->runtime->pool, run_chain, &chain, ceil_div(call->num_rows, chain.rows_per_task));
    return chain.num_ops;
}

static void multiply_adapted(Call call, const bool *is_adapted, const Rescaling *rescalings) {
    const Op *op = call.op;
    const float *deltas[call.num_rows];
    for (int row = 0; row < call.num_rows; row++)
        deltas[row] = is_adapted[row] ? row_of(op->second, row) + op->first_output : NULL;
    call.deltas = deltas;
    call.rescalings = rescalings;
    matmul(&call, 1);
}

EXPORT void tokenmill_run(const Runtime *runtime, const Op *ops, int num_ops, const Step *step) {
    unsigned mode = flush_denormals();
    // Left by an OP_LORA for the products that follow it.
    bool is_adapted[step->num_rows + 1];
    Rescaling rescalings[step->num_rows + 1];
    for (const Op *op = ops; op < ops + num_ops; op++) {
        int num_rows = op->is_on_logit_rows ? step->num_logit_rows : step->num_rows;
        Call call = {runtime, step, op, num_rows};
        if (!call.num_rows) continue;
        if (op->kind == OP_MATMUL && op->second.data) multiply_adapted(call, is_adapted, rescalings);
        else if (op->kind == OP_MATMUL) matmul(&call, 1);
        else if (op->kind == OP_LORA) lora(&call, is_adapted, rescalings);
        else if (op->kind == OP_EXPERTS) experts(&call);
        else if (op->kind == OP_RECUR) recur(&call);
        else if (op->kind == OP_HEADS) multiply_heads(&call);
        else if (op->kind == OP_ATTEND) attend(&call);
        else if (op->kind == OP_SAMPLE) sample(&call);
        else op += run_row_ops(&call, ops + num_ops) - 1;
    }
    restore_denormals(mode);
}

// Takes all the memory that the ops will need, so that no step can run out. False if it cannot.
EXPORT bool tokenmill_prepare(Runtime *runtime, const Op *ops, int num_ops, int max_rows) {
    int64_t scratch = 0, workspace = 0;
    for (const Op *op = ops; op < ops + num_ops; op++) {
        if (op->kind == OP_SAMPLE) scratch = MAX(scratch, sample_scratch_bytes(op->in.width));
        if (op->kind == OP_ATTEND) scratch = MAX(scratch, attention_scratch_bytes(op->layer));
        if (op->kind == OP_PACKED) scratch = MAX(scratch, packed_scratch_bytes(op->layer));
        if (op->kind == OP_RECUR) {
            scratch = MAX(scratch, recurrent_scratch_bytes(op->layer));
            workspace = MAX(workspace, recurrent_workspace_bytes(op->layer, max_rows));
        }
        if (op->kind == OP_LORA)
            scratch = MAX(scratch, lora_scratch_bytes(op->layer, op->in.width));
        if (op->kind == OP_EXPERTS) scratch = MAX(scratch, experts_scratch_bytes(op));
        if (op->kind == OP_HEADS)
            workspace = MAX(workspace, heads_workspace_bytes(op->layer, max_rows));
        if (op->kind == OP_EXPERTS)
            workspace = MAX(workspace, experts_workspace_bytes(op->layer, max_rows));
    }
    if (!reserve_workspace(runtime, workspace)) return false;
    if (!runtime->partials)
        runtime->partials = tokenmill_allocate(runtime, MAX_PARTIAL_FLOATS * sizeof(float));
    return runtime->partials && reserve_scratch(runtime, scratch);
}

EXPORT void tokenmill_close(Runtime *runtime) {
    if (runtime->pool) pool_close(runtime->pool);
    free_blocks(runtime);
    free(runtime->scratch);
    free(runtime);
}

EXPORT Runtime *tokenmill_open(int num_threads) {
    Runtime *runtime = calloc(1, sizeof *runtime);
    if (!runtime) return NULL;
    runtime->num_threads = num_threads;
    runtime->scratch = calloc(num_threads, sizeof *runtime->scratch);
    runtime->pool = pool_open(num_threads);
    if (runtime->scratch && runtime->pool) return runtime;
    tokenmill_close(runtime);
    return NULL;
}
