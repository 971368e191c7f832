// Runs a plan's jobs, and merges each token's partial results.
#include "attention.h"

#define OUTPUTS_PER_TASK 16

static void run_job(const void *context, int index) {
    const Attention *a = context;
    int kv_heads = a->model->num_kv_heads;
    const Job *job = &a->plan->jobs[index / kv_heads];
    if (job->num_queries > 1) attend_many(a, job, index % kv_heads);
    else if (index % kv_heads == 0) attend_one(a, job);  // All heads at once, to read whole rows.
}

static void merge_head(const Attention *a, int output, int head) {
    const int *parts = a->plan->parts + a->plan->bounds[output];
    int count = a->plan->bounds[output + 1] - a->plan->bounds[output], size = a->model->head_size;
    float *merged = a->buffers->attended + ((size_t)output * a->model->num_heads + head) * size;
    float peak = NO_PEAK;
    for (int i = 0; i < count; i++) {
        float candidate = partial_of(a, parts[i], head)->peak;
        if (candidate > peak) peak = candidate;
    }
    vec total = splat(0);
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
        for (int head = 0; head < a->model->num_heads; head++) merge_head(a, output, head);
    }
}

size_t partials_size(const Model *model, int queries) {
    return (sizeof(Partial) + model->head_size * sizeof(float)) * model->num_heads * queries;
}

void attend(const Model *model, const Step *step, const Buffers *buffers, const Plan *plan,
            const half *kv) {
    Attention a = {model, step, buffers, plan, kv};
    run_tasks(run_job, &a, plan->num_jobs * model->num_kv_heads, step->threads);
    run_tasks(merge, &a, ceil_div(plan->num_outputs, OUTPUTS_PER_TASK), step->threads);
}
