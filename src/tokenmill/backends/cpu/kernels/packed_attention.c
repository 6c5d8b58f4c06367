// Attention within the sequences of one step, with no cache, in 16-bit integers.
//
// Each lane is one query, so a softmax needs no sum across lanes, and keys and values are read a
// word at a time in their own order. Tiles of keys start at the sequence's start, so no query's
// result depends on the queries beside it.
#include "cache.h"
#include "dot.h"

#define KEY_TILE 64
// Every task rounds the keys and values again, so it takes many queries, if all threads get some.
#define MIN_QUERIES 128
#define MAX_QUERIES 1024
// The registers hold sums for this many keys or dimensions, for each of GROUP vectors of queries.
#define SPAN (LANES == 16 ? 8 : 4)
#define GROUP (LANES == 16 ? 3 : 2)

// No sum passes 2^31: not that of a query and a key of this length, nor that of a tile of values
// and weights that are at most these.
#define HEAD_LENGTH 32000.0f
#define MAX_VALUE 4090.0f
#define LOG2_MAX_WEIGHT 12.99f
#define NO_SCORE (-1e30f)

// Some queries of one sequence, counted from its start.
typedef struct {
    int first_row, length, first, end;
} Piece;

typedef struct {
    const Call *call;
    const Piece *pieces;
} Work;

// What one vector of queries has gathered so far.
typedef struct {
    Floats step, peak, mass;
} Running;

// One task's share of the scratch memory. A head takes `width` numbers there.
typedef struct {
    int width;
    float *rows;        // [key or query][width], prepared and not yet rounded.
    uint32_t *keys;     // [key][width / 2]
    uint32_t *values;   // [pair of keys][width]
    Floats *queries;    // [vector][width / 2], in words.
    Floats *totals;     // [vector][width]
    Running *running;   // [vector]
    float *key_steps, *value_logs, *value_inverses;  // [key]
} Scratch;

static int head_width(const PackedAttention *layer) {
    return ceil_div(layer->head_dim, 2 * LANES) * 2 * LANES;
}

int64_t packed_scratch_bytes(const PackedAttention *layer) {
    int64_t width = head_width(layer);
    return 4 * (KEY_TILE * (2 * width + 3) + MAX_QUERIES * (width / 2 + width + 3));
}

static Scratch divide(const PackedAttention *layer, char *memory) {
    Scratch s = {head_width(layer), (float *)memory};
    s.keys = (uint32_t *)s.rows + KEY_TILE * s.width;
    s.values = s.keys + KEY_TILE * s.width / 2;
    s.queries = (Floats *)(s.values + KEY_TILE * s.width / 2);
    s.totals = s.queries + MAX_QUERIES / LANES * s.width / 2;
    s.running = (Running *)(s.totals + MAX_QUERIES / LANES * s.width);
    s.key_steps = (float *)(s.running + MAX_QUERIES / LANES);
    s.value_logs = s.key_steps + KEY_TILE;
    s.value_inverses = s.value_logs + KEY_TILE;
    return s;
}

INLINE void transpose(Floats x[LANES]) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2)
        UNROLL for (int i = 0; i < LANES; i++) {
            if (i & distance) continue;
            Ints is_high = (lane_ids() & distance) != 0;
            Floats low = x[i], high = x[i + distance];
            x[i] = choose(is_high, swap_lanes(high, distance), low);
            x[i + distance] = choose(is_high, high, swap_lanes(low, distance));
        }
}

// Each word holds the nearest integers to that lane of both.
INLINE Floats pair_up(Floats low, Floats high) {
    return (Floats)(((Words)(low + ROUNDER) & 0xffff) | (Words)(high + ROUNDER) << 16);
}

// Applies the norm and the rotation to a copy of one head.
static void turn_head(const PackedAttention *layer, const Norm *norm, const float *from,
                      int position, float *x) {
    int size = layer->head_dim, pairs = layer->num_rotary_pairs;
    if (norm) normalize(norm, from, x, size);
    else for (int at = 0; at < size; at += LANES) store(x + at, load(from + at));
    int64_t angles = (int64_t)position * pairs;
    if (pairs) rotate(pairs, layer->cos + angles, layer->sin + angles, x);
}

