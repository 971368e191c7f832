// The forward pass. It follows ../../model/model.py, which is its reference.
#include "pass.h"

// Lay the buffers out from `start`, and return the bytes that they take.
static size_t lay_out(Buffers *b, const Model *m, const Step *step, uintptr_t start) {
    int rotated = 0, heads = 0, mixed = 0, attended = 0, gated = 0, scores = 0;  // the widest of each
    size_t partials = 0;
    for (int i = 0; i < m->num_layers; i++) {
        const Layer *layer = &m->layers[i];
        const SelfAttention *a = &layer->attention;
        size_t own = has(&a->query) ? partials_size(a, step->plans[i]->num_queries) : 0;
        partials = own > partials ? own : partials;
        rotated = max(rotated, 2 * a->rope.frequencies.size);
        heads = max(heads, (a->num_heads + 2 * a->num_kv_heads) * a->head_size);
        mixed = max(mixed, layer->delta.qkv.outputs);
        attended = max(attended, max(a->output.inputs, layer->delta.output.inputs));
        gated = max(gated, max(layer->mlp.gate.outputs, layer->experts.gate.outputs));
        gated = max(gated, layer->layer_input.gate.outputs);
        scores = max(scores, whole_vectors(max(1, layer->experts.router.outputs)));
        scores = max(scores, 2 * whole_vectors(layer->delta.beta.outputs));
    }
    size_t used = 0, column = step->num_tokens * sizeof(float);
    int layer_inputs = m->layer_inputs.projection.outputs;
#define TAKE(name, bytes) b->name = (void *)(start + used), used += ((bytes) | (CACHE_LINE - 1)) + 1
    TAKE(positions, column);
    EACH(i, 2) TAKE(freqs_cis[i], column * rotated);
    TAKE(hidden, column * m->hidden_size);
    TAKE(layer_inputs, column * layer_inputs);
    TAKE(normed, column * m->hidden_size);
    TAKE(branch, column * m->hidden_size);
    TAKE(summed, column * m->hidden_size);
    TAKE(gathered, column * m->hidden_size);
    TAKE(heads, column * max(layer_inputs, max(heads, mixed)));
    TAKE(mixed, column * mixed);
    TAKE(gates, column * attended);
    TAKE(attended, column * attended);
    TAKE(gated, column * gated);
    TAKE(scores, column * scores);
    TAKE(routed, column);
    TAKE(partials, partials);
    int projected = max(max(heads, mixed + scores) + attended, max(2 * gated, layer_inputs));
    TAKE(addends, step->pieces.count ? column * max(projected, m->hidden_size) : 0);
    TAKE(rounded, multiply_scratch(step->num_tokens, max(m->hidden_size, max(attended, gated))));
    return used;
}

size_t forward_scratch(const Model *model, const Step *step) {
    return lay_out(&(Buffers){0}, model, step, 0);
}

static void embed(const Pass *p, const void *context, size_t token) {
    const Model *m = p->model;
    float *hidden = p->buffers.hidden + token * m->hidden_size;
    read_row(&m->embedding, p->step->tokens[token], hidden);
    rescale(hidden, m->hidden_size, m->embedding_scale);
    p->buffers.positions[token] = p->step->positions[token];
}

// Mix the token's second embedding with the projection of its first, which is in `heads`.
static void embed_for_layers(const Pass *p, const void *context, size_t token) {
    const LayerInputs *spec = &p->model->layer_inputs;
    int width = spec->projection.outputs, size = spec->norm.size;
    float *row = p->buffers.layer_inputs + token * width, scale = sqrtf(size);
    float *projected = p->buffers.heads + token * width;
    read_row(&spec->embedding, p->step->tokens[token], row);
    rescale(projected, width, 1 / sqrtf(p->model->hidden_size));
    for (int at = 0; at < width; at += size) {
        normalize(projected + at, spec->norm, projected + at, p->model->norm_eps);
    }
    for (int i = 0; i < width; i += LANES) {
        store(row + i, (load(row + i) * scale + load(projected + i)) * sqrtf(0.5f));
    }
}

void forward(const Model *model, const Step *step, float *out, void *scratch) {
    Pass p = {model, step, .tokens = step->num_tokens, .pieces = step->pieces};
    lay_out(&p.buffers, model, step, (uintptr_t)scratch);
    for_each_token(&p, embed, NULL);
    const Matrix *projection = &model->layer_inputs.projection;
    if (has(projection)) {
        project(&p, p.buffers.hidden, &(Product){projection, p.buffers.heads, projection->outputs}, 1);
        for_each_token(&p, embed_for_layers, NULL);
    }
    for (; p.index < model->num_layers && p.tokens; p.index++) {
        const Layer *layer = &model->layers[p.index];
        if (has(&layer->attention.query)) mix_by_attention(&p, &layer->attention);
        else mix_by_delta_rule(&p, &layer->delta);
        feed_forward(&p, layer);
    }
    if (p.tokens) memcpy(out, p.buffers.hidden, sizeof *out * p.tokens * model->hidden_size);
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
        normalize(hidden + row * size, model->norm, normed + row * size, model->norm_eps);
    }
    Product head = {&model->head, out, whole_vectors(model->head.outputs), ASSIGN};
    multiply(&head, 1, normed, rows, normed + rows * size, threads);
}
