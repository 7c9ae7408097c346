// Causal attention that reads the cache's blocks where they lie, with a running softmax.
#include <math.h>

#include "kernels.h"

// Positions scored at a time. Segments begin at its multiples, however a prompt is chunked.
#define SEGMENT 128

// One tile of queries on its way through one key-value head's blocks.
typedef struct {
    const float *keys, *values;
    const int32_t *blocks;
    int head_size, padded_size;
    int first, end;         // the positions that any of the queries sees
    float *queries, *sums;  // [TILE_ROWS][padded_size]
    float scores[TILE_ROWS][SEGMENT];
} Pass;

INLINE int pad(int head_size) { return CEIL_DIV(head_size, PANEL) * PANEL; }

// Positions past the end get the last block, to stay within the sequence's table. Their scores are masked.
INLINE size_t block_offset(const Pass *p, int position) {
    return (size_t)p->blocks[MIN(position, p->end - 1) / BLOCK_SIZE] * BLOCK_SIZE * p->padded_size;
}

// Scores a panel of positions, and fetches their values meanwhile.
INLINE void score(int rows, Pass *p, int position) {
    size_t at[2];
    UNROLLED_FOR(h, 2) at[h] = block_offset(p, position + h * LANES) + (position + h * LANES) % BLOCK_SIZE;
    floats sums[MAX_ROWS][2] = {0};
    for (int d = 0; d < p->head_size; d++)
        UNROLLED_FOR(h, 2) {
            __builtin_prefetch(p->values + at[h] + d * BLOCK_SIZE, 0, 2);
            floats keys = load(p->keys + at[h] + d * BLOCK_SIZE);
            UNROLLED_FOR(r, rows)
                sums[r][h] = multiply_add(keys, splat(p->queries[r * p->padded_size + d]), sums[r][h]);
        }
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) store(p->scores[r] + position % SEGMENT + h * LANES, sums[r][h]);
}

// Adds the weighted values to a panel of the sums, and fetches the next segment's keys meanwhile.
INLINE void weigh(int rows, Pass *p, int from, int to, int column) {
    floats sums[MAX_ROWS][2];
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) sums[r][h] = load(p->sums + r * p->padded_size + column + h * LANES);
    while (from < to) {
        const float *values = p->values + block_offset(p, from),
                    *next = p->keys + block_offset(p, from + SEGMENT);
        int slot = from % BLOCK_SIZE, count = MIN(BLOCK_SIZE - slot, to - from);
        const float *weights = p->scores[0] + from % SEGMENT;
        for (int i = 0; i < count; i++)
            UNROLLED_FOR(h, 2) {
                size_t at = (slot + i) * p->padded_size + column + h * LANES;
                __builtin_prefetch(next + at, 0, 2);
                floats value = load(values + at);
                UNROLLED_FOR(r, rows)
                    sums[r][h] = multiply_add(value, splat(weights[r * SEGMENT + i]), sums[r][h]);
            }
        from += count;
    }
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) store(p->sums + r * p->padded_size + column + h * LANES, sums[r][h]);
}

typedef struct {
    int first, last;  // the positions that the query sees
    float peak;
    floats totals;
} Softmax;

// Turns a query's scores into weights against its peak so far. Returns how earlier ones must shrink.
static float soften(Softmax *s, float *scores, int from, int to, float softcap) {
    ints lanes;
    UNROLLED_FOR(i, LANES) lanes[i] = i;
    floats peaks = splat(s->peak);
    for (int at = from; at < to; at += LANES) {
        floats x = load(scores + at % SEGMENT);
        if (softcap) x = softcap * (2.f * sigmoid(x * (2 / softcap)) - 1.f);
        if (at < s->first || at + LANES > s->last)
            x = choose((lanes + at >= s->first) & (lanes + at <= s->last), x, splat(-INFINITY));
        store(scores + at % SEGMENT, x);
        peaks = larger(peaks, x);
    }
    float peak = max_lanes(peaks), shrink = peak == s->peak ? 1 : exponential(splat(s->peak - peak))[0];
    floats totals = {0};
    for (int at = from; at < to; at += LANES) {
        floats weights = exponential(load(scores + at % SEGMENT) - peak);
        store(scores + at % SEGMENT, weights);
        totals += weights;
    }
    s->peak = peak;
    s->totals = multiply_add(s->totals, splat(shrink), totals);
    return shrink;
}

