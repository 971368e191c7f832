// A step on its way through the layers, and what all kinds of layer do with it.
#pragma once

#include <math.h>

#include "kernels.h"

#define MAX_PRODUCTS 4  // in one call of `project`

// A step's arrays, each with a row for every token.
typedef struct {
    int *positions;
    float *freqs_cis[2];  // complex numbers, for the last two kinds of RoPE
    float *hidden, *layer_inputs;
    float *normed, *branch, *summed, *gathered;  // as wide as `hidden`
    float *heads, *mixed, *gates, *attended, *gated;
    float *scores;    // the outputs of a router, or of another narrow matrix
    int *routed;      // the tokens of one expert
    float *partials;  // with a row for every query of a plan, as attention.h says
    float *addends;   // what adapters add to the products of one call
    void *rounded;    // the products' scratch
} Buffers;

typedef struct {
    const Model *model;
    const Step *step;
    Buffers buffers;
    int tokens;               // that still matter
    int index;                // of the layer that it has reached
    const float *rotated[2];  // the frequencies that each of `freqs_cis` was made from
    Pieces pieces;            // of the tokens that still matter
} Pass;

INLINE bool has(const Matrix *matrix) { return matrix->panels; }

INLINE float dot(const float *x, const float *y, int size) {
    vec sums = splat(0);
    for (int i = 0; i < size; i += LANES) sums += load(x + i) * load(y + i);
    return sum_lanes(sums);
}

INLINE void rescale(float *x, int size, float factor) {
    for (int i = 0; i < size; i += LANES) store(x + i, load(x + i) * factor);
}

INLINE float inverse_rms(const float *x, int size, float eps) {
    return 1 / sqrtf(dot(x, x, size) / size + eps);
}

INLINE void normalize(const float *x, Vector scale, float *y, float eps) {
    float factor = inverse_rms(x, scale.size, eps);
    for (int i = 0; i < scale.size; i += LANES) {
        store(y + i, load(x + i) * factor * load(scale.values + i));
    }
}

// lora.c
void project_adapted(const Pass *p, const float *x, const Product *products, int count);

INLINE void project(const Pass *p, const float *x, const Product *products, int count) {
    if (p->pieces.count) project_adapted(p, x, products, count);
    else multiply(products, count, x, p->tokens, p->buffers.rounded, p->step->threads);
}

// pass.c
typedef void TokenWork(const Pass *p, const void *context, size_t token);
void for_each_token(const Pass *p, TokenWork *work, const void *context);
void normalize_hidden(const Pass *p, Vector norm);  // into `normed`
// target += post_norm(x), and target += post_norm(matrix x). The norm may be missing.
void add_rows(const Pass *p, const float *x, Vector post_norm, float *target);
void add_product_rows(const Pass *p, const Matrix *matrix, const float *x, Vector post_norm,
                      float *target);
void keep_rows(const Pass *p, void *rows, int width);  // Move the kept tokens' rows to the front.
void drop_tokens(Pass *p);                             // Go on with only those.

// Each adds one part of a layer to the hidden states.
void mix_by_attention(Pass *p, const SelfAttention *layer);
void mix_by_delta_rule(Pass *p, const GatedDelta *layer);
void feed_forward(const Pass *p, const Layer *layer);

// attention.c: from `heads` and one layer's KV to `attended`.
void attend(const Pass *p, const SelfAttention *layer, const half *kv, const int *blocks);
size_t partials_size(const SelfAttention *layer, int queries);
