// Packed weights times float32 rows. One row is bound by memory, and many by arithmetic.
#include "kernels.h"

#define BAND_BYTES (384 * 1024)     // of rows, which stay in the second-level cache while all weights pass
#define EXPECTED_BYTES (64 * 1024)  // of each stream, which that cache can hold until their product begins
#define REDUCE_RANKS 4
#define REDUCE_ROWS (LANES == 16 ? 4 : 2)  // as many as the registers have room for

// Further is slower on Intel's processors and on Zen 3, since it outruns their own prefetchers.
#if LANES == 16
#define LOOKAHEAD_BYTES (__builtin_cpu_is("amd") ? 1024 : 512)
#else
#define LOOKAHEAD_BYTES 512
#endif

const int panel_size = PANEL;
#ifdef __AVX512BF16__
const int has_bfloat16 = 1;
#else
const int has_bfloat16 = 0;
#endif

// Four bytes in every lane.
INLINE words splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return word + (words){0};
}

// Adds one group's products with one panel to `sums`.
INLINE void integer_step(int rows, int format, const char *w, const Group *x, size_t stride,
                         floats sums[][2]) {
    ints dots[MAX_ROWS][2] = {0};
    UNROLLED_FOR(quad, GROUP_SIZE / 4) {
        words weights[2];
        UNROLLED_FOR(h, 2)
            weights[h] = format == INT8 ? (words)load(w + (quad * 2 + h) * VECTOR_BYTES)
                                        : take_nibbles(w + h * VECTOR_BYTES, quad);
        UNROLLED_FOR(r, rows) {
            words inputs = splat_word(x[r * stride].values + 4 * quad);
            UNROLLED_FOR(h, 2) {
                dots[r][h] = format == INT8 ? dot_bytes(weights[h], inputs, dots[r][h])
                                            : dot_nibbles(weights[h], inputs, dots[r][h]);
                KEEP_IN_REGISTER(dots[r][h]);
            }
        }
    }
    UNROLLED_FOR(h, 2) {
        floats scales, zeros;
        read_scales(format, w, h, &scales, &zeros);
        UNROLLED_FOR(r, rows) {
            ints total = format == INT8 ? dots[r][h] : end_nibbles(dots[r][h]);
            sums[r][h] = add_group(total, scales, zeros, x + r * stride, sums[r][h]);
        }
    }
}

// As `integer_step`. It spreads its fetching out, since a step is many lines long.
INLINE void pair_step(int rows, const char *w, const PairGroup *x, size_t stride, const char *ahead,
                      size_t pace, floats sums[][2]) {
#pragma GCC unroll 1
    for (int k = 0; k < GROUP_SIZE; k += 2, w += 2 * VECTOR_BYTES, ahead += pace / (GROUP_SIZE / 2)) {
        prefetch_run(ahead, 2 * VECTOR_BYTES);
        words weights[2] = {(words)load(w), (words)load(w + VECTOR_BYTES)};
        UNROLLED_FOR(r, rows)
            UNROLLED_FOR(h, 2)
                sums[r][h] = dot_bfloat16(weights[h], splat_word(x[r * stride].values + k), sums[r][h]);
    }
}

