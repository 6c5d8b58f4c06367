// The structures that Python fills in. abi.py mirrors them field for field.
#pragma once

#include <stdint.h>

#define PAGE_SIZE 16
#define MAX_TOP 20
#define NO_TOKEN (-1)

// Every row of floats may be read and written up to a multiple of this, and one vector beyond.
#define ROW_ALIGN 64

// Those before OP_MATMUL work a row at a time.
enum { OP_EMBED, OP_NORM, OP_SELECT, OP_ENCODE, OP_CACHE, OP_MATMUL, OP_ATTEND, OP_SAMPLE };

// See matrix.h.
typedef struct Matrix Matrix;

typedef struct {
    const Matrix *table;
    const float *positions;
    float scale;
} Embedding;

typedef struct {
    const float *weight, *bias;
    float eps;
    int32_t is_centered;
} Norm;

typedef struct {
    int32_t num_heads, num_kv_heads, head_dim, window, num_rotary_pairs, is_bf16;
    // Numbers kept for each key and each value: head_dim, padded.
    int32_t key_width, value_width;
    float scale, soft_cap;
    const float *cos, *sin;
    const Norm *query_norm, *key_norm;
    // This layer's part of page 0.
    char *cache;
    int64_t page_stride;
} Attention;

typedef struct {
    float *data;
    int32_t stride, width;
    // If set, these are not rows of floats but the operand of that matrix.
    const Matrix *encoded_for;
} Rows;

typedef struct {
    int32_t kind, is_on_logit_rows;
    const void *layer;
    // The matrix after this one, to be prefetched.
    const Matrix *upcoming;
    // A norm first adds `in` to the residual. A matrix with a residual adds to it, not to `out`.
    Rows in, residual, out;
} Op;

typedef struct {
    double uniform, temperature, top_p, min_p;
    const int32_t *history, *banned;
    // The ids, then the bits of their biases.
    const int32_t *biased;
    const uint32_t *allowed;
    float presence_penalty, frequency_penalty, repetition_penalty;
    // `forced` and `num_top` are -1 for none.
    int32_t top_k, forced, num_top, num_history, num_prompt, num_banned, num_biased;
    int32_t num_allowed_words;
} SamplingMetadata;

// Mirrors backends/results.py.
typedef struct {
    int32_t id;
    float logprob;
    int32_t top_ids[MAX_TOP];
    float top_logprobs[MAX_TOP];
} Result;

typedef struct {
    int32_t num_rows, num_sequences, num_logit_rows, table_width;
    const int32_t *token_ids, *positions, *row_starts, *page_table, *logit_rows;
    // Null, or for each row null or its embedding.
    const float *const *given;
    const SamplingMetadata *samples;
    Result *results;
} Step;
