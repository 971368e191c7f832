// 64-bit Arm's NEON with its dot product: 4 lanes.
#include <arm_neon.h>

#define REGISTERS 32

INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }

INLINE vec add_product(vec sum, vec a, vec b) { return vfmaq_f32(sum, a, b); }

INLINE vec load_float16(const half *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void store_float16(half *to, vec x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

INLINE void store_bytes(int8_t *to, ivec x) {
    int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    memcpy(to, &bytes, LANES);
}

INLINE uvec look_up(const uint8_t table[16], uvec indices) {
    return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE four_floats sum_four(vec a, vec b, vec c, vec d) {
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

INLINE float largest_lane(vec x) { return vmaxvq_f32(x); }

#define BYTE_OFFSET 0
#define SHORT_SUMS 0

#define QUADS_AT_ONCE 4  // One register holds so many of x.

INLINE ivec add_dot(ivec sum, const uvec *quants, const int8_t *x, int count, int bits) {
    int8x16_t quads = vld1q_s8(x);
    sum = vdotq_laneq_s32(sum, (int8x16_t)quants[0], quads, 0);
    sum = vdotq_laneq_s32(sum, (int8x16_t)quants[1], quads, 1);
    sum = vdotq_laneq_s32(sum, (int8x16_t)quants[2], quads, 2);
    return vdotq_laneq_s32(sum, (int8x16_t)quants[3], quads, 3);
}

INLINE ivec add_short_dot(ivec sum, uvec a, uvec b) {
    sum = vmlal_laneq_s16(sum, vmovn_s32((ivec)a), (int16x8_t)b, 0);
    return vmlal_laneq_s16(sum, vshrn_n_s32((ivec)a, 16), (int16x8_t)b, 1);
}

INLINE void relax(void) { __asm__ volatile("yield"); }
