// Causal attention that reads the cache's blocks where they lie, with a running softmax.
//
// Each span of positions gets a softmax of its own, and those are merged in order. So threads can share one
// query's long context, and no bit differs from when one thread takes it all.
#include <math.h>

#include "kernels.h"

// Segments and spans begin at their multiples, however a prompt is chunked.
#define SEGMENT 128  // positions scored at a time
#define SPAN 512
#define SEGMENT_BLOCKS (SEGMENT / BLOCK_SIZE)

const int tile_queries = TILE_QUERIES, span_size = SPAN;

// A query's softmax over some positions. Its weights are relative to the peak's.
typedef struct {
    floats totals;  // of the weights
    float peak;
    int first, last;            // the positions that the query sees
    _Alignas(64) float sums[];  // of the weighted values
} Softmax;

const int softmax_bytes = sizeof(Softmax);

// Up to TILE_ROWS queries on their way through a segment of one key-value head's blocks.
typedef struct {
    const char *head;  // in block 0
    const int32_t *blocks;
    size_t block_bytes;
    int head_size, padded_size;
    int end;                           // of the positions that any of the queries sees
    const float *queries;              // [TILE_ROWS][padded_size]
    Softmax *softmax;                  // the first one's
    const char *next[SEGMENT_BLOCKS];  // the head in each block of the segment that the thread will read next
    size_t num_fetched, num_wanted;    // bytes of each of those
    _Alignas(64) float scores[TILE_ROWS][SEGMENT];
} Pass;

INLINE int pad(int head_size) { return CEIL_DIV(head_size, PANEL) * PANEL; }
INLINE size_t number_bytes(int format) { return format == FLOAT16 ? 2 : 4; }
INLINE size_t keys_bytes(int format, int padded_size) {
    return BLOCK_SIZE * padded_size * number_bytes(format);
}
INLINE floats load_cached(int format, const char *from) {
    return format == FLOAT16 ? load_float16(from) : load(from);
}

INLINE Softmax *nth(Softmax *first, int padded_size, size_t index) {
    return (Softmax *)((char *)first + index * (sizeof(Softmax) + padded_size * sizeof(float)));
}

// Positions past the end get the last block, to stay within the sequence's table. Their scores are masked.
INLINE const char *find_keys(const Pass *p, int position) {
    return p->head + p->blocks[MIN(position, p->end - 1) / BLOCK_SIZE] * p->block_bytes;
}

// Goes with each of a loop's steps, which read a panel of numbers each, and fetches as much. A core reads
// many streams of memory faster than one, so it takes a line from every block at once.
INLINE void fetch_next(int format, Pass *p, size_t step) {
    if (step % (SEGMENT_BLOCKS * LINE_BYTES / (PANEL * number_bytes(format))) ||
        p->num_fetched >= p->num_wanted)
        return;
    UNROLLED_FOR(i, SEGMENT_BLOCKS) prefetch(p->next[i] + p->num_fetched);
    p->num_fetched += LINE_BYTES;
}

// Scores a panel of positions, and meanwhile brings the next panel's keys into the nearest cache.
INLINE void score(int rows, int format, Pass *p, int position) {
    const char *keys[2];
    UNROLLED_FOR(h, 2) {
        int first = position + h * LANES;
        keys[h] = find_keys(p, first) + first % BLOCK_SIZE * number_bytes(format);
    }
    floats sums[MAX_ROWS][2];
    UNROLLED_FOR(r, rows) sums[r][0] = sums[r][1] = splat(0);
    const float *queries = p->queries;
    const char *next = find_keys(p, position + MAX(PANEL, BLOCK_SIZE));
    size_t stride = p->padded_size, line = BLOCK_SIZE * number_bytes(format);
#pragma GCC unroll 2
    for (size_t at = 0; at < p->head_size * line; at += line, queries++) {
        fetch_next(format, p, at / line), prefetch(next + at);
        floats pair[2] = {load_cached(format, keys[0] + at), load_cached(format, keys[1] + at)};
        add_products(rows, pair, queries, stride, sums);
    }
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) store(p->scores[r] + position % SEGMENT + h * LANES, sums[r][h]);
}

