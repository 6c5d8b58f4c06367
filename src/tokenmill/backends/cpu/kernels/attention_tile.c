// Attention of a few queries on one tile of keys. Prompt and output tokens take the same path.
#include "attention.h"
#include "tile.h"

// Vectors of keys, or of a value's dimensions, that are summed at once.
#define SPAN (LANES == 16 ? 4 : 2)
#define SPAN_WIDTH (SPAN * LANES)

typedef float Scores[QUERY_TILE][KEY_TILE];

INLINE Floats load_int8_units(const char *from) {
#if LANES == 16
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)));
#elif LANES == 8
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
#else
    const int8_t *x = (const int8_t *)from;
    return __builtin_convertvector((Ints){x[0], x[1], x[2], x[3]}, Floats);
#endif
}

INLINE Floats load_units(int type, const char *from) {
    if (type == CACHE_INT8) return load_int8_units(from);
    return is_fp16(type) ? load_fp16(from) : load(from);
}

INLINE int values_at(int type, const Attention *layer) {
    if (type == CACHE_LATENT) return 2 * (layer->head_dim - layer->value_dim);
    return keys_bytes(layer) << (type == CACHE_WIDENED);
}

// For a vector of slots in int8.
INLINE Floats load_scales(const KeyTile *tile, int scales_at, int key) {
    return load(tile->pages[key / PAGE_SIZE] + scales_at + key % PAGE_SIZE * sizeof(float));
}

INLINE Floats dot_units(int type, Floats sum, Floats units, const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    Floats factor = (Floats)splat_word(bits);
    return type == CACHE_BF16 ? dot_bf16(sum, units, factor) : mul_add(units, factor, sum);
}

// With windows, the next tile's pages take turns at being prefetched, both keys and values.
typedef struct {
    const KeyTile *tile;
    int page, offset;
} Turn;

INLINE void prefetch_turn(int type, Turn *turn) {
    if (!HAS_WINDOWS || !turn->tile) return;
    const int bytes = SPAN_WIDTH * unit_bytes(type);
    prefetch_span(turn->tile->pages[turn->page] + turn->offset, bytes);
    if (++turn->page < turn->tile->end_page) return;
    turn->page = turn->tile->first_page, turn->offset += bytes;
}

INLINE void score_keys(int type, int count, const Attention *layer, const QueryTile *queries,
                       const KeyTile *tile, int start, int ahead, Turn *turn, Scores scores) {
    const char *keys[SPAN];
    Floats sums[QUERY_TILE][SPAN] = {0};
    UNROLL for (int v = 0; v < SPAN; v++) {
        int key = start + v * LANES;
        keys[v] = tile->pages[key / PAGE_SIZE] + key % PAGE_SIZE * unit_bytes(type);
    }
    int64_t end = values_at(type, layer);
    for (int64_t at = 0, word = 0; at < end; at += PAGE_SIZE * unit_bytes(type), word++) {
        Floats units[SPAN];
        UNROLL for (int v = 0; v < SPAN; v++) {
            units[v] = load_units(type, keys[v] + at);
            if (!HAS_WINDOWS && v * LANES % PAGE_SIZE == 0)
                prefetch((uintptr_t)keys[v] + at + ahead);
        }
        prefetch_turn(type, turn);
        UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++)
            sums[q][v] = dot_units(type, sums[q][v], units[v], queries->words[q] + word);
    }
    UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++) {
        int key = start + v * LANES;
        if (type == CACHE_INT8) sums[q][v] *= load_scales(tile, key_scales_at(layer), key);
        store(scores[q] + key, sums[q][v]);
    }
}

// Lane `i` gets the sum of the lanes of vector `i`, which are added alike for every `i`.
INLINE Floats sum_each(Floats x[SPAN]) {
    UNROLL for (int distance = 1; distance < SPAN; distance *= 2)
        UNROLL for (int v = 0; v < SPAN; v += 2 * distance) {
            Ints is_second = (lane_ids() & distance) != 0;
            Floats others = swap_lanes(choose(is_second, x[v], x[v + distance]), distance);
            x[v] = choose(is_second, x[v + distance], x[v]) + others;
        }
    UNROLL for (int distance = SPAN; distance < LANES; distance *= 2)
        x[0] += swap_lanes(x[0], distance);
    return x[0];
}

