// Normalizes and rotates a token's queries and keys, and writes its keys and values to the cache.
#include "cache.h"

#define FP16_MAX 65504.0f

typedef uint8_t CacheBytes __attribute__((vector_size(LANES)));

// Copies one head to `x`, with zeros up to the padded width.
static void take_head(const Attention *layer, const float *head, float *x) {
    for (int at = 0; at < padded(layer->head_dim); at += LANES)
        store(x + at, at < layer->head_dim ? load_within(head, at, layer->head_dim, 0) : splat(0));
}

typedef struct {
    const float *cos, *sin;
} Angles;

// With M-RoPE each pair has a position of its own, so the angles are gathered into `room`.
static Angles angles_of(const Attention *layer, const Step *step, int row, float *room) {
    int64_t pairs = layer->num_rotary_pairs;
    if (!pairs) return (Angles){0};
    if (!layer->rotary_axes || !step->rotary_positions) {
        int64_t at = step->positions[row] * pairs;
        return (Angles){layer->cos + at, layer->sin + at};
    }
    for (int pair = 0; pair < pairs; pair++) {
        int64_t at = step->rotary_positions[3 * row + layer->rotary_axes[pair]] * pairs + pair;
        room[pair] = layer->cos[at];
        room[pairs + pair] = layer->sin[at];
    }
    return (Angles){room, room + pairs};
}

void rotate(int pairs, const float *cos, const float *sin, float *x) {
    int at = 0;
    for (; at + LANES <= pairs; at += LANES) {
        Floats low = load(x + at), high = load(x + pairs + at);
        store(x + at, low * load(cos + at) - high * load(sin + at));
        store(x + pairs + at, high * load(cos + at) + low * load(sin + at));
    }
    for (; at < pairs; at++) {
        float low = x[at], high = x[pairs + at];
        x[at] = low * cos[at] - high * sin[at];
        x[pairs + at] = high * cos[at] + low * sin[at];
    }
}

// A Walsh-Hadamard transform of each block. Done to keys and queries it only scales their scores,
// by the block's width, and it spreads out the few huge dimensions that would use up int8's range.
static int mix_width(const Attention *layer) { return layer->key_width & -layer->key_width; }

static void mix(const Attention *layer, float *x) {
    for (int at = 0; at < layer->key_width; at += LANES) {
        Floats v = load(x + at);
        UNROLL for (int distance = 1; distance < LANES; distance *= 2)
            v = choose((lane_ids() & distance) != 0, -v, v) + swap_lanes(v, distance);
        store(x + at, v);
    }
    for (int distance = LANES; distance < mix_width(layer); distance *= 2)
        for (int at = 0; at < layer->key_width; at += LANES) {
            if (at & distance) continue;
            Floats a = load(x + at), b = load(x + at + distance);
            store(x + at, a + b);
            store(x + at + distance, a - b);
        }
}

static void take_rotated(const Attention *layer, const Norm *norm, const float *head, Angles angles,
                         float *x) {
    take_head(layer, head, x);
    if (norm) normalize(norm, x, x, layer->head_dim);
    rotate(layer->num_rotary_pairs, angles.cos, angles.sin, x);
    if (layer->cache_type == CACHE_INT8) mix(layer, x);
}

// In place. Gives the scale, which is NaN for a head that is not finite.
static float narrow_int8(float *x, int width) {
    Floats peak = splat(1e-30f), zeros = {0};
    for (int at = 0; at < width; at += LANES) {
        peak = larger(peak, magnitude(load(x + at)));
        zeros += load(x + at) * 0;
    }
    float scale = max_lanes(peak)[0] / 127 + sum_lanes(zeros)[0];
    for (int at = 0; at < width; at += LANES) {
        Words rounded = (Words)mul_add(load(x + at), splat(1 / scale), splat(ROUNDER));
        Halves halves = __builtin_convertvector(rounded, Halves);
        CacheBytes bytes = __builtin_convertvector(halves, CacheBytes);
        memcpy((char *)x + at, &bytes, sizeof bytes);
    }
    return scale;
}

// In place, to the cache's numbers. Gives their scale.
static float narrow(const Attention *layer, float *x) {
    int width = padded(layer->head_dim), type = layer->cache_type;
    if (type == CACHE_INT8) return narrow_int8(x, width);
    for (int at = 0; type == CACHE_BF16 && at < width; at += 2 * LANES)
        store(x + at / 2, narrow_bf16(load(x + at), load(x + at + LANES)));
    for (int at = 0; is_fp16(type) && at < width; at += LANES) {
        Floats within = smaller(splat(FP16_MAX), larger(splat(-FP16_MAX), load(x + at)));
        Halves halves = narrow_fp16(within);
        memcpy(x + at / 2, &halves, sizeof halves);
    }
    return 1;
}

