// Between float32 and the forms that the products read: packed weights, and rounded rows.
#include "kernels.h"

// A group of inputs for half a panel. Each lane is an output.
typedef floats Column[GROUP_SIZE];

INLINE floats magnitude(floats x) { return larger(x, -x); }
INLINE floats clamp(floats x, float low, float high) { return smaller(larger(x, splat(low)), splat(high)); }
INLINE words to_words(floats x) { return (words) __builtin_convertvector(x, ints); }

static words choose_int8_scales(const Column w) {
    floats peaks = splat(0x1p-93f);
    for (int k = 0; k < GROUP_SIZE; k++) peaks = larger(peaks, magnitude(w[k]));
    return round_to_bfloat16(peaks / 127);
}

// Tries grids about as wide as the group's range and about at its middle, for the least squared error.
static words choose_int4_scales(const Column w) {
    floats low = {0}, high = {0}, least_error = splat(__builtin_inff());
    for (int k = 0; k < GROUP_SIZE; k++) low = smaller(low, w[k]), high = larger(high, w[k]);
    words best = {0};
    for (float num_steps = 14.5f; num_steps <= 16.5f; num_steps += .25f) {
        floats wanted = clamp((high - low) / num_steps, 0x1p-22f, 1000);
        for (int shift = -1; shift <= 1; shift++) {
            words zeros = to_words(clamp(round_even(15 - (high + low) / wanted) + (float)shift, 0, 31));
            words exact = ((words)wanted - INT4_LEAST_SCALE) >> 12;
            words codes = (exact + 16 - zeros) & ~31u;
            codes = (codes & (words)((ints)codes > 0)) | zeros;
            floats scale = int4_scales(codes), zero = int4_zeros(codes), inverse = 1 / scale, error = {0};
            for (int k = 0; k < GROUP_SIZE; k++) {
                floats level = w[k] * inverse + zero, miss = round_even(clamp(level, 0, 15)) - level;
                error += miss * miss;
            }
            error *= scale * scale;
            best = (words)choose(error < least_error, (floats)codes, (floats)best);
            least_error = smaller(error, least_error);
        }
    }
    return best;
}

static void pack_group(int format, const Column halves[2], char *step) {
    words (*choose_scales)(const Column) = format == INT8 ? choose_int8_scales : choose_int4_scales;
    words pairs = choose_scales(halves[0]) | choose_scales(halves[1]) << 16;
    memset(step, 0, step_bytes(format));
    memcpy(step + step_bytes(format) - VECTOR_BYTES, &pairs, sizeof pairs);
    for (int half = 0; half < 2; half++) {
        floats scales, zeros;
        read_scales(format, step, half, &scales, &zeros);
        for (int k = 0; k < GROUP_SIZE; k++) {
            floats levels = halves[half][k] / scales;
            char *place = step + (k / (format == INT8 ? 4 : 8) * 2 + half) * VECTOR_BYTES;
            words bits = format == INT8 ? to_words(round_even(clamp(levels, -127, 127)) + zeros)
                                        : to_words(round_even(clamp(levels + zeros, 0, 15))) << (k & 4);
            store((float *)place, (floats)((words)load(place) | bits << k % 4 * 8));
        }
    }
}

static void pack_pairs(const Column halves[2], char *step) {
    for (int k = 0; k < GROUP_SIZE; k += 2)
        for (int half = 0; half < 2; half++) {
            words pairs = round_to_bfloat16(halves[half][k]) | round_to_bfloat16(halves[half][k + 1]) << 16;
            store((float *)(step + (k + half) * VECTOR_BYTES), (floats)pairs);
        }
}

static void pack_floats(int format, floats first, floats second, char *step) {
    if (format == BFLOAT16) {
        store((float *)step, (floats)(round_to_bfloat16(first) | round_to_bfloat16(second) << 16));
    } else if (format == FLOAT16) {
        for (int i = 0; i < PANEL; i++)
            ((uint16_t *)step)[i] = round_to_float16((i < LANES ? first : second)[i % LANES]);
    } else {
        store((float *)step, first), store((float *)step + LANES, second);
    }
}

