// The layout of the KV cache.
//
// A page holds, for each layer and head, its keys and then its values, in 16 bits. A unit is what
// one lane multiplies: one fp16 number, or two bf16 numbers. Keys are [unit of dimensions][slot],
// so a vector of them gives the scores of several slots. Values are [unit of slots][dimension].
#pragma once

#include "runtime.h"

INLINE int unit_numbers(bool is_bf16) { return is_bf16 ? 2 : 1; }
INLINE int unit_bytes(bool is_bf16) { return is_bf16 ? 4 : 2; }
INLINE int keys_bytes(const Attention *layer) { return PAGE_SIZE * layer->key_width * 2; }

INLINE char *keys_of(const Attention *layer, int page, int head) {
    int64_t head_bytes = PAGE_SIZE * (layer->key_width + layer->value_width) * 2;
    return layer->cache + page * layer->page_stride + head * head_bytes;
}

// Queries wait between the two kernels as 32-bit words: floats, or pairs of bf16.
INLINE uint32_t *query_of(Rows queries, const Attention *layer, int row, int head) {
    return (uint32_t *)row_of(queries, row) + head * layer->key_width;
}

INLINE int query_bytes(const Attention *layer) {
    return layer->key_width * (layer->is_bf16 ? 2 : 4);
}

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
