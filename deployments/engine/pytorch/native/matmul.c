// Packed weights times float32 rows. One row is bound by memory, and many by arithmetic.
#include "kernels.h"

#define VECTOR_BYTES (4 * LANES)
#define GROUP_BYTES (GROUP_SIZE * PANEL + VECTOR_BYTES)
#define INT8_TILE_ROWS (TILE_ROWS / 2)  // each sum takes two registers, an integer and a float
#define LINE_BYTES 64
#define LOOKAHEAD_BYTES 2048

const int panel_size = PANEL, tile_rows = TILE_ROWS;

// Weights to fetch while a tile computes: `stride` more bytes for each input, or each group of them.
typedef struct {
    const char *next;
    size_t stride;
} Prefetch;

INLINE size_t step_bytes(int format) {
    return format == INT8 ? GROUP_BYTES : PANEL * (format == FLOAT32 ? 4 : 2);
}

INLINE int count_steps(const Matrix *m) {
    return m->format == INT8 ? CEIL_DIV(m->num_inputs, GROUP_SIZE) : m->num_inputs;
}

INLINE void widen(int format, const char *from, floats to[2]) {
    if (format == BFLOAT16) widen_bfloat16(from, to);
    else if (format == FLOAT16) widen_float16(from, to);
    else to[0] = load(from), to[1] = load(from + VECTOR_BYTES);
}

