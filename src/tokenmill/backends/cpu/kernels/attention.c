// Divides a step's attention into jobs, and merges each query's tiles of keys.
#include "attention.h"
#include "matrix.h"

// A job is up to this many queries of one sequence that share a KV head.
#define JOB_QUERIES ((WIDENS_KEYS ? 16 : 8) * QUERY_TILE)
#define MIN_WIDENED_QUERIES (5 * QUERY_TILE)
// A widened tile has to stay in the L2 cache.
#define MAX_WIDENED_BYTES (256 << 10)
// With fewer jobs than this for each thread, every tile of keys is a task of its own.
#define FEW_JOBS 4

typedef struct {
    const Attention *layer;
    Call call;
    int group, job_queries, num_jobs;
    // For each sequence, its first block of queries. A block has one job for each KV head.
    int32_t *first_blocks;
    // When jobs are split: tasks for each, and the most queries in any.
    int num_tiles, max_queries;
} Plan;

// Query i of a sequence is head i % group of its token i / group.
typedef struct {
    int head, first_row, first_query, num_queries;
    int first_position, first_page, last_page, first_tile, end_tile;
    const int32_t *pages;
} Job;

// Walks a job's queries without dividing.
typedef struct {
    int token, member;
} Cursor;

static Cursor first_of(const Plan *plan, const Job *job) {
    return (Cursor){job->first_query / plan->group, job->first_query % plan->group};
}

static void advance(const Plan *plan, Cursor *cursor) {
    if (++cursor->member == plan->group) *cursor = (Cursor){cursor->token + 1, 0};
}

static int first_key(const Attention *layer, int position) {
    return layer->window ? MAX(0, position + 1 - layer->window) : layer->skips_first && position;
}

static int last_key(const Plan *plan, int row) {
    const Step *step = plan->call.step;
    bool is_bidirectional = plan->layer->is_bidirectional && step->last_visible;
    return (is_bidirectional ? step->last_visible : step->positions)[row];
}

static Job find_job(const Plan *plan, int index) {
    const Step *step = plan->call.step;
    int block = index / plan->layer->num_kv_heads;
    int sequence = owner_of(plan->first_blocks, step->num_sequences, block);
    Job job = {.head = index % plan->layer->num_kv_heads, .first_row = step->row_starts[sequence]};
    int all_queries = (step->row_starts[sequence + 1] - job.first_row) * plan->group;
    job.first_query = (block - plan->first_blocks[sequence]) * plan->job_queries;
    job.num_queries = MIN(plan->job_queries, all_queries - job.first_query);
    job.first_position = step->positions[job.first_row];
    int last_row = job.first_row + (job.first_query + job.num_queries - 1) / plan->group;
    int earliest = job.first_position + job.first_query / plan->group;
    job.first_page = first_key(plan->layer, earliest) / PAGE_SIZE;
    job.last_page = last_key(plan, last_row) / PAGE_SIZE;
    job.first_tile = job.first_page / TILE_PAGES;
    job.end_tile = job.last_page / TILE_PAGES + 1;
    job.pages = pages_of(plan->layer, step, sequence);
    return job;
}

static void find_keys(const Plan *plan, const Job *job, int tile, KeyTile *keys) {
    for (int page = 0; page < TILE_PAGES; page++) {
        int index = MIN(MAX(tile * TILE_PAGES + page, job->first_page), job->last_page);
        keys->pages[page] = keys_of(plan->layer, job->pages[index], job->head);
    }
    keys->is_widened = false;
    keys->first_page = MAX(job->first_page - tile * TILE_PAGES, 0);
    keys->end_page = MIN(job->last_page + 1 - tile * TILE_PAGES, TILE_PAGES);
}

// The tile that this thread will most likely work on next.
static void find_next_keys(const Plan *plan, const Job *job, int index, int tile, KeyTile *keys) {
    if (tile + 1 < job->end_tile) {
        find_keys(plan, job, tile + 1, keys);
        return;
    }
    Job next = find_job(plan, MIN(index + 1, plan->num_jobs - 1));
    find_keys(plan, &next, next.first_tile, keys);
}

static int64_t results_bytes(const Attention *layer) {
    return JOB_QUERIES * 2 * partial_floats(layer) * sizeof(float);
}

