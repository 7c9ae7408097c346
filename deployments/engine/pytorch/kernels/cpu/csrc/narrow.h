// Numbers of 16 bits and fewer: to and from float32, and their dot products.
#pragma once

#include "simd.h"

// A panel's row of bfloat16 is stored with its two halves interleaved, so that no shuffle is needed.
INLINE void widen_bfloat16(const char *from, floats to[2]) {
    words pairs = (words)load(from);
    to[0] = (floats)(pairs << 16);
    to[1] = (floats)(pairs & 0xffff0000);
}

INLINE floats load_float16(const char *from) {
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)narrow);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)narrow);
#else
    words bits = __builtin_convertvector(narrow, words);
    return (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

// To the nearest that is finite.
INLINE uint16_t round_to_float16(float x) {
    float scaled = (x > 65504 ? 65504 : x < -65504 ? -65504 : x) * 0x1p-112f;
    uint32_t bits;
    memcpy(&bits, &scaled, sizeof bits);
    return (bits >> 16 & 0x8000) | ((bits + 0xfff + (bits >> 13 & 1)) >> 13 & 0x7fff);
}

// In the low half of each lane.
INLINE words round_to_bfloat16(floats x) { return ((words)x + 0x7fff + ((words)x >> 16 & 1)) >> 16; }

INLINE void narrow_to_bytes(ints v, int8_t *to) {
#if LANES == 8
    __m128i pairs =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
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

// Adds, in each lane, the dot product of two bfloat16 of `w` with two of `x`.
INLINE floats dot_bfloat16(words w, words x, floats sum) {
#if LANES == 16 && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
#else
    sum = multiply_add((floats)(w & 0xffff0000), (floats)(x & 0xffff0000), sum);
    return multiply_add((floats)(w << 16), (floats)(x << 16), sum);
#endif
}
