// A mixture of experts. Rows are routed and grouped by expert, and each round of the threads then
// multiplies all the groups. An expert that no row chose is never read.
#include "activation.h"
#include "workspace.h"

// Fewer items than this are not worth handing to another thread.
#define MIN_TASK_ITEMS 4

typedef struct {
    int32_t expert;
    // The row's place in the expert's group.
    int32_t place;
    float weight;
} Choice;

// One expert's products. `up` is used only where it is a matrix of its own.
typedef struct {
    Op gate, up, down;
    // How many rows the groups before it have.
    int first;
} Group;

typedef struct {
    const Call *call;
    const Experts *layer;
    // Each row's, best first.
    Choice *choices;
    // For each expert. A group is filled in only if its size is not 0.
    int32_t *sizes;
    Group *groups;
    Call *products;
    // Only in a step with adapters: each row's, and room for those of each choice.
    LoraRow *adapters, *adapted;
    // What they add, group by group, and `Call.deltas`: for all groups, and again for their `up`.
    float *added;
    const float **deltas;
} Mixture;

typedef void Stage(const Mixture *mixture, int item, char *scratch);

typedef struct {
    const Mixture *mixture;
    Stage *stage;
    int num_items, num_tasks;
} Round;

static void run_items(const void *work, int task, int thread) {
    const Round *round = work;
    char *scratch = round->mixture->call->runtime->scratch[thread];
    int end = share_start(round->num_items, task + 1, round->num_tasks);
    for (int item = share_start(round->num_items, task, round->num_tasks); item < end; item++)
        round->stage(round->mixture, item, scratch);
}

static void run_stage(const Mixture *mixture, Stage *stage, int num_items) {
    const Runtime *runtime = mixture->call->runtime;
    int num_tasks = MIN(ceil_div(num_items, MIN_TASK_ITEMS), 8 * runtime->num_threads);
    pool_run(runtime->pool, run_items, &(Round){mixture, stage, num_items, num_tasks}, num_tasks);
}

// The `count` highest keys, best first, as weights. Keys that are NaN still give distinct places.
static void rank_top(const float *keys, int num_keys, Choice *best, int count) {
    for (int at = 0; at < num_keys; at++) {
        int rank = MIN(at, count);
        for (; rank && keys[at] > best[rank - 1].weight; rank--)
            if (rank < count) best[rank] = best[rank - 1];
        if (rank < count) best[rank] = (Choice){at, .weight = keys[at]};
    }
}

static void keep_top_groups(const Experts *layer, float *keys) {
    int size = layer->num_experts / layer->num_groups;
    bool adds_two = layer->is_sigmoid, is_kept[layer->num_groups];
    float group_keys[layer->num_groups];
    Choice best[MAX(2, layer->top_groups)];
    for (int group = 0; group < layer->num_groups; group++) {
        rank_top(keys + group * size, size, best, 1 + adds_two);
        group_keys[group] = adds_two ? best[0].weight + best[1].weight : best[0].weight;
        is_kept[group] = false;
    }
    rank_top(group_keys, layer->num_groups, best, layer->top_groups);
    for (int rank = 0; rank < layer->top_groups; rank++) is_kept[best[rank].expert] = true;
    for (int expert = 0; expert < layer->num_experts; expert++)
        if (!is_kept[expert / size]) keys[expert] = -INFINITY;
}

// A softmax's is yet to be divided by the sum.
static float weight_of(const Experts *layer, float logit, float peak) {
    return layer->is_sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - peak);
}

static void route(const Mixture *mixture, int row, char *scratch) {
    const Experts *layer = mixture->layer;
    const float *logits = row_of(mixture->call->op->second, row);
    int top_k = layer->top_k, num_experts = layer->num_experts;
    bool is_softmax = !layer->is_sigmoid;
    float keys[num_experts];
    for (int expert = 0; expert < num_experts; expert++) {
        keys[expert] = is_softmax ? logits[expert] : weight_of(layer, logits[expert], 0);
        if (layer->selection_bias) keys[expert] += layer->selection_bias[expert];
    }
    if (layer->top_groups < layer->num_groups) keep_top_groups(layer, keys);
    Choice *best = mixture->choices + row * top_k;
    rank_top(keys, num_experts, best, top_k);
    float peak = best->weight, total = layer->renormalizes || is_softmax ? 1e-20f : 1;
    for (int rank = 0; rank < top_k; rank++) {
        best[rank].weight = weight_of(layer, logits[best[rank].expert], peak);
        if (layer->renormalizes) total += best[rank].weight;
    }
    for (int expert = 0; is_softmax && !layer->renormalizes && expert < num_experts; expert++)
        total += weight_of(layer, logits[expert], peak);
    for (int rank = 0; rank < top_k; rank++) {
        best[rank].weight /= total;
        if (layer->scales) best[rank].weight *= layer->scales[best[rank].expert];
    }
}

