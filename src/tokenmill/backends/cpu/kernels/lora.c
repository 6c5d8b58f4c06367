// What adapters add to a linear layer. Both products are of 16-bit integers, summed exactly, so a
// row's bits depend on its own adapter alone.
//
// A and B are stored in panels of 16 outputs: a word of two neighbouring inputs for each of those
// outputs, then the next word. A's inputs and the rank are padded to 16. Neighbouring parts may
// share their A.
#include <stdlib.h>

#include "dot.h"

#define OUTPUTS 16
#define VECTORS (OUTPUTS / LANES)
#define TILE_ROWS 6
#define AHEAD_BYTES 2048
// Two rows of this length have a dot product below 2^31, with room for rounding.
#define ROW_LENGTH 46000.0f

// A tile is rows of one adapter, which read its weights together.
typedef struct {
    const Runtime *runtime;
    const LoraRow *rows;
    const int32_t *tile_starts;
    int num_parts, width, max_rank, tasks_per_tile;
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
    const int32_t *start = plan->tile_starts + task / plan->tasks_per_tile;
    const LoraRow *rows = plan->rows + start[0];
    const LoraPart *parts = rows->parts;
    int count = start[1] - start[0];
    int num_words = whole_panels(plan->width) / 2, max_rank = padded(plan->max_rank);
    float *low = (float *)plan->runtime->scratch[thread];
    uint32_t *low_words = (uint32_t *)low + TILE_ROWS * max_rank;
    uint32_t *words = low_words + TILE_ROWS * max_rank / 2;

    int first = task % plan->tasks_per_tile;
    prefetch_span(parts[first].a, parts[first].a ? AHEAD_BYTES : 0);
    float steps[TILE_ROWS], low_steps[TILE_ROWS], scales[TILE_ROWS];
    float *lows[TILE_ROWS], *outs[TILE_ROWS];
    for (int i = 0; i < count; i++) {
        steps[i] = to_integers(rows[i].in, plan->width, words + i * num_words);
        lows[i] = low + i * max_rank;
    }
    const uint32_t *last_a = NULL;
    for (int index = first; index < plan->num_parts; index += plan->tasks_per_tile) {
        const LoraPart part = parts[index];
        for (int i = 0; i < count; i++) {
            outs[i] = rows[i].out + part.first_output;
            if (!part.a) memset(outs[i], 0, part.num_outputs * sizeof(float));
        }
        if (!part.a) continue;
        if (part.a != last_a) multiply(count, part.a, words, num_words, part.rank, steps, lows);
        for (int i = 0; i < count; i++) {
            if (part.a != last_a)
                low_steps[i] = to_integers(lows[i], part.rank, low_words + i * part.rank / 2);
            scales[i] = low_steps[i] * part.scale * rows[i].scale;
        }
        multiply(count, part.b, low_words, part.rank / 2, part.num_outputs, scales, outs);
        last_a = part.a;
    }
}

static int by_adapter(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const LoraRow *)left)->parts;
    uintptr_t b = (uintptr_t)((const LoraRow *)right)->parts;
    return (a > b) - (a < b);
}

void adapt_rows(const Runtime *runtime, LoraRow *rows, int count, int num_parts, int width,
                int max_rank) {
    qsort(rows, count, sizeof *rows, by_adapter);
    int32_t starts[count + 1];
    int num_tiles = 0;
    for (int row = 0; row < count; row++) {
        bool goes_on = num_tiles && rows[row].parts == rows[row - 1].parts;
        if (goes_on ? row - starts[num_tiles - 1] == TILE_ROWS : rows[row].parts != NULL)
            starts[num_tiles++] = row;
    }
    starts[num_tiles] = count;
    int tasks_per_tile = num_tiles < runtime->num_threads ? num_parts : 1;
    Plan plan = {runtime, rows, starts, num_parts, width, max_rank, tasks_per_tile};
    pool_run(runtime->pool, adapt_tile, &plan, num_tiles * tasks_per_tile);
}

void find_adapters(const Call *call, const Lora *layer, LoraRow *rows) {
    const Step *step = call->step;
    for (int row = 0, sequence = 0; row < call->num_rows; row++) {
        int in_step = call->op->is_on_logit_rows ? step->logit_rows[row] : row;
        while (step->row_starts[sequence + 1] <= in_step) sequence++;
        int slot = step->adapter_slots[sequence];
        const LoraPart *parts = slot == NO_SLOT ? NULL : layer->slots[slot];
        float *in = row_of(call->op->in, row), *out = row_of(call->op->out, row);
        rows[row] = (LoraRow){parts, in, out, step->adapter_scales[sequence]};
    }
}

void lora(const Call *call, bool *is_adapted, Rescaling *rescalings) {
    const Lora *layer = call->op->layer;
    LoraRow rows[call->num_rows];
    find_adapters(call, layer, rows);
    for (int row = 0; row < call->num_rows; row++) {
        const LoraPart *parts = rows[row].parts;
        is_adapted[row] = parts;
        if (parts) rescalings[row] = (Rescaling){parts->gains, parts->shifts, rows[row].scale};
    }
    adapt_rows(call->runtime, rows, call->num_rows, layer->num_parts, call->op->in.width,
               layer->max_rank);
}

int64_t lora_scratch_bytes(const Lora *layer, int width) {
    return TILE_ROWS * ((int64_t)padded(layer->max_rank) * 6 + whole_panels(width) * 2);
}
