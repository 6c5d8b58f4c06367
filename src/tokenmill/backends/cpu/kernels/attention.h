// The seam between attention's arithmetic on one tile of keys and the division of that work.
#pragma once

#include "cache.h"

// Tiles lie at fixed positions. Each has a softmax of its own and they are merged in order, so a
// query's result does not depend on the queries beside it or on which thread took which tile.
#define KEY_TILE 256
#define TILE_PAGES (KEY_TILE / PAGE_SIZE)
#define QUERY_TILE 6
// Intel converts fp16 on the ports that multiply, so many queries share one conversion there.
#define WIDENS_KEYS IS_INTEL_AVX512

typedef struct {
    // The keys of each page of the tile. Outside the pages in use, the nearest is repeated.
    const char *pages[TILE_PAGES];
    int first_page, end_page;
    bool is_widened;
} KeyTile;

typedef struct {
    const uint32_t *words[QUERY_TILE];
    // It is the `nth` of `num_tiles` that read these keys.
    int count, nth, num_tiles;
    // The keys that each query sees, counted from the tile's start. Both rise with the query.
    int first[QUERY_TILE], end[QUERY_TILE];
} QueryTile;

// A partial result is the weighted sum of values, a vector of the weights' sum, and a vector of
// the score that the weights are relative to. The sum is 0 for a query that saw no key.
INLINE int partial_floats(const Attention *layer) { return layer->value_width + 2 * LANES; }

// Writes one partial result for each query. `next` is prefetched meanwhile: by the first tile of
// queries, or in a latent layer, which has many for each token, by all in turn.
void attend_tile(const Attention *layer, const QueryTile *queries, const KeyTile *keys,
                 const KeyTile *next, float *partials);
// Moves a tile in fp16 to `floats`, which takes twice its pages' bytes. No result changes.
void widen_tile(const Attention *layer, KeyTile *keys, float *floats);
