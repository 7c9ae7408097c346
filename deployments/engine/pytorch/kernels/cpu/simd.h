// Vectors as wide as the machine's. Each operation has a portable branch.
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
#define INTEGER_TILE_ROWS 8
#define X86(name) _mm512_##name
typedef __m512i x86_ints;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define TILE_ROWS 6
#define INTEGER_TILE_ROWS 4
#define X86(name) _mm256_##name
typedef __m256i x86_ints;
#elif defined(__aarch64__)
#define LANES 4
#define TILE_ROWS 8
#define INTEGER_TILE_ROWS 4
#else
#define LANES 4
#define TILE_ROWS 4
#define INTEGER_TILE_ROWS 2
#endif

#define PANEL (2 * LANES)
#define VECTOR_BYTES (4 * LANES)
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
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

// Stops the compiler from regrouping the arithmetic around a value in ways that run out of registers.
#ifdef X86
#define KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define KEEP_IN_REGISTER(vector)
#endif

// A moment's wait in a spinning loop.
INLINE void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    for (volatile int i = 0; i < 16; i++) continue;
#endif
}

INLINE void prefetch(const void *line) { __builtin_prefetch(line, 0, 3); }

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

#ifdef X86
INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return X86(min_ps)(a, b); }
#else
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
#endif

// The compiler may fuse nothing by itself: it would do so in some loops only, and a row would depend on its tile.
INLINE floats multiply_add(floats a, floats b, floats sum) {
#ifdef X86
    return X86(fmadd_ps)(a, b, sum);
#elif defined(__FP_FAST_FMAF)
    UNROLLED_FOR(i, LANES) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
    return sum;
#else
    return a * b + sum;
#endif
}

// The heart of every product of floats: adds a panel's `pair` of vectors times one number from each row.
INLINE void add_products(int rows, const floats pair[2], const float *x, size_t stride, floats sums[][2]) {
    floats first = pair[0], second = pair[1];
    KEEP_IN_REGISTER(first);
    KEEP_IN_REGISTER(second);
    UNROLLED_FOR(r, rows) {
        floats number = splat(x[r * stride]);
        sums[r][0] = multiply_add(first, number, sums[r][0]);
        sums[r][1] = multiply_add(second, number, sums[r][1]);
    }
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
    x = smaller(splat(88), larger(splat(-60), x));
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
        halves narrow;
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

// For values that a float16 holds exactly.
INLINE void narrow_float16(floats v, char *to) {
    words bits = (words)(v * 0x1p-112f);
    halves narrow = __builtin_convertvector((bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff), halves);
    memcpy(to, &narrow, sizeof narrow);
}

INLINE void narrow_to_bytes(ints v, int8_t *to) {
#if LANES == 8
    __m128i pairs = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    __m128i narrow = _mm_packs_epi16(pairs, pairs);
#else
    typedef int8_t bytes __attribute__((vector_size(LANES)));
    bytes narrow = __builtin_convertvector(v, bytes);
#endif
    memcpy(to, &narrow, LANES);
}

// `dot_bytes` adds, in each lane, the dot product of four unsigned bytes of `w` with four signed ones of `x`.
// `dot_nibbles` is for a `w` below 16, and may keep 16-bit sums. After eight, `end_nibbles` gives the total.
#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
INLINE ints dot_bytes(words w, words x, ints sum) {
    return (ints)X86(dpbusd_epi32)((x86_ints)sum, (x86_ints)w, (x86_ints)x);
}
INLINE ints dot_nibbles(words w, words x, ints sum) { return dot_bytes(w, x, sum); }
INLINE ints end_nibbles(ints sum) { return sum; }
#else
#ifdef X86
INLINE shorts dot_pairs(words w, words x) { return (shorts)X86(maddubs_epi16)((x86_ints)w, (x86_ints)x); }
INLINE ints end_nibbles(ints pairs) { return (ints)X86(madd_epi16)((x86_ints)pairs, X86(set1_epi16)(1)); }
#else
INLINE shorts dot_pairs(words w, words x) {
    shorts even = (shorts)(w & 0x00ff00ff) * ((shorts)(x << 8) >> 8);
    return even + (shorts)(w >> 8 & 0x00ff00ff) * ((shorts)x >> 8);
}
INLINE ints end_nibbles(ints pairs) { return ((ints)((words)pairs << 16) >> 16) + (pairs >> 16); }
#endif
INLINE ints dot_bytes(words w, words x, ints sum) { return sum + end_nibbles((ints)dot_pairs(w, x)); }
INLINE ints dot_nibbles(words w, words x, ints sum) { return (ints)((shorts)sum + dot_pairs(w, x)); }
#endif
