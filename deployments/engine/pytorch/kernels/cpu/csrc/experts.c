// A mixture of experts. Its rows are sorted by expert, so that each expert's weights are read once in a step.
#include <math.h>

#include "kernels.h"

// Keeps a token's best experts, best first, with the softmax of their scores.
static void choose_experts(const Mixture *m, float *scores, ExpertChoice *choices) {
    int count = m->router.num_outputs;
    float peak = 0, total = 0;
    for (int k = 0; k < m->top_k; k++) {
        int best = 0;
        for (int expert = 1; expert < count; expert++)
            if (scores[expert] > scores[best]) best = expert;
        if (!k) peak = scores[best];
        choices[k] = (ExpertChoice){best - m->first_expert, -1, expf(scores[best] - peak)};
        total += choices[k].weight, scores[best] = -INFINITY;
    }
    for (int expert = 0; expert < count && !m->normalizes; expert++) total += expf(scores[expert] - peak);
    for (int k = 0; k < m->top_k; k++) choices[k].weight /= total;
}

// Gives a row to each choice of one of this rank's experts. Returns how many experts have rows.
static int sort_choices(const Mixture *m, ExpertChoice *choices, int num_choices, ExpertRows *runs) {
    int next_rows[m->num_experts], num_runs = 0;
    memset(next_rows, 0, sizeof next_rows);
#define FOR_OUR_CHOICES(choice)                                                    \
    for (ExpertChoice *choice = choices; choice < choices + num_choices; choice++) \
        if (choice->expert >= 0 && choice->expert < m->num_experts)
    FOR_OUR_CHOICES(choice) next_rows[choice->expert]++;
    for (int expert = 0, row = 0; expert < m->num_experts; expert++) {
        int count = next_rows[expert];
        if (count) runs[num_runs++] = (ExpertRows){expert, row, count};
        next_rows[expert] = row, row += count;
    }
    FOR_OUR_CHOICES(choice) choice->row = next_rows[choice->expert]++;
    return num_runs;
}

static void combine(const ExpertChoice *choices, int top_k, const Rows *outputs, int size, float *sum) {
    memset(sum, 0, size * sizeof(float));
    for (const ExpertChoice *choice = choices; choice < choices + top_k; choice++)
        if (choice->row >= 0) {
            const float *output = row_of(outputs, choice->row);
            for (int i = 0; i < size; i++) sum[i] += output[i] * choice->weight;
        }
}

void team_mix(Worker *w, Mixture *m, int activation, const Rows *in, int num_tokens, const Routing *r,
              const Rows *out) {
    int size = m->router.num_inputs, num_choices = num_tokens * m->top_k;
    team_multiply(w, &m->router, 1, in, num_tokens, &r->scores, NULL, 0);
    TEAM_FOR(w, token, num_tokens)
        choose_experts(m, row_of(&r->scores, token), r->choices + token * m->top_k);
    TEAM_FOR(w, task, 1) m->num_runs = sort_choices(m, r->choices, num_choices, r->runs);
    TEAM_FOR(w, index, num_choices)
        if (r->choices[index].row >= 0)
            copy_input(in, index / m->top_k, &r->inputs, r->choices[index].row, size);
    team_multiply_experts(w, m->ups, r->runs, m->num_runs, &r->inputs, &r->gate_up);
    TEAM_FOR(w, index, num_choices)
        if (r->choices[index].row >= 0)
            activate(activation, &r->gate_up, &r->activated, r->choices[index].row, m->downs->num_inputs);
    team_multiply_experts(w, m->downs, r->runs, m->num_runs, &r->activated, &r->outputs);
    TEAM_FOR(w, token, num_tokens)
        combine(r->choices + token * m->top_k, m->top_k, &r->outputs, size, row_of(out, token));
}

static void team_linears(Worker *worker, const Matrix *matrices, const ExpertRows *runs, int num_runs,
                         const Rows *in, int num_rows, const Rows *out) {
    if (in->groups)
        TEAM_FOR(worker, row, num_rows) quantize_row(in, row, matrices->num_inputs);
    team_multiply_experts(worker, matrices, runs, num_runs, in, out);
}

// For a model that routes in its own way.
void linears(const Matrix *matrices, const ExpertRows *runs, int num_runs, const Rows *in, int num_rows,
             const Rows *out) {
    RUN_TEAM(team_linears, matrices, runs, num_runs, in, num_rows, out);
}
