// An attention layer, around the attention itself: its products, norms and RoPE, and its KV.
#include "pass.h"

typedef struct {
    const SelfAttention *layer;
    float *freqs_cis;
    half *kv;
    const int *rows;
} Work;

INLINE int heads_size(const SelfAttention *a) {
    return (a->num_heads + 2 * a->num_kv_heads) * a->head_size;
}

static void find_rotation(const Pass *p, const void *context, size_t token) {
    const Work *w = context;
    const Rope *rope = &w->layer->rope;
    float *freqs_cis = w->freqs_cis + token * 2 * rope->frequencies.size;
    for (int pair = 0; pair < rope->frequencies.size; pair++) {
        float angle = p->buffers.positions[token] * rope->frequencies.values[pair];
        freqs_cis[2 * pair] = cosf(angle);
        freqs_cis[2 * pair + 1] = sinf(angle);
    }
}

// Layers take turns between two kinds of RoPE at most, so each is computed once.
static void find_rotations(Pass *p, Work *w) {
    const float *frequencies = w->layer->rope.frequencies.values;
    int slot = p->rotated[0] && p->rotated[0] != frequencies;
    w->freqs_cis = p->buffers.freqs_cis[slot];
    if (!frequencies || p->rotated[slot] == frequencies) return;
    p->rotated[slot] = frequencies;
    for_each_token(p, find_rotation, w);
}

static void rotate(float *restrict head, const float *restrict freqs_cis, int size, float scale) {
    for (int i = 0; i < size; i += 2) {
        float real = head[i] * scale, imaginary = head[i + 1] * scale;
        head[i] = real * freqs_cis[i] - imaginary * freqs_cis[i + 1];
        head[i + 1] = real * freqs_cis[i + 1] + imaginary * freqs_cis[i];
    }
}

// Make a token's queries ready for attention, and write its KV if the layer has any.
static void place_heads(const Pass *p, const void *context, size_t token) {
    const Work *w = context;
    const SelfAttention *a = w->layer;
    int size = a->head_size, rotated = 2 * a->rope.frequencies.size;
    int kv_heads = has(&a->key) ? a->num_kv_heads : 0, row_size = 2 * kv_heads * size;
    float *heads = p->buffers.heads + token * heads_size(a), eps = p->model->norm_eps;
    float query_scale = LOG2_E * a->scale;
    if (a->rope.growth) {
        query_scale *= 1 + a->rope.growth * logf(1 + p->buffers.positions[token] / a->rope.period);
    }
    for (int h = 0; h < a->num_heads + kv_heads; h++) {
        bool is_query = h < a->num_heads;
        Vector norm = is_query ? a->query_norm : a->key_norm;
        float *head = heads + h * size, scale = is_query ? query_scale : 1;
        if (norm.values) normalize(head, norm, head, eps);
        rotate(head, w->freqs_cis + token * rotated, rotated, scale * a->rope.magnitude);
        for (int i = rotated; i < size; i++) head[i] *= scale;
    }
    float *fresh = heads + a->num_heads * size;
    for (int h = kv_heads; a->normalises_values && h < 2 * kv_heads; h++) {
        rescale(fresh + h * size, size, inverse_rms(fresh + h * size, size, eps));
    }
    for (int i = 0; i < row_size; i += LANES) {
        // Saturate, since one infinite key would turn every later token into NaN.
        vec clipped = larger(splat(-65504), smaller(splat(65504), load(fresh + i)));
        store_float16(w->kv + (size_t)w->rows[token] * row_size + i, clipped);
    }
}

static void apply_gate(const Pass *p, const void *context, size_t token) {
    const Matrix *gate = context;
    for (size_t i = token * gate->outputs; i < (token + 1) * gate->outputs; i += LANES) {
        store(p->buffers.attended + i, load(p->buffers.attended + i) * load(p->buffers.gates + i));
    }
}

void mix_by_attention(Pass *p, const SelfAttention *a) {
    const Buffers *b = &p->buffers;
    Slot slot = p->step->slots[p->index];
    const Group *group = &p->step->groups[slot.group];
    Work w = {a, NULL, group->kv + slot.index * group->layer_size, group->rows};
    int stride = heads_size(a), count = 1;
    float *keys = b->heads + a->query.outputs;
    Product products[MAX_PRODUCTS] = {{&a->query, b->heads, stride, ASSIGN}};
    if (has(&a->key)) {
        products[count++] = (Product){&a->key, keys, stride, ASSIGN};
        products[count++] = (Product){&a->value, keys + a->key.outputs, stride, ASSIGN};
    }
    if (has(&a->gate)) products[count++] = (Product){&a->gate, b->gates, a->gate.outputs, SIGMOID};
    normalize_hidden(p, a->norm);
    project(p, b->normed, products, count);
    find_rotations(p, &w);
    for_each_token(p, place_heads, &w);
    if (p->index == p->model->last_writer) {
        keep_rows(p, b->heads, stride);
        keep_rows(p, b->gates, a->gate.outputs);
        drop_tokens(p);
    }
    attend(p, a, w.kv, group->blocks);
    if (has(&a->gate)) for_each_token(p, apply_gate, &a->gate);
    add_product_rows(p, &a->output, b->attended, a->post_norm, b->hidden);
}
