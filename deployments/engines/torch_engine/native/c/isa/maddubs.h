// Integer dot products on x86 without VNNI.
//
// MADDUBS multiplies unsigned by signed bytes, and adds neighbours into 16 bits. Such sums are
// added for as long as they must fit, and MADD then adds neighbours again, into 32 bits.

// With 8-bit quants even one pair could overflow, so each goes in as two unsigned ones of 4 bits.
#define BYTE_OFFSET 128
INLINE void prepare_bytes(uvec *quants) {
    EACH(i, 8) {
        quants[8 + i] = (quants[i] >> 4 & 0x0f0f0f0f) ^ 0x08080808;
        quants[i] &= 0x0f0f0f0f;
        __asm__("" : "+v"(quants[i]), "+v"(quants[8 + i]));  // Once, and not again for each row.
    }
}

#define QUADS_AT_ONCE 8

typedef int16_t svec __attribute__((vector_size(4 * LANES)));

// Keeps the compiler from computing all the products first, for which it lacks the registers.
INLINE svec add_pairs(svec sum, uvec quants, uvec x) {
    sum += (svec)MADDUBS(quants, x);
    __asm__("" : "+v"(sum));
    return sum;
}

INLINE ivec widen_pairs(svec sum, int16_t factor) { return (ivec)MADD(sum, factor + (svec){0}); }

INLINE ivec add_dot(ivec sum, const uvec *quants, const int8_t *x, int count, int bits) {
    svec low = {0}, high = {0};
    if (bits == 8) {
        EACH(i, count) {
            uvec quad = splat_quad(x + 4 * i);
            low = add_pairs(low, quants[i], quad);
            high = add_pairs(high, quants[8 + i], quad);
        }
        return sum + widen_pairs(low, 1) + widen_pairs(high, 16);
    }
    const int run = 128 >> bits;  // run * 2 * 2^bits * 127 < 2^15
    EACH(i, count) {
        low = add_pairs(low, quants[i], splat_quad(x + 4 * i));
        if ((i + 1) % run == 0 || i + 1 == count) sum += widen_pairs(low, 1), low = (svec){0};
    }
    return sum;
}

// Left to itself, the compiler moves sums between registers, and spills them from a full tile.
INLINE ivec add_short_dot(ivec sum, uvec a, uvec b) {
    ivec products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(b), "vm"(a));
    return sum;
}
