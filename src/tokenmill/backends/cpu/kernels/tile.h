// What matmul.c hands to the inner loops: a few rows, and a few panels to multiply them by.
#pragma once

#include "matrix.h"

// Zen 3 reads 40% quicker from several panels abreast, and for a lone row with no prefetch at all.
#define MAX_ABREAST (LANES == 8 ? 3 : 1)

// Ice Lake reads a quarter quicker from eight pages in turn than from one after another. So there
// weights are prefetched a window of pages at a time, and 512 bytes stand for a line of each page.
#define HAS_WINDOWS IS_INTEL_AVX512
#define WINDOW_PAGES 8
#define WINDOW_BYTES (WINDOW_PAGES * 4096)

INLINE void prefetch_in_window(uintptr_t ahead, int page) {
    uintptr_t line = ahead % WINDOW_BYTES / (64 * WINDOW_PAGES);
    prefetch(ahead - ahead % WINDOW_BYTES + 64 * line + 4096 * page);
}

// With one tile of rows, the bus is kept busiest by prefetching this far ahead in the same panel.
#define NEAR_BYTES (HAS_WINDOWS ? WINDOW_BYTES : 4096)
// A chunk's factors are read long before the prefetch of its blocks would reach them. So a single
// stream of quantized weights must run more than a chunk ahead, or it reads at half the speed.
#define AHEAD_BYTES (HAS_WINDOWS ? WINDOW_BYTES : LANES == 16 ? 8192 : 64 * PANEL)

typedef struct {
    const uint32_t *weights, *rows;
    const RowScale *scales;
    int num_words, height;
    // Words from one panel to the next that is read abreast of it.
    int64_t panel_stride;
    // The tiles of one panel prefetch the next panel between them, which keeps the bus busy.
    uintptr_t ahead, ahead_step;
    // With windows, a lone tile prefetches its own panel up to `end`, and then what is `following`.
    uintptr_t end, following;
    // All rows of the first panel, then those of the next.
    Words sums[MAX_ABREAST * MAX_TILE_ROWS][2];
} Tile;

void sum_tile(int format, int num_rows, int abreast, Tile *tile);
void sum_pairs(int num_rows, Tile *tile);

// For other quantized weights: whole tiles of rows, or one row and several panels.
#define MAX_BAND_ROWS 264

typedef struct {
    // `following` is what to prefetch after the panel.
    const uint32_t *weights, *following, *rows;
    int64_t panel_stride;
    int num_rows, height, abreast;
    // Floats.
    Words (*sums)[2];
} Band;

void sum_band(const Matrix *matrix, const Band *band);
