// A gated delta layer. Each value head has a memory S, of [value size, key size], and for a token:
//
//     S *= decay;   S += outer(beta * (value - S key), key);   output = S query
//
// A segment reads one page of state and writes another, so that the first stays as it was.
#include "pass.h"
#include "product.h"

#define TILE 4                 // rows of S that are computed together
#define BAND_BYTES (16 << 10)  // of S, which stay in the L1 cache while a segment's tokens pass

typedef struct {
    const Pass *pass;
    const GatedDelta *layer;
} Work;

INLINE float *state_at(const Work *w, int page) {
    const Step *step = w->pass->step;
    int64_t index = step->slots[w->pass->index].index;
    return step->states + page * step->page_size + index * w->layer->state_size;
}

// The projection of a segment's token. Those before its first are at the start of the state.
INLINE const float *qkv_at(const Work *w, const Segment *s, int token) {
    size_t channels = w->layer->qkv.outputs;
    if (token >= 0) return w->pass->buffers.heads + (s->first + token) * channels;
    return state_at(w, s->source) + (w->layer->conv_width - 1 + token) * channels;
}

// Convolve one head of queries, keys or values over time, from `heads` into `mixed`.
static void convolve(const void *context, int head) {
    const Work *w = context;
    const GatedDelta *d = w->layer;
    const Step *step = w->pass->step;
    int value_head = head - 2 * d->num_key_heads, width = d->conv_width;
    int size = value_head < 0 ? d->key_size : d->value_size;
    size_t channels = d->qkv.outputs, start = head * d->key_size;
    if (value_head >= 0) start = 2 * d->num_key_heads * d->key_size + value_head * size;
    for (const Segment *s = step->segments; s < step->segments + step->num_segments; s++) {
        for (int token = 0; token < s->count; token++) {
            const float *rows[MAX_CONV_WIDTH];
            for (int j = 0; j < width; j++) rows[j] = qkv_at(w, s, token - width + 1 + j) + start;
            float *y = w->pass->buffers.mixed + (s->first + token) * channels + start;
            if (token + 2 < s->count) prefetch(rows[width - 1] + 2 * channels, size * sizeof *y);
            for (int i = 0; i < size; i += LANES) {
                vec sum = splat(0);
                for (int j = 0; j < width; j++) {
                    sum += load(rows[j] + i) * load(d->conv.values + j * channels + start + i);
                }
                store(y + i, silu(sum));
            }
            if (value_head >= 0) continue;
            float scale = head < d->num_key_heads ? 1 / sqrtf(size) : 1;
            rescale(y, size, scale / sqrtf(dot(y, y, size) + 1e-6f));
        }
        for (int j = 0; j < width - 1; j++) {
            const float *row = qkv_at(w, s, s->count - width + 1 + j);
            memcpy(state_at(w, s->target) + j * channels + start, row + start, size * sizeof *row);
        }
    }
}

// Turn each head's alpha, which follows the betas, into its decay.
static void find_decays(const Pass *p, const void *context, size_t token) {
    const GatedDelta *d = context;
    float *alphas = p->buffers.scores + (2 * token + 1) * whole_vectors(d->num_value_heads);
    for (int head = 0; head < d->num_value_heads; head++) {
        float x = alphas[head] + d->alpha_bias.values[head];
        alphas[head] = expf(d->decay.values[head] * (x > 20 ? x : log1pf(expf(x))));
    }
}

typedef struct {
    const float *query, *key;
    float beta, decay, query_by_key;
} Token;

// The output follows from the old memory, so one pass over it finds both of its products.
INLINE four_floats update_tile(const Token *t, four_floats values, const float *from, float *to,
                               int size) {
    vec by_key[TILE] = {0}, by_query[TILE] = {0};
    for (int i = 0; i < size; i += LANES) {
        vec key = load(t->key + i), query = load(t->query + i);
        EACH(r, TILE) {
            vec old = load(from + r * size + i);
            by_key[r] = add_product(by_key[r], old, key);
            by_query[r] = add_product(by_query[r], old, query);
        }
    }
    four_floats recalled = sum_four(by_key[0], by_key[1], by_key[2], by_key[3]) * t->decay;
    four_floats change = (values - recalled) * t->beta;
    vec changes[TILE], decay = splat(t->decay);
    EACH(r, TILE) changes[r] = splat(change[r]);
    for (int i = 0; i < size; i += LANES) {
        vec key = load(t->key + i);
        EACH(r, TILE) store(to + r * size + i, load(from + r * size + i) * decay + changes[r] * key);
    }
    four_floats old = sum_four(by_query[0], by_query[1], by_query[2], by_query[3]);
    return old * t->decay + change * t->query_by_key;
}

