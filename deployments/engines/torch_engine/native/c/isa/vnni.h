// Integer dot products with VNNI, which multiplies and adds in one instruction.
//
// Given the intrinsics, the compiler copies each sum to another register and back.

#define BYTE_OFFSET 128  // The quants must be unsigned.
#define SHORT_SUMS 0

#define QUADS_AT_ONCE 1  // Each waits for the one before, so other sums should come between them.

INLINE ivec add_dot(ivec sum, const uvec *quants, const int8_t *x, int count, int bits) {
    uvec quad = splat_quad(x);
    __asm__ volatile(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(*quants), "v"(quad));
    return sum;
}

INLINE ivec add_short_dot(ivec sum, uvec a, uvec b) {
    __asm__ volatile(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
