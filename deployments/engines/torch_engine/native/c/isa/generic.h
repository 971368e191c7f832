// What an instruction set must supply, in plain C for any number of lanes. The tests build it.

#define REGISTERS (LANES == 8 ? 16 : 32)  // vectors that the CPU holds: this sizes the tiles

// These two may return b, or NaN, if either is NaN.
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }

INLINE vec add_product(vec sum, vec a, vec b) { return sum + a * b; }

INLINE vec load_float16(const half *from) {
    vec x;
    for (int i = 0; i < LANES; i++) x[i] = ((const _Float16 *)from)[i];
    return x;
}

INLINE void store_float16(half *to, vec x) {
    for (int i = 0; i < LANES; i++) ((_Float16 *)to)[i] = x[i];
}

// Keep the lowest byte of each lane.
INLINE void store_bytes(int8_t *to, ivec x) {
    for (int i = 0; i < LANES; i++) to[i] = x[i];
}

// Replace each byte, which is below 16, by that entry of a table.
INLINE uvec look_up(const uint8_t table[16], uvec indices) {
    for (int i = 0; i < 4 * LANES; i++) ((uint8_t *)&indices)[i] = table[((uint8_t *)&indices)[i]];
    return indices;
}

// The sum of the lanes of each of four vectors.
INLINE four_floats sum_four(vec a, vec b, vec c, vec d) {
    four_floats sums = {0};
    for (int i = 0; i < LANES; i++) sums += (four_floats){a[i], b[i], c[i], d[i]};
    return sums;
}

INLINE float largest_lane(vec x) {
    float largest = x[0];
    for (int i = 1; i < LANES; i++) largest = x[i] > largest ? x[i] : largest;
    return largest;
}

// 8-bit quants may need an offset of 128 on each, which makes them unsigned. A set that adds their
// products in 16 bits has SHORT_SUMS, and its `add_byte_dot` takes them in place of `add_dot`.
#define BYTE_OFFSET 0
#define SHORT_SUMS 0

#define QUADS_AT_ONCE 8  // the most that `add_dot` wants in one call

// Each lane of a vector of quants is a quad: the bytes of four inputs, for one output. Add each
// lane's dot product with the 4 * count bytes of x. A quant of under 8 bits is not negative.
INLINE ivec add_dot(ivec sum, const uvec *quants, const int8_t *x, int count, int bits) {
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < 4 * count; i++) {
            sum[lane] += (int8_t)(quants[i / 4][lane] >> i % 4 * 8) * x[i];
        }
    }
    return sum;
}

// Each lane of a and b is two 16-bit integers, and all of b's are alike. Add their dot product.
INLINE ivec add_short_dot(ivec sum, uvec a, uvec b) {
    ivec firsts = ((ivec)(a << 16) >> 16) * ((ivec)(b << 16) >> 16);
    return sum + firsts + ((ivec)a >> 16) * ((ivec)b >> 16);
}

// Tell the CPU that this thread is only waiting.
INLINE void relax(void) {}
