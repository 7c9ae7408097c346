// What the kernels share. `library.py` mirrors these structs, field for field.
//
// Every sum runs in an order that depends on neither the batch nor the threads, so a token's result is the
// same to the bit whatever its neighbours. Functions named `team_*` are called by all threads of a team.
#pragma once

#include <stddef.h>

#include "simd.h"

#define BLOCK_SIZE 16  // tokens in a block of the KV cache
#define GROUP_SIZE 32  // int8 values that share a scale

enum { FLOAT32, BFLOAT16, FLOAT16, INT8 };

// Weights in panels of PANEL outputs, padded with zeros. A panel is read from start to end:
//   floats  [inputs][PANEL]
//   int8    for each group of inputs, [GROUP_SIZE / 4][PANEL][4] and then PANEL bfloat16 scales
typedef struct {
    const char *panels;
    const float *bias;  // or NULL
    int format, num_outputs, num_inputs;
} Matrix;

typedef struct {
    int8_t values[GROUP_SIZE];
    float scale;
    int32_t correction;  // cancels WEIGHT_OFFSET
} Group;

// One row for each token.
typedef struct {
    float *data;
    int64_t stride;
    Group *groups;  // the same rows in int8, if they feed int8 weights; otherwise NULL
} Rows;

// Up to TILE_ROWS queries of one sequence. They count through a key-value head's query heads, token by token.
typedef struct {
    int32_t first_query, num_queries;
} QueryTile;

typedef struct {
    const int32_t *token_ids, *positions;
    const int32_t *tables;  // for each token, where its sequence's entries begin in `blocks`
    const int32_t *blocks, *logit_rows;
    const QueryTile *tiles;
    int num_tokens, num_logits, num_tiles;
} Batch;

// One layer's heads and cache. Heads are padded to whole panels, and keys are transposed to make
// positions the lanes of a vector:
//   keys    [kv head][block][padded head size][BLOCK_SIZE]
//   values  [kv head][block][BLOCK_SIZE][padded head size]
typedef struct {
    float *keys, *values;
    int num_blocks, num_heads, num_kv_heads, head_size;
    int window;  // or 0
    float scale;
    float softcap;  // or 0
} Attention;

INLINE float *row_of(const Rows *rows, int row) { return rows->data + row * rows->stride; }

void unpack_row(const Matrix *matrix, int row, float *out);
void quantize_row(const Rows *rows, int row, int size);
// Multiplies by each of the matrices, and lays the products side by side.
void team_multiply(const Matrix *matrices, int num_matrices, const Rows *in, int num_rows, const Rows *out);

// A row of `qkv` holds a token's queries, keys and values.
void store_token(const Attention *attention, const Batch *batch, int token, const float *qkv);
void team_attend(const Attention *attention, const Batch *batch, const Rows *qkv, const Rows *out);
