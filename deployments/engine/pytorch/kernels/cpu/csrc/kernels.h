// What the kernels share. `bindings.py` mirrors these structs, field for field.
//
// Every sum runs in an order that depends on neither the batch nor the threads, so a token's result is the
// same to the bit whatever its neighbours. Functions named `team_*` are called by all threads of a team.
#pragma once

#include <stddef.h>

#include "narrow.h"
#include "team.h"

#define BLOCK_SIZE 16  // tokens in a block of the KV cache
#define GROUP_SIZE 32  // integers that share a scale
#define TILE_QUERIES 48
#define AMX_ROWS 16     // more than any tile in registers has
#define EXPERT_PARTS 2  // matrices whose outputs lie side by side. The last may have none
#define STRIP_PANELS 2
#define STRIP (STRIP_PANELS * PANEL)

// From INT8 on, a product reads its inputs rounded, and in groups.
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, BFLOAT16_PAIRS };
enum { SILU, GELU_TANH };

// A quantized checkpoint's codes, in panels of PANEL outputs, padded with zeros.
// A weight is (value of its code - zero) * scale.
typedef struct {
    const uint32_t *words;  // [panel][word][PANEL]; a word's first input is in its lowest bits
    const float *scales;    // [panel][group][PANEL]
    const float *zeros;     // likewise, for integers
    const int64_t *order;   // which of the matrix's inputs each code is for, or one beyond them; or NULL
    int kind, num_inputs, num_words, num_groups, group_size;
} Codes;

// Weights in panels of PANEL outputs, padded with zeros to whole strips. A panel is made of steps:
//   floats  for each input, [PANEL]
//   int8    for each group of inputs, [GROUP_SIZE / 4][PANEL][4] bytes and then PANEL 16-bit scales
//   int4    likewise, but [GROUP_SIZE / 8][PANEL][4]: four inputs in the low nibbles, the next in the high
//   pairs   for each group of inputs, [GROUP_SIZE / 2][PANEL][2] bfloat16
// An integer is unsigned, and stands for (integer - zero) * scale.
typedef struct {
    char *panels;
    const float *bias;  // or NULL
    int format, num_outputs, num_inputs;
    const Codes *codes;  // if not NULL, it stands in for the panels, and the format is FLOAT32
} Matrix;

typedef struct {
    int8_t values[GROUP_SIZE];
    float scale, sum;  // of the values
} Group;

typedef struct {
    uint16_t values[GROUP_SIZE];
} PairGroup;

// One row for each token.
typedef struct {
    float *data;
    int64_t stride;
    char *groups;  // the same rows as weights of this format read them, or NULL if those read floats
    int format;
} Rows;

// Adds `up * (down * x)` to a matrix's product. Without an update, `up` has no inputs and no outputs.
typedef struct {
    const float *down;  // [rank][inputs]; in panels, a small rank would be mostly padding
    Matrix up;          // of floats
} LowRank;

// Neighbouring rows that share an adapter.
typedef struct {
    const LowRank *adapter;  // an update for each of the layers' matrices, and then for the head
    int32_t first_row, num_rows;
} Run;

// The adapters of a step.
typedef struct {
    const Run *runs;
    int num_runs, max_rank;
    Rows reduced;  // room for `down * x` of the matrices that are multiplied together, `max_rank` apart
    const Run *logit_runs;  // of the rows that the head gets
    int num_logit_runs;
} Updates;

// Up to TILE_QUERIES of one sequence. They count through a key-value head's query heads, token by token.
typedef struct {
    int32_t first_query, num_queries;
    int32_t first_span, end_span;  // of positions
    int32_t slot;                  // where its results begin in `parts`, if it is split by spans; else -1
} QueryTile;

typedef struct {
    const int32_t *token_ids, *positions;
    const int32_t *tables;  // for each token, where its sequence's entries begin in `blocks`
    const int32_t *blocks, *logit_rows;
    const QueryTile *tiles;
    const QueryTile *splits;  // each stands for some of the tiles, which have one of its spans each
    void *parts;
    int num_tokens, num_logits, num_tiles, num_splits;
} TokenBatch;

// One layer's heads and cache. Heads are padded to whole panels, and keys are transposed to make
// positions the lanes of a vector. A block has, for each key-value head:
//   keys    [padded head size][BLOCK_SIZE]
//   values  [BLOCK_SIZE][padded head size]
typedef struct {
    char *blocks;
    int format;  // FLOAT32 or FLOAT16
    int num_heads, num_kv_heads, head_size;
    int window;  // or 0
    float scale;
    float softcap;  // or 0
} Attention;

// Experts that are gated MLPs, of which each token takes the `top_k` that the router scores highest.
typedef struct {
    Matrix router;
    const Matrix *ups, *downs;  // [expert][EXPERT_PARTS], of this rank's. The gate's outputs come first
    int first_expert, num_experts, top_k;
    int normalizes;  // the chosen experts' weights sum to 1
    int num_runs;    // in this step. Each layer has its own, since a late thread counts a phase's tasks by it
} Mixture;

typedef struct {
    int32_t expert, row;  // the row is -1 for another rank's expert
    float weight;
} ExpertChoice;

typedef struct {
    int32_t expert, first_row, num_rows;
} ExpertRows;

// Room for a mixture's work. All but `scores` and `runs` have `top_k` rows for each token.
typedef struct {
    Rows scores, inputs, gate_up, activated, outputs;
    ExpertChoice *choices;
    ExpertRows *runs;
} Routing;

