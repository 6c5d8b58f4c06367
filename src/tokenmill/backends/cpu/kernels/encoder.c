// Runs an encoder's ops on one block of rows at a time, and can stop between any two blocks.
//
// A stage is an attention, or the ops between two of them. Its activations stay in the cache
// however long the text is, and only those that a later stage reads have a row for every token.
#include <time.h>

#include "runtime.h"

// An attention's block may be larger, up to so many scores for each head.
#define BLOCK_SCORES (2 << 20)

static double now(void) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return clock.tv_sec + clock.tv_nsec * 1e-9;
}

static void shift(Rows *rows, int first_row) {
    if (rows->spans_step) rows->data = row_of(*rows, first_row);
}

static void run_block(const Runtime *runtime, const EncoderStage *stage, Step step, int first,
                      int count) {
    if (stage->ops->kind == OP_PACKED) {
        unsigned mode = flush_denormals();
        attend_packed(&(Call){runtime, &step, stage->ops, count}, first);
        return restore_denormals(mode);
    }
    Op ops[stage->num_ops];
    memcpy(ops, stage->ops, sizeof ops);
    for (Op *op = ops; op < ops + stage->num_ops; op++) {
        if (op->kind != OP_SELECT) shift(&op->in, first);
        shift(&op->residual, first);
        shift(&op->out, first);
        shift(&op->second, first);
    }
    step.num_rows = step.num_logit_rows = count;
    step.token_ids += first;
    step.positions += first;
    if (step.given) step.given += first;
    if (ops->is_on_logit_rows) step.logit_rows += first;
    tokenmill_run(runtime, ops, stage->num_ops, &step);
}

// Goes on from `progress` for about `seconds`, and at least one block. True once all is done.
EXPORT bool tokenmill_encode(const Runtime *runtime, const EncoderStage *stages, int num_stages,
                             int block_rows, const Step *step, Progress *progress, double seconds) {
    double deadline = now() + seconds;
    while (progress->stage < num_stages) {
        const EncoderStage *stage = stages + progress->stage;
        int num_rows = stage->ops->is_on_logit_rows ? step->num_logit_rows : step->num_rows;
        int left = num_rows - progress->row;
        int most = MAX(block_rows, stage->ops->kind == OP_PACKED ? BLOCK_SCORES / num_rows : 0);
        // Blocks are of even size, in whole vectors of queries.
        int count = ceil_div(ceil_div(left, ceil_div(left, most)), 16) * 16;
        run_block(runtime, stage, *step, progress->row, MIN(count, left));
        progress->row += count;
        if (count >= left) *progress = (Progress){progress->stage + 1};
        if (now() > deadline) break;
    }
    return progress->stage == num_stages;
}
