// Vectors as wide as the machine's. Only this file knows instruction sets; each has a portable branch.
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

// A tile is TILE_ROWS by two vectors of sums, which must leave a few registers for the operands.
#if defined(__AVX512BW__)
#define LANES 16
#define TILE_ROWS 8
#define X86(name) _mm512_##name
typedef __m512i x86_ints;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define TILE_ROWS 6
#define X86(name) _mm256_##name
typedef __m256i x86_ints;
#elif defined(__aarch64__)
#define LANES 4
#define TILE_ROWS 8
#else
#define LANES 4
#define TILE_ROWS 4
#endif

#define PANEL (2 * LANES)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#define MAX_ROWS 8  // on any machine

// Runs `call` with ROWS as a constant equal to `rows`, so that the tile's sums stay in registers.
// clang-format off
#define ROWS_CASE(n, most, call) case n: if (n <= most) { enum { ROWS = n }; call; } break;
#define WITH_CONSTANT_ROWS(rows, most, call)                                                         \
    switch (rows) {                                                                                  \
        ROWS_CASE(1, most, call) ROWS_CASE(2, most, call) ROWS_CASE(3, most, call)                   \
        ROWS_CASE(4, most, call) ROWS_CASE(5, most, call) ROWS_CASE(6, most, call)                   \
        ROWS_CASE(7, most, call) ROWS_CASE(8, most, call)                                            \
    }
// clang-format on

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

INLINE floats load(const void *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, floats v) { memcpy(to, &v, sizeof v); }

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

// Spelled out on x86, where compilers fuse some loops and not others, and a row would depend on its tile.
INLINE floats multiply_add(floats a, floats b, floats sum) {
#ifdef X86
    return X86(fmadd_ps)(a, b, sum);
#else
    return a * b + sum;
#endif
}

INLINE floats swap_lanes(floats v, int distance) {
    floats swapped;
    UNROLLED_FOR(i, LANES) swapped[i] = v[i ^ distance];
    return swapped;
}

INLINE float sum_lanes(floats v) {
    UNROLLED_FOR(bit, __builtin_ctz(LANES)) v += swap_lanes(v, 1 << bit);
    return v[0];
}

INLINE float max_lanes(floats v) {
    UNROLLED_FOR(bit, __builtin_ctz(LANES)) v = larger(v, swap_lanes(v, 1 << bit));
    return v[0];
}

// Adding 1.5 * 2^23 pushes the fraction out of a float.
INLINE floats round_even(floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// Good to about one unit in the last place. Below -60 it gives 0, which keeps slow subnormals out of sums.
INLINE floats exponential(floats x) {
    ints vanishes = x < -60.f;
    x = choose(x > 88.f, splat(88.f), choose(vanishes, splat(0), x));
    floats n = round_even(x * 1.44269504f);
    floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    floats series = splat(1.f / 5040);
    UNROLLED_FOR(i, 7) series = multiply_add(series, r, splat(taylor[i]));
    floats two_to_n = (floats)((words)(__builtin_convertvector(n, ints) + 127) << 23);
    return choose(vanishes, splat(0), series * two_to_n);
}

INLINE floats sigmoid(floats x) { return 1.f / (1.f + exponential(-x)); }

// A panel's row of bfloat16 is stored with its two halves interleaved, so that no shuffle is needed.
INLINE void widen_bfloat16(const char *from, floats to[2]) {
    words pairs = (words)load(from);
    to[0] = (floats)(pairs << 16);
    to[1] = (floats)(pairs & 0xffff0000);
}

INLINE void widen_float16(const char *from, floats to[2]) {
    UNROLLED_FOR(half, 2) {
        uint16_t __attribute__((vector_size(2 * LANES))) narrow;
        memcpy(&narrow, from + half * sizeof narrow, sizeof narrow);
#if LANES == 16
        to[half] = _mm512_cvtph_ps((__m256i)narrow);
#elif LANES == 8
        to[half] = _mm256_cvtph_ps((__m128i)narrow);
#else
        words bits = __builtin_convertvector(narrow, words);
        to[half] = (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
    }
}

// In each lane, adds the dot product of four signed bytes of `w`, each plus WEIGHT_OFFSET, with four of `x`.
#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
#define WEIGHT_OFFSET 128  // the instruction wants one side unsigned
INLINE ints dot_bytes(words w, words x, ints sum) {
    return (ints)X86(dpbusd_epi32)((x86_ints)sum, (x86_ints)(w ^ 0x80808080), (x86_ints)x);
}
#elif defined(X86)
#define WEIGHT_OFFSET 0
INLINE ints dot_bytes(words w, words x, ints sum) {
    // Moving the sign of w onto x keeps the 16-bit sums of pairs from saturating.
#if LANES == 16
    __m512i signed_x =
        _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), (__m512i){0}, (__m512i)x);
#else
    __m256i signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)w);
#endif
    x86_ints pairs = X86(maddubs_epi16)(X86(abs_epi8)((x86_ints)w), signed_x);
    return sum + (ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
}
#else
#define WEIGHT_OFFSET 0
INLINE ints dot_bytes(words w, words x, ints sum) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    shorts even = ((shorts)(w << 8) >> 8) * ((shorts)(x << 8) >> 8);
    words pairs = (words)(even + ((shorts)w >> 8) * ((shorts)x >> 8));
    return sum + ((ints)(pairs << 16) >> 16) + ((ints)pairs >> 16);
}
#endif
