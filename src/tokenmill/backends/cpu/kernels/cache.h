// The layout of the KV cache.
//
// A page holds, for each layer and head, its keys and then its values. A unit is what one lane
// multiplies: one fp16 or int8 number, or two bf16 numbers. Keys are [unit of dimensions][slot],
// so a vector of them gives the scores of several slots. Values are [unit of slots][dimension].
// In int8, the scales of the slots' keys follow, and then those of their values.
// A latent page is only [slot][dimension] in fp16: a slot's key, which ends in its value.
#pragma once

#include "runtime.h"

// No pool has this type. It is that of fp16 pages that have been widened for many queries.
#define CACHE_WIDENED (-1)

INLINE int unit_numbers(int type) { return type == CACHE_BF16 ? 2 : 1; }
INLINE bool is_fp16(int type) { return type == CACHE_FP16 || type == CACHE_LATENT; }
INLINE int unit_bytes(int type) { return type == CACHE_INT8 ? 1 : is_fp16(type) ? 2 : 4; }

INLINE int keys_bytes(const Attention *layer) {
    return PAGE_SIZE * layer->key_width * (layer->cache_type == CACHE_INT8 ? 1 : 2);
}

// Both count from a head's keys.
INLINE int key_scales_at(const Attention *layer) { return layer->head_bytes - 2 * PAGE_SIZE * 4; }
INLINE int value_scales_at(const Attention *layer) { return layer->head_bytes - PAGE_SIZE * 4; }

INLINE char *keys_of(const Attention *layer, int page, int head) {
    return layer->pool.start + page * layer->pool.stride + (int64_t)head * layer->head_bytes;
}

INLINE const int32_t *pages_of(const Attention *layer, const Step *step, int sequence) {
    const int32_t *table = layer->window ? step->window_page_table : step->page_table;
    return table + (int64_t)sequence * step->table_width;
}

// Queries wait between the two kernels as 32-bit words: floats, or pairs of bf16.
INLINE uint32_t *query_of(Rows queries, const Attention *layer, int row, int head) {
    return (uint32_t *)row_of(queries, row) + head * layer->key_width;
}

INLINE int query_bytes(const Attention *layer) {
    return layer->key_width * (layer->cache_type == CACHE_BF16 ? 2 : 4);
}

// Turns dimension `i` of a head with `i + pairs`, in place.
void rotate(int pairs, const float *cos, const float *sin, float *x);
