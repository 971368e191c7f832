// Integer dot products with VNNI, whose one instruction multiplies unsigned by signed quads.

#define BYTE_OFFSET 128
#define QUADS_AT_ONCE 1  // Each waits for the one before, so other sums should come between them.

// Given the intrinsic, the compiler copies each sum to another register and back.
INLINE ivec add_dot(ivec sum, const uvec *quants, const int8_t *x, int count, int bits) {
    __asm__ volatile(VPDPBUSD " %2, %1, %0" : "+v"(sum) : "v"(*quants), "v"(splat_quad(x)));
    return sum;
}
