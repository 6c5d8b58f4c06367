// What adapters add to a linear layer. Both products are of 16-bit integers, summed exactly, so a
// row's bits depend on its own adapter alone.
//
// A and B are stored in panels of 16 outputs: a word of two neighbouring inputs for each of those
// outputs, then the next word. A's inputs and the rank are padded to 16.
#include "dot.h"

#define OUTPUTS 16
#define VECTORS (OUTPUTS / LANES)
#define TILE_ROWS 6
#define AHEAD_BYTES 2048
// Two rows of this length have a dot product below 2^31, with room for rounding.
#define ROW_LENGTH 46000.0f

// Rows of one adapter, which read its weights together.
typedef struct {
    const LoraPart *parts;
    const int32_t *rows;
    int count;
} LoraTile;

typedef struct {
    const Call *call;
    const LoraTile *tiles;
    const float *scales;
    int tasks_per_tile;
} Plan;

INLINE int whole_panels(int width) { return ceil_div(width, OUTPUTS) * OUTPUTS; }

// Gives the step between two integers, which is NaN for a row that is not finite.
static float to_integers(const float *x, int width, uint32_t *words) {
    Floats peak[2] = {0}, squares[2] = {0};
    for (int at = 0; at < width; at += 2 * LANES) UNROLL for (int i = 0; i < 2; i++) {
        Floats v = load_within(x, at + i * LANES, width, 0);
        peak[i] = larger(peak[i], magnitude(v));
        squares[i] = mul_add(v, v, squares[i]);
    }
    float largest = MAX(max_lanes(larger(peak[0], peak[1]))[0], 1e-15f);
    float length = sqrtf(sum_lanes(squares[0] + squares[1])[0]);
    float step = isfinite(length) ? MAX(largest / 32767, length / ROW_LENGTH) : NAN;
    Floats inverse = splat(1 / step);
    for (int at = 0; at < whole_panels(width); at += LANES) {
        Words rounded = (Words)mul_add(load_within(x, at, width, 0), inverse, splat(ROUNDER));
        Halves halves = __builtin_convertvector(rounded, Halves);
        memcpy(words + at / 2, &halves, sizeof halves);
    }
    return step;
}

// `x` holds `count` rows of `num_words`. Nothing is written past an output row's end.
INLINE void multiply_rows(int count, const uint32_t *w, const uint32_t *x, int num_words,
                          int num_outputs, const float *scales, float *const *outs) {
    for (int output = 0; output < num_outputs; output += OUTPUTS) {
        Words sums[TILE_ROWS][VECTORS] = {0};
        _Pragma("GCC unroll 2") for (int k = 0; k < num_words; k++, w += OUTPUTS) {
            prefetch((uintptr_t)w + AHEAD_BYTES);
            Words weights[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) weights[v] = (Words)load(w + v * LANES);
            UNROLL for (int row = 0; row < count; row++) {
                Words word = splat_word(x[row * num_words + k]);
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sums[row][v] = dot_int16(sums[row][v], weights[v], word);
            }
        }
        bool is_whole = output + OUTPUTS <= num_outputs;
        float rest[TILE_ROWS][OUTPUTS];
        UNROLL for (int row = 0; row < count; row++) UNROLL for (int v = 0; v < VECTORS; v++) {
            Floats y = __builtin_convertvector((Ints)sums[row][v], Floats) * scales[row];
            store((is_whole ? outs[row] + output : rest[row]) + v * LANES, y);
        }
        for (int row = 0; !is_whole && row < count; row++)
            memcpy(outs[row] + output, rest[row], (num_outputs - output) * sizeof(float));
    }
}

// A constant count keeps every sum in a register.
static void multiply(int count, const uint32_t *w, const uint32_t *x, int num_words,
                     int num_outputs, const float *scales, float *const *outs) {
#define ROWS(n) case n: multiply_rows(n, w, x, num_words, num_outputs, scales, outs); break;
    switch (count) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
}