static void group_rows(const Mixture *mixture, int num_choices, char **unused) {
    const Experts *layer = mixture->layer;
    memset(mixture->sizes, 0, layer->num_experts * sizeof *mixture->sizes);
    for (Choice *choice = mixture->choices; choice < mixture->choices + num_choices; choice++)
        choice->place = mixture->sizes[choice->expert]++;
    for (int index = 0, first = 0; index < layer->num_experts; index++) {
        int size = mixture->sizes[index];
        if (!size) continue;
        Group *group = mixture->groups + index;
        group->first = first;
        first += size;
        group->gate = plan_product(unused, layer->experts[index].gate, size);
        group->up = plan_product(unused, layer->experts[index].up, size);
        group->down = plan_product(unused, layer->experts[index].down, size);
    }
}

static void write_operand(const Mixture *mixture, const Op *product, Choice choice, const float *x,
                          char *scratch) {
    Op op = {.out = product->in};
    Call call = {mixture->call->runtime, mixture->call->step, &op, mixture->sizes[choice.expert]};
    write_encoded(&call, choice.place, x, (float *)scratch);
}

static void copy_operand(const Mixture *mixture, Rows from, Choice source, Rows to, Choice target) {
    const Matrix *matrix = to.encoded_for;
    int from_rows = mixture->sizes[source.expert], to_rows = mixture->sizes[target.expert];
    int from_height = tile_height(matrix, from_rows), to_height = tile_height(matrix, to_rows);
    const uint32_t *in = row_in(from, from_rows, from_height, source.place);
    uint32_t *out = row_in(to, to_rows, to_height, target.place);
    int words = block_words(matrix->format);
    for (int k = 0, end = row_words(matrix); k < end; k += words)
        for (int at = 0; at < words; at += 4)
            memcpy(out + k * to_height + at, in + k * from_height + at, 4 * sizeof *out);
    scales_in(to)[target.place] = scales_in(from)[source.place];
}

// A row is encoded once for all the matrices that can read it so. A lone row is not even copied.
static void gather(const Mixture *mixture, int row, char *scratch) {
    const Choice *choices = mixture->choices + row * mixture->layer->top_k;
    const float *x = row_of(mixture->call->op->in, row);
    for (int half = 0; half < 2; half++) {
        const Op *first = NULL;
        for (int rank = 0; rank < mixture->layer->top_k; rank++) {
            Group *group = mixture->groups + choices[rank].expert;
            Op *product = half ? &group->up : &group->gate;
            if (!rank) first = product;
            if (!product->layer) continue;
            if (!rank || !first->layer || !same_encoding(first->layer, product->layer))
                write_operand(mixture, product, choices[rank], x, scratch);
            else if (mixture->call->num_rows == 1) product->in.data = first->in.data;
            else copy_operand(mixture, first->in, choices[0], product->in, choices[rank]);
        }
    }
}

static void encode_hidden(const Mixture *mixture, int item, char *scratch) {
    const Experts *layer = mixture->layer;
    Choice choice = mixture->choices[item];
    const Group *group = mixture->groups + choice.expert;
    float *x = row_of(group->gate.out, choice.place);
    for (int at = 0; group->up.layer && at < group->up.out.width; at += LANES) {
        Floats up = load(row_of(group->up.out, choice.place) + at);
        store(x + at, apply_gate(layer->activation, layer->alpha, layer->limit, load(x + at), up));
    }
    write_operand(mixture, &group->down, choice, x, scratch);
}

// Has room for a gate and an up, or for a down.
static int64_t added_stride(const Experts *layer) {
    const Matrix *down = layer->experts->down;
    return MAX(2 * padded(down->num_inputs), padded(down->num_outputs)) + 16;
}

static void adapt_groups(const Mixture *mixture, bool is_down) {
    const Experts *layer = mixture->layer;
    const Lora *lora = layer->lora;
    int num_choices = mixture->call->num_rows * layer->top_k, count = 0;
    int num_into = lora->num_parts - 1, num_parts = is_down ? 1 : num_into;
    int inner = layer->experts->down->num_inputs;
    for (int item = 0; item < num_choices; item++) {
        Choice choice = mixture->choices[item];
        const Group *group = mixture->groups + choice.expert;
        int place = group->first + choice.place;
        mixture->deltas[place] = mixture->deltas[num_choices + place] = NULL;
        LoraRow row = mixture->adapters[item / layer->top_k];
        if (!row.parts) continue;
        row.parts += choice.expert * lora->num_parts + is_down * num_into;
        if (!row.parts[0].a && !row.parts[num_parts - 1].a) continue;
        if (is_down) row.in = row_of(group->gate.out, choice.place);
        mixture->deltas[place] = row.out = mixture->added + place * added_stride(layer);
        mixture->deltas[num_choices + place] = row.out + row.parts[num_parts - 1].first_output;
        mixture->adapted[count++] = row;
    }
    int width = is_down ? inner : mixture->call->op->in.width;
    adapt_rows(mixture->call->runtime, mixture->adapted, count, num_parts, width, lora->max_rank);
}

