// Normalizes and rotates a token's queries and keys, and writes its keys and values to the cache.
#include "cache.h"

#define FP16_MAX 65504.0f

// Copies one head to `x`, with zeros up to the padded width.
static void take_head(const Attention *layer, const float *head, float *x) {
    for (int at = 0; at < padded(layer->head_dim); at += LANES)
        store(x + at, at < layer->head_dim ? load_within(head, at, layer->head_dim, 0) : splat(0));
}

static void rotate(const Attention *layer, int position, float *x) {
    int pairs = layer->num_rotary_pairs, at = 0;
    const float *cos = layer->cos + (int64_t)position * pairs;
    const float *sin = layer->sin + (int64_t)position * pairs;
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

static void take_rotated(const Attention *layer, const Norm *norm, const float *head, int position,
                         float *x) {
    take_head(layer, head, x);
    if (norm) normalize(norm, x, x, layer->head_dim);
    if (layer->num_rotary_pairs) rotate(layer, position, x);
}

// In place, to the cache's 16-bit numbers.
static void narrow(const Attention *layer, float *x) {
    int width = padded(layer->head_dim);
    for (int at = 0; layer->is_bf16 && at < width; at += 2 * LANES)
        store(x + at / 2, narrow_bf16(load(x + at), load(x + at + LANES)));
    for (int at = 0; !layer->is_bf16 && at < width; at += LANES) {
        Floats within = smaller(splat(FP16_MAX), larger(splat(-FP16_MAX), load(x + at)));
        Halves halves = narrow_fp16(within);
        memcpy(x + at / 2, &halves, sizeof halves);
    }
}

INLINE void write_key(int bytes, int num_units, const char *key, int slot, char *keys) {
    for (int unit = 0; unit < num_units; unit++)
        memcpy(keys + (unit * PAGE_SIZE + slot) * bytes, key + unit * bytes, bytes);
}

static void write_value(const Attention *layer, const char *value, int slot, bool is_last,
                        char *values) {
    int width = layer->value_width;
    if (!layer->is_bf16) memcpy(values + slot * width * 2, value, width * 2);
#if HAS_BF16
    // Two slots share each word. The last token clears its partner, whose leftovers may be NaN.
    __mmask32 halves = slot % 2 ? 0xaaaaaaaa : is_last ? 0xffffffff : 0x55555555;
    for (int at = 0; layer->is_bf16 && at < width; at += LANES) {
        __m256i numbers = _mm256_loadu_si256((const void *)(value + 2 * at));
        Words words = (Words)_mm512_cvtepu16_epi32(numbers);
        char *to = values + (slot / 2 * width + at) * 4;
        _mm512_mask_storeu_epi16(to, halves, (__m512i)(words << (slot % 2 * 16)));
    }
#endif
}

static int page_of(const Step *step, int sequence, int row) {
    const int32_t *pages = step->page_table + (int64_t)sequence * step->table_width;
    return pages[step->positions[row] / PAGE_SIZE];
}

void cache_row(const Call *call, int row, char *scratch) {
    const Attention *layer = call->op->layer;
    const Step *step = call->step;
    int sequence = owner_of(step->row_starts, step->num_sequences, row);
    int position = step->positions[row], slot = position % PAGE_SIZE, size = layer->head_dim;
    int page = page_of(step, sequence, row);
    bool is_last = row + 1 == step->row_starts[sequence + 1];

    // A key is spread over all lines of its page, and stores alone would miss them one by one.
    if (row + 1 < call->num_rows && (is_last || slot + 1 == PAGE_SIZE)) {
        int next_page = page_of(step, sequence + is_last, row + 1);
        for (int head = 0; head < layer->num_kv_heads; head++)
            prefetch_span(keys_of(layer, next_page, head), keys_bytes(layer));
    }

    const float *queries = row_of(call->op->in, row), *keys = queries + layer->num_heads * size;
    const float *values = keys + layer->num_kv_heads * size;
    float *x = (float *)scratch;

    for (int head = 0; head < layer->num_kv_heads; head++) {
        char *cached = keys_of(layer, page, head);
        take_rotated(layer, layer->key_norm, keys + head * size, position, x);
        narrow(layer, x);
        if (layer->is_bf16) write_key(4, layer->key_width / 2, scratch, slot, cached);
        else write_key(2, layer->key_width, scratch, slot, cached);

        take_head(layer, values + head * size, x);
        narrow(layer, x);
        write_value(layer, scratch, slot, is_last, cached + keys_bytes(layer));
    }
    for (int head = 0; head < layer->num_heads; head++) {
        take_rotated(layer, layer->query_norm, queries + head * size, position, x);
        if (layer->is_bf16) narrow(layer, x);
        memcpy(query_of(call->op->out, layer, row, head), x, query_bytes(layer));
    }
}
