// Attention of a few queries on one tile of keys. Prompt and output tokens take the same path.
#include "attention.h"

// Vectors of keys, or of a value's dimensions, that are summed at once.
#define SPAN (LANES == 16 ? 4 : 2)
#define SPAN_WIDTH (SPAN * LANES)

typedef float Scores[QUERY_TILE][KEY_TILE];

INLINE Floats load_units(bool is_bf16, const char *from) {
    return is_bf16 ? load(from) : load_fp16(from);
}

INLINE Floats dot_units(bool is_bf16, Floats sum, Floats units, const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    Floats factor = (Floats)splat_word(bits);
    return is_bf16 ? dot_bf16(sum, units, factor) : mul_add(units, factor, sum);
}

INLINE void score_keys(bool is_bf16, int count, const Attention *layer, const QueryTile *queries,
                       const KeyTile *tile, int start, int ahead, Scores scores) {
    const char *keys[SPAN];
    Floats sums[QUERY_TILE][SPAN] = {0};
    UNROLL for (int v = 0; v < SPAN; v++) {
        int key = start + v * LANES;
        keys[v] = tile->pages[key / PAGE_SIZE] + key % PAGE_SIZE * unit_bytes(is_bf16);
    }
    int64_t end = keys_bytes(layer);
    for (int64_t at = 0, word = 0; at < end; at += PAGE_SIZE * unit_bytes(is_bf16), word++) {
        Floats units[SPAN];
        UNROLL for (int v = 0; v < SPAN; v++) {
            units[v] = load_units(is_bf16, keys[v] + at);
            if (v * LANES % PAGE_SIZE == 0) prefetch((uintptr_t)keys[v] + at + ahead);
        }
        UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++)
            sums[q][v] = dot_units(is_bf16, sums[q][v], units[v], queries->words[q] + word);
    }
    UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++)
        store(scores[q] + start + v * LANES, sums[q][v]);
}

// Turns scores from `start` to `stop` into weights, in place; hidden keys get exactly 0.
INLINE void weigh(bool is_bf16, const Attention *layer, float *scores, int start, int stop,
                  int first, int end, float *totals) {
    float scale = layer->scale * LOG2_E;
    if (layer->soft_cap) {
        for (int at = start; at < stop; at += LANES)
            store(scores + at, soft_cap(load(scores + at) * layer->scale, layer->soft_cap));
        scale = LOG2_E;
    }
    for (int at = start; at < first; at += LANES)
        store(scores + at, choose(lane_ids() < first - at, splat(-INFINITY), load(scores + at)));
    for (int at = end / LANES * LANES; at < stop; at += LANES)
        store(scores + at, load_within(scores, at, end, -INFINITY));

    Floats peaks[2] = {splat(-1e30f), splat(-1e30f)}, sums[2] = {0};
    for (int at = start; at < stop; at += 2 * LANES) UNROLL for (int i = 0; i < 2; i++)
        peaks[i] = larger(peaks[i], load(scores + at + i * LANES));
    Floats peak = max_lanes(larger(peaks[0], peaks[1])) * scale;
    for (int at = start; at < stop; at += 2 * LANES) {
        Floats weights[2];
        UNROLL for (int i = 0; i < 2; i++) {
            weights[i] = power_of_two(mul_add(load(scores + at + i * LANES), splat(scale), -peak));
            sums[i] += weights[i];
            if (!is_bf16) store(scores + at + i * LANES, weights[i]);
        }
        if (is_bf16) store(scores + at / 2, narrow_bf16(weights[0], weights[1]));
    }
    store(totals, sum_lanes(sums[0] + sums[1]));
    store(totals + LANES, peak);
}

INLINE void sum_values(bool is_bf16, int count, const Attention *layer, Scores weights,
                       const KeyTile *tile, const KeyTile *next, int start, int end, int dimension,
                       float *partials) {
    Floats sums[QUERY_TILE][SPAN] = {0};
    int bytes = unit_bytes(is_bf16), page_units = PAGE_SIZE / unit_numbers(is_bf16);
    int64_t stride = layer->value_width * bytes, end_unit = ceil_div(end, unit_numbers(is_bf16));
    for (int page = start / PAGE_SIZE; page * PAGE_SIZE < end; page++) {
        const char *values = tile->pages[page] + keys_bytes(layer) + dimension * bytes;
        // Each span of dimensions prefetches its own stretch of the next keys.
        uintptr_t ahead = (uintptr_t)values;
        if (next) ahead = (uintptr_t)next->pages[page] + dimension * bytes * page_units;
        int64_t stop = MIN((page + 1) * page_units, end_unit);
        for (int64_t unit = page * page_units; unit < stop; unit++, values += stride) {
            Floats units[SPAN];
            UNROLL for (int v = 0; v < SPAN; v++) {
                units[v] = load_units(is_bf16, values + v * LANES * bytes);
                if (v * LANES * bytes % 64 == 0) prefetch(ahead + v * LANES * bytes);
            }
            UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++)
                sums[q][v] = dot_units(is_bf16, sums[q][v], units[v], weights[q] + unit);
            ahead += SPAN_WIDTH * bytes;
        }
    }
    int floats = partial_floats(layer);
    UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++)
        store(partials + q * floats + dimension + v * LANES, sums[q][v]);
}

// Constant arguments give each format and query count loops of their own, with sums in registers.
#define FOR_COUNT(function, is_bf16, ...)                                                          \
    switch (queries->count) {                                                                      \
    case 1: function(is_bf16, 1, __VA_ARGS__); break;                                              \
    case 2: function(is_bf16, 2, __VA_ARGS__); break;                                              \
    case 3: function(is_bf16, 3, __VA_ARGS__); break;                                              \
    case 4: function(is_bf16, 4, __VA_ARGS__); break;                                              \
    case 5: function(is_bf16, 5, __VA_ARGS__); break;                                              \
    default: function(is_bf16, 6, __VA_ARGS__);                                                    \
    }

INLINE void attend_in_format(bool is_bf16, const Attention *layer, const QueryTile *queries,
                             const KeyTile *keys, const KeyTile *next, float *partials) {
    _Alignas(64) Scores scores;
    int end = queries->end[queries->count - 1], width = layer->value_width;
    int start = queries->first[0] / MAX(SPAN_WIDTH, PAGE_SIZE) * MAX(SPAN_WIDTH, PAGE_SIZE);
    int stop = ceil_div(end, 2 * LANES) * 2 * LANES;

    // While it reads keys it prefetches their values, and while it reads those, the next keys.
    int ahead = next ? keys_bytes(layer) : 0;
    for (int at = start; at < stop; at += SPAN_WIDTH)
        FOR_COUNT(score_keys, is_bf16, layer, queries, keys, at, ahead, scores)
    for (int q = 0; q < queries->count; q++)
        weigh(is_bf16, layer, scores[q], start, stop, MIN(queries->first[q], stop), queries->end[q],
              partials + q * partial_floats(layer) + width);
    // The last span may overlap the one before it.
    for (int at = 0; at < width; at += SPAN_WIDTH)
        FOR_COUNT(sum_values, is_bf16, layer, scores, keys, next, start, end,
                  MIN(at, width - SPAN_WIDTH), partials)
}

void attend_tile(const Attention *layer, const QueryTile *queries, const KeyTile *keys,
                 const KeyTile *next, float *partials) {
    if (HAS_BF16 && layer->is_bf16) attend_in_format(true, layer, queries, keys, next, partials);
    else attend_in_format(false, layer, queries, keys, next, partials);
}
