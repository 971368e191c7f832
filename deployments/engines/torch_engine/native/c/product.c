// Products of float32 rows with 16-bit weights, summed in float32.
//
// A tile of up to 6 rows by 1 or 2 panels keeps its sums in registers, and widens the weights as it
// reads them. The tiles of one panel fetch the next from memory between them, so a few rows cost
// the larger of their arithmetic and the weights' traffic, not the sum.
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define TILE_ROWS 6
#define PAIR (4 * LANES)            // a panel's weights for two inputs
#define BAND_BYTES (256 * 1024)     // of rows that stay in the L2 cache while all panels pass
#define MIN_BAND_ROWS 48            // Fewer would wait for the weights.
#define STREAM_AHEAD 2048           // bytes
#define TASKS_PER_THREAD 4
#define MIN_ROWS_TO_ROUND 17        // Fewer are bound by memory, so rounding would gain nothing.

// What is multiplied: float rows by either kind of weight, or bfloat16 by bfloat16.
typedef enum { FLOAT16, BFLOAT16, BOTH_BFLOAT16 } Format;

typedef struct {
    const Matrix *matrix;
    const float *x;  // With BOTH_BFLOAT16, each element is a pair.
    float *y;
    Finish finish;
    Format format;
    int rows, bands;
    int width;           // panels in a tile
    int strips, shares;  // A strip is `width` panels. A task takes a share of them, for one band.
} Product;

typedef struct {
    int row, panel;
    const char *fetch;  // what to prefetch for the first panel
    int fetch_step;     // in bytes, for each cache line of weights that is read
} Tile;

INLINE vec silu(vec x) { return x / (1 + power_of_two(smaller(splat(126), x * -LOG2_E))); }

INLINE void finish_panel(const Product *p, int row, int panel, vec left, vec right) {
    const Matrix *matrix = p->matrix;
    int column = panel * 2 * LANES;
    if (column >= matrix->outputs) return;  // padding
    if (matrix->bias) {
        left += load(matrix->bias + column);
        right += load(matrix->bias + column + LANES);
    }
    if (p->finish == GATE) {
        store(p->y + ((size_t)row * matrix->outputs + column) / 2, silu(left) * right);
        return;
    }
    float *y = p->y + (size_t)row * matrix->outputs + column;
    store(y, p->finish == ADD ? load(y) + left : left);
    if (column + LANES < matrix->outputs) {
        store(y + LANES, p->finish == ADD ? load(y + LANES) + right : right);
    }
}

// The left or right half of a panel's weights for input 0 or 1 of a pair.
INLINE vec widen(const half *pair, int input, int side, Format format) {
    if (format == FLOAT16) return load_float16(pair + (2 * input + side) * LANES);
    uvec both = ((const uvec *)pair)[side];
    return input ? second_of_pairs(both) : first_of_pairs(both);
}

INLINE void multiply_tile(const Product *p, const Tile *tile, int rows, int width, Format format) {
    size_t inputs = p->matrix->inputs, panel_size = inputs * 2 * LANES;
    size_t stride = format == BOTH_BFLOAT16 ? inputs / 2 : inputs;
    const half *pair = p->matrix->panels + tile->panel * panel_size, *end = pair + panel_size;
    const float *x = p->x + tile->row * stride;
    const char *fetch = tile->fetch;
    ptrdiff_t fetch_step = tile->fetch_step;
    vec sums[TILE_ROWS][4];
    EACH(r, rows) EACH(c, 2 * width) sums[r][c] = splat(0);

    for (; pair < end; pair += PAIR) {
        EACH(line, PAIR * (int)sizeof(half) / CACHE_LINE) {
            EACH(w, width) __builtin_prefetch(fetch + w * panel_size * sizeof(half), 0, 2);
            fetch += fetch_step;
        }
        if (format == BOTH_BFLOAT16) {
            EACH(r, rows) EACH(c, 2 * width) {
                uvec weights = ((const uvec *)(pair + c / 2 * panel_size))[c % 2];
                sums[r][c] = add_pair_products(sums[r][c], weights, (uvec)splat(x[r * stride]));
            }
            x++;
            continue;
        }
        EACH(input, 2) {
            vec weights[4];
            EACH(c, 2 * width) weights[c] = widen(pair + c / 2 * panel_size, input, c % 2, format);
            EACH(r, rows) EACH(c, 2 * width) {
                sums[r][c] = add_product(sums[r][c], weights[c], splat(x[r * stride + input]));
            }
            __asm__("" : "+r"(pair));  // Read the pair again, rather than hold registers for it.
        }
        x += 2;
    }

    vec done[TILE_ROWS][4];
    EACH(r, rows) EACH(c, 2 * width) done[r][c] = sums[r][c];
#pragma GCC unroll 1
    for (int r = 0; r < rows; r++) {
        EACH(w, width) {
            finish_panel(p, tile->row + r, tile->panel + w, done[r][2 * w], done[r][2 * w + 1]);
        }
    }
}

