// Products with quantised weights. Rows are rounded to bytes, with a scale for each run of 32.
//
// A run of weights is unpacked into registers once, and all the rows of a band then pass by it.
// Each gives an integer dot product, which is scaled and added to a float sum in the L1 cache.
// So one kernel serves a single token, which waits for memory, and a prompt, which does not.
#include "product.h"

#define SIDES (REGISTERS / 16)                 // of a panel that fit in the registers together
#define TILE_ROWS (QUADS_AT_ONCE < 8 ? 4 : 1)  // that pass together
#define STREAM_AHEAD (LANES == 16 ? 4096 : 1024)  // bytes: the best on Zen 5, and on Zen 3

// What `add_dot` sees on top of each quant.
INLINE int offset_of(Format format) {
    return TRAITS[format].bits == 8 ? BYTE_OFFSET : TRAITS[format].offset;
}

// Add to each lane its neighbour.
INLINE vec sum_pairs(vec x) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof x)));
    return x + (vec)((pairs)x << 32 | (pairs)x >> 32);
}

// With SHORT_SUMS, the first two inputs of each quad in half a run share one 16-bit sum, and the
// last two another. Add up the values that go into each, and give the two results twice.
INLINE four_floats sum_by_short(vec half_run) {
    four_floats quads[LANES / 4], sum = {0};
    memcpy(quads, &half_run, sizeof quads);
    EACH(i, LANES / 4) sum += quads[i];
    return sum + (four_floats){sum[1], sum[0], sum[3], sum[2]};
}

// Raise a run's peak so that no 16-bit sum can overflow. A pair's has the offset in it, so its
// inputs may add up to 128. The longer sums have none: 251, rounded up eight times, fits too.
INLINE vec raise_for_shorts(vec peaks, const float *x) {
    vec sizes[2] = {0};
    EACH(i, RUN / LANES) {
        peaks = larger(peaks, absolute(sum_pairs(load(x + i * LANES))));
        sizes[i * LANES / 16] += absolute(load(x + i * LANES));
    }
    EACH(i, 2) {
        four_floats sums = sum_by_short(sizes[i]) * (127.0f / 251);
        peaks = larger(peaks, larger(splat(sums[0]), splat(sums[2])));
    }
    return peaks;
}

void round_to_bytes(const float *row, int inputs, Format format, Activations *rounded, int rows) {
    const Traits *traits = &TRAITS[format];
    const int has_shorts = SHORT_SUMS && traits->bits == 8;
    for (const float *x = row; x < row + inputs; x += RUN, rounded += rows) {
        vec peaks = splat(1e-30f), sums[2] = {0};
        EACH(i, RUN / LANES) peaks = larger(peaks, absolute(load(x + i * LANES)));
        float peak = largest_lane(has_shorts ? raise_for_shorts(peaks, x) : peaks);
        float factor = 127 / peak;
        EACH(i, RUN / LANES) {
            vec shifted = load(x + i * LANES) * factor + ROUNDER;
            store_bytes(rounded->quants + i * LANES, (ivec)shifted);
            sums[i * LANES / 16] += shifted - ROUNDER;
        }
        // Each half of the run has a sum, since Q6_K has a scale for each.
        four_floats sum = sum_four(sums[0], sums[1], sums[0], sums[1]);
        float total = sum[0] + sum[1];
        rounded->scale = peak * (1.0f / 127) + total * 0;  // The last term passes a NaN on.
        if (traits->has_min) {
            rounded->sum = total * rounded->scale;
        } else if (total == total && has_shorts) {
            EACH(i, 2) {
                four_floats starts = sum_by_short(sums[i]) * -BYTE_OFFSET;
                rounded->starts[i] = (uint16_t)(int)starts[0] | (uint32_t)(int)starts[2] << 16;
            }
        } else if (total == total) {
            rounded->starts[0] = -offset_of(format) * (int)(traits->group == RUN ? total : sum[0]);
            rounded->starts[1] = -offset_of(format) * (int)sum[1];
        }
    }
}