// Pass a segment's tokens by some rows of one head's memory.
static void update_band(const Work *w, const Segment *s, int head, int first_row, int end_row) {
    const GatedDelta *d = w->layer;
    const Buffers *b = &w->pass->buffers;
    int size = d->key_size, keys = d->num_key_heads * size, values = head * d->value_size;
    int key_head = d->cycles_keys ? head % d->num_key_heads
                                  : head / (d->num_value_heads / d->num_key_heads);
    size_t channels = d->qkv.outputs, scores = whole_vectors(d->num_value_heads);
    size_t start = (d->conv_width - 1) * channels + (size_t)values * size;
    const float *from = state_at(w, s->source) + start;
    float *to = state_at(w, s->target) + start;
    for (size_t token = s->first; token < s->first + s->count; token++, from = to) {
        const float *mixed = b->mixed + token * channels, *query = mixed + key_head * size;
        const float *beta = b->scores + 2 * token * scores + head;
        Token t = {query, query + keys, beta[0], beta[scores], dot(query, query + keys, size)};
        float *output = b->attended + token * d->output.inputs + values;
        if (token + 1 < s->first + s->count) {
            prefetch(t.query + channels, size * sizeof *to);
            prefetch(t.key + channels, size * sizeof *to);
            prefetch(mixed + channels + 2 * keys + values + first_row, (end_row - first_row) * 4);
        }
        for (int row = first_row; row < end_row; row += TILE) {
            four_floats four;
            memcpy(&four, mixed + 2 * keys + values + row, sizeof four);
            four = update_tile(&t, four, from + row * size, to + row * size, size);
            memcpy(output + row, &four, sizeof four);
        }
    }
}

static void update_head(const void *context, int head) {
    const Work *w = context;
    const Step *step = w->pass->step;
    int rows = w->layer->value_size;
    int band = TILE * max(1, BAND_BYTES / (TILE * w->layer->key_size * sizeof(float)));
    for (const Segment *s = step->segments; s < step->segments + step->num_segments; s++) {
        for (int row = 0; row < rows; row += band) update_band(w, s, head, row, min(rows, row + band));
    }
}

static void normalize_and_gate(const Pass *p, const void *context, size_t token) {
    const GatedDelta *d = context;
    int width = d->output.inputs;
    float *x = p->buffers.attended + token * width, *gates = p->buffers.gates + token * width;
    for (int at = 0; at < width; at += d->value_size) {
        normalize(x + at, d->head_norm, x + at, p->model->norm_eps);
    }
    for (int i = 0; i < width; i += LANES) store(x + i, load(x + i) * load(gates + i));
}

void mix_by_delta_rule(Pass *p, const GatedDelta *d) {
    const Buffers *b = &p->buffers;
    int scores = whole_vectors(d->num_value_heads), threads = p->step->threads;
    Product products[] = {
        {&d->qkv, b->heads, d->qkv.outputs, ASSIGN},
        {&d->gate, b->gates, d->gate.outputs, SILU},
        {&d->beta, b->scores, 2 * scores, SIGMOID},
        {&d->alpha, b->scores + scores, 2 * scores, ASSIGN},
    };
    normalize_hidden(p, d->norm);
    project(p, b->normed, products, 4);
    for_each_token(p, find_decays, d);
    Work w = {p, d};
    run_tasks(convolve, &w, 2 * d->num_key_heads + d->num_value_heads, threads);
    run_tasks(update_head, &w, d->num_value_heads, threads);
    for_each_token(p, normalize_and_gate, d);
    if (p->index == p->model->last_writer) {
        keep_rows(p, b->attended, d->output.inputs);
        drop_tokens(p);
    }
    add_product_rows(p, &d->output, b->attended, (Vector){0}, b->hidden);
}
