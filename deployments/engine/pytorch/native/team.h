// A team of threads that works through phases of independent tasks.
//
// A phase ends when its tasks are done, not when every thread has arrived. The server's other processes take
// a core from time to time, and the threads that still have one then do the missing thread's share.
#pragma once

#include <omp.h>
#include <stdatomic.h>
#include <time.h>

#include "simd.h"

#define MAX_SHARES_TRIED 8  // a thread's own, then its neighbours'
#define SPINS_BEFORE_NAP 4000

typedef struct {
    _Alignas(128) _Atomic int64_t value;  // alone in its pair of cache lines
} Counter;

// One thread's view of the team. Tasks are numbered through all phases, so no counter is ever reset.
typedef struct {
    Counter *num_finished;
    Counter *next_tasks;  // of each thread's share
    int index, team_size;
    int64_t first_task;    // of this phase
    int num_tried, num_done;  // shares and tasks, in this phase
} Worker;

// A nap frees the core for the thread that is waited for.
static inline void end_phase(Worker *w, int num_tasks) {
    if (w->num_done) atomic_fetch_add(&w->num_finished->value, w->num_done);
    w->first_task += num_tasks;
    w->num_tried = w->num_done = 0;
    for (int spins = 0; atomic_load(&w->num_finished->value) < w->first_task;) {
        if (spins < SPINS_BEFORE_NAP) spins++, relax();
        else nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
    }
}

// A task of this phase, or -1 once all are finished. A share is one run, which prefetchers can follow.
static inline int take_task(Worker *w, int num_tasks) {
    for (; w->num_tried < MIN(w->team_size, MAX_SHARES_TRIED); w->num_tried++) {
        int64_t owner = (w->index + w->num_tried) % w->team_size;
        int64_t start = w->first_task + CEIL_DIV(num_tasks * owner, w->team_size),
                end = w->first_task + CEIL_DIV(num_tasks * (owner + 1), w->team_size);
        _Atomic int64_t *next = &w->next_tasks[owner].value;
        for (int64_t seen = atomic_load(next); MAX(seen, start) < end;) {
            int64_t task = MAX(seen, start);
            if (!atomic_compare_exchange_weak(next, &seen, task + 1)) continue;
            w->num_done++;
            return task - w->first_task;
        }
    }
    end_phase(w, num_tasks);
    return -1;
}

// One phase. A late thread may pass through it long after its end, so touch no data outside the body.
#define TEAM_FOR(worker, task, count) for (int task; (task = take_task(worker, count)) >= 0;)

// Has each of OpenMP's threads call `function` with its `Worker` and the other arguments.
#define RUN_TEAM(function, ...)                                                                   \
    do {                                                                                          \
        Counter counters[1 + omp_get_max_threads()];                                              \
        memset(counters, 0, sizeof counters);                                                     \
        _Pragma("omp parallel") {                                                                 \
            Worker worker = {counters, counters + 1, omp_get_thread_num(), omp_get_num_threads()}; \
            function(&worker, __VA_ARGS__);                                                       \
        }                                                                                         \
    } while (0)
