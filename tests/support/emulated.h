// VNNI and AMX in plain C, after Intel's pseudocode. Given to `cc -include`, it lets any machine with AVX2 or
// AVX-512 run the kernels' branches for them.
#include <assert.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define DOT_BYTES(name, Vector)                                                         \
    static __attribute__((noinline, unused)) Vector name(Vector sum, Vector a, Vector b) { \
        int32_t lanes[sizeof sum / 4];                                                  \
        memcpy(lanes, &sum, sizeof sum);                                                \
        for (unsigned i = 0; i < sizeof sum; i++)                                       \
            lanes[i / 4] += ((uint8_t *)&a)[i] * ((int8_t *)&b)[i];                     \
        memcpy(&sum, lanes, sizeof sum);                                                \
        return sum;                                                                     \
    }

#if defined(__AVX2__) && !defined(__AVX512BW__)
#define __AVXVNNI__ 1
#undef _mm256_dpbusd_epi32
DOT_BYTES(emulated_dot, __m256i)
#define _mm256_dpbusd_epi32 emulated_dot
#endif

#ifdef __AVX512BW__
#define __AVX512VNNI__ 1
#define __AMX_INT8__ 1
DOT_BYTES(emulated_dot, __m512i)
#define _mm512_dpbusd_epi32 emulated_dot

static _Thread_local struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t width[16];
    uint8_t height[16];
} shapes;
static _Thread_local uint8_t tiles[8][16][64];

static inline void move_tile(int tile, char *memory, size_t stride, int stores) {
    assert(shapes.palette == 1 && shapes.height[tile] && shapes.height[tile] <= 16 && shapes.width[tile] <= 64);
    for (int row = 0; row < shapes.height[tile]; row++, memory += stride)
        memcpy(stores ? (void *)memory : tiles[tile][row], stores ? (void *)tiles[tile][row] : memory,
               shapes.width[tile]);
}

// Signed bytes in `a`, and unsigned ones in `b`.
static __attribute__((noinline, unused)) void multiply_tiles(int sum, int a, int b) {
    assert(shapes.height[sum] == shapes.height[a] && shapes.width[sum] == shapes.width[b]);
    assert(shapes.width[a] == 4 * shapes.height[b]);
    for (int row = 0; row < shapes.height[sum]; row++) {
        int32_t lanes[16];
        memcpy(lanes, tiles[sum][row], sizeof lanes);
        for (int lane = 0; lane < shapes.width[sum] / 4; lane++)
            for (int k = 0; k < shapes.width[a]; k++)
                lanes[lane] += (int8_t)tiles[a][row][k] * tiles[b][k / 4][4 * lane + k % 4];
        memcpy(tiles[sum][row], lanes, sizeof lanes);
    }
}

static inline float widen_half(const uint8_t *from) {
    float wide = 0;
    memcpy((char *)&wide + 2, from, 2);
    return wide;
}

static __attribute__((noinline, unused)) void multiply_bfloat16_tiles(int sum, int a, int b) {
    assert(shapes.height[sum] == shapes.height[a] && shapes.width[sum] == shapes.width[b]);
    assert(shapes.width[a] == 4 * shapes.height[b]);
    for (int row = 0; row < shapes.height[sum]; row++) {
        float lanes[16];
        memcpy(lanes, tiles[sum][row], sizeof lanes);
        for (int lane = 0; lane < shapes.width[sum] / 4; lane++)
            for (int k = 0; k < shapes.width[a]; k += 2)
                lanes[lane] += widen_half(&tiles[a][row][k]) * widen_half(&tiles[b][k / 4][4 * lane + k % 4]);
        memcpy(tiles[sum][row], lanes, sizeof lanes);
    }
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig(config) memcpy(&shapes, config, sizeof shapes)
#define _tile_release() memset(&shapes, 0, sizeof shapes)
#define _tile_loadd(tile, from, stride) move_tile(tile, (char *)(from), stride, 0)
#define _tile_stored(tile, to, stride) move_tile(tile, (char *)(to), stride, 1)
#define _tile_zero(tile) memset(tiles[tile], 0, sizeof tiles[tile])
#define _tile_dpbsud multiply_tiles
#define _tile_dpbf16ps multiply_bfloat16_tiles
#define syscall(...) 0  // the request for the tiles
#endif
