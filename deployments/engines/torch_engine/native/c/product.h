// What the two kinds of product share. product.c cuts the work into parts, and gives each to
// product_float.c for 16-bit weights, or to product_integer.c for quantised ones.
#pragma once

#include "formats.h"

#define MAX_BAND_ROWS 128  // Their sums for one panel stay in the L1 cache.

// A band of rows, times some strips of a matrix. A strip is one panel or two.
typedef struct {
    const Product *product;
    const void *x;  // the band, in the form that the product reads
    int first_row, rows;
    int first_strip, end_strip;
} Part;

// product_float.c
typedef enum { FLOAT_BY_F16, FLOAT_BY_BF16, BF16_BY_BF16 } Operands;
void round_to_bfloat16(const float *x, size_t count, half *rounded);
void multiply_floats(const Part *part, Operands operands);
// Two panels need 32 registers, or so few rows that one panel would leave the adders idle.
INLINE int tile_width(int rows) { return REGISTERS == 32 || rows <= 2 ? 2 : 1; }

// A run of one row's inputs, rounded to bytes. A band is laid out as [runs, rows].
typedef struct {
    int8_t quants[RUN];
    float scale;
    union {
        int32_t starts[2];  // -offset * the sum of each group's quants: what its dot starts from.
                            // With SHORT_SUMS, each is two such numbers of 16 bits.
        float sum;          // of the rounded inputs, for a format that has a min
    };
} Activations;

// product_integer.c
void round_to_bytes(const float *row, int inputs, Format format, Activations *rounded, int rows);
void multiply_integers(const Part *part);

INLINE vec times_sigmoid(vec x, vec of) {
    return x / (1 + power_of_two(smaller(splat(126), of * -LOG2_E)));
}
INLINE vec silu(vec x) { return times_sigmoid(x, x); }

// product.c: the other ways to finish, which need not be compiled into every kernel.
void finish_otherwise(Finish finish, vec sum, float *y);

// Take the sums of one row and one panel.
INLINE void finish_panel(const Product *p, int row, int panel, const vec sums[2]) {
    EACH(side, 2) {
        int column = panel * PANEL + side * LANES;
        if (column >= p->matrix->outputs) return;  // padding
        float *y = p->y + (size_t)row * p->stride + column;
        vec sum = p->matrix->bias ? sums[side] + load(p->matrix->bias + column) : sums[side];
        if (p->addend) {
            sum += load(p->addend + (size_t)row * whole_vectors(p->matrix->outputs) + column);
        }
        if (p->finish == ASSIGN) store(y, sum);
        else if (p->finish == ADD) store(y, sum + load(y));
        else if (p->finish == SCALE) store(y, sum * load(y));
        else if (p->finish == SILU) store(y, silu(sum));
        else finish_otherwise(p->finish, sum, y);
    }
}
