// Packs a codebook's indices, and looks them up.
#include "codebook.h"

// Where the high bits of an index lie, in the word that two outputs share.
INLINE int high_shift(int half, int cell) { return cell / 2 * 16 + half * 8 + cell % 2 * 4; }

void pack_indices(const Codes *codes, const uint8_t *row, int count, int column, uint32_t *block) {
    const int lookups = codes->num_lookups;
    for (; count--; block += packed_words(codes), row += 2 * CELLS * lookups + CELLS) {
        uint32_t lows[2] = {0}, highs = 0, signs = 0;
        UNROLL for (int cell = 0; cell < CELLS; cell++) {
            const uint8_t *index = row + 2 * cell * lookups;
            lows[0] |= (uint32_t)index[0] << 8 * cell;
            lows[1] |= (uint32_t)index[2] << 8 * cell;
            highs |= (uint32_t)index[1] << high_shift(column / LANES, cell);
            // The product moves each of four bits to a byte of its own.
            UNROLL for (int shift = 0; shift < 8; shift += 4) {
                uint32_t four = row[2 * CELLS * lookups + cell] >> shift & 15;
                signs |= (four * 0x00204081 & 0x01010101) << (shift + cell);
            }
        }
        for (int nth = 0; nth < lookups; nth++) block[nth * PANEL + column] = lows[nth];
        if (codes->has_signs) block[lookups * PANEL + column] = signs;
        if (codes->index_bits > 8) block[(1 + codes->has_signs) * PANEL + column % LANES] |= highs;
    }
}

// Indices of more than 8 bits, in the halves of a word: those of `cell` and of the one two further.
INLINE Words long_indices(const Codes *codes, const uint32_t *block, int half, int cell) {
    const Words lows = (Words)load(block + half * LANES) >> 8 * cell;
    const Words highs = (Words)load(block + (1 + codes->has_signs) * PANEL);
    const int shift = high_shift(half, cell) - 8;
    return (lows & 0x00ff00ff) | ((shift < 0 ? highs << -shift : highs >> shift) & 0x0f000f00);
}

// One at a time. Gather instructions are no quicker on AMD's processors, and slower on Intel's
// older ones since their microcode was patched.
INLINE void load_cells(int lookups, bool is_long, const Codes *codes, const uint32_t *block,
                       uint32_t *restrict cells) {
    const uint32_t *restrict entries = codes->entries;
    UNROLL for (int at = 0; at < 4 * is_long; at++)
        store(cells + at * LANES, (Floats)long_indices(codes, block, at % 2, at / 2));
    // Or the compiler takes each index out of its register, which is slower.
    __asm__("" ::: "memory");
    UNROLL for (int output = 0; output < PANEL; output++) {
        const uint32_t *from = (is_long ? cells : block) + output;
        const uint32_t words[] = {from[0], is_long || lookups > 1 ? from[PANEL] : 0};
        UNROLL for (int cell = 0; cell < CELLS; cell++) {
            uint32_t entry = is_long ? entries[words[cell % 2] >> cell / 2 * 16 & 0xffff]
                                     : entries[words[0] >> 8 * cell & 255];
            if (lookups > 1) entry |= entries[256 + (words[1] >> 8 * cell & 255)];
            __asm__("" : "+r"(entry));
            cells[cell * PANEL + output] = entry;
        }
    }
}

#if LANES == 16
// `pairs` has two entries in each word, so that 512 of them fit sixteen registers.
INLINE Words permute_entries(int bits, int lookups, const __m512i *pairs, Words indices) {
    __m512i x[8];
    UNROLL for (int at = 0; at < 1 << (bits - 6); at++)
        x[at] = _mm512_permutex2var_epi32(pairs[2 * at], (__m512i)indices, pairs[2 * at + 1]);
    UNROLL for (int bit = 5; bit < bits - 1; bit++) {
        __mmask16 is_set = _mm512_test_epi32_mask((__m512i)indices, (__m512i)splat_word(1 << bit));
        UNROLL for (int at = 0; at < 1 << (bits - 2 - bit); at++)
            x[at] = _mm512_mask_blend_epi32(is_set, x[2 * at], x[2 * at + 1]);
    }
    const Words turns = indices >> (bits - 1 - lookups) & 2 * lookups;
    return (Words)_mm512_rorv_epi32(x[0], (__m512i)turns) & in_each_byte(lookups > 1 ? 14 : 0x66);
}

INLINE void permute_cells(int bits, int lookups, const Codes *codes, const uint32_t *block,
                          Cells cells) {
    __m512i pairs[16];
    UNROLL for (int at = 0; at < 1 << (bits - 5); at++)
        pairs[at] = (__m512i)load(codes->entries + (lookups << bits) + at * LANES);
    UNROLL for (int half = 0; half < 2; half++) UNROLL for (int cell = 0; cell < CELLS; cell++) {
        Words word = {0};
        UNROLL for (int nth = 0; nth < lookups; nth++) {
            Words indices = (Words)load(block + nth * PANEL + half * LANES) >> 8 * cell;
            if (bits > 8) indices = long_indices(codes, block, half, cell % 2) >> cell / 2 * 16;
            word |= permute_entries(bits, lookups, pairs, indices) << 4 * nth;
        }
        store(cells + cell * PANEL + half * LANES, (Floats)word);
    }
}
#endif

void find_cells(const Codes *codes, const uint32_t *block, Cells cells) {
#if LANES == 16
    if (codes->num_lookups > 1) permute_cells(8, 2, codes, block, cells);
    else if (codes->index_bits == 8) permute_cells(8, 1, codes, block, cells);
    else if (codes->index_bits == 9) permute_cells(9, 1, codes, block, cells);
#else
    if (codes->num_lookups > 1) load_cells(2, false, codes, block, cells);
    else if (codes->index_bits == 8) load_cells(1, false, codes, block, cells);
#endif
    else load_cells(1, true, codes, block, cells);
}

void look_up_blocks(const Codes *codes, const uint32_t *block, int count, uint32_t *levels) {
    const Words table = (Words)load(codes->table);
    _Alignas(64) Cells cells[2];
    for (int at = 0; at < count; at++, block += packed_words(codes), levels += CODE_WORDS * PANEL) {
        const uint32_t *own = next_cells(codes, block, at, count, cells);
        UNROLL for (int half = 0; half < PANEL; half += LANES)
            UNROLL for (int k = 0; k < CODE_WORDS; k++)
                store(levels + k * PANEL + half, (Floats)look_up(table, cell_word(own + half, k)));
    }
}