static void adapt_tile(const void *work, int task, int thread) {
    const Plan *plan = work;
    const Op *op = plan->call->op;
    const Lora *layer = op->layer;
    const LoraTile tile = plan->tiles[task / plan->tasks_per_tile];
    int num_words = whole_panels(op->in.width) / 2, max_rank = padded(layer->max_rank);
    float *low = (float *)plan->call->runtime->scratch[thread];
    uint32_t *low_words = (uint32_t *)low + TILE_ROWS * max_rank;
    uint32_t *words = low_words + TILE_ROWS * max_rank / 2;

    int first = task % plan->tasks_per_tile;
    prefetch_span(tile.parts[first].a, tile.parts[first].a ? AHEAD_BYTES : 0);
    float steps[TILE_ROWS], scales[TILE_ROWS], *lows[TILE_ROWS], *outs[TILE_ROWS];
    for (int i = 0; i < tile.count; i++) {
        steps[i] = to_integers(row_of(op->in, tile.rows[i]), op->in.width, words + i * num_words);
        lows[i] = low + i * max_rank;
    }
    for (int index = first; index < layer->num_parts; index += plan->tasks_per_tile) {
        const LoraPart part = tile.parts[index];
        for (int i = 0; i < tile.count; i++) {
            outs[i] = row_of(op->out, tile.rows[i]) + part.first_output;
            if (!part.a) memset(outs[i], 0, part.num_outputs * sizeof(float));
        }
        if (!part.a) continue;
        multiply(tile.count, part.a, words, num_words, part.rank, steps, lows);
        for (int i = 0; i < tile.count; i++) {
            float step = to_integers(lows[i], part.rank, low_words + i * part.rank / 2);
            scales[i] = step * part.scale * plan->scales[tile.rows[i]];
        }
        multiply(tile.count, part.b, low_words, part.rank / 2, part.num_outputs, scales, outs);
    }
}

void lora(const Call *call, bool *is_adapted, Rescaling *rescalings) {
    const Lora *layer = call->op->layer;
    const Step *step = call->step;
    int num_rows = call->num_rows;
    const LoraPart *adapters[num_rows];
    float scales[num_rows];
    for (int row = 0, sequence = 0; row < num_rows; row++) {
        int in_step = call->op->is_on_logit_rows ? step->logit_rows[row] : row;
        while (step->row_starts[sequence + 1] <= in_step) sequence++;
        int slot = step->adapter_slots[sequence];
        adapters[row] = slot == NO_SLOT ? NULL : layer->slots[slot];
        scales[row] = step->adapter_scales[sequence];
        is_adapted[row] = adapters[row];
        if (adapters[row])
            rescalings[row] = (Rescaling){adapters[row]->gains, adapters[row]->shifts, scales[row]};
    }

    int32_t sorted[num_rows], *next = sorted;
    LoraTile tiles[num_rows];
    int num_tiles = 0;
    for (int first = 0; first < num_rows; first++) {
        const LoraPart *parts = adapters[first];
        for (int row = first, count = 0; parts && row < num_rows; row++) {
            if (adapters[row] != parts) continue;
            if (count++ % TILE_ROWS == 0) tiles[num_tiles++] = (LoraTile){parts, next};
            tiles[num_tiles - 1].count++;
            *next++ = row;
            adapters[row] = NULL;
        }
    }
    bool are_few = num_tiles < call->runtime->num_threads;
    Plan plan = {call, tiles, scales, are_few ? layer->num_parts : 1};
    pool_run(call->runtime->pool, adapt_tile, &plan, num_tiles * plan.tasks_per_tile);
}

int64_t lora_scratch_bytes(const Op *op) {
    int64_t max_rank = padded(((const Lora *)op->layer)->max_rank);
    return TILE_ROWS * (max_rank * 6 + whole_panels(op->in.width) * 2);
}