// Adds the weighted values to a panel of the sums.
INLINE void weigh(int rows, int format, Pass *p, int from, int to, int column) {
    floats sums[MAX_ROWS][2];
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) sums[r][h] = load(nth(p->softmax, p->padded_size, r)->sums + column + h * LANES);
    size_t size = number_bytes(format), stride = p->padded_size * size;
    const float *weights = p->scores[0] + from % SEGMENT;
    while (from < to) {
        int slot = from % BLOCK_SIZE, count = MIN(BLOCK_SIZE - slot, to - from);
        const char *values = find_keys(p, from) + (BLOCK_SIZE + slot) * stride + column * size;
        for (const float *end = weights + count; weights < end; weights++, values += stride) {
            fetch_next(format, p, weights - p->scores[0]);
            floats pair[2] = {load_cached(format, values), load_cached(format, values + LANES * size)};
            add_products(rows, pair, weights, SEGMENT, sums);
        }
        from += count;
    }
    UNROLLED_FOR(r, rows)
        UNROLLED_FOR(h, 2) store(nth(p->softmax, p->padded_size, r)->sums + column + h * LANES, sums[r][h]);
}

// Returns by how much the weights so far have shrunk.
INLINE float raise_peak(Softmax *s, int padded_size, float peak) {
    if (peak == s->peak) return 1;
    float shrink = exponential(splat(s->peak - peak))[0];
    for (int d = 0; d < padded_size; d += LANES) store(s->sums + d, load(s->sums + d) * shrink);
    s->peak = peak;
    return shrink;
}

// Turns a query's scores into weights.
static void soften(Softmax *s, int padded_size, float *scores, int from, int to, float softcap) {
    float *first = scores + from % SEGMENT, *end = first + (to - from);
    if (softcap)
        for (float *x = first; x < end; x += LANES)
            store(x, softcap * (2.f * sigmoid(load(x) * (2 / softcap)) - 1.f));
    for (int at = from; at < MIN(s->first, to); at++) first[at - from] = -INFINITY;
    for (int at = MAX(from, s->last + 1); at < to; at++) first[at - from] = -INFINITY;
    floats peaks = splat(s->peak), totals = {0};
    for (float *x = first; x < end; x += PANEL) peaks = larger(peaks, larger(load(x), load(x + LANES)));
    float peak = max_lanes(peaks), shrink = raise_peak(s, padded_size, peak);
    for (float *x = first; x < end; x += PANEL) {
        floats weights[2] = {exponential(load(x) - peak), exponential(load(x + LANES) - peak)};
        store(x, weights[0]), store(x + LANES, weights[1]);
        totals += weights[0] + weights[1];
    }
    s->totals = multiply_add(s->totals, splat(shrink), totals);
}

INLINE void attend_segment(int format, Pass *p, int rows, int segment, float softcap) {
    p->end = nth(p->softmax, p->padded_size, rows - 1)->last + 1;
    int from = MAX(segment, p->softmax->first), to = MIN(segment + SEGMENT, p->end);
    if (from >= to) return;
    int first_panel = from / PANEL * PANEL, end_panel = CEIL_DIV(to, PANEL) * PANEL;
    for (int position = first_panel; position < to; position += PANEL)
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, score(ROWS, format, p, position))
    for (int r = 0; r < rows; r++)
        soften(nth(p->softmax, p->padded_size, r), p->padded_size, p->scores[r], first_panel, end_panel,
               softcap);
    for (int column = 0; column < p->padded_size; column += PANEL)
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, weigh(ROWS, format, p, from, to, column))
}

