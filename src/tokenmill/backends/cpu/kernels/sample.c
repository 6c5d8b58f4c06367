// Logits to tokens, as sampler.py defines it, in a few passes over the vocabulary and no sort.
#include <float.h>

#include "runtime.h"

// The best token's weight. Weights are integers so that their sums are exact.
#define UNITS 0x1p40f
// Each lane's best score in this many tokens is noted, to bound the k-th best score from below.
#define GROUP_WIDTH (32 * LANES)

typedef struct {
    int32_t id;
    // The bits of the gap to the best score, which rise as the token gets worse.
    uint32_t rank;
    uint64_t weight;
} Candidate;

typedef struct {
    int size, num_peaks;
    float *scores, *peaks;
    int32_t *counts;
    Candidate *candidates;
    float best;
} Vocab;

static int num_peaks(int size) { return ceil_div(size, GROUP_WIDTH) * LANES; }

int64_t sample_scratch_bytes(int size) {
    int64_t token_bytes = sizeof(float) + sizeof(int32_t) + sizeof(Candidate);
    return padded(size) * token_bytes + num_peaks(size) * sizeof(float);
}

static uint32_t rank_of(float score, float best) {
    float gap = fabsf(best - score);
    uint32_t rank;
    memcpy(&rank, &gap, sizeof rank);
    return rank;
}

// Notes the best score and the peaks. True if every score is finite.
static bool survey(Vocab *vocab) {
    const float *scores = vocab->scores;
    int size = vocab->size;
    Floats best = splat(-INFINITY);
    Ints largest_exponent = {0};
    for (int start = 0; start < size; start += GROUP_WIDTH) {
        Floats peak = splat(-INFINITY);
        for (int at = start; at < MIN(start + GROUP_WIDTH, size); at += LANES) {
            Floats x = load_within(scores, at, size, -FLT_MAX);
            // Only an exponent of all ones carries into the sign bit.
            largest_exponent |= (Ints)((Words)magnitude(x) + 0x00800000);
            peak = larger(load_within(scores, at, size, -INFINITY), peak);
        }
        store(vocab->peaks + start / GROUP_WIDTH * LANES, peak);
        best = larger(peak, best);
    }
    vocab->best = max_lanes(best)[0];
    for (int lane = 0; lane < LANES; lane++)
        if (largest_exponent[lane] < 0) return false;
    return true;
}

// The least rank whose candidates, with all better ones, reach `wanted`: a byte at a time.
static uint32_t rank_reaching(const Candidate *candidates, int count, uint64_t wanted,
                              bool by_weight) {
    uint64_t found = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint64_t by_digit[256] = {0};
        for (int i = 0; i < count; i++)
            if ((uint64_t)candidates[i].rank >> (shift + 8) == found)
                by_digit[candidates[i].rank >> shift & 255] += by_weight ? candidates[i].weight : 1;
        int digit = 0;
        for (; digit < 255 && by_digit[digit] < wanted; digit++) wanted -= by_digit[digit];
        found = found << 8 | digit;
    }
    return (uint32_t)found;
}

static int keep_up_to(Candidate *candidates, int count, uint32_t rank) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        candidates[kept] = candidates[i];
        kept += candidates[i].rank <= rank;
    }
    return kept;
}

// A gap to the best score that at least `k` tokens are within.
static float gap_holding(const Vocab *vocab, int k) {
    if (k > vocab->num_peaks) return INFINITY;
    for (int i = 0; i < vocab->num_peaks; i++)
        vocab->candidates[i].rank = rank_of(vocab->peaks[i], vocab->best);
    uint32_t rank = rank_reaching(vocab->candidates, vocab->num_peaks, k, false);
    float gap;
    memcpy(&gap, &rank, sizeof gap);
    return gap;
}

