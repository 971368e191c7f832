// AVX2 with FMA and F16C, and perhaps AVX-VNNI: 8 lanes.
#include <immintrin.h>

#define REGISTERS 16

INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }

// Left to itself, the compiler moves sums between registers, and spills them from a full tile.
INLINE vec add_product(vec sum, vec a, vec b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vec load_float16(const half *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE void store_float16(half *to, vec x) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_bytes(int8_t *to, ivec x) {
    __m256i quads = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i low = _mm256_castsi256_si128(quads), high = _mm256_extracti128_si256(quads, 1);
    _mm_storel_epi64((__m128i *)to, _mm_unpacklo_epi32(low, high));
}

INLINE uvec look_up(const uint8_t table[16], uvec indices) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (uvec)_mm256_shuffle_epi8(twice, (__m256i)indices);
}

INLINE four_floats sum_four(vec a, vec b, vec c, vec d) {
    __m256 x = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
}

INLINE float largest_lane(vec x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE void relax(void) { _mm_pause(); }

#ifdef __AVXVNNI__
#define VNNI_PREFIX "%{vex%} "
#include "vnni.h"
#else
#define MADDUBS(a, b) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define MADD(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#include "maddubs.h"
#endif
