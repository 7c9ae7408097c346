// Chooses a token from each row of logits, by the rule of `logits/draw.py` and with its noise, and sorts
// nothing.
#include <float.h>
#include <math.h>

#include "kernels.h"

#define RACE_SIZE 256  // tokens in a group, and so `draw.GROUP_SIZE`
#define NO_TOKEN -1

typedef struct {
    float scale;  // a token's weight is e to the power of its logit times this; 0 for the likeliest token
    float top_k, top_p, min_p;
    const double *noise;
} DrawRule;

// Tokens that are padded with impossible ones to whole groups.
typedef struct {
    float *logits, *weights;
    int count;
} Tokens;

// NaN if a logit is.
static float copy_and_find_peak(const float *logits, int vocab_size, Tokens to) {
    memcpy(to.logits, logits, vocab_size * sizeof(float));
    for (int i = vocab_size; i < to.count; i++) to.logits[i] = -INFINITY;
    floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)};
    ints are_nan = {0};
    for (int i = 0; i < to.count; i += PANEL)
        UNROLLED_FOR(h, 2) {
            floats x = load(to.logits + i + h * LANES);
            peaks[h] = larger(peaks[h], x), are_nan |= x != x;
        }
    return any_lane(are_nan) ? NAN : max_lanes(larger(peaks[0], peaks[1]));
}

static int find_first(const float *logits, float wanted) {
    int i = 0;
    while (!any_lane(load(logits + i) == wanted)) i += LANES;
    while (logits[i] != wanted) i++;
    return i;
}

// The weight, or else the number, of the tokens with at least this logit.
INLINE float measure(Tokens t, int by_weight, float least) {
    floats sums[4] = {0};
    for (int first = 0; first < t.count; first += 4 * LANES)
        UNROLLED_FOR(k, 4) {
            int i = first + k * LANES;
            sums[k] +=
                choose(load(t.logits + i) >= least, by_weight ? load(t.weights + i) : splat(1), splat(0));
        }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static Tokens select_head(Tokens all, float least, Tokens head) {
    int count = 0;
    for (int first = 0; first < all.count; first += LANES)
        if (any_lane(load(all.logits + first) >= least))
            UNROLLED_FOR(lane, LANES) {
                head.logits[count] = all.logits[first + lane],
                head.weights[count] = all.weights[first + lane];
                count += all.logits[first + lane] >= least;
            }
    for (; count % (4 * LANES); count++) head.logits[count] = -INFINITY, head.weights[count] = 0;
    head.count = count;
    return head;
}

// The floats in order, from the most negative one.
INLINE float float_of_rank(uint32_t rank) {
    return ((floats)((words){rank >> 31 ? rank ^ 0x80000000 : ~rank}))[0];
}

// The highest logit from which up the tokens measure `goal`. It is sought, bit by bit, only in the first of a
// few ever larger heads that measures as much.
INLINE float find_cut(Tokens all, int by_weight, float goal, float peak, float step, Tokens room) {
    float floor = -INFINITY;
    for (int depth = 1; depth <= 4 && floor == -INFINITY; depth++)
        if (measure(all, by_weight, peak - depth * step) >= goal) floor = peak - depth * step;
    Tokens head = floor == -INFINITY ? all : select_head(all, floor, room);
    uint32_t rank = 0;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1)
        if (measure(head, by_weight, float_of_rank(rank | bit)) >= goal) rank |= bit;
    return float_of_rank(rank) > floor ? float_of_rank(rank) : floor;
}

static int find_winner(const float *weights, const double *noise, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (weights[i] * noise[best] > weights[best] * noise[i]) best = i;
    return best;
}

// Zeroes the weights of excluded tokens, and picks a group and then a token in it.
static int race(Tokens all, float cut, const DrawRule *s) {
    int num_groups = all.count / RACE_SIZE;
    float totals[num_groups];
    for (int group = 0; group < num_groups; group++) {
        floats sums = {0};
        for (int i = group * RACE_SIZE; i < (group + 1) * RACE_SIZE; i += LANES) {
            floats weights = load(all.weights + i);
            weights = choose((load(all.logits + i) >= cut) & (weights >= s->min_p), weights, splat(0));
            store(all.weights + i, weights), sums += weights;
        }
        totals[group] = sum_lanes(sums);
    }
    int first = find_winner(totals, s->noise, num_groups) * RACE_SIZE;
    return first + find_winner(all.weights + first, s->noise + num_groups, RACE_SIZE);
}

static int draw_row(const float *logits, int vocab_size, const DrawRule *s, float *room) {
    int count = CEIL_DIV(vocab_size, RACE_SIZE) * RACE_SIZE;
    Tokens all = {room, room + count, count}, head = {room + 2 * count, room + 3 * count};
    float peak = copy_and_find_peak(logits, vocab_size, all), cut = -INFINITY;
    if (!isfinite(peak)) return NO_TOKEN;
    if (!s->scale) return find_first(all.logits, peak);
    for (int i = 0; i < count; i += LANES)
        store(all.weights + i, exponential((load(all.logits + i) - peak) * s->scale));
    if (s->top_k < vocab_size) cut = find_cut(all, 0, s->top_k, peak, 4, head);
    if (s->top_p < 1) {
        float goal = MAX(s->top_p * measure(all, 1, cut), FLT_MIN);
        cut = fmaxf(cut, find_cut(all, 1, goal, peak, 4 / s->scale, head));
    }
    return race(all, cut, s);
}

// `room` has a row of four padded vocabularies for each of `num_threads`.
void draw(const Rows *logits, int num_rows, int vocab_size, const DrawRule *rules, const Rows *room,
          int num_threads, int32_t *token_ids) {
#pragma omp parallel for schedule(dynamic) num_threads(num_threads) if (num_rows > 1)
    for (int row = 0; row < num_rows; row++)
        token_ids[row] =
            draw_row(row_of(logits, row), vocab_size, rules + row, row_of(room, omp_get_thread_num()));
}
