// Attention for several tokens over the same keys: a prefill, a draft tree or a shared prefix.
//
// Each lane is one head of one token. Keys and values are then only ever broadcast, so the cache's
// rows need no transposing, and the softmax needs no sums across lanes.
//
// Both products are of 16-bit integers, two to a lane, which x86 does twice as fast as floats. That
// rounds a key about as finely as float16 rounds its larger elements. No sum can overflow: queries,
// keys and values are scaled by their length, and a chunk's weights by their total.
#include "attention.h"

#define VECTORS 3  // in a bundle
#define BUNDLE (VECTORS * LANES)
#define MAX_BUNDLES (JOB_LANES / BUNDLE)  // that share each rounded chunk
#define FULL 32760.0f                     // what the largest number is scaled to
#define TINY 1e-20f                       // keeps a divisor from being zero

typedef int16_t shorts __attribute__((vector_size(2 * LANES)));

// The lanes that are computed together, with their running softmax.
typedef struct {
    int lanes, vectors;
    int all_first, all_end;  // Every lane sees these keys,
    int any_first, any_end;  // and none sees any outside these.
    ivec first[VECTORS], end[VECTORS];
    uvec tree[VECTORS];
    vec scale[VECTORS], peak[VECTORS], total[VECTORS];
    uvec queries[MAX_HEAD_SIZE / 2][VECTORS];
    vec weighted[MAX_HEAD_SIZE][VECTORS];
} Bundle;

// The keys and values that are computed together, rounded.
typedef struct {
    int first, count, size;
    const half *next[CHUNK];  // the rows of the following chunk
    int key, value;           // where this group's are in a row
    float key_scales[CHUNK], value_scales[CHUNK];
    _Alignas(CACHE_LINE) uint32_t keys[CHUNK * MAX_HEAD_SIZE / 2];  // [keys, pairs of elements]
    uint32_t values[CHUNK / 2 * MAX_HEAD_SIZE];                     // [pairs of keys, elements]
} Chunk;

INLINE void store_shorts(uint32_t *pairs, int index, vec x) {
    shorts narrow = __builtin_convertvector((ivec)(x + ROUNDER), shorts);
    memcpy(pairs + index / 2, &narrow, sizeof narrow);
}

INLINE uvec pair_up(vec first, vec second) {
    return ((uvec)(first + ROUNDER) & 0xffff) | (uvec)(second + ROUNDER) << 16;
}

// Round a query to pairs of 16-bit integers, and return what one unit of them stands for.
INLINE float round_query(const float *query, int size, uint32_t *pairs) {
    vec squares = splat(TINY);
    for (int d = 0; d < size; d += LANES) squares += load(query + d) * load(query + d);
    float length = sqrtf(sum_lanes(squares)), factor = FULL / length;
    for (int d = 0; d < size; d += LANES) store_shorts(pairs, d, load(query + d) * factor);
    return length * (1 / FULL);
}

// Find the scale, and its inverse, of the key or the value that starts at element `at` of each row.
INLINE void measure(const half *const rows[CHUNK], int at, int size, float *scales,
                    float *factors) {
    for (int k = 0; k < CHUNK; k += 4) {
        vec squares[4] = {0};
        for (int d = 0; d < size; d += LANES) {
            EACH(i, 4) {
                vec x = load_float16(rows[k + i] + at + d);
                squares[i] += x * x;
            }
        }
        four_floats sums = sum_four(squares[0], squares[1], squares[2], squares[3]);
        memcpy(scales + k, &sums, sizeof sums);
    }
    for (int k = 0; k < CHUNK; k++) {
        scales[k] = sqrtf(scales[k] + TINY) * (1 / FULL);
        factors[k] = 1 / scales[k];
    }
}

// Each key and each value has a scale of its own, so one that a query cannot see has no effect.
INLINE void round_chunk(Chunk *c, const half *const rows[CHUNK]) {
    const int size = c->size;
    float factors[CHUNK];
    measure(rows, c->key, size, c->key_scales, factors);
    for (int k = 0; k < CHUNK; k++) {
        const half *key = rows[k] + c->key;
        for (int d = 0; d < size; d += LANES) {
            store_shorts(c->keys + k * size / 2, d, load_float16(key + d) * factors[k]);
        }
    }
    measure(rows, c->value, size, c->value_scales, factors);
    for (int k = 0; k < CHUNK; k += 2) {
        const half *first = rows[k] + c->value, *second = rows[k + 1] + c->value;
        for (int d = 0; d < size; d += LANES) {
            *(uvec *)(c->values + k / 2 * size + d) = pair_up(
                load_float16(first + d) * factors[k], load_float16(second + d) * factors[k + 1]);
        }
    }
}

