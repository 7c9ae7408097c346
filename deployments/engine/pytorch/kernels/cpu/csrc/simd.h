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
#define INTEGER_TILE_ROWS 6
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
#define LINE_BYTES 64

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

INLINE void prefetch_run(const char *from, size_t num_bytes) {
    for (size_t at = 0; at < num_bytes; at += LINE_BYTES) prefetch(from + at);
}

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

// The compiler may fuse nothing by itself: it would do so in some loops only, and a row would depend on its
// tile.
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

INLINE int any_lane(ints mask) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif LANES == 8
    return _mm256_movemask_ps((__m256)mask) != 0;
#else
    return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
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
