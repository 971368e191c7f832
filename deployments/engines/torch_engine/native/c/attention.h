// What the two attention kernels share. Both read the paged KV in place, a chunk of keys at a time,
// and keep a running softmax in base 2. They leave partial results, which attention.c merges.
#pragma once

#include "pass.h"

#define CHUNK 32
#define NO_PEAK -1e30f  // Finite, so that a query that has seen no key yet gives no NaN.
#define HIDDEN (-__builtin_inff())

typedef struct {
    const SelfAttention *layer;
    const Step *step;
    const Buffers *buffers;
    const Plan *plan;
    const half *kv;
    const int *blocks;
} Attention;

// One head of one query, over the keys of one job.
typedef struct {
    float peak;           // the highest score
    float total;          // of the weights 2^(score - peak)
    float padding[14];    // to a cache line
    float weighted[];     // the values times those weights, summed
} Partial;

INLINE Partial *partial_of(const Attention *a, int query, int head) {
    size_t size = sizeof(Partial) / sizeof(float) + a->layer->head_size;
    return (Partial *)(a->buffers->partials + ((size_t)query * a->layer->num_heads + head) * size);
}

// Already scaled, so that its product with a key is a score.
INLINE const float *query_of(const Attention *a, int query, int head) {
    const SelfAttention *m = a->layer;
    size_t token = a->plan->queries[query].token;
    return a->buffers->heads + (token * (m->num_heads + 2 * m->num_kv_heads) + head) * m->head_size;
}

// Find the chunk that starts at key `first`. Past the job's end, where rows may never have been
// written, it repeats the last one.
INLINE void find_rows(const Attention *a, const Job *job, int first, const half *rows[CHUNK]) {
    const int *table = a->blocks + job->table;
    int shift = __builtin_ctz(a->step->block_size), within = a->step->block_size - 1;
    size_t row_size = 2 * a->layer->num_kv_heads * a->layer->head_size;
    for (int i = 0; i < CHUNK; i++) {
        int key = min(first + i, job->end - 1);
        rows[i] = a->kv + (((size_t)table[key >> shift] << shift) + (key & within)) * row_size;
    }
}

void attend_one(const Attention *a, const Job *job);
void attend_many(const Attention *a, const Job *job, int kv_head);