// Lists, by id, the tokens within `max_gap` that weigh `min_weight`. Sums all weights into `total`.
static int collect(const Vocab *vocab, float sharpness, float max_gap, float min_weight,
                   double *total) {
    const float *scores = vocab->scores;
    int count = 0, size = vocab->size;
    float best = vocab->best;
    *total = 0;
    for (int start = 0; start < size; start += GROUP_WIDTH) {
        Floats sum = {0};
        for (int at = start; at < MIN(start + GROUP_WIDTH, size); at += LANES) {
            Floats gaps = best - load_within(scores, at, size, -INFINITY);
            Floats weights = power_of_two(gaps * -sharpness);
            sum += weights;
            unsigned lanes = lanes_at_least(splat(max_gap), gaps);
            for (lanes &= lanes_at_least(weights, splat(min_weight)); lanes; lanes &= lanes - 1) {
                int lane = __builtin_ctz(lanes), id = at + lane;
                if (id >= size) break;
                int64_t weight = (int64_t)(weights[lane] * UNITS);
                vocab->candidates[count++] = (Candidate){id, rank_of(scores[id], best), weight};
            }
        }
        *total += sum_lanes(sum)[0];
    }
    return count;
}

static uint64_t weight_of(const Candidate *candidates, int count) {
    uint64_t total = 0;
    for (int i = 0; i < count; i++) total += candidates[i].weight;
    return total;
}

static int sample_randomly(const Vocab *vocab, const SamplingMetadata *meta) {
    Candidate *candidates = vocab->candidates;
    float sharpness = MIN(MAX(LOG2_E / meta->temperature, 1e-30), 1e38);
    double total;
    int count;
    if (meta->top_k) {
        count = collect(vocab, sharpness, gap_holding(vocab, meta->top_k), 1 / UNITS, &total);
        count = keep_up_to(candidates, count, rank_reaching(candidates, count, meta->top_k, false));
        total = weight_of(candidates, count);
    } else {
        // Tokens lighter than this cannot together outweigh what top_p cuts off.
        float negligible = MAX((1 - meta->top_p) / vocab->size, 1 / UNITS);
        count = collect(vocab, sharpness, INFINITY, MAX(negligible, (float)meta->min_p), &total);
        total *= UNITS;
    }
    if (meta->top_p < 1) {
        uint64_t wanted = MAX(ceil(total * meta->top_p), 1);
        count = keep_up_to(candidates, count, rank_reaching(candidates, count, wanted, true));
    }
    for (int i = 0; meta->min_p > 0 && i < count; i++)
        if (candidates[i].weight < meta->min_p * UNITS) candidates[i].weight = 0;

    uint64_t kept = weight_of(candidates, count);
    uint64_t point = MIN((uint64_t)(kept * meta->uniform), kept - 1);
    int chosen = 0;
    for (; point >= candidates[chosen].weight; chosen++) point -= candidates[chosen].weight;
    return candidates[chosen].id;
}

static int first_best(const Vocab *vocab) {
    int peak = 0;
    while (vocab->peaks[peak] != vocab->best) peak++;
    int id = peak / LANES * GROUP_WIDTH;
    while (vocab->scores[id] != vocab->best) id++;
    return id;
}

// Lists the best tokens, and returns the log of the sum that turns gaps into logprobs.
static float describe(const Vocab *vocab, int num_top, Result *result) {
    Candidate *candidates = vocab->candidates;
    double total;
    int count = collect(vocab, LOG2_E, num_top ? gap_holding(vocab, num_top) : -1, 0, &total);
    float log_total = (float)log(total);
    for (int place = 0; place < MIN(num_top, count); place++) {
        int best = 0;
        for (int i = 1; i < count; i++)
            if (candidates[i].rank < candidates[best].rank) best = i;
        candidates[best].rank = UINT32_MAX;
        result->top_ids[place] = candidates[best].id;
        result->top_logprobs[place] = vocab->scores[candidates[best].id] - vocab->best - log_total;
    }
    if (count < num_top) result->top_ids[count] = NO_TOKEN;
    return log_total;
}

