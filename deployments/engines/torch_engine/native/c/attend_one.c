// Attention for one token, which is bound by memory. It sees all the keys of its job.
//
// Lanes run along the head. Up to three heads of a group share each key and value that is widened.
#include "attention.h"

#define MAX_HEADS 3  // With four keys, or four vectors of a value, their sums fill the registers.
#define STREAMS (LANES == 16 ? 4 : 1)  // Xeons read four places at once faster than one.

// Fetches the next chunk, a little at a time, from each of its equal parts in turn.
typedef struct {
    const half *const *row;  // in the first part
    int offset, row_size, stream;
} Fetcher;

INLINE void fetch(Fetcher *f, int count) {
    prefetch(f->row[f->stream * (CHUNK / STREAMS)] + f->offset, count * sizeof(half));
    if (++f->stream < STREAMS) return;
    f->stream = 0;
    f->offset += count;
    if (f->offset >= f->row_size) f->row++, f->offset -= f->row_size;
}

typedef struct {
    const half *const *rows;
    int count;       // of rows that are the job's
    int key, value;  // where this group's are in a row
    int size;
    const float *queries;
    Partial *partials[MAX_HEADS];
    Fetcher *fetcher;  // NULL if an earlier part of the group has fetched for it
} Chunk;

INLINE void score(const Chunk *c, float scores[][CHUNK], int heads) {
    for (int first = 0; first < CHUNK; first += 4) {
        if (c->fetcher) EACH(k, 4) fetch(c->fetcher, c->size);
        vec sums[MAX_HEADS][4];
        EACH(h, heads) EACH(k, 4) sums[h][k] = splat(0);
        for (int d = 0; d < c->size; d += LANES) {
            EACH(k, 4) {
                vec key = load_float16(c->rows[first + k] + c->key + d);
                EACH(h, heads) {
                    sums[h][k] = add_product(sums[h][k], key, load(c->queries + h * c->size + d));
                }
            }
        }
        EACH(h, heads) {
            four_floats four = sum_four(sums[h][0], sums[h][1], sums[h][2], sums[h][3]);
            memcpy(scores[h] + first, &four, sizeof four);
        }
    }
}

// Turn scores into weights, and return the factor by which earlier weights shrink.
INLINE float weigh(float scores[CHUNK], int count, Partial *partial) {
    for (int k = count; k < CHUNK; k++) scores[k] = HIDDEN;
    vec peaks = splat(partial->peak), total = splat(0);
    EACH(i, CHUNK / LANES) peaks = larger(peaks, load(scores + i * LANES));
    float peak = largest_lane(peaks), shrink = power_of_two(splat(partial->peak - peak))[0];
    EACH(i, CHUNK / LANES) {
        vec weights = power_of_two(load(scores + i * LANES) - peak);
        store(scores + i * LANES, weights);
        total += weights;
    }
    partial->peak = peak;
    partial->total = partial->total * shrink + sum_lanes(total);
    return shrink;
}

INLINE void add_values(const Chunk *c, float weights[][CHUNK], const float *shrink, int d,
                       int heads, int vectors) {
    vec sums[MAX_HEADS][4];
    EACH(h, heads) EACH(v, vectors) {
        sums[h][v] = load(c->partials[h]->weighted + d + v * LANES) * shrink[h];
    }
    for (int k = 0; k < CHUNK; k++) {
        if (c->fetcher) fetch(c->fetcher, vectors * LANES);
        EACH(v, vectors) {
            vec value = load_float16(c->rows[k] + c->value + d + v * LANES);
            EACH(h, heads) sums[h][v] = add_product(sums[h][v], value, splat(weights[h][k]));
        }
    }
    EACH(h, heads) EACH(v, vectors) store(c->partials[h]->weighted + d + v * LANES, sums[h][v]);
}

INLINE void attend_chunk(const Chunk *c, int heads) {
    float scores[MAX_HEADS][CHUNK], shrink[MAX_HEADS];
    score(c, scores, heads);
    EACH(h, heads) shrink[h] = weigh(scores[h], c->count, c->partials[h]);
    int d = 0;
    for (; d + 4 * LANES <= c->size; d += 4 * LANES) add_values(c, scores, shrink, d, heads, 4);
    for (; d < c->size; d += LANES) add_values(c, scores, shrink, d, heads, 1);
}

void attend_one(const Attention *a, const Job *job) {
    int size = a->layer->head_size, kv_heads = a->layer->num_kv_heads;
    int group = a->layer->num_heads / kv_heads;
    for (int head = 0; head < a->layer->num_heads; head++) {
        Partial *partial = partial_of(a, job->query, head);
        memset(partial, 0, sizeof(Partial) + size * sizeof(float));
        partial->peak = NO_PEAK;
    }
    const half *rows[CHUNK], *next[CHUNK];
    find_rows(a, job, job->first, next);
    for (int first = job->first; first < job->end; first += CHUNK) {
        memcpy(rows, next, sizeof rows);
        find_rows(a, job, first + CHUNK, next);
        // It is asked for as many elements as are read, so it never runs past the last row.
        Fetcher fetcher = {next, 0, 2 * kv_heads * size};
        for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
            for (int member = 0; member < group; member += MAX_HEADS) {
                int head = kv_head * group + member, heads = min(MAX_HEADS, group - member);
                Chunk c = {rows, job->end - first, kv_head * size, (kv_heads + kv_head) * size};
                c.size = size;
                c.queries = query_of(a, job->query, head);
                c.fetcher = member ? NULL : &fetcher;
                for (int h = 0; h < heads; h++) c.partials[h] = partial_of(a, job->query, head + h);
                if (heads == 3) attend_chunk(&c, 3);
                else if (heads == 2) attend_chunk(&c, 2);
                else attend_chunk(&c, 1);
            }
        }
    }
}