// Fills in outputs from `first_row` on, which begins a panel.
void pack(const Matrix *m, const Rows *weights, int first_row, int num_rows) {
    int num_groups = CEIL_DIV(m->num_inputs, GROUP_SIZE);
#pragma omp parallel for collapse(2)
    for (int row = 0; row < num_rows; row += PANEL)
        for (int group = 0; group < num_groups; group++) {
            int first = group * GROUP_SIZE, size = MIN(GROUP_SIZE, m->num_inputs - first);
            Column halves[2] = {0};
            for (int i = 0; i < MIN(PANEL, num_rows - row); i++)
                for (int k = 0; k < size; k++)
                    halves[i / LANES][k][i % LANES] = row_of(weights, row + i)[first + k];
            int panel = (first_row + row) / PANEL;
            if (m->format == BFLOAT16_PAIRS) pack_pairs(halves, find_step(m, panel, group));
            else if (m->format >= INT8) pack_group(m->format, halves, find_step(m, panel, group));
            else
                for (int k = 0; k < size; k++)
                    pack_floats(m->format, halves[0][k], halves[1][k], find_step(m, panel, first + k));
        }
}

size_t packed_bytes(const Matrix *m) { return 2 * STRIP_PANELS * stream_bytes(m); }

void unpack_row(const Matrix *m, int row, float *out) {
    int column = row % PANEL, half = column / LANES, lane = column % LANES;
    for (int index = 0, first = 0; first < m->num_inputs; index++) {
        const char *step = find_step(m, row / PANEL, index);
        if (m->format < INT8) {
            floats wide[2];
            widen(m->format, step, wide);
            out[first++] = wide[half][lane];
            continue;
        }
        if (m->format == BFLOAT16_PAIRS) {
            for (int k = 0; k < GROUP_SIZE && first < m->num_inputs; k++) {
                floats wide[2];
                widen_bfloat16(step + (k / 2 * 2 + half) * VECTOR_BYTES, wide);
                out[first++] = wide[k % 2][lane];
            }
            continue;
        }
        floats scales, zeros;
        read_scales(m->format, step, half, &scales, &zeros);
        for (int k = 0; k < GROUP_SIZE && first < m->num_inputs; k++) {
            uint8_t byte = step[(k / (m->format == INT8 ? 4 : 8) * PANEL + column) * 4 + k % 4];
            out[first++] = ((m->format == INT8 ? byte : byte >> (k & 4) & 15) - zeros[lane]) * scales[lane];
        }
    }
}

// Scales so that the sum of two neighbours is a byte too. Their products with two unsigned bytes then fit in
// 16 bits, which is all that `dot_bytes` may have.
INLINE void quantize_group(const float *from, Group *group) {
    floats x[GROUP_SIZE / LANES], peaks = splat(0x1p-100f), sums = {0};
    UNROLLED_FOR(i, GROUP_SIZE / LANES) {
        x[i] = load(from + i * LANES);
        peaks = larger(peaks, larger(magnitude(x[i]), magnitude(x[i] + swap_lanes(x[i], 1))));
    }
    float peak = max_lanes(peaks);
    UNROLLED_FOR(i, GROUP_SIZE / LANES) {
        floats rounded = round_even(x[i] * (127 / peak));
        narrow_to_bytes(__builtin_convertvector(rounded, ints), group->values + i * LANES);
        sums += rounded;
    }
    group->scale = peak / 127;
    group->sum = sum_lanes(sums);
}

INLINE void round_group(int format, const float *from, char *group) {
    if (format != BFLOAT16_PAIRS) return quantize_group(from, (Group *)group);
    UNROLLED_FOR(i, GROUP_SIZE / LANES) {
        halves narrow = __builtin_convertvector(round_to_bfloat16(load(from + i * LANES)), halves);
        memcpy(group + i * sizeof narrow, &narrow, sizeof narrow);
    }
}

void quantize_row(const Rows *rows, int row, int size) {
    if (!rows->groups) return;
    char *group = groups_of(rows, row, size);
    const float *x = row_of(rows, row);
    for (; size >= GROUP_SIZE; size -= GROUP_SIZE, x += GROUP_SIZE, group += input_bytes(rows->format))
        round_group(rows->format, x, group);
    if (size) round_group(rows->format, memcpy((float[GROUP_SIZE]){0}, x, size * sizeof(float)), group);
}

void copy_input(const Rows *from, int from_row, const Rows *to, int to_row, int size) {
    memcpy(row_of(to, to_row), row_of(from, from_row), size * sizeof(float));
    size_t group_bytes = input_bytes(to->format) * CEIL_DIV(size, GROUP_SIZE);
    if (to->groups) memcpy(groups_of(to, to_row, size), groups_of(from, from_row, size), group_bytes);
}