// Find the integer dot product of each lane's weights with one group of a row's inputs.
INLINE void find_dots(ivec dots[TILE_ROWS][SIDES], const Run runs[SIDES], const Activations *x,
                      int rows, int group, Format format) {
    const Traits traits = TRAITS[format];
#if SHORT_SUMS
    if (traits.bits == 8) {
        EACH(r, rows) EACH(s, SIDES) {
            dots[r][s] = (ivec){0};
            EACH(i, 2) {
                dots[r][s] = add_byte_dot(dots[r][s], runs[s].quants + 4 * i, x[r].quants + 16 * i,
                                          x[r].starts + i);
            }
        }
        return;
    }
#endif
    const int quads = traits.group / 4, at_once = min(QUADS_AT_ONCE, quads);
    EACH(r, rows) EACH(s, SIDES) {
        dots[r][s] = offset_of(format) ? (ivec)splat_quad(x[r].starts + group) : (ivec){0};
    }
    EACH(step, quads / at_once) EACH(r, rows) EACH(s, SIDES) {
        int q = group * quads + step * at_once;
        dots[r][s] = add_dot(dots[r][s], runs[s].quants + q, x[r].quants + 4 * q, at_once,
                             traits.bits);
    }
}

// sums[r][s] += x[r] times runs[s]
INLINE void multiply_tile(vec (*sums)[2], int side, const Run runs[SIDES], const Activations *x,
                          int rows, Format format) {
    const Traits traits = TRAITS[format];
    EACH(group, RUN / traits.group) {
        ivec dots[TILE_ROWS][SIDES];
        find_dots(dots, runs, x, rows, group, format);
        EACH(r, rows) EACH(s, SIDES) {
            vec scale = runs[s].scales[group] * x[r].scale;
            vec sum = sums[r][side + s] + to_float(dots[r][s]) * scale;
            sums[r][side + s] = traits.has_min ? sum - runs[s].min * x[r].sum : sum;
        }
    }
}

INLINE void multiply_panel(const Part *part, int panel, int rows, Format format) {
    const Traits traits = TRAITS[format];
    const int runs_in_block = traits.inputs / RUN, run_bytes = traits.bytes * PANEL / runs_in_block;
    const Product *p = part->product;
    const int runs = p->matrix->inputs / RUN;
    const char *weights = p->matrix->panels + (size_t)panel * runs * run_bytes;
    const Activations *x = part->x;
    const float *y = p->y + (size_t)part->first_row * p->stride + panel * PANEL;
    const int fetches = ceil_div(rows, runs);
    vec sums[MAX_BAND_ROWS][2];
    for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);

#pragma GCC unroll 1
    for (unsigned run = 0; run < runs; run++, x += rows) {
        // Fetch a few of the rows that the sums will go to.
        for (int r = run * fetches; rows > 1 && r < min(rows, (run + 1) * fetches); r++) {
            prefetch(y + (size_t)r * p->stride, PANEL * sizeof(float));
        }
        unsigned index = run % runs_in_block;
        const char *block = weights + (size_t)(run - index) * run_bytes;
        // A run reads from all over its block, so the distance counts from the block's end.
        const char *later = weights + (size_t)(run + runs_in_block) * run_bytes + STREAM_AHEAD;
#pragma GCC unroll 1
        for (int side = 0; side < 2; side += SIDES) {
            // A share at a time, since the CPU drops prefetches that come in a burst.
            for (int i = 0; i < run_bytes * SIDES / 2; i += CACHE_LINE) {
                __builtin_prefetch(later + side * run_bytes / 2 + i, 0, 3);
            }
            Run unpacked[SIDES];
            EACH(s, SIDES) unpack(unpacked + s, block_at(block, side + s, format), index, format);
            if (traits.bits == 8) {
                EACH(s, SIDES) EACH(q, QUADS) unpacked[s].quants[q] ^= BYTE_OFFSET * 0x01010101u;
            }
            int r = 0;
            for (; r + TILE_ROWS <= rows; r += TILE_ROWS) {
                multiply_tile(sums + r, side, unpacked, x + r, TILE_ROWS, format);
            }
#pragma GCC unroll 1
            for (; r < rows; r++) multiply_tile(sums + r, side, unpacked, x + r, 1, format);
        }
    }
    for (int r = 0; r < rows; r++) finish_panel(p, part->first_row + r, panel, sums[r]);
}

// Compile a kernel for each format. For a single row, the compiler can leave out the inner loops.
#define DEFINE_KERNEL(format)                                          \
    static void panel_of_##format(const Part *part, int panel) {       \
        if (part->rows == 1) multiply_panel(part, panel, 1, format);   \
        else multiply_panel(part, panel, part->rows, format);          \
    }
EACH_QUANTISED(DEFINE_KERNEL)
#define LIST_KERNEL(format) [format] = panel_of_##format,
static void (*const panel_of[])(const Part *, int) = {EACH_QUANTISED(LIST_KERNEL)};

void multiply_integers(const Part *part) {
    for (int panel = part->first_strip; panel < part->end_strip; panel++) {
        panel_of[part->product->matrix->format](part, panel);
    }
}
