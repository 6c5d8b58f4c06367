// The inner loop for Q4_K on AVX-512 VNNI, which takes two blocks at a time.
//
// Each byte holds a code of the first block in its low half, and one of the second in its high
// half. The second block's sum is moved to the top of its word, the first block's is added below
// it, and one multiply applies both their scales. A negative sum borrows 1 from the one above it.
// That is a tenth of what rounding the activations costs, and a pair starts from 1 where the sign
// of its activations makes it likely.
#include "codes.h"
#include "tile.h"

// A chunk starts with these bytes for each output: 8 scales, their unit, 8 mins and theirs.
#define MINS_AT (10 * PANEL)
#define FACTOR_WORDS (20 * PANEL / 4)
#define PAIR_WORDS (CODE_WORDS * PANEL)
#define NUM_PAIRS (CHUNK_BLOCKS / 2)
#define CHUNK_BYTES (4 * (FACTOR_WORDS + NUM_PAIRS * PAIR_WORDS))
#define ROW_WORDS (CODE_WORDS + TAIL_WORDS)

#if HAS_QUICK_BYTES

void reorder_pairs(uint32_t *chunk, bool is_undone) {
    for (int at = 0; at < 2 * NUM_PAIRS; at++) {
        uint8_t *factors = (uint8_t *)chunk + at / NUM_PAIRS * MINS_AT + at % NUM_PAIRS * 2 * PANEL;
        uint8_t old[2 * PANEL];
        memcpy(old, factors, sizeof old);
        for (int i = 0; is_undone && i < PANEL; i++)
            factors[i] = old[2 * i], factors[PANEL + i] = old[2 * i + 1];
        for (int i = 0; !is_undone && i < PANEL; i++)
            ((uint16_t *)factors)[i] = old[i] | old[PANEL + i] << 8;
    }
    for (int pair = 0; pair < NUM_PAIRS; pair++)
        for (int at = 0; at < PAIR_WORDS / 2; at += LANES) {
            uint32_t *first = chunk + FACTOR_WORDS + pair * PAIR_WORDS + at;
            Words a = (Words)load(first), b = (Words)load(first + PAIR_WORDS / 2);
            Words swapped = (a >> 4 ^ b) & in_each_byte(15);
            store(first, (Floats)(a ^ swapped << 4));
            store(first + PAIR_WORDS / 2, (Floats)(b ^ swapped));
        }
}

// The factors of two blocks, as the halves of each word.
INLINE Words load_pair(const uint8_t *factors, int pair, int half) {
    const void *from = factors + 2 * (pair * PANEL + half * LANES);
    return (Words)_mm512_cvtepu8_epi16(_mm256_loadu_si256(from));
}

// A pair is 18 lines with its factors, and each of its 16 words has a share in prefetching `step`.
INLINE void prefetch_for_word(int word, uintptr_t ahead, int64_t step, bool is_sparse) {
    if (HAS_WINDOWS) {
        if (is_sparse && word % 2) return;
        if (is_sparse) return prefetch_in_window(ahead, word / 2);
        prefetch_in_window(ahead + word / WINDOW_PAGES * 512, word % WINDOW_PAGES);
        if (word >= WINDOW_PAGES && step > 1024) prefetch_in_window(ahead + 1024, word - 8);
        return;
    }
    UNROLL for (int line = word * 19 / 16; line < (word + 1) * 19 / 16; line++)
        if (!is_sparse || 64 * line < step) prefetch(ahead + 64 * line);
}

INLINE void sum_pair(int num_rows, const uint32_t *codes, const uint32_t *x, int64_t stride,
                     uintptr_t ahead, int64_t step, bool is_sparse, Words sums[][2]) {
    // Few rows have too few sums to hide a multiply's latency, unless the blocks are summed apart.
    const bool is_apart = num_rows <= 2;
    Words upper[2][2];
    UNROLL for (int at = 0; at < 2 * num_rows; at++)
        sums[at / 2][at % 2] = splat_word(x[at / 2 * ROW_WORDS + CODE_WORDS + AT_PAIR_START]);
    UNROLL for (int block = 1; block >= 0; block--) {
        const uint32_t *words = x + block * stride;
        UNROLL for (int k = 0; k < CODE_WORDS; k++) {
            prefetch_for_word((1 - block) * CODE_WORDS + k, ahead, step, is_sparse);
            // Or the compiler loads the whole pair first, and spills.
            __asm__ volatile("" : "+r"(codes), "+r"(words));
            const Words mask = in_each_byte(15 << 4 * block);
            const Words w[] = {(Words)load(codes + k * PANEL) & mask,
                               (Words)load(codes + k * PANEL + LANES) & mask};
            UNROLL for (int row = 0; row < num_rows; row++) {
                Words word = splat_word(words[row * ROW_WORDS + k]);
                UNROLL for (int half = 0; half < 2; half++)
                    sums[row][half] = dot_int8(sums[row][half], w[half], word);
            }
        }
        UNROLL for (int at = 0; at < 2 * num_rows; at++) {
            Words *sum = &sums[at / 2][at % 2];
            // The high halves of bytes were multiplied where they are, which was 4 bits of the 16.
            // Left to itself, the compiler shifts into other registers, and spills.
            if (block) __asm__ volatile("vpslld $12, %0, %0" : "+v"(*sum));
            if (block && is_apart) upper[at / 2][at % 2] = *sum, *sum = (Words){0};
            if (!block && is_apart) *sum += upper[at / 2][at % 2];
        }
    }
}

