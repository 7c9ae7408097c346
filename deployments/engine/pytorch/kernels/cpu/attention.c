// Causal attention that reads the cache's blocks where they lie, with a running softmax.
#include <math.h>

#include "kernels.h"

// Positions scored at a time. Segments begin at its multiples, however a prompt is chunked.
#define SEGMENT 128

const int tile_queries = TILE_QUERIES;

// Up to TILE_ROWS queries on their way through a segment of one key-value head's blocks.
typedef struct {
    const float *keys, *values;
    const int32_t *blocks;
    int head_size, padded_size;
    int end;                // of the positions that any of the queries sees
    float *queries, *sums;  // [TILE_ROWS][padded_size]
    _Alignas(64) float scores[TILE_ROWS][SEGMENT];
} Pass;

INLINE int pad(int head_size) { return CEIL_DIV(head_size, PANEL) * PANEL; }

// Positions past the end get the last block, to stay within the sequence's table. Their scores are masked.
INLINE size_t block_offset(const Pass *p, int position) {
    return (size_t)p->blocks[MIN(position, p->end - 1) / BLOCK_SIZE] * BLOCK_SIZE * p->padded_size;
}

// Scores a panel of positions, and meanwhile fetches their values and the next panel's keys.
INLINE void score(int rows, Pass *p, int position) {
    const float *keys[2], *values[2], *next[2], *queries = p->queries;
    UNROLLED_FOR(h, 2) {
        int first = position + h * LANES;
        keys[h] = p->keys + block_offset(p, first) + first % BLOCK_SIZE;
        values[h] = p->values + (keys[h] - p->keys);
        next[h] = p->keys + block_offset(p, first + MAX(PANEL, BLOCK_SIZE));
    }
    floats sums[MAX_ROWS][2];
    UNROLLED_FOR(r, rows) sums[r][0] = sums[r][1] = splat(0);
    size_t stride = p->padded_size;
#pragma GCC unroll 2
    for (size_t at = 0; at < (size_t)p->head_size * BLOCK_SIZE; at += BLOCK_SIZE, queries++) {
        UNROLLED_FOR(h, CEIL_DIV(PANEL, BLOCK_SIZE)) prefetch(values[h] + at), prefetch(next[h] + at);
        add_products(rows, (floats[]){load(keys[0] + at), load(keys[1] + at)}, queries, stride, sums);
    }
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) store(p->scores[r] + position % SEGMENT + h * LANES, sums[r][h]);
}

// Adds the weighted values to a panel of the sums.
INLINE void weigh(int rows, Pass *p, int from, int to, int column) {
    floats sums[MAX_ROWS][2];
    size_t stride = p->padded_size;
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) sums[r][h] = load(p->sums + r * stride + column + h * LANES);
    const float *weights = p->scores[0] + from % SEGMENT;
    while (from < to) {
        int slot = from % BLOCK_SIZE, count = MIN(BLOCK_SIZE - slot, to - from);
        const float *values = p->values + block_offset(p, from) + slot * stride + column;
        for (const float *end = weights + count; weights < end; weights++, values += stride)
            add_products(rows, (floats[]){load(values), load(values + LANES)}, weights, SEGMENT, sums);
        from += count;
    }
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) store(p->sums + r * stride + column + h * LANES, sums[r][h]);
}

typedef struct {
    int first, last;  // the positions that the query sees
    float peak;
    floats totals;
} Softmax;

// Turns a query's scores into weights against its peak so far. Returns how earlier ones must shrink.
INLINE float soften(Softmax *s, float *scores, int from, int to, float softcap) {
    float *first = scores + from % SEGMENT, *end = first + (to - from);
    if (softcap)
        for (float *x = first; x < end; x += LANES)
            store(x, softcap * (2.f * sigmoid(load(x) * (2 / softcap)) - 1.f));
    for (int at = from; at < MIN(s->first, to); at++) first[at - from] = -INFINITY;
    for (int at = MAX(from, s->last + 1); at < to; at++) first[at - from] = -INFINITY;
    floats peaks = splat(s->peak), totals = {0};
    for (float *x = first; x < end; x += PANEL) peaks = larger(peaks, larger(load(x), load(x + LANES)));
    float peak = max_lanes(peaks), shrink = peak == s->peak ? 1 : exponential(splat(s->peak - peak))[0];
    for (float *x = first; x < end; x += PANEL) {
        floats weights[2] = {exponential(load(x) - peak), exponential(load(x + LANES) - peak)};
        store(x, weights[0]), store(x + LANES, weights[1]);
        totals += weights[0] + weights[1];
    }
    s->peak = peak;
    s->totals = multiply_add(s->totals, splat(shrink), totals);
    return shrink;
}

