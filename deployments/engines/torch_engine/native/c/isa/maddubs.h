// Integer dot products on x86 without VNNI.
//
// MADDUBS multiplies unsigned by signed bytes, and adds neighbours into 16 bits. Such sums are
// added for as long as they must fit, and MADD then adds neighbours again, into 32 bits.

#define BYTE_OFFSET 128
#define SHORT_SUMS 1

#define QUADS_AT_ONCE 8

typedef uint16_t svec __attribute__((vector_size(4 * LANES)));

// Keeps the compiler from computing all the products first, for which it lacks the registers.
INLINE svec add_pairs(svec sum, uvec quants, uvec x) {
    sum += (svec)MADDUBS(quants, x);
    __asm__("" : "+v"(sum));
    return sum;
}

INLINE ivec add_dot(ivec sum, const uvec *quants, const int8_t *x, int count, int bits) {
    const int run = 128 >> bits;  // run * 2 * 2^bits * 127 < 2^15
    svec pairs = {0};
    EACH(i, count) {
        pairs = add_pairs(pairs, quants[i], splat_quad(x + 4 * i));
        if ((i + 1) % run && i + 1 < count) continue;
        sum += (ivec)MADD(pairs, 1 + (svec){0}), pairs = (svec){0};
        __asm__("" : "+v"(sum));
    }
    return sum;
}

// The 16-bit sums wrap around on the way, and end in range because `start` cancels the offset.
INLINE ivec add_byte_dot(ivec sum, const uvec quants[4], const int8_t *x, const int32_t *start) {
    svec pairs = (svec)splat_quad(start);
    EACH(i, 4) pairs = add_pairs(pairs, quants[i], splat_quad(x + 4 * i));
    return sum + (ivec)MADD(pairs, 1 + (svec){0});
}

// Left to itself, the compiler moves sums between registers, and spills them from a full tile.
INLINE ivec add_short_dot(ivec sum, uvec a, uvec b) {
    ivec products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(b), "vm"(a));
    return sum;
}