// Two panels need AVX-512's registers, or so few rows that one panel would leave the adders idle.
INLINE int tile_width(int rows) { return LANES == 16 || rows <= 2 ? 2 : 1; }

// Compile a tile for each format and number of rows.
#define DEFINE_TILE(rows)                                                                     \
    static void tile_of_##rows(const Product *p, const Tile *tile) {                          \
        if (p->format == FLOAT16) multiply_tile(p, tile, rows, tile_width(rows), FLOAT16);    \
        if (p->format == BFLOAT16) multiply_tile(p, tile, rows, tile_width(rows), BFLOAT16);  \
        if (BF16_DOT && p->format == BOTH_BFLOAT16)                                           \
            multiply_tile(p, tile, rows, tile_width(rows), BOTH_BFLOAT16);                    \
    }
DEFINE_TILE(1) DEFINE_TILE(2) DEFINE_TILE(3) DEFINE_TILE(4) DEFINE_TILE(5) DEFINE_TILE(6)
static void (*const tile_of[])(const Product *, const Tile *) = {
    NULL, tile_of_1, tile_of_2, tile_of_3, tile_of_4, tile_of_5, tile_of_6,
};

// Where part `index` starts, of `total` things in `parts` nearly equal parts.
INLINE int boundary(int total, int parts, int index) { return (int64_t)total * index / parts; }

static void multiply_share(const void *context, int index) {
    const Product *p = context;
    int band = index / p->shares, share = index % p->shares;
    // Rows are spread evenly, so no tile of a larger product has the 1 or 2 that change its width.
    int all_tiles = ceil_div(p->rows, TILE_ROWS), first_tile = boundary(all_tiles, p->bands, band);
    int tiles = boundary(all_tiles, p->bands, band + 1) - first_tile;
    int short_rows = p->rows / all_tiles, long_tiles = p->rows % all_tiles;
    size_t panel_bytes = (size_t)p->matrix->inputs * 2 * LANES * sizeof(half);
    size_t ahead = tiles == 1 && p->width == 1 ? STREAM_AHEAD : p->width * panel_bytes;
    int fetch_step = ceil_div(CACHE_LINE, tiles);

    int end = boundary(p->strips, p->shares, share + 1);
    for (int strip = boundary(p->strips, p->shares, share); strip < end; strip++) {
        Tile tile = {first_tile * short_rows + min(first_tile, long_tiles), strip * p->width};
        tile.fetch = (const char *)p->matrix->panels + tile.panel * panel_bytes + ahead;
        tile.fetch_step = fetch_step;
        for (int t = first_tile; t < first_tile + tiles; t++) {
            int rows = short_rows + (t < long_tiles);
            tile_of[rows](p, &tile);
            tile.row += rows;
            tile.fetch += panel_bytes / CACHE_LINE * fetch_step;
        }
    }
}

// Return a bfloat16 copy to be freed, or NULL.
static void *round_to_bfloat16(const float *x, size_t count) {
    half *rounded = malloc(count * sizeof(half));
    for (size_t i = 0; rounded && i < count; i++) {
        uint32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        rounded[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return rounded;
}

void multiply(const Matrix *matrix, const float *x, int rows, float *y, Finish finish,
              int threads) {
    if (!rows) return;
    Product p = {matrix, x, y, finish, matrix->is_bfloat16 ? BFLOAT16 : FLOAT16, rows};
    void *rounded = NULL;
    if (BF16_DOT && matrix->is_bfloat16 && rows >= MIN_ROWS_TO_ROUND) {
        rounded = round_to_bfloat16(x, (size_t)rows * matrix->inputs);
        if (rounded) p.x = rounded, p.format = BOTH_BFLOAT16;
    }
    p.bands = ceil_div(rows, max(MIN_BAND_ROWS, BAND_BYTES / sizeof(float) / matrix->inputs));
    p.width = tile_width(rows);
    p.strips = ceil_div(matrix->outputs, p.width * 2 * LANES);
    p.shares = threads == 1 ? 1 : min(p.strips, threads * TASKS_PER_THREAD);
    run_tasks(multiply_share, &p, p.bands * p.shares, threads);
    free(rounded);
}