// Rounds `count` queries or keys to `words`, and zeros up to a whole vector of them. Both sides
// pair the same dimensions: those a vector apart, but neighbours in a last part that is not full.
static void encode_heads(const PackedAttention *layer, const Norm *norm, const float *from,
                         int64_t stride, int position, int count, const Scratch *s, float *steps) {
    int size = layer->head_dim, width = s->width, all = ceil_div(count, LANES) * LANES;
    int whole = size - size % (2 * LANES);
    if (norm || layer->num_rotary_pairs) {
        for (int row = 0; row < count; row++)
            turn_head(layer, norm, from + row * stride, position + row, s->rows + row * width);
        from = s->rows, stride = width;
    }
    for (int first = 0; first < all; first += LANES) {
        int num_rows = MIN(LANES, count - first);
        _Alignas(64) float squares[LANES] = {0}, inverses[LANES];
        for (int row = 0; row < num_rows; row++) {
            Floats sum = {0};
            for (int at = 0; at < size; at += LANES) {
                Floats x = load_within(from + (first + row) * stride, at, size, 0);
                sum = mul_add(x, x, sum);
            }
            squares[row] = sum_lanes(sum)[0];
        }
        Floats step = square_root(load(squares) + 1e-30f) / HEAD_LENGTH;
        store(steps + first, step);
        store(inverses, 1 / step);
        uint32_t *words = s->keys + first * width / 2;
        for (int row = 0; row < num_rows; row++, words += width / 2) {
            const float *x = from + (first + row) * stride;
            for (int at = 0; at < whole; at += 2 * LANES)
                store(words + at / 2,
                      pair_up(load(x + at) * inverses[row], load(x + at + LANES) * inverses[row]));
            for (int at = whole; at < size; at += LANES) {
                Words near = (Words)(load_within(x, at, size, 0) * inverses[row] + ROUNDER);
                Halves halves = __builtin_convertvector(near, Halves);
                memcpy(words + at / 2, &halves, sizeof halves);
            }
        }
        memset(words, 0, (LANES - num_rows) * width * 2);
    }
}

// A value is its integers times 2^log / MAX_VALUE. The log joins its key's score, so that a key
// with a high weight and a small value, as an attention sink has, costs the others no precision.
static void encode_values(int size, const float *from, int64_t stride, int count,
                          const Scratch *s) {
    for (int first = 0; first < count; first += LANES) {
        int num_rows = MIN(LANES, count - first);
        _Alignas(64) float peaks[LANES] = {0};
        for (int row = 0; row < num_rows; row++) {
            const float *x = from + (first + row) * stride;
            Floats peak = {0};
            for (int at = 0; at < size; at += LANES)
                peak = larger(peak, magnitude(load_within(x, at, size, 0)));
            peaks[row] = max_lanes(peak)[0];
        }
        // Read as an integer, a float is at most 0.0861 below its logarithm.
        Ints bits = (Ints)larger(load(peaks), splat(1e-15f));
        Floats logs = __builtin_convertvector(bits, Floats) * 0x1p-23f - (127 - 0.087f);
        store(s->value_logs + first, logs);
        store(s->value_inverses + first, power_of_two(-logs));
    }
    for (int key = 0; key < count; key += 2) {
        // The partner of an odd last key is itself, with a weight of zero.
        int next = MIN(key + 1, count - 1);
        float low = s->value_inverses[key] * MAX_VALUE, high = s->value_inverses[next] * MAX_VALUE;
        const float *x = from + key * stride, *y = from + next * stride;
        uint32_t *words = s->values + key / 2 * s->width;
        for (int at = 0; at < size; at += LANES)
            store(words + at, pair_up(load(x + at) * low, load(y + at) * high));
    }
}

// sums[i][g] is the sum over k of vectors[g * apart + k] times words[i * across + k * along].
INLINE void multiply(int group, const Floats *vectors, int apart, const uint32_t *words, int across,
                     int along, int depth, Words sums[SPAN][GROUP]) {
    UNROLL for (int i = 0; i < SPAN; i++) UNROLL for (int g = 0; g < group; g++)
        sums[i][g] = splat_word(0);
    for (int k = 0; k < depth; k++, words += along) UNROLL for (int i = 0; i < SPAN; i++) {
        Words word = splat_word(words[i * across]);
        UNROLL for (int g = 0; g < group; g++)
            sums[i][g] = dot_int16(sums[i][g], (Words)vectors[g * apart + k], word);
    }
}

