// What the kernels share. structs.py mirrors these structs, and Python checks every index in them.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "vector.h"

#define EXPORT __attribute__((visibility("default")))

// A weight matrix in panels of 2 * LANES outputs, laid out by matrix.py.
typedef struct {
    const half *panels;
    const float *bias;  // or NULL
    int inputs, outputs, is_bfloat16;
} Matrix;

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // or NULL
    Matrix qkv, output, gate_up, down;
} Layer;

typedef struct {
    int num_layers, num_heads, num_kv_heads, head_size, hidden_size;
    float norm_eps;
    const Layer *layers;
    const float *norm;
    Matrix head;
    const bool *rotates;  // for each layer, whether it applies RoPE
} Model;

// A token in a job. It sees keys `first` to `end`, and key `end + i` if bit i of `tree` is set.
typedef struct {
    uint32_t token, first, end, tree;
} Query;

// Some queries attend to keys `first` to `end` of the block table that starts at blocks[table].
typedef struct {
    int query, num_queries, table, first, end;
} Job;

// One layer's attention. Output i merges the queries parts[bounds[i]] to parts[bounds[i + 1] - 1].
typedef struct {
    const Job *jobs;
    const Query *queries;
    const int *parts, *bounds;
    int num_jobs, num_outputs;
} Plan;

typedef struct {
    int num_tokens, block_size, threads;
    int64_t rows_per_layer;
    half *kv;            // [layers, rows, 2 * kv heads, head size], float16
    const int *blocks;   // all the block tables
    const int *rows;     // where each token's KV goes
    const int *kept;     // the tokens that the last layer's plan has outputs for, ascending
    const Plan *plans;   // for each layer
    const float *freqs_cis;  // [tokens, head size / 2], complex
    float *hidden;       // [tokens, hidden size]: embeddings in, and the kept tokens' states out
    float *normed, *heads, *attended, *gated, *partials;  // scratch
} Step;

// pool.c: run task(context, 0) to task(context, count - 1), and return when all are done.
typedef void Task(const void *context, int index);
void run_tasks(Task *task, const void *context, int count, int threads);

// product.c: y gets x times the matrix, has it added, or gets silu(gate) * up.
typedef enum { ASSIGN, ADD, GATE } Finish;
EXPORT void multiply(const Matrix *matrix, const float *x, int rows, float *y, Finish finish,
                     int threads);

// attention.c: from step->heads and one layer's KV to step->attended.
void attend(const Model *model, const Step *step, const Plan *plan, const half *kv);
