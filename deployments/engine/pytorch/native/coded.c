// A quantized checkpoint's codes times float32 rows. The weights are widened exactly, a run at a time, into a
// buffer that stays in the first-level cache. As elsewhere, a row's result does not depend on its neighbours.
#include <stddef.h>

#include "team.h"

#define RUN 128  // inputs widened at a time
#define BAND 96  // rows that share the widening

enum { UINT4, UINT8, E2M1, E4M3 };

// In panels of PANEL outputs, padded with zeros. A weight is (value of its code - zero) * scale.
typedef struct {
    const uint32_t *words;  // [panel][word][PANEL]; a word's first input is in its lowest bits
    const float *scales;    // [panel][group][PANEL]
    const float *zeros;     // likewise, for integers
    int kind, num_panels, num_inputs, num_words, num_groups, group_size;
} Coded;

INLINE int count_bits(int kind) { return kind == UINT4 || kind == E2M1 ? 4 : 8; }

// The code is in the lowest bits. A subnormal is read as if it were normal, and then moved into place.
INLINE floats small_float(words code, int num_bits, int fraction_bits, int bias) {
    words size = code & ((1u << (num_bits - 1)) - 1), sign = code >> (num_bits - 1) << 31;
    floats normal = (floats)((size << (23 - fraction_bits)) + ((127u - bias) << 23));
    return (floats)((words)smaller(normal, normal + normal - 2.f / (1 << bias)) | sign);
}

INLINE void widen_run(int kind, const Coded *m, int panel, int first, int count, floats weights[][2]) {
    int num_bits = count_bits(kind), per_word = 32 / num_bits;
    const uint32_t *w = m->words + ((size_t)panel * m->num_words + first / per_word) * PANEL;
    size_t place = ((size_t)panel * m->num_groups + first / m->group_size) * PANEL;
    for (int input = 0, left = m->group_size - first % m->group_size; input < count; input += per_word) {
        if (!left) left = m->group_size, place += PANEL;
        prefetch(w + 32 * PANEL);
        UNROLLED_FOR(half, 2) {
            words word = (words)load(w + half * LANES);
            floats scale = load(m->scales + place + half * LANES);
            floats zero = kind <= UINT8 ? load(m->zeros + place + half * LANES) : splat(0);
            UNROLLED_FOR(i, per_word) {
                words code = word >> i * num_bits;
                floats value = kind == E2M1   ? small_float(code, 4, 1, 1)
                               : kind == E4M3 ? small_float(code, 8, 3, 7)
                                              : __builtin_convertvector((ints)code & ((1 << num_bits) - 1), floats);
                weights[input + i][half] = (kind <= UINT8 ? value - zero : value) * scale;
            }
        }
        w += PANEL, left -= per_word;
    }
}

INLINE void add_run(int rows, const floats weights[][2], int count, const float *x, size_t x_stride, float *y,
                    size_t y_stride) {
    floats sums[MAX_ROWS][2];
    UNROLLED_FOR(r, rows) UNROLLED_FOR(half, 2) sums[r][half] = load(y + r * y_stride + half * LANES);
    for (int i = 0; i < count; i++) add_products(rows, weights[i], x + i, x_stride, sums);
    UNROLLED_FOR(r, rows) UNROLLED_FOR(half, 2) store(y + r * y_stride + half * LANES, sums[r][half]);
}

static void multiply_panel(const Coded *m, int panel, const float *x, int num_rows, float *y) {
    size_t x_stride = m->num_inputs, y_stride = (size_t)m->num_panels * PANEL;
    floats weights[RUN][2];
    for (int first = 0; first < m->num_inputs; first += RUN) {
        int count = MIN(RUN, m->num_inputs - first);
        if (m->kind == UINT4) widen_run(UINT4, m, panel, first, count, weights);
        else if (m->kind == UINT8) widen_run(UINT8, m, panel, first, count, weights);
        else if (m->kind == E2M1) widen_run(E2M1, m, panel, first, count, weights);
        else widen_run(E4M3, m, panel, first, count, weights);
        for (int row = 0; row < num_rows; row += TILE_ROWS) {
            const float *from = x + row * x_stride + first;
            float *to = y + row * y_stride + panel * PANEL;
            WITH_CONSTANT_ROWS(MIN(TILE_ROWS, num_rows - row), TILE_ROWS,
                               add_run(ROWS, weights, count, from, x_stride, to, y_stride))
        }
    }
}

static void team_coded(Worker *worker, const Coded *m, const float *x, int num_rows, float *y) {
    TEAM_FOR(worker, task, CEIL_DIV(num_rows, BAND) * m->num_panels) {
        size_t row = task / m->num_panels * BAND;
        multiply_panel(m, task % m->num_panels, x + row * m->num_inputs, MIN(BAND, num_rows - row),
                       y + row * m->num_panels * PANEL);
    }
}

// Adds the product to `y`, whose rows have whole panels.
void coded_linear(const Coded *m, const float *x, int num_rows, float *y) {
    RUN_TEAM(team_coded, m, x, num_rows, y);
}