// Takes `panels` panels at once, from `first` on.
INLINE void multiply_panels(int rows, int format, int first, int panels, Tile *t) {
    floats sums[STRIP_PANELS][MAX_ROWS][2];
    UNROLLED_FOR(p, panels)
        UNROLLED_FOR(r, rows) sums[p][r][0] = sums[p][r][1] = splat(0);
    ptrdiff_t spacing = t->stream_bytes, pace = t->pace, stride = t->stride, hop = spacing,
              ahead_hop = spacing;
    const char *w = t->weights + 2 * first * spacing, *ahead = w + t->lead, *x = t->x;
    const size_t x_bytes = input_bytes(format);
    for (const char *end = x + t->num_steps * x_bytes; x < end; x += x_bytes) {
        UNROLLED_FOR(p, panels) {
            const char *step = w + 2 * p * spacing, *later = ahead + 2 * p * spacing;
            if (format == BFLOAT16_PAIRS) {
                pair_step(rows, step, (const PairGroup *)x, stride, later, pace, sums[p]);
            } else if (format >= INT8) {
                prefetch_run(later, pace);
                integer_step(rows, format, step, (const Group *)x, stride, sums[p]);
            } else {
                floats weights[2];
                prefetch_run(later, step_bytes(format));
                widen(format, step, weights);
                add_products(rows, weights, (const float *)x, stride, sums[p]);
            }
        }
        // To and fro between the streams of even and odd steps.
        w += hop, hop = step_bytes(format) - hop;
        ahead += ahead_hop, ahead_hop = pace - ahead_hop;
    }
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(i, 2 * panels) t->sums[r][2 * first + i] = sums[i / 2][r][i % 2];
}

// A row or two take all the panels at once, which keeps both the multipliers and the memory busy.
INLINE void strip_tile(int rows, int format, Tile *t) {
    int panels = rows * STRIP_PANELS < (format >= INT8 ? INTEGER_TILE_ROWS : TILE_ROWS) ? STRIP_PANELS : 1;
#pragma GCC unroll 1
    for (int first = 0; first < STRIP_PANELS; first += panels)
        multiply_panels(rows, format, first, panels, t);
}

static void multiply_tile(int format, int rows, Tile *t) {
#define FORMAT_CASE(format, most)                                   \
    case format:                                                    \
        WITH_CONSTANT_ROWS(rows, most, strip_tile(ROWS, format, t)) \
        break;
    switch (format) {
        FORMAT_CASE(FLOAT32, TILE_ROWS)
        FORMAT_CASE(BFLOAT16, TILE_ROWS)
        FORMAT_CASE(FLOAT16, TILE_ROWS)
        FORMAT_CASE(INT8, INTEGER_TILE_ROWS)
        FORMAT_CASE(INT4, INTEGER_TILE_ROWS)
        FORMAT_CASE(BFLOAT16_PAIRS, INTEGER_TILE_ROWS)
    }
}

// Writes one strip's products with some rows, at the strip's columns of `out`. Returns 0 if the worker loses
// its task on the way. Without a worker, it adds them.
static int multiply_strip(Worker *worker, const Matrix *m, int strip, Rows in, int first_row, int num_rows,
                          Rows out) {
    Tile t;
    t.weights = find_step(m, strip * STRIP_PANELS, 0);
    t.stream_bytes = stream_bytes(m);
    t.num_steps = count_steps(m);
    t.stride = m->format >= INT8 ? t.num_steps : in.stride;
    int width = MIN(STRIP, m->num_outputs - strip * STRIP);
    // The tiles round sums of bfloat16 in their own way, so they get all such rows or none.
    int on_amx =
        has_amx && m->format >= INT8 && (num_rows > INTEGER_TILE_ROWS || m->format == BFLOAT16_PAIRS);
    int num_tiles = CEIL_DIV(num_rows, on_amx ? AMX_ROWS : m->format >= INT8 ? INTEGER_TILE_ROWS : TILE_ROWS);
    t.pace = CEIL_DIV(step_bytes(m->format), num_tiles);
    for (int tile = 0; tile < num_tiles; tile++) {
        // The tiles share the fetching of the next strip, so that memory and arithmetic overlap.
        t.lead = num_tiles == 1 ? LOOKAHEAD_BYTES : run_bytes(m) + run_bytes(m) * tile / num_tiles;
        int row = first_row + num_rows * tile / num_tiles;
        int rows = first_row + num_rows * (tile + 1) / num_tiles - row;
        t.x = m->format >= INT8 ? (void *)groups_of(&in, row, m->num_inputs) : row_of(&in, row);
        if (worker) offer(worker);
        (on_amx ? multiply_on_amx : multiply_tile)(m->format, rows, &t);
        if (worker && !withdraw(worker)) return 0;
        for (int r = 0; r < rows; r++) {
            float *y = row_of(&out, row + r) + strip * STRIP;
            const float *sums = (const float *)t.sums[r];
            if (!worker)
                for (int i = 0; i < width; i++) y[i] += sums[i];
            else if (m->bias)
                for (int i = 0; i < width; i++) y[i] = sums[i] + m->bias[strip * STRIP + i];
            else if (width == STRIP)  // a constant size makes the copy a few vector stores
                UNROLLED_FOR(i, 2 * STRIP_PANELS) store(y + i * LANES, t.sums[r][i]);
            else memcpy(y, sums, width * sizeof(float));
        }
    }
    return 1;
}

