// Shares a product among threads: the rows in bands, and each matrix in strips of outputs.
//
// Whatever the shares, each sum takes its terms in the same order, so threads change no bit.
#include "product.h"

#define BAND_BYTES (256 * 1024)  // of rows that stay in the L2 cache while all panels pass
#define MIN_BAND_ROWS 48         // Fewer would wait for the weights.
#define TASKS_PER_THREAD 4
#define ROWS_PER_TASK 16         // to round
#define MIN_ROWS_FOR_BF16 17     // Fewer are bound by memory, so rounding would gain nothing.

typedef struct {
    const Product *products;
    int count, inputs;
    Format format;
    Operands operands;  // for a 16-bit format
    const float *x;
    char *rounded;     // or NULL if x is read as it is
    size_t row_bytes;  // of what is read
    int rows, bands, shares;
} Work;

INLINE size_t integer_row_bytes(int inputs) { return inputs / RUN * sizeof(Activations); }

size_t multiply_scratch(int rows, int inputs) { return (size_t)rows * inputs * sizeof(half); }
_Static_assert(PIECE_ROWS < MIN_ROWS_FOR_BF16, "lora.c has no scratch to round its rows in");
_Static_assert(sizeof(Activations) <= RUN * sizeof(half), "bfloat16 rows are the larger");

void finish_otherwise(Finish finish, vec x, float *y) {
    vec clipped = smaller(splat(7), x);
    // x * (1 + tanh(z)) / 2 is x * sigmoid(2 * z).
    if (finish == GELU) store(y, times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)));
    else if (finish == SIGMOID) store(y, times_sigmoid(splat(1), x));
    else if (finish == CLIPPED_SILU) store(y, times_sigmoid(clipped, 1.702f * clipped));
    else store(y, load(y) * (larger(splat(-7), clipped) + 1));
}

static void round_rows(const void *context, int index) {
    const Work *w = context;
    int band = 0, end = min(w->rows, (index + 1) * ROWS_PER_TASK);
    for (int row = index * ROWS_PER_TASK; row < end; row++) {
        const float *x = w->x + (size_t)row * w->inputs;
        if (!is_quantised(w->format)) {
            round_to_bfloat16(x, w->inputs, (half *)(w->rounded + row * w->row_bytes));
            continue;
        }
        while (row >= boundary(w->rows, w->bands, band + 1)) band++;
        int first = boundary(w->rows, w->bands, band);
        int rows = boundary(w->rows, w->bands, band + 1) - first;
        Activations *rounded = (Activations *)(w->rounded + first * w->row_bytes);
        round_to_bytes(x, w->inputs, w->format, rounded + row - first, rows);
    }
}

// A task takes one band, and the same share of each matrix.
static void multiply_share(const void *context, int index) {
    const Work *w = context;
    int band = index / w->shares, share = index % w->shares;
    Part part = {.first_row = boundary(w->rows, w->bands, band)};
    part.rows = boundary(w->rows, w->bands, band + 1) - part.first_row;
    part.x = (w->rounded ? w->rounded : (const char *)w->x) + part.first_row * w->row_bytes;
    int strip = PANEL * (is_quantised(w->format) ? 1 : tile_width(part.rows));
    for (part.product = w->products; part.product < w->products + w->count; part.product++) {
        int strips = ceil_div(part.product->matrix->outputs, strip);
        part.first_strip = boundary(strips, w->shares, share);
        part.end_strip = boundary(strips, w->shares, share + 1);
        if (is_quantised(w->format)) multiply_integers(&part);
        else multiply_floats(&part, w->operands);
    }
}

static void multiply_alike(const Product *products, int count, const float *x, int rows,
                           void *scratch, int threads) {
    const Matrix *first = products->matrix;
    Work w = {products, count, first->inputs, first->format, .x = x, .rows = rows};
    if (is_quantised(w.format)) {
        w.rounded = scratch, w.row_bytes = integer_row_bytes(w.inputs);
    } else if (BF16_DOT && w.format == BF16 && rows >= MIN_ROWS_FOR_BF16) {
        w.operands = BF16_BY_BF16, w.rounded = scratch, w.row_bytes = w.inputs * sizeof(half);
    } else {
        w.operands = w.format == BF16 ? FLOAT_BY_BF16 : FLOAT_BY_F16;
        w.row_bytes = w.inputs * sizeof(float);
    }
    w.bands = ceil_div(rows, min(MAX_BAND_ROWS, max(MIN_BAND_ROWS, BAND_BYTES / w.row_bytes)));
    w.shares = threads == 1 ? 1 : min(ceil_div(first->outputs, PANEL), threads * TASKS_PER_THREAD);
    if (w.rounded) run_tasks(round_rows, &w, ceil_div(rows, ROWS_PER_TASK), threads);
    run_tasks(multiply_share, &w, w.bands * w.shares, threads);
}

void multiply(const Product *products, int count, const float *x, int rows, void *scratch,
              int threads) {
    // Neighbours of one format share the rounding of x.
    for (int first = 0, end = 1; rows && first < count; first = end++) {
        while (end < count && products[end].matrix->format == products[first].matrix->format) end++;
        multiply_alike(products + first, end - first, x, rows, scratch, threads);
    }
}