static void add_bias(const Vocab *vocab, const SamplingMetadata *meta) {
    for (int i = 0; i < meta->num_biased; i++) {
        float bias;
        memcpy(&bias, meta->biased + meta->num_biased + i, sizeof bias);
        uint32_t id = meta->biased[i];
        if (id < (uint32_t)vocab->size) vocab->scores[id] += bias;
    }
}

// Touches only the tokens in the history: `counts` needs no clearing for the others.
static void penalize(const Vocab *vocab, const SamplingMetadata *meta) {
    const int32_t *history = meta->history;
    int32_t *counts = vocab->counts;
    uint32_t size = vocab->size;
    for (int i = 0; i < meta->num_history; i++)
        if ((uint32_t)history[i] < size) counts[history[i]] = 0;
    for (int i = meta->num_prompt; i < meta->num_history; i++)
        if ((uint32_t)history[i] < size) counts[history[i]]++;
    for (int i = 0; i < meta->num_history; i++) {
        int id = history[i];
        if ((uint32_t)id >= size || counts[id] < 0) continue;
        float score = vocab->scores[id];
        score = score > 0 ? score / meta->repetition_penalty : score * meta->repetition_penalty;
        if (counts[id]) score -= counts[id] * meta->frequency_penalty + meta->presence_penalty;
        vocab->scores[id] = fmaxf(fminf(score, FLT_MAX), -FLT_MAX);
        counts[id] = -1;
    }
}

static void restrict_to_allowed(const Vocab *vocab, const SamplingMetadata *meta) {
    for (int i = 0; i < meta->num_banned; i++)
        if ((uint32_t)meta->banned[i] < (uint32_t)vocab->size)
            vocab->scores[meta->banned[i]] = -INFINITY;
    Words lane_bits = splat_word(1) << (Words)lane_ids();
    for (int at = 0; meta->allowed && at < vocab->size; at += LANES) {
        uint32_t bits = at / 32 < meta->num_allowed_words ? meta->allowed[at / 32] >> at % 32 : 0;
        Floats scores = load(vocab->scores + at);
        store(vocab->scores + at, choose((lane_bits & bits) != 0, scores, splat(-INFINITY)));
    }
}

static void sample_row(const void *work, int row, int thread) {
    const Call *call = work;
    const SamplingMetadata *meta = &call->step->samples[row];
    Result *result = &call->step->results[row];
    float *logits = row_of(call->op->in, row), *copy = (float *)call->runtime->scratch[thread];
    Vocab vocab = {.size = call->op->in.width, .scores = logits};
    vocab.num_peaks = num_peaks(vocab.size);
    vocab.counts = (int32_t *)(copy + padded(vocab.size));
    vocab.candidates = (Candidate *)(vocab.counts + padded(vocab.size));
    vocab.peaks = (float *)(vocab.candidates + padded(vocab.size));

    result->id = NO_TOKEN;
    if (!survey(&vocab) || meta->forced >= vocab.size) return;
    float best_logit = vocab.best;
    float log_total = meta->num_top >= 0 ? describe(&vocab, meta->num_top, result) : 0;
    if (meta->num_biased || meta->num_history || meta->num_banned || meta->allowed) {
        if (meta->num_top >= 0) vocab.scores = memcpy(copy, logits, vocab.size * sizeof *copy);
        add_bias(&vocab, meta);
        penalize(&vocab, meta);
        restrict_to_allowed(&vocab, meta);
        survey(&vocab);
        if (!isfinite(vocab.best)) return;
    }
    if (meta->forced >= 0) result->id = meta->forced;
    else result->id = meta->temperature > 0 ? sample_randomly(&vocab, meta) : first_best(&vocab);
    result->logprob = logits[result->id] - best_logit - log_total;
}

void sample(const Call *call) { pool_run(call->runtime->pool, sample_row, call, call->num_rows); }