INLINE Rows from_column(const Rows *rows, int column) { return (Rows){rows->data + column, rows->stride}; }

// The dot products of a few rows with a few of `down`'s. A tile that overhangs repeats its last row or rank.
static void reduce_tile(const float *down, int ranks, int size, Rows in, int first_row, int rows, Rows out) {
    const float *w[REDUCE_RANKS], *x[REDUCE_ROWS];
    UNROLLED_FOR(k, REDUCE_RANKS) w[k] = down + MIN(k, ranks - 1) * size;
    UNROLLED_FOR(r, REDUCE_ROWS) x[r] = row_of(&in, first_row + MIN(r, rows - 1));
    floats sums[REDUCE_ROWS][REDUCE_RANKS] = {0};
    int i = 0;
    for (; i + LANES <= size; i += LANES)
        UNROLLED_FOR(k, REDUCE_RANKS) {
            prefetch((const char *)(w[k] + REDUCE_RANKS * size + i));
            floats weights = load(w[k] + i);
            UNROLLED_FOR(r, REDUCE_ROWS) sums[r][k] = multiply_add(weights, load(x[r] + i), sums[r][k]);
        }
    float totals[REDUCE_ROWS][REDUCE_RANKS];
    UNROLLED_FOR(r, REDUCE_ROWS)
        UNROLLED_FOR(k, REDUCE_RANKS) totals[r][k] = sum_lanes(sums[r][k]);
    for (int r = 0; r < rows; r++)
        for (int k = 0; k < ranks; k++) {
            for (int rest = i; rest < size; rest++) totals[r][k] += w[k][rest] * x[r][rest];
            row_of(&out, first_row + r)[k] = totals[r][k];
        }
}

static void team_reduce(Worker *worker, const Updates *u, int place, int num_matrices, const Rows *in,
                        int size) {
    TEAM_FOR(worker, task, u->num_runs * num_matrices) {
        Run run = u->runs[task / num_matrices];
        const LowRank *update = &run.adapter[place + task % num_matrices];
        int rank = update->up.num_inputs, end = run.first_row + run.num_rows;
        for (int k = 0; k < rank; k += REDUCE_RANKS) {
            Rows reduced = from_column(&u->reduced, task % num_matrices * u->max_rank + k);
            for (int row = run.first_row; row < end; row += REDUCE_ROWS)
                reduce_tile(update->down + (size_t)k * size, MIN(REDUCE_RANKS, rank - k), size, *in, row,
                            MIN(REDUCE_ROWS, end - row), reduced);
        }
    }
}

static void add_updates(const Updates *u, int place, int matrix, int strip, int first_row, int end_row,
                        Rows out) {
    Rows reduced = from_column(&u->reduced, matrix * u->max_rank);
    for (const Run *run = u->runs; run < u->runs + u->num_runs; run++) {
        const Matrix *up = &run->adapter[place + matrix].up;
        int from = MAX(first_row, run->first_row), to = MIN(end_row, run->first_row + run->num_rows);
        if (from < to && up->num_outputs) multiply_strip(NULL, up, strip, reduced, from, to - from, out);
    }
}

