// Products of float32 rows with 16-bit weights, summed in float32.
//
// A tile of up to 6 rows by 1 or 2 panels keeps its sums in registers, and widens the weights as it
// reads them. The tiles of one panel fetch the next from memory between them, so a few rows cost
// the larger of their arithmetic and the weights' traffic, not the sum.
#include "product.h"

#define TILE_ROWS 6
#define PAIR (2 * PANEL)   // a panel's weights for two inputs
#define STREAM_AHEAD 2048  // bytes

typedef struct {
    const Product *product;
    Operands operands;
    const float *x;  // With BF16_BY_BF16, each element is a pair.
    int row, panel;
    const char *fetch;  // what to prefetch for the first panel
    int fetch_step;     // in bytes, for each cache line of weights that is read
} Tile;

void round_to_bfloat16(const float *x, size_t count, half *rounded) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        rounded[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

INLINE size_t row_size(const Matrix *matrix, Operands operands) {
    return operands == BF16_BY_BF16 ? matrix->inputs / 2 : matrix->inputs;
}

INLINE void multiply_tile(const Tile *tile, int rows, int width, Operands operands) {
    const Matrix *matrix = tile->product->matrix;
    size_t panel_size = (size_t)matrix->inputs * PANEL, stride = row_size(matrix, operands);
    const half *pair = (const half *)matrix->panels + tile->panel * panel_size;
    const half *end = pair + panel_size;
    const float *x = tile->x;
    const char *fetch = tile->fetch;
    const int lines = ceil_div(PAIR * sizeof(half), CACHE_LINE);
    ptrdiff_t fetch_step = tile->fetch_step * PAIR * sizeof(half) / (lines * CACHE_LINE);
    vec sums[TILE_ROWS][4];
    EACH(r, rows) EACH(c, 2 * width) sums[r][c] = splat(0);

    for (; pair < end; pair += PAIR) {
        EACH(line, lines) {
            EACH(w, width) __builtin_prefetch(fetch + w * panel_size * sizeof(half), 0, 2);
            fetch += fetch_step;
        }
        if (operands == BF16_BY_BF16) {
            EACH(r, rows) EACH(c, 2 * width) {
                uvec weights = ((const uvec *)(pair + c / 2 * panel_size))[c % 2];
                sums[r][c] = add_pair_products(sums[r][c], weights, splat_quad(x + r * stride));
            }
            x++;
            continue;
        }
        EACH(input, 2) {
            vec weights[4];
            Format format = operands == FLOAT_BY_F16 ? F16 : BF16;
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
        EACH(w, width) finish_panel(tile->product, tile->row + r, tile->panel + w, done[r] + 2 * w);
    }
}

// Compile a tile for each kind of operands and number of rows.
#define DEFINE_TILE(rows)                                                                      \
    static void tile_of_##rows(const Tile *t) {                                                \
        if (t->operands == FLOAT_BY_F16) multiply_tile(t, rows, tile_width(rows), FLOAT_BY_F16);   \
        if (t->operands == FLOAT_BY_BF16) multiply_tile(t, rows, tile_width(rows), FLOAT_BY_BF16); \
        if (BF16_DOT && t->operands == BF16_BY_BF16)                                           \
            multiply_tile(t, rows, tile_width(rows), BF16_BY_BF16);                            \
    }
DEFINE_TILE(1) DEFINE_TILE(2) DEFINE_TILE(3) DEFINE_TILE(4) DEFINE_TILE(5) DEFINE_TILE(6)
static void (*const tile_of[])(const Tile *) = {
    NULL, tile_of_1, tile_of_2, tile_of_3, tile_of_4, tile_of_5, tile_of_6,
};

void multiply_floats(const Part *part, Operands operands) {
    const Matrix *matrix = part->product->matrix;
    // Rows are spread evenly, so no tile of a larger band has the 1 or 2 that change its width.
    int tiles = ceil_div(part->rows, TILE_ROWS), width = tile_width(part->rows);
    int short_rows = part->rows / tiles, long_tiles = part->rows % tiles;
    size_t bytes = panel_bytes(matrix);
    size_t ahead = tiles == 1 && width == 1 ? STREAM_AHEAD : width * bytes;
    for (int strip = part->first_strip; strip < part->end_strip; strip++) {
        Tile tile = {part->product, operands, part->x, part->first_row, strip * width};
        tile.fetch = matrix->panels + tile.panel * bytes + ahead;
        tile.fetch_step = ceil_div(CACHE_LINE, tiles);
        for (int t = 0; t < tiles; t++) {
            int rows = short_rows + (t < long_tiles);
            tile_of[rows](&tile);
            tile.row += rows;
            tile.x += rows * row_size(matrix, operands);
            tile.fetch += bytes / CACHE_LINE * tile.fetch_step;
        }
    }
}
