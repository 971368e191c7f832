// Attention for several tokens over the same keys: a prefill, a draft tree or a shared prefix.
//
// Each lane is one head of one token. Keys and values are then only ever broadcast, so the cache's
// rows need no transposing, and the softmax needs no sums across lanes.
#include "attention.h"

#define VECTORS 3  // in a bundle
#define BUNDLE (VECTORS * LANES)
#define MAX_BUNDLES (96 / BUNDLE)  // that share each widened chunk

typedef struct {
    int lanes, vectors;
    int all_first, all_end;  // Every lane sees these keys,
    int any_first, any_end;  // and none sees any outside these.
    ivec first[VECTORS], end[VECTORS];
    uvec tree[VECTORS];
    vec peak[VECTORS], total[VECTORS];
    vec queries[MAX_HEAD_SIZE][VECTORS], weighted[MAX_HEAD_SIZE][VECTORS];
} Bundle;

typedef struct {
    int first, count, size;
    const half *next[CHUNK];  // the rows of the following chunk
    int key, value;           // where this group's are in a row
    _Alignas(CACHE_LINE) float keys[CHUNK * MAX_HEAD_SIZE], values[CHUNK * MAX_HEAD_SIZE];
} Chunk;

// out[r] = out[r] * shrink + the sum over i of scalars[r * row_step + i * step] * lanes[i]
INLINE void combine(vec out[][VECTORS], const vec *shrink, const float *scalars, size_t row_step,
                    size_t step, vec lanes[][VECTORS], int depth, int rows, int vectors) {
    vec sums[8][VECTORS];
    EACH(r, rows) EACH(v, vectors) sums[r][v] = shrink ? out[r][v] * shrink[v] : splat(0);
#pragma GCC unroll 2
    for (int i = 0; i < depth; i++, scalars += step) {
        EACH(r, rows) EACH(v, vectors) {
            sums[r][v] = add_product(sums[r][v], lanes[i][v], splat(scalars[r * row_step]));
        }
    }
    EACH(r, rows) EACH(v, vectors) out[r][v] = sums[r][v];
}

INLINE void hide_unseen(const Bundle *b, const Chunk *c, vec scores[][VECTORS], int vectors) {
    for (int k = 0; k < CHUNK; k++) {
        EACH(v, vectors) {
            int key = c->first + k;
            ivec node = key - b->end[v];
            ivec is_ancestor = (node < 32) & ((b->tree[v] >> (uvec)(node & 31) & 1) != 0);
            ivec seen = (key >= b->first[v]) & ((node < 0) | is_ancestor);
            scores[k][v] = k < c->count ? choose(seen, scores[k][v], splat(HIDDEN)) : splat(HIDDEN);
        }
    }
}

INLINE void attend_chunk(Bundle *b, const Chunk *c, bool fetches, int vectors) {
    const int rows = vectors == 1 || REGISTERS == 32 ? 8 : 4, size = c->size;
    vec scores[CHUNK][VECTORS], shrink[VECTORS];
    for (int k = 0; k < CHUNK; k += rows) {
        if (fetches) EACH(r, rows) prefetch(c->next[k + r] + c->key, size * sizeof(half));
        combine(scores + k, NULL, c->keys + k * size, size, 1, b->queries, size, rows, vectors);
    }
    if (c->count < CHUNK || c->first < b->all_first || c->first + CHUNK > b->all_end) {
        hide_unseen(b, c, scores, vectors);
    }

    vec peak[VECTORS], total[VECTORS];
    EACH(v, vectors) peak[v] = b->peak[v];
    for (int k = 0; k < CHUNK; k++) EACH(v, vectors) peak[v] = larger(peak[v], scores[k][v]);
    EACH(v, vectors) {
        shrink[v] = power_of_two(b->peak[v] - peak[v]);
        total[v] = b->total[v] * shrink[v];
    }
    for (int k = 0; k < CHUNK; k++) {
        if (fetches) prefetch(c->next[k] + c->value, size * sizeof(half));
        EACH(v, vectors) total[v] += scores[k][v] = power_of_two(scores[k][v] - peak[v]);
    }
    EACH(v, vectors) b->peak[v] = peak[v], b->total[v] = total[v];

    for (int d = 0; d < size; d += rows) {
        combine(b->weighted + d, shrink, c->values + d, 1, size, scores, CHUNK, rows, vectors);
    }
}