INLINE void float_tile(int rows, int format, const char *w, int num_inputs, const float *x, size_t stride,
                       Prefetch ahead, floats out[][2]) {
    floats sums[MAX_ROWS][2] = {0};
    for (int k = 0; k < num_inputs; k++, w += step_bytes(format), ahead.next += ahead.stride) {
        for (size_t at = 0; at < step_bytes(format); at += LINE_BYTES)
            __builtin_prefetch(ahead.next + at, 0, 2);
        floats weights[2];
        widen(format, w, weights);
        UNROLLED_FOR(r, rows) {
            floats input = splat(x[r * stride + k]);
            UNROLLED_FOR(h, 2) sums[r][h] = multiply_add(weights[h], input, sums[r][h]);
        }
    }
    UNROLLED_FOR(r, rows) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

INLINE void int8_tile(int rows, const char *w, int num_groups, const Group *x, Prefetch ahead,
                      floats out[][2]) {
    floats sums[MAX_ROWS][2] = {0};
    for (int g = 0; g < num_groups; g++, x++, w += GROUP_BYTES, ahead.next += ahead.stride) {
        for (size_t at = 0; at < ahead.stride; at += LINE_BYTES) __builtin_prefetch(ahead.next + at, 0, 2);
        ints dots[MAX_ROWS][2];
        UNROLLED_FOR(r, rows) dots[r][0] = dots[r][1] = x[r * num_groups].correction + (ints){0};
        UNROLLED_FOR(quad, GROUP_SIZE / 4) {
            int k = 4 * quad;
            words weights[2] = {(words)load(w + k * PANEL), (words)load(w + k * PANEL + VECTOR_BYTES)};
            UNROLLED_FOR(r, rows) {
                uint32_t four;
                memcpy(&four, x[r * num_groups].values + k, 4);
                UNROLLED_FOR(h, 2) dots[r][h] = dot_bytes(weights[h], four + (words){0}, dots[r][h]);
            }
        }
        floats scales[2];
        widen_bfloat16(w + GROUP_SIZE * PANEL, scales);
        UNROLLED_FOR(r, rows)
            UNROLLED_FOR(h, 2) {
                floats dot = __builtin_convertvector(dots[r][h], floats);
                sums[r][h] = multiply_add(dot, scales[h] * x[r * num_groups].scale, sums[r][h]);
            }
    }
    UNROLLED_FOR(r, rows) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

static void multiply_tile(const Matrix *m, const char *w, const Rows *in, int row, int rows, Prefetch ahead,
                          floats out[][2]) {
    int steps = count_steps(m);
    const float *x = row_of(in, row);
#define FLOAT_CASE(format)                                                                                 \
    case format:                                                                                           \
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, float_tile(ROWS, format, w, steps, x, in->stride, ahead, out)) \
        break;
    switch (m->format) {
        FLOAT_CASE(FLOAT32)
        FLOAT_CASE(BFLOAT16)
        FLOAT_CASE(FLOAT16)
    case INT8:
        WITH_CONSTANT_ROWS(rows, INT8_TILE_ROWS,
                           int8_tile(ROWS, w, steps, in->groups + (size_t)row * steps, ahead, out))
    }
}

static void multiply_panel(const Matrix *m, int panel, const Rows *in, int num_rows, const Rows *out,
                           int column) {
    size_t panel_bytes = count_steps(m) * step_bytes(m->format);
    const char *w = m->panels + panel * panel_bytes;
    int width = MIN(PANEL, m->num_outputs - panel * PANEL);
    int num_tiles = CEIL_DIV(num_rows, m->format == INT8 ? INT8_TILE_ROWS : TILE_ROWS);
    for (int tile = 0; tile < num_tiles; tile++) {
        // Several tiles share the fetching of the next panel, so that memory and arithmetic overlap.
        size_t distance = num_tiles == 1 ? LOOKAHEAD_BYTES : panel_bytes + panel_bytes * tile / num_tiles;
        Prefetch ahead = {w + distance, CEIL_DIV(step_bytes(m->format), num_tiles)};
        int row = (int64_t)num_rows * tile / num_tiles,
            rows = (int64_t)num_rows * (tile + 1) / num_tiles - row;
        floats sums[TILE_ROWS][2];
        multiply_tile(m, w, in, row, rows, ahead, sums);
        for (int r = 0; r < rows; r++) {
            float *y = row_of(out, row + r) + column + panel * PANEL;
            // A constant size makes the copy two vector stores.
            if (width == PANEL) memcpy(y, sums[r], sizeof sums[r]);
            else memcpy(y, sums[r], width * sizeof(float));
            if (m->bias)
                for (int i = 0; i < width; i++) y[i] += m->bias[panel * PANEL + i];
        }
    }
}

void team_multiply(const Matrix *matrices, int num_matrices, const Rows *in, int num_rows, const Rows *out) {
    int num_panels = 0;
    for (int i = 0; i < num_matrices; i++) num_panels += CEIL_DIV(matrices[i].num_outputs, PANEL);
    // Guided: long runs of panels for the prefetcher, yet a thread that lost its core is not waited for.
#pragma omp for schedule(guided)
    for (int index = 0; index < num_panels; index++) {
        const Matrix *m = matrices;
        int panel = index, column = 0;
        for (; panel * PANEL >= m->num_outputs; m++) {
            panel -= CEIL_DIV(m->num_outputs, PANEL);
            column += m->num_outputs;
        }
        multiply_panel(m, panel, in, num_rows, out, column);
    }
}

void quantize_row(const Rows *rows, int row, int size) {
    if (!rows->groups) return;
    Group *group = rows->groups + (size_t)row * CEIL_DIV(size, GROUP_SIZE);
    for (int first = 0; first < size; first += GROUP_SIZE, group++) {
        floats x[GROUP_SIZE / LANES] = {0}, peaks = splat(0x1p-100f), sums = {0};
        if (first + GROUP_SIZE <= size) memcpy(x, row_of(rows, row) + first, sizeof x);
        else memcpy(x, row_of(rows, row) + first, (size - first) * sizeof(float));
        UNROLLED_FOR(i, GROUP_SIZE / LANES) peaks = larger(peaks, larger(x[i], -x[i]));
        float peak = max_lanes(peaks);
        UNROLLED_FOR(i, GROUP_SIZE / LANES) {
            typedef int8_t bytes __attribute__((vector_size(LANES)));
            floats rounded = round_even(x[i] * (127 / peak));
            bytes narrow = __builtin_convertvector(__builtin_convertvector(rounded, ints), bytes);
            memcpy(group->values + i * LANES, &narrow, LANES);
            sums += rounded;
        }
        group->scale = peak / 127;
        group->correction = -WEIGHT_OFFSET * sum_lanes(sums);
    }
}

void unpack_row(const Matrix *m, int row, float *out) {
    const char *w = m->panels + row / PANEL * (count_steps(m) * step_bytes(m->format));
    int column = row % PANEL;
    for (int k = 0; k < m->num_inputs; k++) {
        floats wide[2];
        float factor = 1;
        if (m->format == INT8) {
            const char *group = w + k / GROUP_SIZE * GROUP_BYTES;
            widen_bfloat16(group + GROUP_SIZE * PANEL, wide);
            factor = (int8_t)group[(k % GROUP_SIZE / 4 * PANEL + column) * 4 + k % 4];
        } else {
            widen(m->format, w + k * step_bytes(m->format), wide);
        }
        out[k] = factor * wide[column / LANES][column % LANES];
    }
}

void linear(const Matrix *matrix, const Rows *in, int num_rows, const Rows *out) {
#pragma omp parallel
    {
        if (in->groups) {
#pragma omp for
            for (int row = 0; row < num_rows; row++) quantize_row(in, row, matrix->num_inputs);
        }
        team_multiply(matrix, 1, in, num_rows, out);
    }
}