// A few rows times a strip.
typedef struct {
    const char *weights;
    size_t stream_bytes;
    int num_steps;
    const void *x;  // a float or a group for each step
    size_t stride;  // of the rows, in those
    // Weights to fetch meanwhile: from this far ahead in each stream, `pace` more bytes at each of its steps.
    size_t lead, pace;
    floats sums[AMX_ROWS][2 * STRIP_PANELS];
} Tile;

INLINE float *row_of(const Rows *rows, int row) { return rows->data + row * rows->stride; }

// Of one step's inputs in a row.
INLINE size_t input_bytes(int format) {
    return format == BFLOAT16_PAIRS ? sizeof(PairGroup) : format >= INT8 ? sizeof(Group) : sizeof(float);
}

INLINE char *groups_of(const Rows *rows, int row, int size) {
    return rows->groups + row * input_bytes(rows->format) * CEIL_DIV(size, GROUP_SIZE);
}

INLINE size_t step_bytes(int format) {
    if (format == BFLOAT16_PAIRS) return PANEL * GROUP_SIZE * 2;
    if (format >= INT8) return PANEL * (GROUP_SIZE / (format == INT8 ? 1 : 2) + 2);
    return PANEL * (format == FLOAT32 ? 4 : 2);
}

INLINE int count_steps(const Matrix *m) {
    return m->format >= INT8 ? CEIL_DIV(m->num_inputs, GROUP_SIZE) : m->num_inputs;
}

// A core reads several streams of memory faster than one. So a matrix lies in 2 * STRIP_PANELS streams: each
// has, for one strip after another, the even or the odd steps of one of its panels.
INLINE size_t run_bytes(const Matrix *m) { return CEIL_DIV(count_steps(m), 2) * step_bytes(m->format); }
INLINE size_t stream_bytes(const Matrix *m) { return CEIL_DIV(m->num_outputs, STRIP) * run_bytes(m); }

INLINE char *find_step(const Matrix *m, int panel, int step) {
    char *stream = m->panels + (panel % STRIP_PANELS * 2 + step % 2) * stream_bytes(m);
    return stream + panel / STRIP_PANELS * run_bytes(m) + step / 2 * step_bytes(m->format);
}

INLINE void widen(int format, const char *step, floats to[2]) {
    if (format == BFLOAT16) widen_bfloat16(step, to);
    else if (format == FLOAT16) to[0] = load_float16(step), to[1] = load_float16(step + VECTOR_BYTES / 2);
    else to[0] = load(step), to[1] = load(step + VECTOR_BYTES);
}

// int8's scale is a bfloat16. int4's 16 bits are an unsigned float with an exponent of 5 bits, whose last 5
// bits also count the zero in halves. So a group may be lopsided, at no cost in size.
#define INT4_LEAST_SCALE 0x34800000  // the bits of 2^-22
INLINE floats int4_scales(words codes) { return (floats)((codes << 12) + INT4_LEAST_SCALE); }
INLINE floats int4_zeros(words codes) { return __builtin_convertvector((ints)(codes & 31), floats) * .5f; }

INLINE void read_scales(int format, const char *step, int half, floats *scales, floats *zeros) {
    words pairs = (words)load(step + step_bytes(format) - VECTOR_BYTES);
    words codes = half ? pairs >> 16 : pairs & 0xffff;
    *scales = format == INT8 ? (floats)(codes << 16) : int4_scales(codes);
    *zeros = format == INT8 ? splat(128) : int4_zeros(codes);
}

// One of a group's quads of inputs, for the half of a panel that begins at `w`.
INLINE words take_nibbles(const char *w, int quad) {
    return (words)load(w + quad / 2 * 2 * VECTOR_BYTES) >> quad % 2 * 4 & 0x0f0f0f0f;
}

INLINE floats add_group(ints dots, floats scales, floats zeros, const Group *x, floats sums) {
    floats centred = multiply_add(-zeros, splat(x->sum), __builtin_convertvector(dots, floats));
    return multiply_add(centred, scales * x->scale, sums);
}

#ifdef __AMX_INT8__
extern int has_amx;
#else
#define has_amx 0
#endif
void multiply_on_amx(int format, int rows, Tile *t);

void multiply_codes(const Matrix *matrix, int strip, Rows in, int first_row, int num_rows, Rows out);
void unpack_row(const Matrix *matrix, int row, float *out);
void quantize_row(const Rows *rows, int row, int size);
void copy_input(const Rows *from, int from_row, const Rows *to, int to_row, int size);
// The last vector may run into the rows' padding.
void activate(int activation, const Rows *gate_up, const Rows *out, int row, int size);
// Multiplies by each of the matrices, and lays the products side by side. `updates` may be NULL;
// `place` is that of the first matrix in an adapter.
void team_multiply(Worker *worker, const Matrix *matrices, int num_matrices, const Rows *in, int num_rows,
                   const Rows *out, const Updates *updates, int place);
// Until then, this thread fetches its first weights of that product whenever it waits for another.
void expect_multiply(Worker *worker, const Matrix *matrices, int num_matrices);
// Multiplies each run of rows by its expert's matrices.
void team_multiply_experts(Worker *worker, const Matrix *matrices, const ExpertRows *runs, int num_runs,
                           const Rows *in, const Rows *out);
void team_mix(Worker *worker, Mixture *mixture, int activation, const Rows *in, int num_tokens,
              const Routing *routing, const Rows *out);

// A row of `qkv` holds a token's queries, keys and values.
void store_token(const Attention *attention, const TokenBatch *batch, int token, const float *qkv);
void team_attend(Worker *worker, const Attention *attention, const TokenBatch *batch, const Rows *qkv,
                 const Rows *out);