// Adds a chunk's scaled `parts` to the totals, and its mins times the rows' sums.
INLINE void add_chunk(int num_rows, const uint8_t *factors, const uint32_t *x, int64_t stride,
                      const Floats parts[][2], Floats totals[][2]) {
    Words sums[MAX_BLOCK_ROWS][2];
    UNROLL for (int pair = 0; pair < NUM_PAIRS; pair++) {
        const Words mins[] = {load_pair(factors + MINS_AT, pair, 0),
                              load_pair(factors + MINS_AT, pair, 1)};
        const uint32_t *tails = x + 2 * pair * stride + CODE_WORDS;
        UNROLL for (int at = 0; at < 2 * num_rows; at++) {
            Words *sum = &sums[at / 2][at % 2];
            const Words own = splat_word(tails[at / 2 * ROW_WORDS + AT_PAIR_SUMS]);
            *sum = pair ? dot_int16(*sum, mins[at % 2], own) : multiply_int16(mins[at % 2], own);
        }
    }
    UNROLL for (int half = 0; half < 2; half++) {
        Floats scale = load_factor(FACTOR_FP16, factors + 8 * PANEL, 0, half);
        Floats offset = -load_factor(FACTOR_FP16, factors + MINS_AT + 8 * PANEL, 0, half);
        UNROLL for (int row = 0; row < num_rows; row++) {
            Floats unit = (Floats)splat_word(x[row * ROW_WORDS + CODE_WORDS + AT_SUMS_UNIT]);
            Floats min = __builtin_convertvector((Ints)sums[row][half], Floats) * unit;
            totals[row][half] =
                mul_add(min, offset, mul_add(parts[row][half], scale, totals[row][half]));
        }
    }
}

INLINE void sum_chunk(int num_rows, const uint32_t *chunk, const uint32_t *x, int64_t stride,
                      uintptr_t ahead, int64_t step, bool is_sparse, Floats totals[][2]) {
    Floats parts[MAX_BLOCK_ROWS][2];
    UNROLL for (int at = 0; at < 2 * num_rows; at++) parts[at / 2][at % 2] = splat(0);
    _Pragma("GCC unroll 1") for (int pair = 0; pair < NUM_PAIRS; pair++, ahead += step) {
        const uint32_t *first = x + 2 * pair * stride;
        Words sums[MAX_BLOCK_ROWS][2];
        sum_pair(num_rows, chunk + FACTOR_WORDS + pair * PAIR_WORDS, first, stride, ahead, step,
                 is_sparse, sums);
        const Words scales[] = {load_pair((const uint8_t *)chunk, pair, 0),
                                load_pair((const uint8_t *)chunk, pair, 1)};
        UNROLL for (int row = 0; row < num_rows; row++) {
            Floats scale = (Floats)splat_word(first[row * ROW_WORDS + CODE_WORDS + AT_PAIR_SCALE]);
            UNROLL for (int half = 0; half < 2; half++) {
                Ints sum = (Ints)multiply_int16(sums[row][half], scales[half]);
                parts[row][half] =
                    mul_add(__builtin_convertvector(sum, Floats), scale, parts[row][half]);
            }
        }
    }
    add_chunk(num_rows, (const uint8_t *)chunk, x, stride, parts, totals);
}

// Of three tiles or more, each prefetches so little that it `is_sparse`.
INLINE void sum_panel(int num_rows, bool is_sparse, Tile *tile) {
    const int64_t step = ceil_div(tile->ahead_step * CHUNK_BYTES, 64 * NUM_PAIRS);
    const int64_t stride = tile->height * ROW_WORDS;
    const uint32_t *chunk = tile->weights, *end = chunk + (int64_t)tile->num_words * PANEL;
    uintptr_t ahead = tile->ahead;
    memset(tile->sums, 0, num_rows * sizeof *tile->sums);
    for (const uint32_t *x = tile->rows; chunk < end; x += CHUNK_BLOCKS * stride) {
        if (HAS_WINDOWS && ahead - tile->end < CHUNK_BYTES) ahead += tile->following - tile->end;
        sum_chunk(num_rows, chunk, x, stride, ahead, step, is_sparse, (Floats(*)[2])tile->sums);
        chunk += CHUNK_BYTES / 4, ahead += NUM_PAIRS * step;
        // Or the compiler keeps the totals in registers too, and spills the sums.
        __asm__("" ::: "memory");
    }
    tile->ahead = ahead;
}

void sum_pairs(int num_rows, Tile *tile) {
    UNROLL for (int count = 1; count <= MAX_BLOCK_ROWS; count++) {
        if (count != num_rows) continue;
        if (count > 3 && tile->ahead_step <= ceil_div(64, 3)) sum_panel(count, true, tile);
        else sum_panel(count, false, tile);
    }
}

#else

void reorder_pairs(uint32_t *chunk, bool is_undone) { __builtin_trap(); }
void sum_pairs(int num_rows, Tile *tile) { __builtin_trap(); }

#endif
