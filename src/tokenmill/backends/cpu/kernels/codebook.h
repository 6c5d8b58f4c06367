// Weights that are kept as indices into a codebook, because their own codes would take too much.
//
// An entry is a word of 4-bit codes for a cell of 8 columns: the first four are in the low halves
// of its bytes. Or a cell takes two lookups of 8 bits, the second among entries for the high
// halves. For AVX-512 the entries are then listed again, each with one of the second half turned
// into the bits that it leaves free.
//
// For each output, a block holds a word of its four cells' low index bytes for each lookup. A word
// of signs may follow, whose bit c of each code's place is that of cell c. Then half a word may
// follow, with four more bits of each index.
#pragma once

#include "codes.h"

#define CELLS (BLOCK_COLUMNS / 8)

// A block's entries, as `[cell][output]`.
typedef uint32_t Cells[CELLS * PANEL];

// Copies one output's indices and signs to its lane of these blocks.
void pack_indices(const Codes *codes, const uint8_t *row, int count, int column, uint32_t *blocks);
void find_cells(const Codes *codes, const uint32_t *block, Cells cells);
// As `unpack_blocks`.
void look_up_blocks(const Codes *codes, const uint32_t *blocks, int count, uint32_t *levels);

// The low half of each word of one, and the high half of the other.
INLINE Words join_halves(Words low, Words high) {
#if LANES == 8
    return (Words)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa);
#else
    return (low & 0xffff) | (high & 0xffff0000);
#endif
}

// The codes of block `at` of `count`, for `cell_word`. Entries are found a block ahead, since a
// vector cannot be loaded until the stores of all its lanes are complete.
INLINE const uint32_t *next_cells(const Codes *codes, const uint32_t *block, int at, int count,
                                  Cells both[2]) {
    if (!at) find_cells(codes, block, both[0]);
    if (at + 1 < count) find_cells(codes, block + packed_words(codes), both[(at + 1) % 2]);
    uint32_t *cells = both[at % 2];
    if (!IS_PAIRED && !codes->has_signs) return cells;
    UNROLL for (int half = 0; half < PANEL; half += LANES) {
        Words signs = {0}, x[CELLS];
        if (codes->has_signs) signs = (Words)load(block + codes->num_lookups * PANEL + half);
        UNROLL for (int cell = 0; cell < CELLS; cell++)
            x[cell] = (Words)load(cells + cell * PANEL + half) | (signs >> cell & 0x11111111);
        UNROLL for (int nth = 0; nth < CELLS; nth++) {
            Words left = x[nth / 2], right = x[nth / 2 + 2];
            Words word = nth % 2 ? join_halves(left >> 16, right) : join_halves(left, right << 16);
            store(cells + nth * PANEL + half, (Floats)(IS_PAIRED ? word : x[nth]));
        }
    }
    return cells;
}

// As `unpack_word`.
INLINE Words cell_word(const uint32_t *cells, int k) {
    const int nth = IS_PAIRED ? k / 4 * 2 + k % 2 : k / 2, is_high = (IS_PAIRED ? k / 2 : k) % 2;
    return (Words)load(cells + nth * PANEL) >> 4 * is_high & in_each_byte(15);
}