// A tile's queries of one key-value head.
typedef struct {
    const Attention *attention;
    const TokenBatch *batch;
    QueryTile tile;
    int kv_head, group_size, padded_size;
} Task;

// They count through the tiles, head by head, and then start again.
INLINE Task make_task(const Attention *a, const TokenBatch *batch, const QueryTile *tiles, int num_tiles,
                      int index) {
    int kv_head = index / num_tiles % a->num_kv_heads;
    return (Task){
        a, batch, tiles[index % num_tiles], kv_head, a->num_heads / a->num_kv_heads, pad(a->head_size)};
}

INLINE int find_token(const Task *t, int query) { return (t->tile.first_query + query) / t->group_size; }

INLINE float *find_query(const Task *t, const Rows *rows, int query) {
    int head = t->kv_head * t->group_size + (t->tile.first_query + query) % t->group_size;
    return row_of(rows, find_token(t, query)) + head * t->attention->head_size;
}

// Of a tile that is split. `span` counts from its first.
INLINE Softmax *find_parts(const Task *t, int span) {
    size_t rows = t->tile.num_queries, slot = t->tile.slot + span * rows;
    return nth(t->batch->parts, t->padded_size, slot * t->attention->num_kv_heads + t->kv_head * rows);
}

INLINE int find_end(const Task *t) { return t->batch->positions[find_token(t, t->tile.num_queries - 1)] + 1; }

static void aim(Pass *p, const Task *t) {
    const Attention *a = t->attention;
    size_t head_bytes = 2 * keys_bytes(a->format, t->padded_size);
    p->head = a->blocks + t->kv_head * head_bytes, p->block_bytes = a->num_kv_heads * head_bytes;
    p->blocks = t->batch->blocks + t->batch->tables[find_token(t, 0)];
    p->head_size = a->head_size, p->padded_size = t->padded_size, p->end = find_end(t);
}

static void expect_segment(Pass *p, const Task *t, int segment) {
    aim(p, t);
    UNROLLED_FOR(i, SEGMENT_BLOCKS) p->next[i] = find_keys(p, segment + i * BLOCK_SIZE);
    p->num_fetched = 0, p->num_wanted = 2 * keys_bytes(t->attention->format, t->padded_size);
}

// `next` is the task that this thread is likely to take next.
static void attend_span(const Task *t, const Task *next, const float *queries, int span, Softmax *softmax) {
    const Attention *a = t->attention;
    int rows = t->tile.num_queries, padded = t->padded_size;
    for (int r = 0; r < rows; r++) {
        int position = t->batch->positions[find_token(t, r)];
        Softmax *s = nth(softmax, padded, r);
        *s = (Softmax){{0}, -1e30f, a->window ? MAX(0, position - a->window + 1) : 0, position};
        memset(s->sums, 0, padded * sizeof(float));
    }
    Pass p;
    int end = MIN(find_end(t), t->tile.end_span * SPAN);
    for (int segment = span * SPAN; segment < MIN(end, (span + 1) * SPAN); segment += SEGMENT) {
        if (segment + SEGMENT < end) expect_segment(&p, t, segment + SEGMENT);
        else expect_segment(&p, next, next->tile.first_span * SPAN);
        aim(&p, t);
        // All the queries pass a segment while it is in the processor's cache.
        for (int r = 0; r < rows; r += TILE_ROWS) {
            p.queries = queries + r * padded, p.softmax = nth(softmax, padded, r);
            if (a->format == FLOAT16)
                attend_segment(FLOAT16, &p, MIN(TILE_ROWS, rows - r), segment, a->softcap);
            else attend_segment(FLOAT32, &p, MIN(TILE_ROWS, rows - r), segment, a->softcap);
        }
    }
}

