// The inner loops for bf16, int16 and int8. Each output is one lane's sum over k in order,
// whatever rows lie beside it.
#include "dot.h"
#include "tile.h"

#define ABREAST_NEAR_BYTES 768

// Adds one word of each row times that word of each panel's outputs.
INLINE void add_word(int format, int num_rows, int abreast, const uint32_t *w, int64_t panel_stride,
                     const uint32_t *x, Words sums[][2]) {
    UNROLL for (int panel = 0; panel < abreast; panel++) {
        const uint32_t *words = w + panel * panel_stride;
        if (abreast > 1 && num_rows > 1) prefetch((uintptr_t)words + ABREAST_NEAR_BYTES);
        Words first = (Words)load(words), second = (Words)load(words + LANES);
        UNROLL for (int row = 0; row < num_rows; row++) {
            Words word = splat_word(x[row * BLOCK_WORDS]);
            int at = panel * num_rows + row;
            sums[at][0] = dot(format, sums[at][0], first, word);
            sums[at][1] = dot(format, sums[at][1], second, word);
        }
    }
}

// The share of word k in prefetching. Each line moves `ahead` on by `step`.
INLINE void prefetch_for_word(int k, uintptr_t *ahead, uintptr_t step) {
    const int lines = ceil_div(PANEL * 4, 64);
    UNROLL for (int line = k * lines; line < (k + 1) * lines; line++) {
        if (!HAS_WINDOWS) prefetch(*ahead), *ahead += step;
        else prefetch_in_window(*ahead, line % WINDOW_PAGES);
        if (HAS_WINDOWS && (line + 1) % WINDOW_PAGES == 0) *ahead += WINDOW_PAGES * step;
    }
}

INLINE void sum_rows(int format, int num_rows, int abreast, Tile *tile) {
    Words sums[MAX_TILE_ROWS][2];
    UNROLL for (int at = 0; at < abreast * num_rows; at++)
        sums[at][0] = sums[at][1] =
            splat_word(format == FORMAT_INT8 ? tile->scales[at % num_rows].start : 0);
    const uint32_t *w = tile->weights, *end = w + (int64_t)tile->num_words * PANEL;
    uintptr_t ahead = tile->ahead, step = tile->ahead_step;
    for (const uint32_t *x = tile->rows; w < end; x += tile->height * BLOCK_WORDS) {
        const int count = HAS_WINDOWS ? 4 : 2;
        if (HAS_WINDOWS && ahead == tile->end) ahead = tile->following;
        for (int k = 0; k < BLOCK_WORDS; k += count)
            UNROLL for (int at = 0; at < count; at++, w += PANEL) {
                if (abreast == 1) prefetch_for_word(at, &ahead, step);
                add_word(format, num_rows, abreast, w, tile->panel_stride, x + k + at, sums);
            }
    }
    UNROLL for (int at = 0; at < abreast * num_rows; at++) {
        tile->sums[at][0] = sums[at][0];
        tile->sums[at][1] = sums[at][1];
    }
    tile->ahead = ahead;
}

// i8mm takes the rows in pairs, and two words at a time. An odd row is paired with itself.
INLINE void sum_row_pairs(int num_rows, Tile *tile) {
    Words sums[MAX_TILE_ROWS][2] = {0};
    const uint32_t *w = tile->weights, *end = w + (int64_t)tile->num_words * PANEL;
    uintptr_t ahead = tile->ahead, step = 2 * tile->ahead_step;
    for (const uint32_t *x = tile->rows; w < end; x += tile->height * BLOCK_WORDS)
        for (int k = 0; k < BLOCK_WORDS; k += 2, w += 2 * PANEL, ahead += step) {
            prefetch(ahead);
            UNROLL for (int row = 0; row < num_rows; row += 2)
                UNROLL for (int half = 0; half < 2; half++) {
                    const uint32_t *from = w + half * LANES;
                    dot_two_rows(&sums[row][half], &sums[row + 1][half], (Words)load(from),
                                 (Words)load(from + PANEL), x + row * BLOCK_WORDS + k,
                                 row + 1 < num_rows ? BLOCK_WORDS : 0);
                }
        }
    UNROLL for (int row = 0; row < num_rows; row += 2) UNROLL for (int half = 0; half < 2; half++) {
        part_rows(&sums[row][half], &sums[row + 1][half]);
        tile->sums[row][half] = sums[row][half];
        tile->sums[row + 1][half] = sums[row + 1][half];
    }
    tile->ahead = ahead;
}