// Adds `count` keys to `group` vectors of queries, whose first lies `lead` after the first key.
INLINE void attend_group(int group, const PackedAttention *layer, const Scratch *s, int vector,
                         int lead, int count, const float *bias) {
    const int size = layer->head_dim, width = s->width, even = count + count % 2;
    Running *running = s->running + vector;
    Floats scores[GROUP][KEY_TILE], peaks[GROUP], kept[GROUP], added[GROUP];
    Words sums[SPAN][GROUP];
    for (int first = 0; first < count; first += SPAN) {
        multiply(group, s->queries + vector * width / 2, width / 2, s->keys + first * width / 2,
                 width / 2, 1, ceil_div(size, 2), sums);
        UNROLL for (int i = 0; i < SPAN; i++) UNROLL for (int g = 0; g < group; g++) {
            Floats score = __builtin_convertvector((Ints)sums[i][g], Floats) * running[g].step;
            scores[g][first + i] =
                mul_add(score, splat(s->key_steps[first + i]), splat(s->value_logs[first + i]));
        }
    }
    for (int key = 0; bias && key < count; key++) UNROLL for (int g = 0; g < group; g++) {
        Floats term = load(bias + lead + g * LANES - key);
        scores[g][key] = mul_add(term, splat(LOG2_E), scores[g][key]);
    }
    bool hides = lead + group * LANES - 1 > layer->before || count - 1 - lead > layer->after;
    for (int key = 0; hides && key < count; key++) UNROLL for (int g = 0; g < group; g++) {
        Ints distance = lane_ids() + (lead + g * LANES - key);
        Ints is_seen = (distance <= layer->before) & (distance >= -layer->after);
        scores[g][key] = choose(is_seen, scores[g][key], splat(-INFINITY));
    }
    UNROLL for (int g = 0; g < group; g++) {
        peaks[g] = splat(NO_SCORE);
        if (count < even) scores[g][count] = splat(-INFINITY);
    }
    for (int key = 0; key < even; key += 2) UNROLL for (int g = 0; g < group; g++)
        peaks[g] = larger(peaks[g], larger(scores[g][key], scores[g][key + 1]));

    // Weights are relative to the tile's own peak, so that they fill their integers.
    Floats masses[GROUP] = {0};
    UNROLL for (int g = 0; g < group; g++) peaks[g] -= LOG2_MAX_WEIGHT;
    for (int key = 0; key < even; key += 2) UNROLL for (int g = 0; g < group; g++) {
        Floats low = power_of_two(scores[g][key] - peaks[g]);
        Floats high = power_of_two(scores[g][key + 1] - peaks[g]);
        masses[g] = mul_add(low, splat(s->value_inverses[key]), masses[g]);
        masses[g] = mul_add(high, splat(s->value_inverses[key + 1]), masses[g]);
        scores[g][key / 2] = pair_up(low, high);
    }
    UNROLL for (int g = 0; g < group; g++) {
        Floats peak = larger(running[g].peak, peaks[g]);
        kept[g] = power_of_two(running[g].peak - peak), added[g] = power_of_two(peaks[g] - peak);
        running[g].mass = mul_add(running[g].mass, kept[g], masses[g] * added[g]);
        running[g].peak = peak;
    }
    for (int first = 0; first < size; first += SPAN) {
        multiply(group, scores[0], KEY_TILE, s->values + first, 1, width, even / 2, sums);
        UNROLL for (int i = 0; i < SPAN; i++) UNROLL for (int g = 0; g < group; g++) {
            Floats *total = s->totals + (vector + g) * width + first + i;
            Floats fresh = __builtin_convertvector((Ints)sums[i][g], Floats) * added[g];
            *total = mul_add(*total, kept[g], fresh);
        }
    }
}

static void start_queries(const PackedAttention *layer, const float *from, int64_t stride,
                          const Piece *piece, const Scratch *s) {
    for (int first = piece->first, vector = 0; first < piece->end; first += LANES, vector++) {
        encode_heads(layer, layer->query_norm, from + first * stride, stride, first,
                     MIN(LANES, piece->end - first), s, s->key_steps);
        Floats step = load(s->key_steps) * (layer->scale * LOG2_E);
        s->running[vector] = (Running){step, splat(NO_SCORE)};
        for (int at = 0; at < s->width / 2; at += LANES) {
            Floats x[LANES];
            UNROLL for (int i = 0; i < LANES; i++) x[i] = load(s->keys + i * s->width / 2 + at);
            transpose(x);
            Floats *words = s->queries + vector * s->width / 2 + at;
            UNROLL for (int i = 0; i < LANES; i++) words[i] = x[i];
        }
        memset(s->totals + vector * s->width, 0, s->width * sizeof(Floats));
    }
}