// 0 if the layer's tiles are never widened.
static int64_t widened_bytes(const Attention *layer) {
    int64_t bytes = TILE_PAGES * 2 * layer->head_bytes;
    return WIDENS_KEYS && layer->cache_type == CACHE_FP16 && bytes <= MAX_WIDENED_BYTES ? bytes : 0;
}

static void attend_job_tile(const Plan *plan, const Job *job, int index, int tile, int thread,
                            float *partials) {
    const Attention *layer = plan->layer;
    Rows in = plan->call.op->in;
    char *scratch = plan->call.runtime->scratch[thread];
    KeyTile keys, next;
    find_keys(plan, job, tile, &keys);
    find_next_keys(plan, job, index, tile, &next);
    Cursor cursor = first_of(plan, job);
    for (int base = 0; base < job->num_queries; base += QUERY_TILE) {
        // The first queries have prefetched the next tile while they read this one.
        if (base == QUERY_TILE && job->num_queries >= MIN_WIDENED_QUERIES && widened_bytes(layer))
            widen_tile(layer, &keys, (float *)(scratch + results_bytes(layer)));
        QueryTile queries;
        queries.count = MIN(QUERY_TILE, job->num_queries - base);
        queries.nth = base / QUERY_TILE, queries.num_tiles = ceil_div(job->num_queries, QUERY_TILE);
        for (int q = 0; q < queries.count; q++, advance(plan, &cursor)) {
            int row = job->first_row + cursor.token, head = job->head * plan->group + cursor.member;
            int position = job->first_position + cursor.token;
            queries.words[q] = query_of(in, layer, row, head);
            if (tile == job->first_tile && row + 2 < plan->call.num_rows)
                prefetch_span(query_of(in, layer, row + 2, head), query_bytes(layer));
            queries.first[q] = MAX(first_key(layer, position) - tile * KEY_TILE, 0);
            queries.end[q] = MIN(MAX(last_key(plan, row) + 1 - tile * KEY_TILE, 0), KEY_TILE);
        }
        float *results = partials + base * partial_floats(layer);
        if (queries.first[0] < queries.end[queries.count - 1])
            attend_tile(layer, &queries, &keys, &next, results);
        else memset(results, 0, queries.count * partial_floats(layer) * sizeof *results);
    }
}

static void merge(const Attention *layer, int num_queries, float *totals, const float *partials) {
    int width = layer->value_width, floats = partial_floats(layer);
    for (int q = 0; q < num_queries; q++, totals += floats, partials += floats) {
        if (partials[width] == 0) continue;
        if (totals[width] == 0) {
            memcpy(totals, partials, floats * sizeof *totals);
            continue;
        }
        Floats old = load(totals + width + LANES), added = load(partials + width + LANES);
        Floats peak = larger(old, added);
        Floats old_share = power_of_two(old - peak), added_share = power_of_two(added - peak);
        for (int at = 0; at <= width; at += LANES) {
            Floats addition = load(partials + at) * added_share;
            store(totals + at, mul_add(load(totals + at), old_share, addition));
        }
        store(totals + width + LANES, peak);
    }
}

static void write_results(const Plan *plan, const Job *job, const float *totals) {
    const Attention *layer = plan->layer;
    Rows rows = plan->call.op->out;
    int size = layer->value_dim;
    int height = rows.encoded_for ? tile_height(rows.encoded_for, plan->call.num_rows) : 0;
    Cursor cursor = first_of(plan, job);
    const float *end = totals + job->num_queries * partial_floats(layer);
    for (; totals < end; totals += partial_floats(layer), advance(plan, &cursor)) {
        int row = job->first_row + cursor.token, head = job->head * plan->group + cursor.member;
        int at = 0;
        float total = totals[layer->value_width], peak = totals[layer->value_width + LANES];
        if (layer->sinks) total += power_of_two(splat(layer->sinks[head] * LOG2_E - peak))[0];
        float inverse = 1 / total;
        if (rows.encoded_for) {
            uint32_t *words = row_in(rows, plan->call.num_rows, height, row);
            for (; at < size; at += 2 * LANES) {
                Floats low = load(totals + at), high = load(totals + at + LANES);
                uint32_t *to = words + word_in_tile(height, (head * size + at) / 2);
                store(to, narrow_bf16(low * inverse, high * inverse));
            }
            continue;
        }
        float *out = row_of(rows, row) + head * size;
        for (; at + LANES <= size; at += LANES) store(out + at, load(totals + at) * inverse);
        for (; at < size; at++) out[at] = totals[at] * inverse;
    }
}