// The registers hold one block's 16-bit sums; see groups.c. The totals stay in the tile, so panels
// that do not fit the registers side by side take turns.
INLINE void sum_groups(int num_rows, int abreast, int num_turns, Tile *tile) {
    const int num_sums = abreast * num_rows;
    for (int turn = 0; turn < num_turns; turn++)
        memset(tile->sums + turn * num_sums, 0, num_sums * sizeof *tile->sums);
    const uint32_t *w = tile->weights, *end = w + (int64_t)tile->num_words * PANEL;
    uintptr_t ahead = tile->ahead, step = tile->ahead_step;
    const int64_t panel_stride = tile->panel_stride, block_stride = tile->height * BLOCK_WORDS;
    for (const uint32_t *x = tile->rows; w < end; x += block_stride, w += GROUP_WORDS * PANEL) {
        if (HAS_WINDOWS && ahead == tile->end) ahead = tile->following;
        for (int turn = 0; turn < num_turns; turn++) {
            const uint32_t *words = w + turn * panel_stride;
            if (num_turns > 1) ahead = (uintptr_t)(words + GROUP_WORDS * PANEL);
            Words sums[MAX_TILE_ROWS][2], (*totals)[2] = tile->sums + turn * num_sums;
            UNROLL for (int pass = 0; pass < GROUP_PASSES; pass++) {
                const int count = GROUP_WORDS / GROUP_PASSES;
                UNROLL for (int at = 0; at < num_sums; at++)
                    sums[at][0] = sums[at][1] =
                        splat_word(x[at % num_rows * BLOCK_WORDS + GROUP_START + 2 * pass]);
                UNROLL for (int k = 0; k < count; k++, words += PANEL) {
                    if (abreast == 1) prefetch_for_word(k, &ahead, step);
                    add_word(FORMAT_INT8, num_rows, abreast, words, panel_stride,
                             x + pass * count + k, sums);
                }
                UNROLL for (int at = 0; at < num_sums; at++) {
                    Words scales =
                        splat_word(x[at % num_rows * BLOCK_WORDS + GROUP_SCALE + 2 * pass]);
                    totals[at][0] = dot_int16(totals[at][0], sums[at][0], scales);
                    totals[at][1] = dot_int16(totals[at][1], sums[at][1], scales);
                }
                // Or the compiler keeps the totals in registers too, and spills the sums.
                __asm__("" ::: "memory");
            }
        }
    }
    tile->ahead = ahead;
}

// Constant arguments give each shape a loop of its own, with every sum in a register.
INLINE void sum_in_format(int format, int num_rows, int abreast, Tile *tile) {
    int num_turns = 1;
    if (is_grouped(format) && num_rows > 1) num_turns = abreast, abreast = 1;
#define SHAPE(rows, panels)                                                                        \
    case panels * MAX_TILE_ROWS + rows:                                                            \
        if (panels > MAX_ABREAST || rows * panels > max_tile_rows(format)) break;                  \
        if (HAS_I8MM && format == FORMAT_INT8 && rows > 1) sum_row_pairs(rows, tile);              \
        else if (!is_grouped(format)) sum_rows(format, rows, panels, tile);                        \
        else if (rows == 1) sum_groups(1, panels, 1, tile);                                        \
        else if (panels == 1) sum_groups(rows, 1, num_turns, tile);                                \
        break;
    switch (abreast * MAX_TILE_ROWS + num_rows) {
        SHAPE(1, 1) SHAPE(2, 1) SHAPE(3, 1) SHAPE(4, 1) SHAPE(5, 1) SHAPE(6, 1)
        SHAPE(7, 1) SHAPE(8, 1) SHAPE(9, 1) SHAPE(10, 1) SHAPE(11, 1) SHAPE(12, 1)
        SHAPE(1, 2) SHAPE(2, 2) SHAPE(3, 2) SHAPE(1, 3) SHAPE(2, 3)
    }
}

void sum_tile(int format, int num_rows, int abreast, Tile *tile) {
    if (format == FORMAT_INT8) sum_in_format(FORMAT_INT8, num_rows, abreast, tile);
    else if (format == FORMAT_INT16) sum_in_format(FORMAT_INT16, num_rows, abreast, tile);
    else if (HAS_BF16) sum_in_format(FORMAT_BF16, num_rows, abreast, tile);
}
