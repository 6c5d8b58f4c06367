// Weights that are kept as indices into a codebook, because their own codes would take too much.
//
// An entry is a word of 4-bit codes for a cell of 8 columns: the first four are in the low halves
// of its bytes. Or there are two lookups, whose entries each have four codes in those low halves.
//
// For each output, a block holds a word of its four cells' low index bytes for each lookup. A word
// of signs may follow, whose bit c of each code's place is that of cell c. Then half a word may
// follow for each lookup, with four more bits of each index.
#include "codes.h"

#define CELLS (BLOCK_COLUMNS / 8)

void pack_indices(const Codes *codes, const uint8_t *row, int count, int column, uint32_t *block) {
    const int lookups = codes->num_lookups;
    for (; count--; block += packed_words(codes), row += 2 * CELLS * lookups + CELLS) {
        uint16_t *highs = (uint16_t *)(block + (lookups + codes->has_signs) * PANEL);
        for (int nth = 0; nth < lookups; nth++) {
            uint32_t low = 0, high = 0;
            UNROLL for (int cell = 0; cell < CELLS; cell++) {
                const uint8_t *index = row + 2 * (cell * lookups + nth);
                low |= (uint32_t)index[0] << 8 * cell;
                high |= index[1] << 4 * cell;
            }
            block[nth * PANEL + column] = low;
            if (codes->has_high_bits) highs[nth * PANEL + column] = high;
        }
        if (!codes->has_signs) continue;
        uint32_t signs = 0;
        // The product moves each of four bits to a byte of its own.
        UNROLL for (int four = 0; four < 2 * CELLS; four++) {
            uint32_t bits = row[2 * CELLS * lookups + four / 2] >> four % 2 * 4 & 15;
            signs |= (bits * 0x00204081 & 0x01010101) << (four % 2 * 4 + four / 2);
        }
        block[lookups * PANEL + column] = signs;
    }
}

// Gives `[lookup][cell][output]`. Gather instructions are no quicker on AMD's processors, and
// several times slower on Intel's older ones since their microcode was patched.
INLINE void find_entries(int lookups, bool has_high_bits, const Codes *codes, const uint32_t *block,
                         uint32_t *restrict found) {
    const uint32_t *restrict entries = codes->entries;
    const uint8_t *lows = (const uint8_t *)block;
    const uint16_t *highs = (const uint16_t *)(block + (lookups + codes->has_signs) * PANEL);
    _Alignas(64) uint32_t indices[CELLS * LANES];
    for (int at = 0; at < lookups * PANEL; at += LANES) {
        uint32_t *to = found + at / PANEL * CELLS * PANEL + at % PANEL;
        if (has_high_bits) {
            Halves halves;
            memcpy(&halves, highs + at, sizeof halves);
            Words low = (Words)load(block + at), high = __builtin_convertvector(halves, Words) << 8;
            UNROLL for (int cell = 0; cell < CELLS; cell++)
                store(indices + cell * LANES,
                      (Floats)((low >> 8 * cell & 0xff) | (high >> 4 * cell & 0xf00)));
            // Or the compiler takes each index out of its register, which is slower.
            __asm__("" : "+m"(indices));
        }
        UNROLL for (int cell = 0; cell < CELLS; cell++)
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                uint32_t entry = entries[has_high_bits ? indices[cell * LANES + lane]
                                                       : lows[CELLS * (at + lane) + cell]];
                __asm__("" : "+r"(entry));
                to[cell * PANEL + lane] = entry;
            }
    }
}

INLINE void write_levels(int lookups, const Codes *codes, const uint32_t *block,
                         const uint32_t *found, uint32_t *to) {
    const Words table = (Words)load(codes->table), nibbles = in_each_byte(15);
    const Words sign_bits = in_each_byte(codes->has_signs ? 0x11 : 0);
    UNROLL for (int half = 0; half < PANEL; half += LANES) {
        const Words signs = (Words)load(block + lookups * codes->has_signs * PANEL + half);
        Words cells[CELLS];
        UNROLL for (int cell = 0; cell < CELLS; cell++) {
            cells[cell] = (Words)load(found + cell * PANEL + half) | (signs >> cell & sign_bits);
            if (lookups > 1) cells[cell] |= (Words)load(found + (CELLS + cell) * PANEL + half) << 4;
        }
        UNROLL for (int at = 0; at < CELLS; at++) {
            Words word = cells[at];
            if (IS_PAIRED) {
                Words left = cells[at / 2], right = cells[at / 2 + 2];
                word = at % 2 ? left >> 16 | (right & 0xffff0000) : (left & 0xffff) | right << 16;
            }
            const int k = IS_PAIRED ? at / 2 * 4 + at % 2 : 2 * at, next = IS_PAIRED ? 2 : 1;
            store(to + k * PANEL + half, (Floats)look_up(table, word & nibbles));
            store(to + (k + next) * PANEL + half, (Floats)look_up(table, word >> 4 & nibbles));
        }
    }
}

// A block's vectors are read a block later, when the stores of their lanes have been completed.
INLINE void decode(int lookups, bool has_high_bits, const Codes *codes, const uint32_t *blocks,
                   int count, uint32_t *levels) {
    _Alignas(64) uint32_t found[2][2 * CELLS * PANEL];
    const int size = packed_words(codes);
    for (int at = 0; at <= count; at++) {
        if (at < count)
            find_entries(lookups, has_high_bits, codes, blocks + at * size, found[at % 2]);
        if (at)
            write_levels(lookups, codes, blocks + (at - 1) * size, found[(at - 1) % 2],
                         levels + (at - 1) * CODE_WORDS * PANEL);
    }
}

void look_up_blocks(const Codes *codes, const uint32_t *blocks, int count, uint32_t *levels) {
    const Codes own = *codes;
    if (own.num_lookups == 2) decode(2, own.has_high_bits, &own, blocks, count, levels);
    else if (own.has_high_bits) decode(1, true, &own, blocks, count, levels);
    else decode(1, false, &own, blocks, count, levels);
}
