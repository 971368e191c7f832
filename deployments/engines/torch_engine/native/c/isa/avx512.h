// AVX-512 F and BW, and perhaps its VNNI and bfloat16 instructions: 16 lanes.
#include <immintrin.h>

#define REGISTERS 32

INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }

INLINE vec add_product(vec sum, vec a, vec b) { return sum + a * b; }

INLINE vec load_float16(const half *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_float16(half *to, vec x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_bytes(int8_t *to, ivec x) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE __m256 fold(vec x) {
    return _mm512_castps512_ps256(x) + (__m256)_mm512_extractf64x4_pd((__m512d)x, 1);
}

INLINE uvec look_up(const uint8_t table[16], uvec indices) {
    __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (uvec)_mm512_shuffle_epi8(repeated, (__m512i)indices);
}

INLINE four_floats sum_four(vec a, vec b, vec c, vec d) {
    __m256 x = _mm256_hadd_ps(_mm256_hadd_ps(fold(a), fold(b)), _mm256_hadd_ps(fold(c), fold(d)));
    return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
}

INLINE float largest_lane(vec x) { return _mm512_reduce_max_ps(x); }

INLINE void relax(void) { _mm_pause(); }

#ifdef __AVX512BF16__
#define BF16_DOT 1
#define HAS_PAIR_PRODUCTS
INLINE vec add_pair_products(vec sum, uvec a, uvec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

#ifdef __AVX512VNNI__
#define VNNI_PREFIX ""
#include "vnni.h"
#else
#define MADDUBS(a, b) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define MADD(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#include "maddubs.h"
#endif