static void multiply_groups(const Mixture *mixture, bool is_down) {
    const Call *call = mixture->call;
    Call *next = mixture->products;
    if (mixture->adapters) adapt_groups(mixture, is_down);
    for (int index = 0; index < mixture->layer->num_experts; index++) {
        const Group *group = mixture->groups + index;
        int size = mixture->sizes[index];
        if (!size) continue;
        Call product = {call->runtime, call->step, is_down ? &group->down : &group->gate, size};
        if (mixture->adapters) product.deltas = mixture->deltas + group->first;
        *next++ = product;
        if (is_down || !group->up.layer) continue;
        product.op = &group->up;
        if (mixture->adapters) product.deltas += call->num_rows * mixture->layer->top_k;
        *next++ = product;
    }
    matmul(mixture->products, next - mixture->products);
}

// In the order of the row's own ranking.
static void combine(const Mixture *mixture, int row, char *scratch) {
    int top_k = mixture->layer->top_k, width = mixture->call->op->out.width;
    float *out = row_of(mixture->call->op->out, row);
    for (int rank = 0; rank < top_k; rank++) {
        Choice choice = mixture->choices[row * top_k + rank];
        const float *y = row_of(mixture->groups[choice.expert].down.out, choice.place);
        for (int at = 0; at < width; at += LANES) {
            Floats sum = rank ? load(out + at) : splat(0);
            store(out + at, mul_add(load(y + at), splat(choice.weight), sum));
        }
    }
}

void experts(const Call *call) {
    const Experts *layer = call->op->layer;
    int num_choices = call->num_rows * layer->top_k;
    Mixture mixture = {call, layer};
    char *unused = call->runtime->workspace;
    mixture.sizes = take(&unused, layer->num_experts * sizeof(int32_t));
    mixture.groups = take(&unused, layer->num_experts * sizeof(Group));
    mixture.products = take(&unused, 2 * layer->num_experts * sizeof(Call));
    mixture.choices = take(&unused, num_choices * sizeof(Choice));

    if (layer->lora && call->step->adapter_slots) {
        mixture.adapters = take(&unused, call->num_rows * sizeof(LoraRow));
        mixture.adapted = take(&unused, num_choices * sizeof(LoraRow));
        mixture.deltas = take(&unused, 2 * num_choices * sizeof(float *));
        mixture.added = take(&unused, num_choices * added_stride(layer) * sizeof(float));
        find_adapters(call, layer->lora, mixture.adapters);
    }

    run_stage(&mixture, route, call->num_rows);
    group_rows(&mixture, num_choices, &unused);
    run_stage(&mixture, gather, call->num_rows);
    multiply_groups(&mixture, false);
    run_stage(&mixture, encode_hidden, num_choices);
    multiply_groups(&mixture, true);
    run_stage(&mixture, combine, call->num_rows);
}

int64_t experts_workspace_bytes(const Experts *layer, int max_rows) {
    int64_t num_choices = (int64_t)max_rows * layer->top_k, for_rows = 0, for_groups = 0;
    for (const Expert *each = layer->experts; each < layer->experts + layer->num_experts; each++) {
        const Matrix *matrices[] = {each->gate, each->up, each->down};
        int64_t bytes = 0;
        for (int at = 0; at < 3; at++) {
            if (!matrices[at]) continue;
            bytes += operand_bytes(matrices[at], num_choices);
            bytes += num_choices * output_stride(matrices[at]) * sizeof(float);
            for_groups += operand_bytes(matrices[at], 0) + 64;
        }
        for_rows = MAX(for_rows, bytes);
        for_groups += sizeof(int32_t) + sizeof(Group) + 2 * sizeof(Call);
    }
    int64_t each = 2 * (sizeof(LoraRow) + sizeof(float *)) + added_stride(layer) * sizeof(float);
    if (layer->lora) for_rows += num_choices * each;
    return for_rows + for_groups + num_choices * sizeof(Choice) + 8 * 64;
}

int64_t experts_scratch_bytes(const Op *op) {
    const Experts *layer = op->layer;
    int width = MAX(op->in.width, layer->experts->down->num_inputs);
    return layer->lora ? lora_scratch_bytes(layer->lora, width) : 0;
}