// A job's lanes are numbered through the heads of the group, and then through its queries.
static void open_bundle(Bundle *b, const Attention *a, const Job *job, int kv_head, int lane) {
    int size = a->model->head_size, group = a->model->num_heads / a->model->num_kv_heads;
    b->lanes = min(BUNDLE, job->num_queries * group - lane);
    b->vectors = ceil_div(b->lanes, LANES);
    b->all_first = b->any_end = 0;
    b->all_end = b->any_first = INT32_MAX;
    EACH(v, VECTORS) b->peak[v] = splat(NO_PEAK), b->total[v] = splat(0);
    memset(b->weighted, 0, size * sizeof b->weighted[0]);
    for (int i = 0; i < b->vectors * LANES; i++) {
        int source = lane + min(i, b->lanes - 1), index = job->query + source / group;
        const Query *query = &a->plan->queries[index];
        const float *head = query_of(a, index, kv_head * group + source % group);
        for (int d = 0; d < size; d++) ((float *)b->queries[d])[i] = head[d];
        b->first[i / LANES][i % LANES] = query->first;
        b->end[i / LANES][i % LANES] = query->end;
        b->tree[i / LANES][i % LANES] = query->tree;
        b->all_first = max(b->all_first, query->first);
        b->all_end = min(b->all_end, query->end);
        b->any_first = min(b->any_first, query->first);
        b->any_end = max(b->any_end, query->end + (query->tree ? 32 : 0));
    }
}

static void close_bundle(const Bundle *b, const Attention *a, const Job *job, int kv_head,
                         int lane) {
    int size = a->model->head_size, group = a->model->num_heads / a->model->num_kv_heads;
    for (int i = 0; i < b->lanes; i++) {
        int index = job->query + (lane + i) / group;
        Partial *partial = partial_of(a, index, kv_head * group + (lane + i) % group);
        partial->peak = b->peak[i / LANES][i % LANES];
        partial->total = b->total[i / LANES][i % LANES];
        for (int d = 0; d < size; d++) partial->weighted[d] = ((const float *)b->weighted[d])[i];
    }
}

static void attend_bundles(Bundle *bundles, int count, const Attention *a, const Job *job,
                           int kv_head) {
    Chunk c;
    int size = c.size = a->model->head_size;
    c.key = kv_head * size;
    c.value = (a->model->num_kv_heads + kv_head) * size;
    find_rows(a, job, job->first, c.next);
    for (c.first = job->first; c.first < job->end; c.first += CHUNK) {
        c.count = job->end - c.first;
        for (int k = 0; k < CHUNK; k++) {
            const half *key = c.next[k] + c.key, *value = c.next[k] + c.value;
            for (int d = 0; d < size; d += LANES) {
                store(c.keys + k * size + d, load_float16(key + d));
                store(c.values + k * size + d, load_float16(value + d));
            }
        }
        find_rows(a, job, c.first + CHUNK, c.next);
        for (Bundle *b = bundles; b < bundles + count; b++) {
            if (c.first >= b->any_end || c.first + CHUNK <= b->any_first) continue;
            if (b->vectors == 3) attend_chunk(b, &c, b == bundles, 3);
            else if (b->vectors == 2) attend_chunk(b, &c, b == bundles, 2);
            else attend_chunk(b, &c, b == bundles, 1);
        }
    }
}

void attend_many(const Attention *a, const Job *job, int kv_head) {
    int lanes = job->num_queries * a->model->num_heads / a->model->num_kv_heads;
    Bundle bundles[MAX_BUNDLES];
    for (int lane = 0; lane < lanes; lane += MAX_BUNDLES * BUNDLE) {
        int count = min(MAX_BUNDLES, ceil_div(lanes - lane, BUNDLE));
        for (int i = 0; i < count; i++) {
            open_bundle(bundles + i, a, job, kv_head, lane + i * BUNDLE);
        }
        attend_bundles(bundles, count, a, job, kv_head);
        for (int i = 0; i < count; i++) {
            close_bundle(bundles + i, a, job, kv_head, lane + i * BUNDLE);
        }
    }
}
