// What the kernels share: the threads, their memory, and each other's entry points.
#pragma once

#include "abi.h"
#include "simd.h"

#define EXPORT __attribute__((visibility("default")))

#define MAX_PARTIAL_FLOATS (16 << 20)

typedef struct Pool Pool;
typedef struct Block Block;
typedef void Task(const void *work, int index, int thread);

typedef struct {
    Pool *pool;
    int num_threads;
    Block *blocks;
    // Each thread's own, for the length of one task.
    char **scratch;
    int64_t scratch_bytes;
    // Attention's results for single tiles of keys, when one query's tiles go to several threads.
    float *partials;
    // Shared by all threads, for the length of one op.
    char *workspace;
    int64_t workspace_bytes;
} Runtime;

// pool.c
Pool *pool_open(int num_threads);
void pool_close(Pool *pool);
// Runs `task` for each index below `count`, and returns when all have ended.
void pool_run(Pool *pool, Task *task, const void *work, int count);

// A thread starts on its own share of the indices, in order, and then helps the others.
INLINE int share_start(int count, int thread, int num_threads) {
    return (int)((int64_t)count * thread / num_threads);
}

// Makes this thread take denormals for zero, since they are slow. Returns the mode to restore.
unsigned flush_denormals(void);
void restore_denormals(unsigned mode);

// memory.c
// Zeroed, aligned to a cache line, resident only once touched, and freed with the runtime.
EXPORT void *tokenmill_allocate(Runtime *runtime, int64_t bytes);
bool reserve_scratch(Runtime *runtime, int64_t bytes);
bool reserve_workspace(Runtime *runtime, int64_t bytes);
void free_blocks(Runtime *runtime);

INLINE float *row_of(Rows rows, int row) { return rows.data + (int64_t)row * rows.stride; }
INLINE int padded(int width) { return (int)ceil_div(width, ROW_ALIGN) * ROW_ALIGN; }

// The last index below `count` whose entry is at most `value`, in an ascending list.
INLINE int owner_of(const int32_t *starts, int count, int value) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (starts[middle] <= value) low = middle;
        else high = middle;
    }
    return low;
}

// An adapter's `scale * (gains * y + shifts)` for one row, or null gains.
typedef struct {
    const float *gains, *shifts;
    float scale;
} Rescaling;

// A row that adapters may add to. Its parts are null if none does.
typedef struct {
    const LoraPart *parts;
    const float *in;
    float *out, scale;
} LoraRow;

// What one op needs to run.
typedef struct {
    const Runtime *runtime;
    const Step *step;
    const Op *op;
    int num_rows;
    // For a matrix: null, or for each row null or what its adapter adds before the activation.
    const float *const *deltas;
    // Null, or one for each row. It counts only where the row has deltas, and goes before them.
    const Rescaling *rescalings;
} Call;

typedef void RowKernel(const Call *call, int row, char *scratch);

RowKernel embed_row, norm_row, select_row, encode_row, cache_row, add_row, gate_row, join_row;
RowKernel keep_row, recall_row;
RowKernel squares_row, rescale_row;
void normalize(const Norm *norm, const float *x, float *out, int width);
// Independent products, each of one row or more, as one round of the threads.
void matmul(const Call *calls, int count);
// Says for each row whether it wrote anything for it, and how its product is to be rescaled.
void lora(const Call *call, bool *is_adapted, Rescaling *rescalings);
// For each of the op's rows.
void find_adapters(const Call *call, const Lora *layer, LoraRow *rows);
// Writes what each row's parts add, for inputs of `width`. Reorders `rows`.
void adapt_rows(const Runtime *runtime, LoraRow *rows, int count, int num_parts, int width,
                int max_rank);
void experts(const Call *call);
void recur(const Call *call);
void multiply_heads(const Call *call);
void attend(const Call *call);
// For the call's number of rows from `first_row` on.
void attend_packed(const Call *call, int first_row);
void sample(const Call *call);
EXPORT void tokenmill_run(const Runtime *runtime, const Op *ops, int num_ops, const Step *step);

EXPORT int64_t tokenmill_encoded_floats(const Matrix *matrix, int max_rows);
int64_t matrix_scratch_bytes(const Matrix *matrix);
int64_t attention_scratch_bytes(const Attention *layer);
int64_t packed_scratch_bytes(const PackedAttention *layer);
int64_t recurrent_scratch_bytes(const Recurrent *layer);
int64_t recurrent_workspace_bytes(const Recurrent *layer, int max_rows);
int64_t lora_scratch_bytes(const Lora *layer, int width);
int64_t experts_scratch_bytes(const Op *op);
int64_t experts_workspace_bytes(const Experts *layer, int max_rows);
int64_t heads_workspace_bytes(const PerHead *layer, int max_rows);
int64_t sample_scratch_bytes(int vocab_size);
