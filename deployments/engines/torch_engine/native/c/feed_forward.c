// The parts of a layer that take each token alone: an MLP, experts, and the layer's own input.
#include "pass.h"
#include "product.h"

// buffers.gated = activation(gate x) * up x
static void gate_rows(const Pass *p, const float *x, const Matrix *gate, const Matrix *up,
                      Finish activation) {
    Product both[] = {
        {gate, p->buffers.gated, gate->outputs, activation},
        {up, p->buffers.gated, gate->outputs, activation == CLIPPED_SILU ? CLIPPED_SCALE : SCALE},
    };
    project(p, x, both, 2);
}

static void apply_share(const Pass *p, const void *context, size_t token) {
    int size = ((const Mlp *)context)->gate.outputs;
    rescale(p->buffers.gated + token * size, size, p->buffers.scores[token * LANES]);
}

static void add_mlp(const Pass *p, const Mlp *mlp, float *target) {
    const Buffers *b = &p->buffers;
    normalize_hidden(p, mlp->norm);
    gate_rows(p, b->normed, &mlp->gate, &mlp->up, mlp->activation);
    if (has(&mlp->share)) {
        project(p, b->normed, &(Product){&mlp->share, b->scores, LANES, SIGMOID}, 1);
        for_each_token(p, apply_share, mlp);
    }
    add_product_rows(p, &mlp->down, b->gated, mlp->post_norm, target);
}

// Replace a token's scores by its weight for each expert, which is 0 for all but the chosen ones.
static void route(const Pass *p, const void *context, size_t token) {
    const Experts *e = context;
    int count = e->router.outputs;
    float *scores = p->buffers.scores + token * whole_vectors(count);
    float weights[count], peak = -INFINITY, total = 0, chosen = 0;
    for (int i = 0; i < count; i++) peak = scores[i] > peak ? scores[i] : peak;
    for (int i = 0; i < count; i++) {
        total += weights[i] = expf((scores[i] - peak) * e->router_scale);
        scores[i] = 0;
    }
    for (int k = 0; k < e->num_active; k++) {
        int best = 0;
        for (int i = 1; i < count; i++) best = weights[i] > weights[best] ? i : best;
        chosen += scores[best] = weights[best];
        weights[best] = -1;
    }
    for (int i = 0; i < count; i++) {
        scores[i] *= (e->scales.values ? e->scales.values[i] : 1) / (e->normalises ? chosen : total);
    }
}

static Matrix matrix_of(const Matrix *stack, int expert) {
    Matrix m = *stack;
    size_t panels = 2 * ceil_div(m.outputs, 2 * PANEL);
    m.panels += expert * panels * panel_bytes(stack);
    if (m.bias) m.bias += expert * panels * PANEL;
    return m;
}

typedef struct {
    const float *weights;  // of one expert, for token 0
    int stride;
    float *sums;
} Scatter;

static void gather(const Pass *p, const void *context, size_t row) {
    size_t size = p->model->hidden_size, token = p->buffers.routed[row];
    memcpy(p->buffers.gathered + row * size, p->buffers.normed + token * size, size * sizeof(float));
}

static void scatter(const Pass *p, const void *context, size_t row) {
    const Scatter *s = context;
    size_t size = p->model->hidden_size, token = p->buffers.routed[row];
    const float *x = p->buffers.gathered + row * size;
    float *y = s->sums + token * size, weight = s->weights[token * s->stride];
    for (int i = 0; i < size; i += LANES) store(y + i, load(y + i) + load(x + i) * weight);
}

// Each expert takes all its tokens at once, so its weights are read once in a step.
static void add_experts(const Pass *p, const Experts *e, float *target) {
    const Buffers *b = &p->buffers;
    int size = p->model->hidden_size, stride = whole_vectors(e->router.outputs);
    normalize_hidden(p, e->router_norm.values ? e->router_norm : e->norm);
    project(p, b->normed, &(Product){&e->router, b->scores, stride, ASSIGN}, 1);
    for_each_token(p, route, e);
    if (e->router_norm.values) normalize_hidden(p, e->norm);
    float *sums = e->post_norm.values ? b->branch : target;
    if (sums != target) memset(sums, 0, sizeof *sums * p->tokens * size);
    for (int expert = 0; expert < e->router.outputs; expert++) {
        Pass own = *p;
        own.tokens = own.pieces.count = 0;  // Experts have no adapters.
        for (size_t token = 0; token < p->tokens; token++) {
            if (b->scores[token * stride + expert] != 0) b->routed[own.tokens++] = token;
        }
        if (!own.tokens) continue;
        Matrix gate = matrix_of(&e->gate, expert), up = matrix_of(&e->up, expert);
        Matrix down = matrix_of(&e->down, expert);
        for_each_token(&own, gather, NULL);
        gate_rows(&own, b->gathered, &gate, &up, e->activation);
        project(&own, b->gated, &(Product){&down, b->gathered, size, ASSIGN}, 1);
        for_each_token(&own, scatter, &(Scatter){b->scores + expert, stride, sums});
    }
    if (sums != target) add_rows(p, sums, e->post_norm, target);
}

static void apply_layer_input(const Pass *p, const void *context, size_t token) {
    size_t size = p->model->layer_inputs.norm.size;
    const float *input = p->buffers.layer_inputs + (token * p->model->num_layers + p->index) * size;
    float *x = p->buffers.gated + token * size;
    for (int i = 0; i < size; i += LANES) store(x + i, load(x + i) * load(input + i));
}

static void scale_hidden(const Pass *p, const void *scale, size_t token) {
    size_t size = p->model->hidden_size;
    rescale(p->buffers.hidden + token * size, size, *(const float *)scale);
}

void feed_forward(const Pass *p, const Layer *layer) {
    const Buffers *b = &p->buffers;
    bool has_mlp = has(&layer->mlp.gate), has_experts = has(&layer->experts.gate);
    // Both parts read the hidden states as they were before either.
    float *sums = layer->post_norm.values || (has_mlp && has_experts) ? b->summed : b->hidden;
    if (sums != b->hidden) memset(sums, 0, sizeof *sums * p->tokens * p->model->hidden_size);
    if (has_mlp) add_mlp(p, &layer->mlp, sums);
    if (has_experts) add_experts(p, &layer->experts, sums);
    if (sums != b->hidden) add_rows(p, sums, layer->post_norm, b->hidden);

    const LayerInput *input = &layer->layer_input;
    if (has(&input->gate)) {
        project(p, b->hidden, &(Product){&input->gate, b->gated, input->gate.outputs, GELU}, 1);
        for_each_token(p, apply_layer_input, NULL);
        add_product_rows(p, &input->down, b->gated, input->post_norm, b->hidden);
    }
    if (layer->scale.values) for_each_token(p, scale_hidden, layer->scale.values);
}
