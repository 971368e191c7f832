// What the kernels share.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include "api.h"
#pragma GCC visibility pop
#include "vector.h"

// A step's arrays, each with a row for every token.
typedef struct {
    float *freqs_cis;  // head size / 2 complex numbers
    float *hidden, *normed, *heads, *attended, *gated;
    float *partials;  // with a row for every query of a plan, as attention.h says
    void *rounded;    // the products' scratch
} Buffers;

// pool.c: run task(context, 0) to task(context, count - 1), and return when all are done.
typedef void Task(const void *context, int index);
void run_tasks(Task *task, const void *context, int count, int threads);

// Where part `index` starts, of `total` things in `parts` nearly equal parts.
INLINE int boundary(int total, int parts, int index) { return (int64_t)total * index / parts; }

// attention.c: from buffers->heads and one layer's KV to buffers->attended.
void attend(const Model *model, const Step *step, const Buffers *buffers, const Plan *plan,
            const half *kv);
size_t partials_size(const Model *model, int queries);