static void attend_tile(const Attention *a, const Batch *batch, QueryTile tile, int kv_head, const Rows *qkv,
                        const Rows *out) {
    int group = a->num_heads / a->num_kv_heads, rows = tile.num_queries, padded = pad(a->head_size);
    size_t head_offset = (size_t)kv_head * a->num_blocks * BLOCK_SIZE * padded;
    float queries[rows * padded], sums[rows * padded], *outputs[TILE_ROWS];
    memset(sums, 0, sizeof sums);
    Softmax softmax[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        int token = (tile.first_query + r) / group, position = batch->positions[token];
        int column = (kv_head * group + (tile.first_query + r) % group) * a->head_size;
        for (int d = 0; d < a->head_size; d++)
            queries[r * padded + d] = row_of(qkv, token)[column + d] * a->scale;
        outputs[r] = row_of(out, token) + column;
        softmax[r] = (Softmax){a->window ? MAX(0, position - a->window + 1) : 0, position, -1e30f, {0}};
    }
    Pass p = {.keys = a->keys + head_offset,
              .values = a->values + head_offset,
              .blocks = batch->blocks + batch->tables[tile.first_query / group],
              .head_size = a->head_size,
              .padded_size = padded,
              .first = softmax[0].first,
              .end = softmax[rows - 1].last + 1,
              .queries = queries,
              .sums = sums};

    for (int segment = p.first / SEGMENT * SEGMENT; segment < p.end; segment += SEGMENT) {
        int from = MAX(segment, p.first), to = MIN(segment + SEGMENT, p.end), aligned = from / PANEL * PANEL;
        for (int position = aligned; position < to; position += PANEL)
            WITH_CONSTANT_ROWS(rows, TILE_ROWS, score(ROWS, &p, position))
        for (int r = 0; r < rows; r++) {
            float shrink = soften(&softmax[r], p.scores[r], aligned, to, a->softcap);
            if (shrink != 1)
                for (int d = 0; d < padded; d++) sums[r * padded + d] *= shrink;
        }
        for (int column = 0; column < padded; column += PANEL)
            WITH_CONSTANT_ROWS(rows, TILE_ROWS, weigh(ROWS, &p, from, to, column))
    }
    for (int r = 0; r < rows; r++) {
        float share = 1 / sum_lanes(softmax[r].totals);
        for (int d = 0; d < a->head_size; d++) outputs[r][d] = sums[r * padded + d] * share;
    }
}

void team_attend(const Attention *a, const Batch *batch, const Rows *qkv, const Rows *out) {
#pragma omp for schedule(dynamic) collapse(2)
    for (int kv_head = 0; kv_head < a->num_kv_heads; kv_head++)
        for (int tile = 0; tile < batch->num_tiles; tile++)
            attend_tile(a, batch, batch->tiles[tile], kv_head, qkv, out);
}

void store_token(const Attention *a, const Batch *batch, int token, const float *qkv) {
    int position = batch->positions[token], slot = position % BLOCK_SIZE, padded = pad(a->head_size);
    int block = batch->blocks[batch->tables[token] + position / BLOCK_SIZE];
    for (int head = 0; head < a->num_kv_heads; head++) {
        const float *key = qkv + (a->num_heads + head) * a->head_size,
                    *value = key + a->num_kv_heads * a->head_size;
        size_t at = ((size_t)head * a->num_blocks + block) * BLOCK_SIZE * padded;
        for (int d = 0; d < a->head_size; d++) a->keys[at + d * BLOCK_SIZE + slot] = key[d];
        memcpy(a->values + at + slot * padded, value, a->head_size * sizeof(float));
    }
}

void attend(const Attention *attention, const Batch *batch, const Rows *qkv, const Rows *out) {
#pragma omp parallel
    {
#pragma omp for
        for (int token = 0; token < batch->num_tokens; token++)
            store_token(attention, batch, token, row_of(qkv, token));
        team_attend(attention, batch, qkv, out);
    }
}
