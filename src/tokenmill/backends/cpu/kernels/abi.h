// The structures that Python fills in. abi.py mirrors them field for field.
#pragma once

#include <stdint.h>

#define PAGE_SIZE 16
#define MAX_TOP 20
#define NO_TOKEN (-1)
#define NO_SLOT (-1)

// Every row of floats may be read and written up to a multiple of this, and one vector beyond.
#define ROW_ALIGN 64

// Those before OP_MATMUL work a row at a time.
enum {
    OP_EMBED, OP_NORM, OP_SELECT, OP_ENCODE, OP_CACHE, OP_ADD, OP_GATE, OP_JOIN, OP_KEEP, OP_RECALL,
    OP_SQUARES, OP_RESCALE,
    OP_MATMUL, OP_LORA, OP_EXPERTS, OP_ATTEND, OP_RECUR, OP_SAMPLE, OP_PACKED, OP_HEADS
};
enum { CACHE_FP16, CACHE_BF16, CACHE_INT8, CACHE_LATENT };

// See matrix.h.
typedef struct Matrix Matrix;

// What one adapter adds to a table: A is [token][rank], and B is [rank][padded width].
typedef struct {
    const float *a, *b;
    int32_t rank;
} LoraTable;

typedef struct {
    const Matrix *table;
    const float *positions;
    // Null, or for each slot null or its adapter.
    const LoraTable *const *slots;
    float scale;
    // Where its part of a given embedding starts. Negative if it takes none.
    int32_t given_start;
} Embedding;

typedef struct {
    const float *weight, *bias;
    float eps;
    int32_t is_centered;
} Norm;

typedef struct {
    const float *weight;
    // Where the queries, the keys and the values start.
    int32_t starts[3];
    float shares[2], eps;
} QkNorm;

// For OP_ADD and OP_GATE.
typedef struct {
    float scale;
    int32_t activation, is_sigmoid;
} Elementwise;

// A layer's part of a pool of pages or of states.
typedef struct {
    char *start;
    int64_t stride;
} PoolPart;

typedef struct {
    int32_t num_heads, num_kv_heads, head_dim, window, num_rotary_pairs, cache_type;
    // Numbers kept for each key and each value: head_dim and value_dim, padded.
    int32_t value_dim, key_width, value_width;
    // What one head takes of a page.
    int32_t head_bytes;
    // A layer that shares an earlier one's cache is given only queries.
    int32_t is_bidirectional, shares_cache, skips_first;
    float scale, soft_cap;
    const float *cos, *sin, *query_scales, *sinks;
    const int32_t *rotary_axes;
    const Norm *query_norm, *key_norm, *value_norm;
    PoolPart pool;
} Attention;

typedef struct {
    // A query sees the keys from `before` places before it to `after` places after it.
    int32_t num_heads, num_kv_heads, head_dim, before, after, num_rotary_pairs, max_distance;
    float scale;
    const float *cos, *sin, *distance_bias;
    const Norm *query_norm, *key_norm;
} PackedAttention;

// A short convolution has no key_dim. Of the two scans, Mamba-2 is the one with skips.
typedef struct {
    int32_t num_key_heads, num_value_heads, key_dim, value_dim, num_channels, num_taps;
    // value_dim, padded.
    int32_t value_width;
    // [tap][channel].
    const float *convolution;
    const float *convolution_bias, *decay_rates, *time_bias, *skips;
    const Norm *norm;
    PoolPart pool;
} Recurrent;

typedef struct {
    const Matrix *const *matrices;
    int32_t num_heads, num_passed;
} PerHead;

// `up` is null if `gate` is a gated matrix, which holds both, or the up of an expert with no gate.
typedef struct {
    const Matrix *gate, *up, *down;
} Expert;

typedef struct {
    const Expert *experts;
    // Null if it has no slots. A slot holds `num_parts` for each expert, of which down is the last.
    const struct Lora *lora;
    const float *scales, *selection_bias;
    int32_t num_experts, top_k, renormalizes, is_sigmoid, num_groups, top_groups;
    // For a separate `up`.
    int32_t activation;
    float alpha, limit;
} Experts;

// One adapter's A and B for one part of a layer, or nulls. lora.c has their layout.
typedef struct {
    const uint32_t *a, *b;
    // Null, or in the first part those of all the parts, laid out as the row of what they add.
    const float *gains, *shifts;
    int32_t rank, first_output, num_outputs;
    float scale;
} LoraPart;

typedef struct Lora {
    // For each slot, null or its parts.
    const LoraPart *const *slots;
    int32_t num_slots, num_parts, max_rank;
} Lora;

typedef struct {
    float *data;
    int32_t stride, width;
    // If set, these are not rows of floats but the operand of that matrix.
    const Matrix *encoded_for;
    // In an encoder: whether it has all the rows of the step, and not only those of one block.
    int32_t spans_step;
} Rows;

typedef struct {
    int32_t kind, is_on_logit_rows;
    // For a matrix: the column of `second` at which its own outputs start.
    int32_t first_output;
    const void *layer;
    // The matrix after this one, to be prefetched.
    const Matrix *upcoming;
    // A norm first adds `in` to the residual. A matrix with a residual adds to it, not to `out`.
    Rows in, residual, out;
    // The other input: a term, gates, a right half, router logits, or what adapters add.
    Rows second;
} Op;

// See encoder.c.
typedef struct {
    const Op *ops;
    int32_t num_ops;
} EncoderStage;

typedef struct {
    int32_t stage, row;
} Progress;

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

// Mirrors backends/step.py.
typedef struct {
    int32_t id;
    float logprob;
    int32_t top_ids[MAX_TOP];
    float top_logprobs[MAX_TOP];
} Result;

typedef struct {
    int32_t num_rows, num_sequences, num_logit_rows, table_width;
    const int32_t *token_ids, *positions, *row_starts, *page_table, *logit_rows;
    const int32_t *window_page_table;
    // As in a Batch, these may be null.
    const int32_t *state_reads, *state_writes, *rotary_positions, *last_visible, *adapter_slots;
    const float *adapter_scales;
    // Null, or for each row null or its embedding.
    const float *const *given;
    const SamplingMetadata *samples;
    Result *results;
} Step;