// A span that a query does not see changes nothing.
static void merge(const Task *t, Softmax *earlier, Softmax *later) {
    int padded = t->padded_size;
    for (int r = 0; r < t->tile.num_queries; r++) {
        Softmax *s = nth(earlier, padded, r), *more = nth(later, padded, r);
        float peak = MAX(s->peak, more->peak);
        s->totals = s->totals * raise_peak(s, padded, peak) + more->totals * raise_peak(more, padded, peak);
        for (int d = 0; d < padded; d += LANES) store(s->sums + d, load(s->sums + d) + load(more->sums + d));
    }
}

static void write_outputs(const Task *t, Softmax *softmax, const Rows *out) {
    for (int r = 0; r < t->tile.num_queries; r++) {
        const Softmax *s = nth(softmax, t->padded_size, r);
        float share = 1 / sum_lanes(s->totals), *output = find_query(t, out, r);
        for (int d = 0; d < t->attention->head_size; d++) output[d] = s->sums[d] * share;
    }
}

static void attend_tile(Task t, Task next, const Rows *qkv, const Rows *out) {
    int rows = t.tile.num_queries, padded = t.padded_size;
    _Alignas(64) float queries[rows * padded];
    for (int r = 0; r < rows; r++) {
        const float *query = find_query(&t, qkv, r);
        for (int d = 0; d < t.attention->head_size; d++)
            queries[r * padded + d] = query[d] * t.attention->scale;
    }
    if (t.tile.slot >= 0) return attend_span(&t, &next, queries, t.tile.first_span, find_parts(&t, 0));
    _Alignas(64) char room[2][rows * (sizeof(Softmax) + padded * sizeof(float))];
    Softmax *whole = (Softmax *)room[0], *part = (Softmax *)room[1];
    attend_span(&t, &next, queries, t.tile.first_span, whole);
    for (int span = t.tile.first_span + 1; span < t.tile.end_span; span++)
        attend_span(&t, &next, queries, span, part), merge(&t, whole, part);
    write_outputs(&t, whole, out);
}

static void finish_split(Task t, const Rows *out) {
    Softmax *whole = find_parts(&t, 0);
    for (int span = 1; span < t.tile.end_span - t.tile.first_span; span++)
        merge(&t, whole, find_parts(&t, span));
    write_outputs(&t, whole, out);
}

void team_attend(Worker *worker, const Attention *a, const TokenBatch *b, const Rows *qkv, const Rows *out) {
    TEAM_FOR(worker, task, a->num_kv_heads * b->num_tiles)
        attend_tile(make_task(a, b, b->tiles, b->num_tiles, task),
                    make_task(a, b, b->tiles, b->num_tiles, task + 1), qkv, out);
    TEAM_FOR(worker, task, a->num_kv_heads * b->num_splits)
        finish_split(make_task(a, b, b->splits, b->num_splits, task), out);
}

// Writes numbers to every `spacing`th place from `to` on.
INLINE void store_cached(int format, const float *from, int count, char *to, int spacing) {
    for (int i = 0; i < count; i++)
        if (format == FLOAT16) ((uint16_t *)to)[i * spacing] = round_to_float16(from[i]);
        else ((float *)to)[i * spacing] = from[i];
}

void store_token(const Attention *a, const TokenBatch *batch, int token, const float *qkv) {
    int position = batch->positions[token], slot = position % BLOCK_SIZE, padded = pad(a->head_size);
    size_t block = batch->blocks[batch->tables[token] + position / BLOCK_SIZE],
           size = number_bytes(a->format);
    for (int head = 0; head < a->num_kv_heads; head++) {
        const float *key = qkv + (a->num_heads + head) * a->head_size,
                    *value = key + a->num_kv_heads * a->head_size;
        char *keys = a->blocks + (block * a->num_kv_heads + head) * 2 * keys_bytes(a->format, padded);
        store_cached(a->format, key, a->head_size, keys + slot * size, BLOCK_SIZE);
        store_cached(a->format, value, a->head_size, keys + (BLOCK_SIZE + slot) * padded * size, 1);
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
