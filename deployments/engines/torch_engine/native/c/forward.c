// The forward pass of the Llama family. It follows ../../model/llama.py, which is its reference.
#include <math.h>

#include "kernels.h"

#define TOKENS_PER_TASK 16

// A step, and the layer that it has reached.
typedef struct {
    const Model *model;
    const Step *step;
    Buffers buffers;
    int tokens;  // that still matter
    const Layer *layer;
    half *kv;
    const float *norm;  // the scale of the norm that comes next
} Pass;

INLINE int heads_size(const Model *m) {
    return (m->num_heads + 2 * m->num_kv_heads) * m->head_size;
}

// Lay the buffers out from `start`, and return the bytes that they take.
static size_t lay_out(Buffers *b, const Model *m, const Step *step, uintptr_t start) {
    int queries = 0, attended = m->num_heads * m->head_size, gated = m->layers->gate.outputs;
    for (int i = 0; i < m->num_layers; i++) queries = max(queries, step->plans[i]->num_queries);
    size_t used = 0, column = step->num_tokens * sizeof(float);
#define TAKE(name, bytes) b->name = (void *)(start + used), used += ((bytes) | (CACHE_LINE - 1)) + 1
    TAKE(freqs_cis, column * m->head_size);
    TAKE(hidden, column * m->hidden_size);
    TAKE(normed, column * m->hidden_size);
    TAKE(heads, column * heads_size(m));
    TAKE(attended, column * attended);
    TAKE(gated, column * gated);
    TAKE(partials, partials_size(m, queries));
    TAKE(rounded, multiply_scratch(step->num_tokens, max(m->hidden_size, max(attended, gated))));
    return used;
}

size_t forward_scratch(const Model *model, const Step *step) {
    return lay_out(&(Buffers){0}, model, step, 0);
}

typedef void TokenWork(const Pass *p, size_t token);
typedef struct {
    const Pass *pass;
    TokenWork *work;
} TokenTask;

static void run_token_task(const void *context, int index) {
    const TokenTask *task = context;
    int end = min(task->pass->tokens, (index + 1) * TOKENS_PER_TASK);
    for (int token = index * TOKENS_PER_TASK; token < end; token++) task->work(task->pass, token);
}

static void for_each_token(const Pass *p, TokenWork *work) {
    TokenTask task = {p, work};
    run_tasks(run_token_task, &task, ceil_div(p->tokens, TOKENS_PER_TASK), p->step->threads);
}

// Find a token's embedding, and the rotation for its position.
static void embed(const Pass *p, size_t token) {
    const Model *m = p->model;
    read_row(&m->embedding, p->step->tokens[token], p->buffers.hidden + token * m->hidden_size);
    float *freqs_cis = p->buffers.freqs_cis + token * m->head_size;
    for (int pair = 0; pair < m->head_size / 2; pair++) {
        float angle = p->step->positions[token] * m->frequencies[pair];
        freqs_cis[2 * pair] = cosf(angle) * m->magnitude;
        freqs_cis[2 * pair + 1] = sinf(angle) * m->magnitude;
    }
}

static void normalize(const float *x, const float *scale, float *y, int size, float eps) {
    vec squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares += load(x + i) * load(x + i);
    float factor = 1 / sqrtf(sum_lanes(squares) / size + eps);
    for (int i = 0; i < size; i += LANES) store(y + i, load(x + i) * factor * load(scale + i));
}

