// A whole step of a Llama-shaped decoder, from token ids to logits, in one call and one team of threads.
#include <math.h>

#include "kernels.h"

// Where a layer's matrices begin. If the checkpoint has some fused, the first holds all and the rest no
// outputs.
enum { QKV = 0, OUTPUT = 3, GATE_UP = 4, DOWN = 6, NUM_MATRICES = 7 };

// Norms are RMS norms' weights. Those that an architecture lacks are NULL.
typedef struct {
    Matrix matrices[NUM_MATRICES];
    const float *before_attention, *after_attention, *before_mlp, *after_mlp, *query_norm, *key_norm;
    Attention attention;
    Mixture *mixture;  // in place of the MLP's matrices; or NULL
    int rotary;        // which of the stack's
    int batch;         // which of the step's: they differ in their blocks, for each size of window
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    const float *rotaries;  // for each kind of layer, a scale and then rotary_size / 2 frequencies
    Matrix embedding, head;
    int num_layers, first_token_id, activation, num_rotaries, rotary_size, interleaves_rotary;
    float embedding_scale, epsilon;
    void (*sum_update)(int num_tokens);  // over the ranks; NULL for a lone rank
} Stack;

typedef struct {
    Rows residual, normed, qkv, attended, gate_up, activated, update, logits;
    Rows turns;            // for each rotary, the cosines and then the sines
    const float *addends;  // [token][hidden], to add to the embedding's rows; or NULL
    Routing routing;
} Activations;

