// Vectors of LANES floats or integers, in GCC's and clang's notation.
//
// All that depends on the instruction set is in isa/. Read isa/generic.h first: it says what each
// function there does.
#pragma once

#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// A loop with a constant count, unrolled so that the arrays it indexes live in registers.
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

#define LOG2_E 1.44269504f
#define ROUNDER 0x1.8p23f  // The low bits of x + ROUNDER are round(x).
#define CACHE_LINE 64

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef vec unaligned_vec __attribute__((aligned(4)));
typedef float four_floats __attribute__((vector_size(16)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int whole_vectors(int size) { return ceil_div(size, LANES) * LANES; }

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec x) { *(unaligned_vec *)to = x; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec absolute(vec x) { return (vec)((uvec)x & 0x7fffffff); }
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// Ask for memory to be brought into the L2 cache.
INLINE void prefetch(const void *from, int bytes) {
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const char *)from + i, 0, 2);
}

// The same four bytes in every lane.
INLINE uvec splat_quad(const void *from) {
    uint32_t quad;
    memcpy(&quad, from, sizeof quad);
    return quad + (uvec){0};
}

// Each lane holds a pair of bfloat16, and each of those is the upper half of a float.
INLINE vec first_of_pairs(uvec pairs) { return (vec)(pairs << 16); }
INLINE vec second_of_pairs(uvec pairs) { return (vec)(pairs & 0xffff0000); }

INLINE vec load_bfloat16(const half *from) {
    half __attribute__((vector_size(2 * LANES))) narrow;
    memcpy(&narrow, from, sizeof narrow);
    return first_of_pairs(__builtin_convertvector(narrow, uvec));
}

#if defined(GENERIC)
#include "isa/generic.h"
#elif defined(__aarch64__)
#include "isa/neon.h"
#elif LANES == 16
#include "isa/avx512.h"
#else
#include "isa/avx2.h"
#endif

#ifndef BF16_DOT
#define BF16_DOT 0
#endif
#ifndef HAS_PAIR_PRODUCTS
INLINE vec add_pair_products(vec sum, uvec a, uvec b) {
    return sum + first_of_pairs(a) * first_of_pairs(b) + second_of_pairs(a) * second_of_pairs(b);
}
#endif

INLINE float sum_lanes(vec x) { return sum_four(x, x, x, x)[0]; }

// 2^x for x up to 126, within 4e-6. It is zero below -64, so that nothing later is subnormal.
INLINE vec power_of_two(vec x) {
    const float rounder = ROUNDER + 127;  // A sum with it ends in round(x), as an exponent.
    vec rounded = x + rounder, f = x - (rounded - rounder);
    vec series = 0.00133335581f * f + 0.00961812911f;
    series = (((series * f + 0.0555041087f) * f + 0.240226507f) * f + 0.693147181f) * f + 1;
    return choose(x < -64, splat(0), series * (vec)((uvec)rounded << 23));
}
