// The forward pass of the Llama family. It follows ../../model/llama.py, which is its reference.
#include <math.h>
#include <string.h>

#include "kernels.h"

#define TOKENS_PER_TASK 16

EXPORT const int lanes = LANES;

static void normalize(const float *x, const float *scale, float *y, int size, float eps) {
    vec squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares += load(x + i) * load(x + i);
    float factor = 1 / sqrtf(sum_lanes(squares) / size + eps);
    for (int i = 0; i < size; i += LANES) store(y + i, load(x + i) * factor * load(scale + i));
}

static void normalize_rows(const Model *model, const float *x, const float *scale, float *y,
                           int rows) {
    size_t size = model->hidden_size;
    for (int row = 0; row < rows; row++) {
        normalize(x + row * size, scale, y + row * size, size, model->norm_eps);
    }
}

static void rotate(float *restrict head, const float *restrict freqs_cis, int size, float scale) {
    for (int i = 0; i < size; i += 2) {
        float real = head[i] * scale, imaginary = head[i + 1] * scale;
        head[i] = real * freqs_cis[i] - imaginary * freqs_cis[i + 1];
        head[i + 1] = real * freqs_cis[i + 1] + imaginary * freqs_cis[i];
    }
}

static void rescale(float *head, int size, float scale) {
    for (int i = 0; i < size; i += LANES) store(head + i, load(head + i) * scale);
}

typedef struct {
    const Model *model;
    const Step *step;
    const Layer *layer;
    half *kv;
    bool rotates;
} Projection;

// Make some tokens' queries ready for attention, and write their KV.
static void place_heads(const void *context, int index) {
    const Projection *p = context;
    const Model *model = p->model;
    const Step *step = p->step;
    int size = model->head_size, row_size = 2 * model->num_kv_heads * size;
    int end = min(step->num_tokens, (index + 1) * TOKENS_PER_TASK);
    float query_scale = LOG2_E / sqrtf(size);
    for (int token = index * TOKENS_PER_TASK; token < end; token++) {
        float *heads = step->heads + (size_t)token * p->layer->qkv.outputs;
        const float *freqs_cis = step->freqs_cis + (size_t)token * size;
        for (int h = 0; h < model->num_heads + model->num_kv_heads; h++) {
            bool is_query = h < model->num_heads;
            const float *norm = is_query ? p->layer->query_norm : p->layer->key_norm;
            float *head = heads + h * size;
            if (norm) normalize(head, norm, head, size, model->norm_eps);
            if (p->rotates) rotate(head, freqs_cis, size, is_query ? query_scale : 1);
            else if (is_query) rescale(head, size, query_scale);
        }
        const float *fresh = heads + model->num_heads * size;
        half *row = p->kv + (size_t)step->rows[token] * row_size;
        for (int i = 0; i < row_size; i += LANES) store_float16(row + i, load(fresh + i));
    }
}

EXPORT void forward(const Model *model, const Step *step) {
    size_t size = model->hidden_size, row_size = 2 * model->num_kv_heads * model->head_size;
    int tokens = step->num_tokens, threads = step->threads;
    for (int index = 0; index < model->num_layers; index++) {
        const Layer *layer = &model->layers[index];
        const Plan *plan = &step->plans[index];
        half *kv = step->kv + index * step->rows_per_layer * row_size;
        Projection p = {model, step, layer, kv, model->rotates[index]};

        normalize_rows(model, step->hidden, layer->attention_norm, step->normed, tokens);
        multiply(&layer->qkv, step->normed, tokens, step->heads, ASSIGN, threads);
        run_tasks(place_heads, &p, ceil_div(tokens, TOKENS_PER_TASK), threads);
        if (index == model->num_layers - 1) {
            // Once the last layer's KV is written, only the tokens that need logits still matter.
            tokens = plan->num_outputs;
            for (int i = 0; i < tokens; i++) {
                const float *kept = step->hidden + step->kept[i] * size;
                memmove(step->hidden + i * size, kept, size * sizeof(float));
            }
        }
        attend(model, step, plan, p.kv);
        multiply(&layer->output, step->attended, tokens, step->hidden, ADD, threads);

        normalize_rows(model, step->hidden, layer->mlp_norm, step->normed, tokens);
        multiply(&layer->gate_up, step->normed, tokens, step->gated, GATE, threads);
        multiply(&layer->down, step->gated, tokens, step->hidden, ADD, threads);
    }
}

// `hidden` is overwritten.
EXPORT void logits(const Model *model, float *hidden, int rows, float *out, int threads) {
    normalize_rows(model, hidden, model->norm, hidden, rows);
    multiply(&model->head, hidden, rows, out, ASSIGN, threads);
}