static void normalize(const float *x, const float *weight, int size, float epsilon, float *out) {
    floats squares = {0};
    int i = 0;
    for (; i + LANES <= size; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    float total = sum_lanes(squares);
    for (; i < size; i++) total += x[i] * x[i];
    float scale = 1 / sqrtf(total / size + epsilon);
    for (i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

// Adds the last sublayer's update to a token's residual, and makes row `row` of the next one's input.
static void advance(const Stack *s, const Activations *a, int token, const float *after, const float *before,
                    int row) {
    int size = s->head.num_inputs;
    float *residual = row_of(&a->residual, token), *update = row_of(&a->update, token);
    if (after) normalize(update, after, size, s->epsilon, update);
    for (int i = 0; i < size; i++) residual[i] += update[i];
    normalize(residual, before, size, s->epsilon, row_of(&a->normed, row));
    quantize_row(&a->normed, row, size);
}

static void embed(const Stack *s, const Activations *a, int token, int token_id) {
    int size = s->head.num_inputs, row = token_id - s->first_token_id;
    float *update = row_of(&a->update, token);
    memset(row_of(&a->residual, token), 0, size * sizeof(float));
    memset(update, 0, size * sizeof(float));
    if (row >= 0 && row < s->embedding.num_outputs)
        unpack_row(&s->embedding, row, update);  // or another rank does
    if (a->addends)
        for (int i = 0; i < size; i++) update[i] += a->addends[(size_t)token * size + i];
    for (int i = 0; i < size; i++) update[i] *= s->embedding_scale;
}

static void find_turns(const Stack *s, int position, float *turns) {
    int num_pairs = s->rotary_size / 2;
    for (int i = 0; i < s->num_rotaries; i++, turns += s->rotary_size) {
        const float *scale = s->rotaries + i * (1 + num_pairs), *frequencies = scale + 1;
        for (int pair = 0; pair < num_pairs; pair++) {
            turns[pair] = *scale * cosf(position * frequencies[pair]);
            turns[num_pairs + pair] = *scale * sinf(position * frequencies[pair]);
        }
    }
}

INLINE void rotate(float *x, const float *cosines, int num_pairs, int pair_stride, int partner) {
    const float *sines = cosines + num_pairs;
    for (int i = 0; i < num_pairs; i++) {
        float first = x[i * pair_stride], second = x[i * pair_stride + partner];
        x[i * pair_stride] = first * cosines[i] - second * sines[i];
        x[i * pair_stride + partner] = second * cosines[i] + first * sines[i];
    }
}

static void place_token(const Stack *s, const Layer *layer, const TokenBatch *batch, const Activations *a,
                        int token) {
    const Attention *attention = &layer->attention;
    const float *turns = row_of(&a->turns, token) + layer->rotary * s->rotary_size;
    float *qkv = row_of(&a->qkv, token);
    for (int head = 0; head < attention->num_heads + attention->num_kv_heads; head++) {
        float *x = qkv + head * attention->head_size;
        const float *norm = head < attention->num_heads ? layer->query_norm : layer->key_norm;
        if (norm) normalize(x, norm, attention->head_size, s->epsilon, x);
        if (s->interleaves_rotary) rotate(x, turns, s->rotary_size / 2, 2, 1);
        else rotate(x, turns, s->rotary_size / 2, 1, s->rotary_size / 2);
    }
    store_token(attention, batch, token, qkv);
}

void activate(int activation, const Rows *gate_up, const Rows *out, int row, int size) {
    const float *gate = row_of(gate_up, row), *up = gate + size;
    for (int i = 0; i < size; i += LANES) {
        floats x = load(gate + i);
        floats opening = activation == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
        store(row_of(out, row) + i, x * sigmoid(opening) * load(up + i));
    }
    quantize_row(out, row, size);
}

// Only the thread that called us may talk to the other ranks.
static void team_sum_update(Worker *worker, const Stack *s, int num_tokens) {
    if (!s->sum_update) return;
    if (worker->index == 0) s->sum_update(num_tokens), worker->num_done++;
    end_phase(worker, 1);
}

static void team_forward(Worker *w, const Stack *s, const TokenBatch *batches, const Activations *a,
                         const Updates *updates) {
    const TokenBatch *batch = batches;
    int n = batch->num_tokens;
    TEAM_FOR(w, token, n) {
        embed(s, a, token, batch->token_ids[token]);
        find_turns(s, batch->positions[token], row_of(&a->turns, token));
    }
    team_sum_update(w, s, n);
    const float *after_mlp = NULL;
    for (int index = 0; index < s->num_layers; index++) {
        const Layer *layer = s->layers + index;
        batch = batches + layer->batch;
#define PROJECT(first, end, in, out) \
    team_multiply(w, layer->matrices + first, end - first, in, n, out, updates, index * NUM_MATRICES + first)
#define EXPECT(first, end) expect_multiply(w, layer->matrices + first, end - first)
        EXPECT(QKV, OUTPUT);
        TEAM_FOR(w, token, n) advance(s, a, token, after_mlp, layer->before_attention, token);
        PROJECT(QKV, OUTPUT, &a->normed, &a->qkv);
        EXPECT(OUTPUT, GATE_UP);
        TEAM_FOR(w, token, n) place_token(s, layer, batch, a, token);
        if (index == s->num_layers - 1 && !batch->num_logits) return;  // the rest would change no cache
        team_attend(w, &layer->attention, batch, &a->qkv, &a->attended);
        if (a->attended.groups)
            TEAM_FOR(w, token, n) quantize_row(&a->attended, token, layer->matrices[OUTPUT].num_inputs);
        PROJECT(OUTPUT, GATE_UP, &a->attended, &a->update);
        team_sum_update(w, s, n);

        EXPECT(GATE_UP, DOWN);
        TEAM_FOR(w, token, n) advance(s, a, token, layer->after_attention, layer->before_mlp, token);
        if (layer->mixture) {
            team_mix(w, layer->mixture, s->activation, &a->normed, n, &a->routing, &a->update);
        } else {
            PROJECT(GATE_UP, DOWN, &a->normed, &a->gate_up);
            EXPECT(DOWN, NUM_MATRICES);
            TEAM_FOR(w, token, n)
                activate(s->activation, &a->gate_up, &a->activated, token, layer->matrices[DOWN].num_inputs);
            PROJECT(DOWN, NUM_MATRICES, &a->activated, &a->update);
        }
        team_sum_update(w, s, n);
        after_mlp = layer->after_mlp;
    }
    TEAM_FOR(w, row, batch->num_logits) advance(s, a, batch->logit_rows[row], after_mlp, s->final_norm, row);
    Updates of_head = updates ? *updates : (Updates){0};
    of_head.runs = of_head.logit_runs, of_head.num_runs = of_head.num_logit_runs;
    team_multiply(w, &s->head, 1, &a->normed, batch->num_logits, &a->logits,
                  of_head.num_runs ? &of_head : NULL, s->num_layers * NUM_MATRICES);
}

// `updates` is NULL if no token has an adapter.
void forward(const Stack *s, const TokenBatch *batches, const Activations *a, const Updates *updates) {
    RUN_TEAM(team_forward, s, batches, a, updates);
}
