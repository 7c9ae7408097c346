// Products on AMX. Those of integers are exact and are scaled as in `matmul.c`, so no bit differs.
#include "kernels.h"

#ifdef __AMX_INT8__
#include <sys/syscall.h>
#include <unistd.h>

#define QUADS (GROUP_SIZE / 4)
#define COLUMNS (2 * STRIP_PANELS)                                     // of a strip, each a vector wide
#define FOR_COLUMNS(call) call(0, 5) call(1, 6) call(2, 5) call(3, 6)  // each with a tile for its weights

int has_amx;

// Linux lets a process use the tiles only once it has asked.
__attribute__((constructor)) static void ask_for_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    has_amx = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

// GCC's intrinsics do not say which memory they read.
INLINE void publish(const void *data) { __asm__ volatile("" : : "r"(data) : "memory"); }

// Tiles 0 to 3 hold each column's dot products, 4 the inputs, and 5 and 6 weights.
static void configure(int format, int rows) {
    int input_bytes = format == BFLOAT16_PAIRS ? 2 * GROUP_SIZE : GROUP_SIZE;
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, .row_bytes = {64, 64, 64, 64, input_bytes, 64, 64},
                .rows = {rows, rows, rows, rows, rows, input_bytes / 4, input_bytes / 4}};
    publish(&config);
    _tile_loadconfig(&config);
}

INLINE const char *find_weights(int format, const Tile *t, int step, int column) {
    return t->weights + (column / 2 * 2 + step % 2) * t->stream_bytes + step / 2 * step_bytes(format);
}

INLINE void multiply_group(int format, const Tile *t, int step, ints dots[COLUMNS][AMX_ROWS]) {
    words unpacked[STRIP_PANELS][QUADS][2];  // int4 in the layout of int8
    const char *weights[COLUMNS];
    UNROLLED_FOR(c, COLUMNS) {
        const char *w = find_weights(format, t, step, c) + c % 2 * VECTOR_BYTES;
        weights[c] = format == INT8 ? w : (const char *)&unpacked[c / 2][0][c % 2];
        if (format == INT4)
            UNROLLED_FOR(quad, QUADS) unpacked[c / 2][quad][c % 2] = take_nibbles(w, quad);
    }
    publish(unpacked);
    _tile_loadd(4, ((const Group *)t->x)[step].values, t->stride * sizeof(Group));
#define MULTIPLY(column, tile)                            \
    _tile_zero(column);                                   \
    _tile_loadd(tile, weights[column], 2 * VECTOR_BYTES); \
    _tile_dpbsud(column, 4, tile);                        \
    _tile_stored(column, dots[column], VECTOR_BYTES);
    FOR_COLUMNS(MULTIPLY)
    publish(dots);
}

INLINE void scale_group(int format, int rows, Tile *t, int step, ints dots[COLUMNS][AMX_ROWS]) {
    UNROLLED_FOR(c, COLUMNS) {
        floats scales, zeros;
        read_scales(format, find_weights(format, t, step, c), c % 2, &scales, &zeros);
        const Group *x = (const Group *)t->x + step;
        for (int r = 0; r < rows; r++, x += t->stride)
            t->sums[r][c] = add_group(dots[c][r], scales, zeros, x, t->sums[r][c]);
    }
}

// The vectors scale one group while the tiles multiply the next.
INLINE void multiply_groups(int format, int rows, Tile *t) {
    ints dots[2][COLUMNS][AMX_ROWS];
    for (int step = 0; step <= t->num_steps; step++) {
        if (step < t->num_steps) multiply_group(format, t, step, dots[step % 2]);
        if (step) scale_group(format, rows, t, step - 1, dots[(step - 1) % 2]);
    }
}

// With no scales, the sums stay in the tiles to the end.
static void multiply_pairs(Tile *t) {
#define CLEAR(column, tile) _tile_zero(column);
#define ADD(column, tile)                                                                        \
    _tile_loadd(tile, find_weights(BFLOAT16_PAIRS, t, step, column) + column % 2 * VECTOR_BYTES, \
                2 * VECTOR_BYTES);                                                               \
    _tile_dpbf16ps(column, 4, tile);
#define KEEP(column, tile) _tile_stored(column, &t->sums[0][column], sizeof t->sums[0]);
    FOR_COLUMNS(CLEAR)
    for (int step = 0; step < t->num_steps; step++) {
        _tile_loadd(4, (const PairGroup *)t->x + step, t->stride * sizeof(PairGroup));
        FOR_COLUMNS(ADD)
    }
    FOR_COLUMNS(KEEP)
    publish(t->sums);
}

void multiply_on_amx(int format, int rows, Tile *t) {
    configure(format, rows);
    memset(t->sums, 0, sizeof t->sums);
    if (format == BFLOAT16_PAIRS) multiply_pairs(t);
    else if (format == INT8) multiply_groups(INT8, rows, t);
    else multiply_groups(INT4, rows, t);
    _tile_release();
}
#endif
