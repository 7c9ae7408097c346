// A quantized checkpoint's codes times float32 rows. The weights are widened exactly, a run at a time, into a
// buffer that stays in the first-level cache. As elsewhere, a row's result does not depend on its neighbours.
#include "kernels.h"

#define RUN 128  // inputs widened at a time
#define BAND 96  // rows that share the widening

enum { UINT4, UINT8, E2M1, E4M3 };

INLINE int count_bits(int kind) { return kind == UINT4 || kind == E2M1 ? 4 : 8; }

// The code is in the lowest bits. A subnormal is read as if it were normal, and then moved into place.
INLINE floats small_float(words code, int num_bits, int fraction_bits, int bias) {
    words size = code & ((1u << (num_bits - 1)) - 1), sign = code >> (num_bits - 1) << 31;
    floats normal = (floats)((size << (23 - fraction_bits)) + ((127u - bias) << 23));
    return (floats)((words)smaller(normal, normal + normal - 2.f / (1 << bias)) | sign);
}

INLINE void widen_run(int kind, const Codes *m, int panel, int first, int count, floats weights[][2]) {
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
                floats value = kind == E2M1 ? small_float(code, 4, 1, 1)
                               : kind == E4M3
                                   ? small_float(code, 8, 3, 7)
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
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(half, 2) sums[r][half] = load(y + r * y_stride + half * LANES);
    for (int i = 0; i < count; i++) add_products(rows, weights[i], x + i, x_stride, sums);
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(half, 2) store(y + r * y_stride + half * LANES, sums[r][half]);
}

// Adds one run of inputs, which begins at `x` in each row, to the panel's columns of `sums`.
static void multiply_run(const Codes *m, int panel, int first, Rows x, int num_rows, float *sums) {
    int count = MIN(RUN, m->num_inputs - first);
    floats weights[RUN][2];
    if (m->kind == UINT4) widen_run(UINT4, m, panel, first, count, weights);
    else if (m->kind == UINT8) widen_run(UINT8, m, panel, first, count, weights);
    else if (m->kind == E2M1) widen_run(E2M1, m, panel, first, count, weights);
    else widen_run(E4M3, m, panel, first, count, weights);
    for (int row = 0; row < num_rows; row += TILE_ROWS)
        WITH_CONSTANT_ROWS(
            MIN(TILE_ROWS, num_rows - row), TILE_ROWS,
            add_run(ROWS, weights, count, row_of(&x, row), x.stride, sums + row * STRIP, STRIP))
}

// One run of each row's inputs, in the order of the codes.
static Rows take_run(const Matrix *matrix, int first, Rows in, int num_rows, float room[][RUN]) {
    const Codes *m = matrix->codes;
    if (!m->order) return (Rows){in.data + first, in.stride};
    for (int row = 0; row < num_rows; row++)
        for (int i = 0; i < MIN(RUN, m->num_inputs - first); i++) {
            int64_t input = m->order[first + i];
            room[row][i] = input < matrix->num_inputs ? row_of(&in, row)[input] : 0;
        }
    return (Rows){room[0], RUN};
}

void multiply_codes(const Matrix *matrix, int strip, Rows in, int first_row, int num_rows, Rows out) {
    int width = MIN(STRIP, matrix->num_outputs - strip * STRIP);
    float sums[BAND][STRIP], room[BAND][RUN];
    for (int row = first_row; row < first_row + num_rows; row += BAND) {
        int rows = MIN(BAND, first_row + num_rows - row);
        memset(sums, 0, rows * sizeof sums[0]);
        for (int first = 0; first < matrix->codes->num_inputs; first += RUN) {
            Rows x = take_run(matrix, first, (Rows){row_of(&in, row), in.stride}, rows, room);
            for (int panel = 0; panel * PANEL < width; panel++)
                multiply_run(matrix->codes, strip * STRIP_PANELS + panel, first, x, rows,
                             sums[0] + panel * PANEL);
        }
        for (int r = 0; r < rows; r++)
            for (int i = 0, column = strip * STRIP; i < width; i++, column++)
                row_of(&out, row + r)[column] = sums[r][i] + (matrix->bias ? matrix->bias[column] : 0);
    }
}