// out[r] = the sum over i of pairs[r * row_step + i * step] . lanes[i]
INLINE void combine(vec out[][VECTORS], const uint32_t *pairs, size_t row_step, size_t step,
                    uvec lanes[][VECTORS], int depth, int rows, int vectors) {
    ivec sums[8][VECTORS];
    EACH(r, rows) EACH(v, vectors) sums[r][v] = (ivec){0};
#pragma GCC unroll 1
    for (int i = 0; i < depth; i++, pairs += step) {
        EACH(r, rows) EACH(v, vectors) {
            sums[r][v] = add_short_dot(sums[r][v], lanes[i][v], splat_quad(pairs + r * row_step));
        }
    }
    EACH(r, rows) EACH(v, vectors) out[r][v] = to_float(sums[r][v]);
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
    const int rows = vectors == 1 || REGISTERS == 32 ? 8 : 4, size = c->size, pairs = size / 2;
    vec scores[CHUNK][VECTORS];
    for (int k = 0; k < CHUNK; k += rows) {
        if (fetches) EACH(r, rows) prefetch(c->next[k + r] + c->key, size * sizeof(half));
        vec sums[8][VECTORS];
        combine(sums, c->keys + k * pairs, pairs, 1, b->queries, pairs, rows, vectors);
        EACH(r, rows) EACH(v, vectors) {
            scores[k + r][v] = sums[r][v] * c->key_scales[k + r] * b->scale[v];
        }
    }
    if (c->count < CHUNK || c->first < b->all_first || c->first + CHUNK > b->all_end) {
        hide_unseen(b, c, scores, vectors);
    }

    // Each score becomes a weight, times its value's scale. `scaled` is the total of those.
    vec peak[VECTORS], total[VECTORS] = {0}, scaled[VECTORS] = {0};
    vec shrink[VECTORS], scale[VECTORS], factor[VECTORS];
    EACH(v, vectors) peak[v] = b->peak[v];
    for (int k = 0; k < CHUNK; k++) EACH(v, vectors) peak[v] = larger(peak[v], scores[k][v]);
    for (int k = 0; k < CHUNK; k++) {
        if (fetches) prefetch(c->next[k] + c->value, size * sizeof(half));
        EACH(v, vectors) {
            vec weight = power_of_two(scores[k][v] - peak[v]);
            total[v] += weight;
            scaled[v] += scores[k][v] = weight * c->value_scales[k];
        }
    }
    EACH(v, vectors) {
        shrink[v] = power_of_two(b->peak[v] - peak[v]);
        b->peak[v] = peak[v];
        b->total[v] = b->total[v] * shrink[v] + total[v];
        scale[v] = (scaled[v] + TINY) * (1 / FULL);
        factor[v] = 1 / scale[v];
    }

    uvec weights[CHUNK / 2][VECTORS];
    for (int k = 0; k < CHUNK; k += 2) {
        EACH(v, vectors) {
            weights[k / 2][v] = pair_up(scores[k][v] * factor[v], scores[k + 1][v] * factor[v]);
        }
    }
    for (int d = 0; d < size; d += rows) {
        vec sums[8][VECTORS];
        combine(sums, c->values + d, 1, size, weights, CHUNK / 2, rows, vectors);
        EACH(r, rows) EACH(v, vectors) {
            vec *weighted = &b->weighted[d + r][v];
            *weighted = *weighted * shrink[v] + sums[r][v] * scale[v];
        }
    }
}

// A job's lanes are numbered through the heads of the group, and then through its queries.
static void open_bundle(Bundle *b, const Attention *a, const Job *job, int kv_head, int lane) {
    int size = a->layer->head_size, group = a->layer->num_heads / a->layer->num_kv_heads;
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
        uint32_t pairs[MAX_HEAD_SIZE / 2];
        b->scale[i / LANES][i % LANES] = round_query(head, size, pairs);
        for (int d = 0; d < size / 2; d++) ((uint32_t *)b->queries[d])[i] = pairs[d];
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
    int size = a->layer->head_size, group = a->layer->num_heads / a->layer->num_kv_heads;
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
    c.size = a->layer->head_size;
    c.key = kv_head * c.size;
    c.value = (a->layer->num_kv_heads + kv_head) * c.size;
    find_rows(a, job, job->first, c.next);
    for (c.first = job->first; c.first < job->end; c.first += CHUNK) {
        c.count = job->end - c.first;
        round_chunk(&c, c.next);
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
    int lanes = job->num_queries * a->layer->num_heads / a->layer->num_kv_heads;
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