static void normalize_hidden(const Pass *p, size_t token) {
    size_t size = p->model->hidden_size, at = token * size;
    normalize(p->buffers.hidden + at, p->norm, p->buffers.normed + at, size, p->model->norm_eps);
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

// Make a token's queries ready for attention, and write its KV.
static void place_heads(const Pass *p, size_t token) {
    const Model *m = p->model;
    int size = m->head_size, row_size = 2 * m->num_kv_heads * size;
    float query_scale = LOG2_E / sqrtf(size), *heads = p->buffers.heads + token * heads_size(m);
    const float *freqs_cis = p->buffers.freqs_cis + token * size;
    for (int h = 0; h < m->num_heads + m->num_kv_heads; h++) {
        bool is_query = h < m->num_heads;
        const float *norm = is_query ? p->layer->query_norm : p->layer->key_norm;
        float *head = heads + h * size;
        if (norm) normalize(head, norm, head, size, m->norm_eps);
        if (p->layer->rotates) rotate(head, freqs_cis, size, is_query ? query_scale : 1);
        else if (is_query) rescale(head, size, query_scale);
    }
    const float *fresh = heads + m->num_heads * size;
    half *row = p->kv + (size_t)p->step->rows[token] * row_size;
    for (int i = 0; i < row_size; i += LANES) {
        // Saturate, since one infinite key would turn every later token into NaN.
        store_float16(row + i, larger(splat(-65504), smaller(splat(65504), load(fresh + i))));
    }
}

static void project(const Pass *p, const float *x, const Product *products, int count) {
    multiply(products, count, x, p->tokens, p->buffers.rounded, p->step->threads);
}

static void write_kv(Pass *p) {
    const Layer *layer = p->layer;
    int stride = heads_size(p->model);
    float *queries = p->buffers.heads, *keys = queries + layer->query.outputs;
    Product qkv[] = {
        {&layer->query, queries, stride, ASSIGN},
        {&layer->key, keys, stride, ASSIGN},
        {&layer->value, keys + layer->key.outputs, stride, ASSIGN},
    };
    p->norm = layer->attention_norm;
    for_each_token(p, normalize_hidden);
    project(p, p->buffers.normed, qkv, 3);
    for_each_token(p, place_heads);
}

// Add the attention's output, and then the MLP's, to the hidden states.
static void update(Pass *p, const Plan *plan) {
    const Layer *layer = p->layer;
    const Buffers *b = &p->buffers;
    int size = p->model->hidden_size, mlp = layer->gate.outputs;
    attend(p->model, p->step, b, plan, p->kv);
    project(p, b->attended, &(Product){&layer->output, b->hidden, size, ADD}, 1);

    Product gate_up[] = {{&layer->gate, b->gated, mlp, SILU}, {&layer->up, b->gated, mlp, SCALE}};
    p->norm = layer->mlp_norm;
    for_each_token(p, normalize_hidden);
    project(p, b->normed, gate_up, 2);
    project(p, b->gated, &(Product){&layer->down, b->hidden, size, ADD}, 1);
}

void forward(const Model *model, const Step *step, float *out, void *scratch) {
    size_t size = model->hidden_size, row_size = 2 * model->num_kv_heads * model->head_size;
    Pass p = {model, step, .tokens = step->num_tokens};
    lay_out(&p.buffers, model, step, (uintptr_t)scratch);
    for_each_token(&p, embed);
    for (int index = 0; index < model->num_layers; index++) {
        p.layer = &model->layers[index];
        p.kv = step->kv + index * step->rows_per_layer * row_size;
        write_kv(&p);
        if (index == model->num_layers - 1) {
            // Once the last layer's KV is written, only the tokens that need logits still matter.
            p.tokens = step->plans[index]->num_outputs;
            for (int i = 0; i < p.tokens; i++) {
                memcpy(out + i * size, p.buffers.hidden + step->kept[i] * size, size * sizeof *out);
            }
            p.buffers.hidden = out;
        }
        update(&p, step->plans[index]);
    }
}

size_t logits_scratch(const Model *model, int rows) {
    size_t normed = (size_t)rows * model->hidden_size * sizeof(float);
    return normed + multiply_scratch(rows, model->hidden_size);
}

void logits(const Model *model, const float *hidden, int rows, float *out, void *scratch,
            int threads) {
    size_t size = model->hidden_size;
    float *normed = scratch;
    for (int row = 0; row < rows; row++) {
        normalize(hidden + row * size, model->norm, normed + row * size, size, model->norm_eps);
    }
    Product head = {&model->head, out, ceil_div(model->head.outputs, LANES) * LANES, ASSIGN};
    multiply(&head, 1, normed, rows, normed + rows * size, threads);
}