static void finish_queries(int size, float *to, int64_t stride, int count, const Scratch *s) {
    for (int vector = 0; vector * LANES < count; vector++, to += LANES * stride) {
        Floats factor = 1 / (s->running[vector].mass * MAX_VALUE);
        int num_rows = count - vector * LANES;
        for (int at = 0; at < size; at += LANES) {
            Floats x[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                x[i] = s->totals[vector * s->width + at + i] * factor;
            transpose(x);
            if (at + LANES <= size) {
                UNROLL for (int i = 0; i < LANES; i++)
                    if (i < num_rows) store(to + i * stride + at, x[i]);
                continue;
            }
            // What follows is another head's, which another thread may have written.
            UNROLL for (int i = 0; i < LANES; i++) {
                Floats last = x[i];
                if (i < num_rows) memcpy(to + i * stride + at, &last, (size - at) * sizeof *to);
            }
        }
    }
}

static void attend_piece(const void *all, int task, int thread) {
    const Work *work = all;
    const Op *op = work->call->op;
    const PackedAttention *layer = op->layer;
    const Piece *piece = work->pieces + task / layer->num_heads;
    const Scratch s = divide(layer, work->call->runtime->scratch[thread]);
    const int head = task % layer->num_heads, size = layer->head_dim;
    const int kv_head = head / (layer->num_heads / layer->num_kv_heads);
    const int64_t stride = op->in.stride;
    const float *rows = row_of(op->in, piece->first_row);
    const float *keys = rows + (layer->num_heads + kv_head) * size;
    const float *values = keys + layer->num_kv_heads * size;
    const float *bias = layer->distance_bias;
    if (bias) bias += head * (2 * layer->max_distance + 1) + layer->max_distance;

    start_queries(layer, rows + head * size, stride, piece, &s);
    int end = MIN(piece->length, piece->end + layer->after);
    int start = MAX(0, piece->first - layer->before) / KEY_TILE * KEY_TILE;
    for (int tile = start; tile < end; tile += KEY_TILE) {
        int count = MIN(KEY_TILE, end - tile);
        encode_heads(layer, layer->key_norm, keys + tile * stride, stride, tile, count, &s,
                     s.key_steps);
        encode_values(size, values + tile * stride, stride, count, &s);
        // Only the vectors of queries that see some of these keys.
        int first = MAX(0, tile - layer->after - piece->first) / LANES;
        int last = ceil_div(MIN(piece->end, tile + count + layer->before) - piece->first, LANES);
        int num_groups = ceil_div(last - first, GROUP);
        // Each group prefetches its share of the next tile.
        int ahead = tile + count, num_ahead = MIN(KEY_TILE, end - ahead);
        for (int nth = 0; nth < num_groups; nth++) {
            for (; ahead < tile + count + share_start(num_ahead, nth + 1, num_groups); ahead++) {
                prefetch_span(keys + ahead * stride, size * sizeof *keys);
                prefetch_span(values + ahead * stride, size * sizeof *values);
            }
            int vector = first + share_start(last - first, nth, num_groups);
            int group = first + share_start(last - first, nth + 1, num_groups) - vector;
            int lead = piece->first + vector * LANES - tile;
            if (group == GROUP) attend_group(GROUP, layer, &s, vector, lead, count, bias);
            else if (group == 1) attend_group(1, layer, &s, vector, lead, count, bias);
            else attend_group(GROUP - 1, layer, &s, vector, lead, count, bias);
        }
    }
    float *to = row_of(op->out, piece->first_row + piece->first) + head * size;
    finish_queries(size, to, op->out.stride, piece->end - piece->first, &s);
}

void attend_packed(const Call *call, int first_row) {
    const int32_t *starts = call->step->row_starts;
    int sequence = owner_of(starts, call->step->num_sequences, first_row), count = 0;
    int num_heads = ((const PackedAttention *)call->op->layer)->num_heads;
    int share = ceil_div(call->num_rows, ceil_div(6 * call->runtime->num_threads, num_heads));
    int most = MIN(MAX(ceil_div(share, LANES) * LANES, MIN_QUERIES), MAX_QUERIES);
    Piece pieces[call->num_rows];
    for (int row = first_row, end_row = row + call->num_rows; row < end_row; count++) {
        if (row == starts[sequence + 1]) sequence++;
        int start = starts[sequence], stop = starts[sequence + 1];
        int end = MIN(MIN(stop, end_row), row + most);
        pieces[count] = (Piece){start, stop - start, row - start, end - start};
        row = end;
    }
    pool_run(call->runtime->pool, attend_piece, &(Work){call, pieces}, count * num_heads);
}