INLINE void write_key(int bytes, int num_units, const char *key, int slot, char *keys) {
    for (int unit = 0; unit < num_units; unit++)
        memcpy(keys + (unit * PAGE_SIZE + slot) * bytes, key + unit * bytes, bytes);
}

static void write_value(const Attention *layer, const char *value, int slot, bool is_last,
                        char *values) {
    int type = layer->cache_type, width = layer->value_width, bytes = width * unit_bytes(type);
    if (type != CACHE_BF16) memcpy(values + slot * bytes, value, bytes);
#if HAS_BF16
    // Two slots share each word. The last token clears its partner, whose leftovers may be NaN.
    __mmask32 halves = slot % 2 ? 0xaaaaaaaa : is_last ? 0xffffffff : 0x55555555;
    for (int at = 0; type == CACHE_BF16 && at < width; at += LANES) {
        __m256i numbers = _mm256_loadu_si256((const void *)(value + 2 * at));
        Words words = (Words)_mm512_cvtepu16_epi32(numbers);
        char *to = values + (slot / 2 * width + at) * 4;
        _mm512_mask_storeu_epi16(to, halves, (__m512i)(words << (slot % 2 * 16)));
    }
#endif
}

static int page_of(const Attention *layer, const Step *step, int sequence, int row) {
    return pages_of(layer, step, sequence)[step->positions[row] / PAGE_SIZE];
}

static void write_keys_and_values(const Call *call, int row, Angles angles, char *scratch) {
    const Attention *layer = call->op->layer;
    const Step *step = call->step;
    int sequence = owner_of(step->row_starts, step->num_sequences, row);
    int slot = step->positions[row] % PAGE_SIZE, size = layer->head_dim, type = layer->cache_type;
    int page = page_of(layer, step, sequence, row);
    bool is_last = row + 1 == step->row_starts[sequence + 1];

    // A key is spread over all lines of its page, and stores alone would miss them one by one.
    if (row + 1 < call->num_rows && (is_last || slot + 1 == PAGE_SIZE)) {
        int next_page = page_of(layer, step, sequence + is_last, row + 1);
        for (int head = 0; head < layer->num_kv_heads; head++)
            prefetch_span(keys_of(layer, next_page, head), keys_bytes(layer));
    }

    const float *keys = row_of(call->op->in, row) + layer->num_heads * size;
    const float *values = keys + layer->num_kv_heads * size;
    float *x = (float *)scratch;

    if (type == CACHE_LATENT) {
        float *latent = x + size - layer->value_dim;
        take_rotated(layer, NULL, keys, angles, x);
        normalize(layer->value_norm, latent, latent, layer->value_dim);
        narrow(layer, x);
        memcpy(keys_of(layer, page, 0) + slot * 2 * layer->key_width, x, 2 * layer->key_width);
        return;
    }
    for (int head = 0; head < layer->num_kv_heads; head++) {
        char *cached = keys_of(layer, page, head);
        take_rotated(layer, layer->key_norm, keys + head * size, angles, x);
        float key_scale = narrow(layer, x);
        if (type == CACHE_BF16) write_key(4, layer->key_width / 2, scratch, slot, cached);
        else if (type == CACHE_FP16) write_key(2, layer->key_width, scratch, slot, cached);
        else write_key(1, layer->key_width, scratch, slot, cached);

        take_head(layer, values + head * size, x);
        if (layer->value_norm) normalize(layer->value_norm, x, x, size);
        float value_scale = narrow(layer, x);
        write_value(layer, scratch, slot, is_last, cached + keys_bytes(layer));

        if (type != CACHE_INT8) continue;
        ((float *)(cached + key_scales_at(layer)))[slot] = key_scale / mix_width(layer);
        ((float *)(cached + value_scales_at(layer)))[slot] = value_scale;
    }
}

void cache_row(const Call *call, int row, char *scratch) {
    const Attention *layer = call->op->layer;
    int size = layer->head_dim;
    float *x = (float *)scratch;
    Angles angles = angles_of(layer, call->step, row, x + padded(size));
    if (!layer->shares_cache) write_keys_and_values(call, row, angles, scratch);

    const float *queries = row_of(call->op->in, row);
    for (int head = 0; head < layer->num_heads; head++) {
        take_rotated(layer, layer->query_norm, queries + head * size, angles, x);
        for (int at = 0; layer->query_scales && at < layer->key_width; at += LANES)
            store(x + at, load(x + at) * layer->query_scales[call->step->positions[row]]);
        if (layer->cache_type == CACHE_BF16) narrow(layer, x);
        memcpy(query_of(call->op->out, layer, row, head), x, query_bytes(layer));
    }
}