// Latents lie as values do, so the lanes take dimensions. Keys are long enough to pay for a sum.
INLINE void score_latents(int type, int count, const Attention *layer, const QueryTile *queries,
                          const KeyTile *tile, const KeyTile *next, int end, Scores scores) {
    const int64_t width = layer->key_width, bytes = unit_bytes(type);
    const int64_t step = ceil_div(SPAN_WIDTH * bytes, queries->num_tiles);
    for (int key = 0; key < end; key += SPAN) {
        int64_t offset = key % PAGE_SIZE * width * bytes;
        const char *keys = tile->pages[key / PAGE_SIZE] + offset;
        uintptr_t ahead = (uintptr_t)next->pages[key / PAGE_SIZE] + offset;
        ahead += queries->nth * step * (width / LANES);
        Floats sums[QUERY_TILE][SPAN] = {0};
        for (int64_t at = 0; at < width; at += LANES, ahead += step) {
            Floats units[SPAN];
            UNROLL for (int v = 0; v < SPAN; v++)
                units[v] = load_units(type, keys + (v * width + at) * bytes);
            prefetch(ahead);
            UNROLL for (int q = 0; q < count; q++) {
                Floats query = load(queries->words[q] + at);
                UNROLL for (int v = 0; v < SPAN; v++)
                    sums[q][v] = mul_add(units[v], query, sums[q][v]);
            }
        }
        UNROLL for (int q = 0; q < count; q++) {
            Floats totals = sum_each(sums[q]);
            memcpy(scores[q] + key, &totals, SPAN * sizeof(float));
        }
    }
}

// Turns scores from `start` to `stop` into weights, in place; hidden keys get exactly 0.
INLINE void weigh(int type, const Attention *layer, const KeyTile *tile, float *scores, int start,
                  int stop, int first, int end, float *totals) {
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
            int key = at + i * LANES;
            weights[i] = power_of_two(mul_add(load(scores + key), splat(scale), -peak));
            sums[i] += weights[i];
            if (type == CACHE_INT8) weights[i] *= load_scales(tile, value_scales_at(layer), key);
            if (type != CACHE_BF16) store(scores + key, weights[i]);
        }
        if (type == CACHE_BF16) store(scores + at / 2, narrow_bf16(weights[0], weights[1]));
    }
    store(totals, sum_lanes(sums[0] + sums[1]));
    store(totals + LANES, peak);
}

INLINE void sum_values(int type, int count, const Attention *layer, Scores weights,
                       const KeyTile *tile, const KeyTile *next, int start, int end, int dimension,
                       Turn *turn, float *partials) {
    Floats sums[QUERY_TILE][SPAN] = {0};
    int bytes = unit_bytes(type), page_units = PAGE_SIZE / unit_numbers(type);
    int64_t stride = (type == CACHE_LATENT ? layer->key_width : layer->value_width) * bytes;
    int64_t end_unit = ceil_div(end, unit_numbers(type));
    for (int page = start / PAGE_SIZE; page * PAGE_SIZE < end; page++) {
        const char *values = tile->pages[page] + values_at(type, layer) + dimension * bytes;
        // Each span of dimensions prefetches its own stretch of the next keys.
        uintptr_t ahead = (uintptr_t)values;
        if (next) ahead = (uintptr_t)next->pages[page] + dimension * bytes * page_units;
        int64_t stop = MIN((page + 1) * page_units, end_unit);
        for (int64_t unit = page * page_units; unit < stop; unit++, values += stride) {
            Floats units[SPAN];
            UNROLL for (int v = 0; v < SPAN; v++) {
                units[v] = load_units(type, values + v * LANES * bytes);
                if (!HAS_WINDOWS && v * LANES * bytes % 64 == 0)
                    prefetch(ahead + v * LANES * bytes);
            }
            prefetch_turn(type, turn);
            UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++)
                sums[q][v] = dot_units(type, sums[q][v], units[v], weights[q] + unit);
            ahead += SPAN_WIDTH * bytes;
        }
    }
    int floats = partial_floats(layer);
    UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < SPAN; v++)
        store(partials + q * floats + dimension + v * LANES, sums[q][v]);
}

