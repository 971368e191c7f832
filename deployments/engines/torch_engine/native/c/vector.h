// Vectors of LANES floats. All that depends on the instruction set is in this file.
//
// Sixteen lanes and BF16_DOT also compile, slowly, for AVX2, so that any machine can test them.
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
// A loop with a constant count, unrolled so that the arrays it indexes live in registers.
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef uint16_t half;  // the bits of a float16 or a bfloat16
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef vec unaligned_vec __attribute__((aligned(4)));
typedef union {
    vec whole;
    __m256 part[LANES / 8];
} Parts;

#define LOG2_E 1.44269504f
#define CACHE_LINE 64

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec x) { *(unaligned_vec *)to = x; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// `larger` and `smaller` return b if either is NaN.
#ifdef __AVX512F__
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec load_float16(const half *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}
#else
INLINE vec larger(vec a, vec b) {
    Parts x = {a}, y = {b};
    EACH(i, LANES / 8) x.part[i] = _mm256_max_ps(x.part[i], y.part[i]);
    return x.whole;
}
INLINE vec smaller(vec a, vec b) {
    Parts x = {a}, y = {b};
    EACH(i, LANES / 8) x.part[i] = _mm256_min_ps(x.part[i], y.part[i]);
    return x.whole;
}
INLINE vec load_float16(const half *from) {
    Parts x;
    EACH(i, LANES / 8) x.part[i] = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from + i));
    return x.whole;
}
#endif

// Left to itself, the compiler moves sums between registers, and spills them from a full tile.
INLINE vec add_product(vec sum, vec a, vec b) {
#if LANES == 8
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// Saturates, since one infinite key would turn every later token into NaN.
INLINE void store_float16(half *to, vec x) {
    Parts y = {larger(splat(-65504), smaller(splat(65504), x))};
    EACH(i, LANES / 8) {
        _mm_storeu_si128((__m128i *)to + i, _mm256_cvtps_ph(y.part[i], _MM_FROUND_TO_NEAREST_INT));
    }
}

// Each lane holds a pair of bfloat16, and each of those is the upper half of a float.
INLINE vec first_of_pairs(uvec pairs) { return (vec)(pairs << 16); }
INLINE vec second_of_pairs(uvec pairs) { return (vec)(pairs & 0xffff0000); }
INLINE vec add_pair_products(vec sum, uvec a, uvec b) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return sum + first_of_pairs(a) * first_of_pairs(b) + second_of_pairs(a) * second_of_pairs(b);
#endif
}

INLINE __m256 fold(vec x) {
    Parts y = {x};
    EACH(i, LANES / 8 - 1) y.part[0] += y.part[i + 1];
    return y.part[0];
}

// The sum of the lanes of each of four vectors.
INLINE __m128 sum_four(vec a, vec b, vec c, vec d) {
    __m256 x = _mm256_hadd_ps(_mm256_hadd_ps(fold(a), fold(b)), _mm256_hadd_ps(fold(c), fold(d)));
    return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
}
INLINE float sum_lanes(vec x) { return sum_four(x, x, x, x)[0]; }

INLINE float largest_lane(vec x) {
    Parts y = {x};
    __m256 eight = _mm256_max_ps(y.part[0], y.part[LANES / 8 - 1]);
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

// 2^x for x up to 126, within 4e-6. It is zero below -64, so that nothing later is subnormal.
INLINE vec power_of_two(vec x) {
    const float rounder = 0x1.8p23f + 127;  // A sum with it ends in round(x), as an exponent.
    vec rounded = x + rounder, f = x - (rounded - rounder);
    vec series = 0.00133335581f * f + 0.00961812911f;
    series = (((series * f + 0.0555041087f) * f + 0.240226507f) * f + 0.693147181f) * f + 1;
    return choose(x < -64, splat(0), series * (vec)((uvec)rounded << 23));
}