// As `multiply_strip`, for either kind of matrix.
static int multiply_any(Worker *worker, const Matrix *m, int strip, Rows in, int first_row, int num_rows,
                        Rows out) {
    if (!m->codes) return multiply_strip(worker, m, strip, in, first_row, num_rows, out);
    multiply_codes(m, strip, in, first_row, num_rows, out);
    return 1;
}

INLINE int count_strips(const Matrix *matrices, int num_matrices) {
    int count = 0;
    for (int i = 0; i < num_matrices; i++) count += CEIL_DIV(matrices[i].num_outputs, STRIP);
    return count;
}

// One of the strips of matrices whose outputs lie side by side.
typedef struct {
    int matrix, index;  // the index is among that matrix's strips
    int column;         // where that matrix's outputs begin
} Strip;

INLINE Strip find_strip(const Matrix *matrices, int index) {
    Strip s = {0, index, 0};
    for (; s.index >= count_strips(matrices + s.matrix, 1); s.matrix++)
        s.index -= count_strips(matrices + s.matrix, 1), s.column += matrices[s.matrix].num_outputs;
    return s;
}

void expect_multiply(Worker *worker, const Matrix *matrices, int num_matrices) {
    int num_strips = count_strips(matrices, num_matrices);
    int index = CEIL_DIV(num_strips * worker->index, worker->team_size);
    if (index >= num_strips) return;
    Strip strip = find_strip(matrices, index);
    const Matrix *m = matrices + strip.matrix;
    if (m->codes) return;
    const char *first = find_step(m, strip.index * STRIP_PANELS, 0);
    worker->expected = (Streams){first, first + EXPECTED_BYTES, stream_bytes(m), 2 * STRIP_PANELS};
}

void team_multiply(Worker *worker, const Matrix *matrices, int num_matrices, const Rows *in, int num_rows,
                   const Rows *out, const Updates *updates, int place) {
    if (updates) team_reduce(worker, updates, place, num_matrices, in, matrices->num_inputs);
    worker->expected = (Streams){0};
    int num_strips = count_strips(matrices, num_matrices);
    size_t row_bytes = count_steps(matrices) * input_bytes(matrices->format);
    int band_rows = MAX(2, BAND_BYTES / row_bytes / 24) * 24;  // whole tiles of any height
    TEAM_FOR(worker, task, CEIL_DIV(num_rows, band_rows) * num_strips) {
        Strip strip = find_strip(matrices, task % num_strips);
        int first_row = task / num_strips * band_rows, rows = MIN(band_rows, num_rows - first_row);
        Rows to = from_column(out, strip.column);
        if (!multiply_any(worker, matrices + strip.matrix, strip.index, *in, first_row, rows, to)) continue;
        if (updates) add_updates(updates, place, strip.matrix, strip.index, first_row, first_row + rows, to);
    }
}

void team_multiply_experts(Worker *worker, const Matrix *matrices, const ExpertRows *runs, int num_runs,
                           const Rows *in, const Rows *out) {
    int num_strips = count_strips(matrices, EXPERT_PARTS);
    TEAM_FOR(worker, task, num_runs * num_strips) {
        ExpertRows run = runs[task / num_strips];
        Strip strip = find_strip(matrices, task % num_strips);
        multiply_any(worker, matrices + run.expert * EXPERT_PARTS + strip.matrix, strip.index, *in,
                     run.first_row, run.num_rows, from_column(out, strip.column));
    }
}

static void team_linear(Worker *worker, const Matrix *matrix, const Rows *in, int num_rows, const Rows *out) {
    if (in->groups)
        TEAM_FOR(worker, row, num_rows) quantize_row(in, row, matrix->num_inputs);
    team_multiply(worker, matrix, 1, in, num_rows, out, NULL, 0);
}

void linear(const Matrix *matrix, const Rows *in, int num_rows, const Rows *out) {
    RUN_TEAM(team_linear, matrix, in, num_rows, out);
}