// Constant arguments give each format and query count loops of their own, with sums in registers.
#define FOR_COUNT(function, type, ...)                                                             \
    switch (queries->count) {                                                                      \
    case 1: function(type, 1, __VA_ARGS__); break;                                                 \
    case 2: function(type, 2, __VA_ARGS__); break;                                                 \
    case 3: function(type, 3, __VA_ARGS__); break;                                                 \
    case 4: function(type, 4, __VA_ARGS__); break;                                                 \
    case 5: function(type, 5, __VA_ARGS__); break;                                                 \
    default: function(type, 6, __VA_ARGS__);                                                       \
    }

INLINE void attend_in_format(int type, const Attention *layer, const QueryTile *queries,
                             const KeyTile *keys, const KeyTile *next, float *partials) {
    _Alignas(64) Scores scores;
    int end = queries->end[queries->count - 1], width = layer->value_width;
    int start = queries->first[0] / MAX(SPAN_WIDTH, PAGE_SIZE) * MAX(SPAN_WIDTH, PAGE_SIZE);
    int stop = ceil_div(end, 2 * LANES) * 2 * LANES;

    if (type == CACHE_LATENT)
        FOR_COUNT(score_latents, type, layer, queries, keys, next, end, scores)
    if (type == CACHE_LATENT || queries->nth) next = NULL;
    // While it reads keys it prefetches their values, and while it reads those, the next keys.
    int ahead = next ? keys_bytes(layer) : 0;
    Turn turn = {next, next ? next->first_page : 0};
    for (int at = start; type != CACHE_LATENT && at < stop; at += SPAN_WIDTH)
        FOR_COUNT(score_keys, type, layer, queries, keys, at, ahead, &turn, scores)
    for (int q = 0; q < queries->count; q++)
        weigh(type, layer, keys, scores[q], start, stop, MIN(queries->first[q], stop),
              queries->end[q], partials + q * partial_floats(layer) + width);
    for (int page = 0; type == CACHE_INT8 && next && page < TILE_PAGES; page++)
        prefetch_span(next->pages[page] + key_scales_at(layer), 2 * PAGE_SIZE * sizeof(float));
    // The last span may overlap the one before it.
    for (int at = 0; at < width; at += SPAN_WIDTH)
        FOR_COUNT(sum_values, type, layer, scores, keys, next, start, end,
                  MIN(at, width - SPAN_WIDTH), &turn, partials)
    while (HAS_WINDOWS && next && turn.offset < layer->head_bytes) prefetch_turn(type, &turn);
}

void attend_tile(const Attention *layer, const QueryTile *queries, const KeyTile *keys,
                 const KeyTile *next, float *partials) {
    int type = layer->cache_type;
    if (WIDENS_KEYS && keys->is_widened)
        attend_in_format(CACHE_WIDENED, layer, queries, keys, NULL, partials);
    else if (type == CACHE_FP16) attend_in_format(CACHE_FP16, layer, queries, keys, next, partials);
    else if (type == CACHE_INT8) attend_in_format(CACHE_INT8, layer, queries, keys, next, partials);
    else if (type == CACHE_LATENT)
        attend_in_format(CACHE_LATENT, layer, queries, keys, next, partials);
    else if (HAS_BF16) attend_in_format(CACHE_BF16, layer, queries, keys, next, partials);
}

void widen_tile(const Attention *layer, KeyTile *keys, float *floats) {
    int count = layer->head_bytes / unit_bytes(CACHE_FP16);
    for (int page = keys->first_page; page < keys->end_page; page++) {
        const char *from = keys->pages[page];
        for (int at = 0; at < count; at += LANES)
            store(floats + page * count + at, load_fp16(from + 2 * at));
    }
    for (int page = 0; page < TILE_PAGES; page++) {
        int nearest = MIN(MAX(page, keys->first_page), keys->end_page - 1);
        keys->pages[page] = (const char *)(floats + nearest * count);
    }
    keys->is_widened = true;
}