static void run_job(const void *work, int index, int thread) {
    const Plan *plan = work;
    Job job = find_job(plan, index);
    float *totals = (float *)plan->call.runtime->scratch[thread];
    float *partials = totals + JOB_QUERIES * partial_floats(plan->layer);
    attend_job_tile(plan, &job, index, job.first_tile, thread, totals);
    for (int tile = job.first_tile + 1; tile < job.end_tile; tile++) {
        attend_job_tile(plan, &job, index, tile, thread, partials);
        merge(plan->layer, job.num_queries, totals, partials);
    }
    write_results(plan, &job, totals);
}

static float *stored_partials(const Plan *plan, int task) {
    int64_t floats = plan->max_queries * partial_floats(plan->layer);
    return plan->call.runtime->partials + task * floats;
}

static void run_split_tile(const void *work, int task, int thread) {
    const Plan *plan = work;
    int index = task / plan->num_tiles;
    Job job = find_job(plan, index);
    int tile = job.first_tile + task % plan->num_tiles;
    if (tile >= job.end_tile) return;
    attend_job_tile(plan, &job, index, tile, thread, stored_partials(plan, task));
}

static int merges_per_job(const Plan *plan) { return ceil_div(plan->max_queries, QUERY_TILE); }

static void merge_split_queries(const void *work, int task, int thread) {
    const Plan *plan = work;
    int index = task / merges_per_job(plan), base = task % merges_per_job(plan) * QUERY_TILE;
    Job job = find_job(plan, index);
    job.first_query += base, job.num_queries = MIN(QUERY_TILE, job.num_queries - base);
    int first_task = index * plan->num_tiles, at = base * partial_floats(plan->layer);
    float *totals = stored_partials(plan, first_task) + at;
    for (int tile = 1; tile < job.end_tile - job.first_tile; tile++)
        merge(plan->layer, job.num_queries, totals, stored_partials(plan, first_task + tile) + at);
    write_results(plan, &job, totals);
}

static bool plan_split(Plan *plan) {
    const Runtime *runtime = plan->call.runtime;
    if (plan->num_jobs >= FEW_JOBS * runtime->num_threads) return false;
    for (int index = 0; index < plan->num_jobs; index += plan->layer->num_kv_heads) {
        Job job = find_job(plan, index);
        plan->num_tiles = MAX(plan->num_tiles, job.end_tile - job.first_tile);
        plan->max_queries = MAX(plan->max_queries, job.num_queries);
    }
    int64_t floats = (int64_t)plan->num_tiles * plan->max_queries * partial_floats(plan->layer);
    return plan->num_tiles > 1 && plan->num_jobs * floats <= MAX_PARTIAL_FLOATS;
}

static void plan_jobs(Plan *plan, int job_queries) {
    const Step *step = plan->call.step;
    int num_blocks = 0;
    for (int sequence = 0; sequence < step->num_sequences; sequence++) {
        plan->first_blocks[sequence] = num_blocks;
        int num_rows = step->row_starts[sequence + 1] - step->row_starts[sequence];
        num_blocks += ceil_div(num_rows * plan->group, job_queries);
    }
    plan->job_queries = job_queries, plan->num_jobs = num_blocks * plan->layer->num_kv_heads;
}

void attend(const Call *call) {
    const Attention *layer = call->op->layer;
    int32_t first_blocks[call->step->num_sequences];
    Plan plan = {.layer = layer, .call = *call, .first_blocks = first_blocks};
    plan.group = layer->num_heads / layer->num_kv_heads;
    plan_jobs(&plan, JOB_QUERIES);

    Pool *pool = call->runtime->pool;
    if (plan_split(&plan)) {
        pool_run(pool, run_split_tile, &plan, plan.num_jobs * plan.num_tiles);
        pool_run(pool, merge_split_queries, &plan, plan.num_jobs * merges_per_job(&plan));
        return;
    }
    // With one tile of keys, or no room for the results of all, the threads share out the queries.
    while (plan.num_jobs < call->runtime->num_threads && plan.job_queries > QUERY_TILE)
        plan_jobs(&plan, plan.job_queries / 2);
    pool_run(pool, run_job, &plan, plan.num_jobs);
}

int64_t attention_scratch_bytes(const Attention *layer) {
    return results_bytes(layer) + widened_bytes(layer);
}
