// Runs a plan's jobs, and merges each token's partial results.
#include "attention.h"

#define OUTPUTS_PER_TASK 16

static void run_job(const void *context, int index) {
    const Attention *a = context;
    int kv_heads = a->layer->num_kv_heads;
    const Job *job = &a->plan->jobs[index / kv_heads];
    if (job->num_queries > 1) attend_many(a, job, index % kv_heads);
    else if (index % kv_heads == 0) attend_one(a, job);  // All heads at once, to read whole rows.
}

static void merge_head(const Attention *a, int output, int head) {
    const int *parts = a->plan->parts + a->plan->bounds[output];
    int count = a->plan->bounds[output + 1] - a->plan->bounds[output], size = a->layer->head_size;
    float *merged = a->buffers->attended + ((size_t)output * a->layer->num_heads + head) * size;
    // A sink is one more key, which has no value.
    const float *sinks = a->layer->sinks.values;
    float sink = sinks ? sinks[head] * LOG2_E : NO_PEAK, peak = sink;
    for (int i = 0; i < count; i++) {
        float candidate = partial_of(a, parts[i], head)->peak;
        if (candidate > peak) peak = candidate;
    }
    vec total = sinks ? power_of_two(splat(sink - peak)) : splat(0);
    for (int i = 0; i < count; i++) {
        const Partial *part = partial_of(a, parts[i], head);
        vec share = power_of_two(splat(part->peak - peak));
        total += share * part->total;
        for (int d = 0; d < size; d += LANES) {
            store(merged + d, (i ? load(merged + d) : splat(0)) + share * load(part->weighted + d));
        }
    }
    vec inverse = 1 / total;
    for (int d = 0; d < size; d += LANES) store(merged + d, load(merged + d) * inverse);
}

static void merge(const void *context, int index) {
    const Attention *a = context;
    int end = min(a->plan->num_outputs, (index + 1) * OUTPUTS_PER_TASK);
    for (int output = index * OUTPUTS_PER_TASK; output < end; output++) {
        for (int head = 0; head < a->layer->num_heads; head++) merge_head(a, output, head);
    }
}

size_t partials_size(const SelfAttention *layer, int queries) {
    return (sizeof(Partial) + layer->head_size * sizeof(float)) * layer->num_heads * queries;
}

void attend(const Pass *p, const SelfAttention *layer, const half *kv, const int *blocks) {
    const Plan *plan = p->step->plans[p->index];
    Attention a = {layer, p->step, &p->buffers, plan, kv, blocks};
    run_tasks(run_job, &a, plan->num_jobs * layer->num_kv_heads, p->step->threads);
    run_tasks(merge, &a, ceil_div(plan->num_outputs, OUTPUTS_PER_TASK), p->step->threads);
}
