// The weight formats: a table of traits, and how each quantised one is unpacked.
//
// A panel holds ggml's own blocks, with the fields of all its outputs side by side. So the code
// below reads like ggml's definitions, and yet each operation serves a vector of outputs.
#pragma once

#include "kernels.h"

#define PANEL (2 * LANES)  // outputs, in two sides
#define RUN 32             // inputs that are unpacked together
#define QUADS (RUN / 4)

static const Traits TRAITS[] = {
    //    inputs, bytes, halves_at, halves, bits, offset, group, has_min
    [F16] = {1, 2, 0, 1},
    [BF16] = {2, 4, 0, 0},
    [Q8_0] = {32, 34, 0, 1, 8, 0, 32},
    [Q4_0] = {32, 18, 0, 1, 4, 8, 32},
    [Q5_0] = {32, 22, 0, 1, 5, 16, 32},
    [Q4_K] = {256, 144, 0, 2, 4, 0, 32, true},
    [Q5_K] = {256, 176, 0, 2, 5, 0, 32, true},
    [Q6_K] = {256, 210, 208, 1, 6, 32, 16},
    [MXFP4] = {32, 18, 0, 1, 5, 12, 32},  // packing.py widens its one byte of scale to a bfloat16.
};
#define EACH_QUANTISED(DO) DO(Q8_0) DO(Q4_0) DO(Q5_0) DO(Q4_K) DO(Q5_K) DO(Q6_K) DO(MXFP4)

INLINE bool is_quantised(Format format) { return TRAITS[format].bits; }

INLINE size_t panel_bytes(const Matrix *matrix) {
    const Traits *traits = &TRAITS[matrix->format];
    return (size_t)matrix->inputs / traits->inputs * traits->bytes * PANEL;
}

// One side of a block in a panel.
typedef struct {
    const half *halves;
    const uvec *words;
} Block;

INLINE Block block_at(const char *start, int side, Format format) {
    const half *halves = (const half *)start;
    return (Block){halves + side * LANES,
                   (const uvec *)(halves + TRAITS[format].halves * PANEL) + side};
}

INLINE vec half_of(Block block, int index) { return load_float16(block.halves + index * PANEL); }
INLINE uvec word_of(Block block, int index) { return block.words[2 * index]; }

// From each byte of a word, take `count` bits that start at bit `from`.
INLINE uvec bits_of(Block block, int word, int from, int count) {
    return word_of(block, word) >> from & 0x01010101u * ((1 << count) - 1);
}

// A run of inputs, for a vector of outputs.
typedef struct {
    uvec quants[QUADS];
    vec scales[2], min;  // a scale for each group
} Run;

// Q4_0 and Q5_0: the low halves of 16 bytes, and then their high halves.
INLINE void unpack_nibbles(Run *run, Block block, int first_word) {
    EACH(q, QUADS) run->quants[q] = bits_of(block, first_word + q % 4, q / 4 * 4, 4);
}

// Q4_K and Q5_K: the first three words hold a scale and a min of 6 bits for each of eight runs.
INLINE void unpack_scale_and_min(Run *run, Block block, int index) {
    uvec both[2];
    EACH(i, 2) {
        both[i] = word_of(block, i) >> index % 4 * 8;
        if (index < 4) both[i] &= 63;
        else both[i] = (both[i] >> 2 & 48) | (word_of(block, 2) >> (index % 4 * 8 + 4 * i) & 15);
    }
    run->scales[0] = half_of(block, 0) * to_float((ivec)both[0]);
    run->min = half_of(block, 1) * to_float((ivec)both[1]);
}

static const uint8_t MXFP4_QUANTS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Unpack the run with this index in its block.
INLINE void unpack(Run *run, Block block, int index, Format format) {
    run->scales[0] = half_of(block, 0);
    switch (format) {
    case Q8_0:
        EACH(q, QUADS) run->quants[q] = word_of(block, q);
        break;
    case Q4_0:
        unpack_nibbles(run, block, 0);
        break;
    case Q5_0:  // Word 0 has each input's fifth bit. The product moves four of them to their bytes.
        unpack_nibbles(run, block, 1);
        EACH(q, QUADS) {
            run->quants[q] |= (word_of(block, 0) >> 4 * q & 15) * 0x02040810 & 0x10101010;
        }
        break;
    case Q4_K:  // Two runs share 32 bytes.
        unpack_scale_and_min(run, block, index);
        EACH(q, QUADS) run->quants[q] = bits_of(block, 3 + index / 2 * 8 + q, index % 2 * 4, 4);
        break;
    case Q5_K:  // As Q4_K, behind 32 bytes that hold a fifth bit for each run.
        unpack_scale_and_min(run, block, index);
        EACH(q, QUADS) {
            uvec low = bits_of(block, 11 + index / 2 * 8 + q, index % 2 * 4, 4);
            run->quants[q] = low | bits_of(block, 3 + q, index, 1) << 4;
        }
        break;
    case Q6_K:  // Four runs share 64 bytes of low bits and 32 of high ones. Scales are signed.
        EACH(q, QUADS) {
            uvec low = bits_of(block, index / 4 * 16 + index % 2 * 8 + q, index % 4 / 2 * 4, 4);
            run->quants[q] = low | bits_of(block, 32 + index / 4 * 8 + q, index % 4 * 2, 2) << 4;
        }
        EACH(group, 2) {
            uvec top = word_of(block, 48 + index / 2) << (24 - 8 * (index % 2 * 2 + group));
            run->scales[group] = half_of(block, 0) * to_float((ivec)top >> 24);
        }
        break;
    case MXFP4:  // Each nibble is a tiny float. Twice its value, plus 12, is a quant of 5 bits.
        unpack_nibbles(run, block, 0);
        EACH(q, QUADS) run->quants[q] = look_up(MXFP4_QUANTS, run->quants[q]);
        run->scales[0] = load_bfloat16(block.halves);
        break;
    default:
        __builtin_unreachable();
    }
}

// One side's weights for input 0 or 1 of a pair, in a 16-bit format.
INLINE vec widen(const half *pair, int input, int side, Format format) {
    if (format == F16) return load_float16(pair + (2 * input + side) * LANES);
    uvec both = ((const uvec *)pair)[side];
    return input ? second_of_pairs(both) : first_of_pairs(both);
}