static void attend_segment(Pass *p, Softmax *softmax, int rows, int segment, float softcap) {
    p->end = softmax[rows - 1].last + 1;
    int from = MAX(segment, softmax[0].first), to = MIN(segment + SEGMENT, p->end);
    if (from >= to) return;
    int first_panel = from / PANEL * PANEL, end_panel = CEIL_DIV(to, PANEL) * PANEL;
    for (int position = first_panel; position < to; position += PANEL)
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, score(ROWS, p, position))
    for (int r = 0; r < rows; r++) {
        float shrink = soften(&softmax[r], p->scores[r], first_panel, end_panel, softcap);
        float *sums = p->sums + r * p->padded_size;
        if (shrink != 1)
            for (int d = 0; d < p->padded_size; d += LANES) store(sums + d, load(sums + d) * shrink);
    }
    for (int column = 0; column < p->padded_size; column += PANEL)
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, weigh(ROWS, p, from, to, column))
}

static void attend_tile(const Attention *a, const TokenBatch *batch, QueryTile tile, int kv_head, const Rows *qkv,
                        const Rows *out) {
    int group = a->num_heads / a->num_kv_heads, rows = tile.num_queries, padded = pad(a->head_size);
    size_t head_offset = (size_t)kv_head * a->num_blocks * BLOCK_SIZE * padded;
    _Alignas(64) float queries[rows * padded], sums[rows * padded];
    float *outputs[TILE_QUERIES];
    memset(sums, 0, sizeof sums);
    Softmax softmax[TILE_QUERIES];
    for (int r = 0; r < rows; r++) {
        int token = (tile.first_query + r) / group, position = batch->positions[token];
        int column = (kv_head * group + (tile.first_query + r) % group) * a->head_size;
        for (int d = 0; d < a->head_size; d++)
            queries[r * padded + d] = row_of(qkv, token)[column + d] * a->scale;
        outputs[r] = row_of(out, token) + column;
        softmax[r] = (Softmax){a->window ? MAX(0, position - a->window + 1) : 0, position, -1e30f, {0}};
    }
    Pass p;
    p.keys = a->keys + head_offset, p.values = a->values + head_offset;
    p.blocks = batch->blocks + batch->tables[tile.first_query / group];
    p.head_size = a->head_size, p.padded_size = padded;
    // All the queries pass a segment while it is in the processor's cache.
    for (int segment = softmax[0].first / SEGMENT * SEGMENT; segment <= softmax[rows - 1].last; segment += SEGMENT)
        for (int r = 0; r < rows; r += TILE_ROWS) {
            p.queries = queries + r * padded, p.sums = sums + r * padded;
            attend_segment(&p, softmax + r, MIN(TILE_ROWS, rows - r), segment, a->softcap);
        }
    for (int r = 0; r < rows; r++) {
        float share = 1 / sum_lanes(softmax[r].totals);
        for (int d = 0; d < a->head_size; d++) outputs[r][d] = sums[r * padded + d] * share;
    }
}

void team_attend(Worker *worker, const Attention *a, const TokenBatch *batch, const Rows *qkv, const Rows *out) {
    TEAM_FOR(worker, task, a->num_kv_heads * batch->num_tiles)
        attend_tile(a, batch, batch->tiles[task % batch->num_tiles], task / batch->num_tiles, qkv, out);
}

void store_token(const Attention *a, const TokenBatch *batch, int token, const float *qkv) {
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

static void team_store_and_attend(Worker *worker, const Attention *attention, const TokenBatch *batch,
                                  const Rows *qkv, const Rows *out) {
    TEAM_FOR(worker, token, batch->num_tokens) store_token(attention, batch, token, row_of(qkv, token));
    team_attend(worker, attention, batch, qkv, out);
}

void attend(const Attention *attention, const TokenBatch *batch, const Rows *qkv, const Rows *out) {
    RUN_TEAM(team_store_and_attend, attention, batch, qkv, out);
}
