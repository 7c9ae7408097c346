// A team of threads that works through phases of independent tasks.
//
// A phase ends when its tasks are done, not when every thread has arrived. The server's other processes take
// a core from time to time, and the threads that still have one then do the missing thread's share. That
// includes the task that it was in the middle of, if it had put that on offer.
#pragma once

#include <omp.h>
#include <stdatomic.h>
#include <time.h>

#include "simd.h"

#define MAX_SHARES_TRIED 8  // a thread's own, then its neighbours'
#define SPINS_BEFORE_NAP 4000
#define PATIENCE 2     // how many of its own tasks' times a thread waits, before it takes up an offer
#define COUNT_BITS 24  // an offer is a task, and below it how many its thread has taken but not yet reported

typedef struct {
    _Alignas(128) _Atomic int64_t value;  // alone in its pair of cache lines
} Counter;

// Runs of memory of one length, at equal distances.
typedef struct {
    const char *next, *end;  // of the first
    size_t spacing;
    int count;
} Streams;

// One thread's view of the team. Tasks are numbered through all phases, so no counter is ever reset.
typedef struct {
    Counter *num_finished;
    Counter *next_tasks, *offers;  // of each thread
    int index, team_size;
    int64_t first_task, task;  // of this phase, and of this thread
    int num_tried, num_done;   // shares and tasks, in this phase
    double offering_since;     // or 0
    Streams expected;          // to fetch while it waits, when memory would else be idle
} Worker;

// Until `withdraw`, another thread may take this task and do it all again. So write nothing shared meanwhile.
INLINE void offer(Worker *w) {
    if (!w->offering_since) w->offering_since = omp_get_wtime();
    atomic_store_explicit(&w->offers[w->index].value, w->task << COUNT_BITS | w->num_done,
                          memory_order_release);
}

// Whether the task is still this thread's. If not, what it has read since `offer` may be a later phase's.
INLINE int withdraw(Worker *w) {
    if (atomic_exchange(&w->offers[w->index].value, 0)) return 1;
    w->num_done = 0;
    return 0;
}

static inline int take_offer(Worker *w, int64_t end) {
    for (int i = 1; i < MIN(w->team_size, MAX_SHARES_TRIED); i++) {
        _Atomic int64_t *theirs = &w->offers[(w->index + i) % w->team_size].value;
        int64_t seen = atomic_load(theirs);
        if (!seen || seen >> COUNT_BITS >= end || !atomic_compare_exchange_strong(theirs, &seen, 0)) continue;
        w->task = seen >> COUNT_BITS, w->num_done = seen & ((1 << COUNT_BITS) - 1);
        return 1;
    }
    return 0;
}

INLINE void fetch_lines(Streams *s) {
    for (int i = 0; i < s->count; i++) prefetch_run(s->next + i * s->spacing, 2 * LINE_BYTES);
    s->next += 2 * LINE_BYTES;
}

// Returns -1 once the phase is over, or else a task whose thread has stalled.
static inline int end_phase(Worker *w, int num_tasks) {
    int64_t end = w->first_task + num_tasks;
    double deadline = 0;
    if (w->num_done) {
        atomic_fetch_add(&w->num_finished->value, w->num_done);
        double now = w->offering_since ? omp_get_wtime() : 0;
        deadline = now + PATIENCE * (now - w->offering_since) / w->num_done;
    }
    w->num_done = w->offering_since = 0;
    for (int spins = 0; atomic_load(&w->num_finished->value) < end;) {
        if (deadline && omp_get_wtime() > deadline && take_offer(w, end)) return w->task - w->first_task;
        if (w->expected.next < w->expected.end) fetch_lines(&w->expected);
        else if (spins < SPINS_BEFORE_NAP) spins++, relax();
        else nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);  // frees the core for the late thread
    }
    w->first_task = end;
    w->num_tried = 0;
    return -1;
}

// A task of this phase, or -1 once all are finished. A share is one run, which prefetchers can follow.
static inline int take_task(Worker *w, int num_tasks) {
    for (; w->num_tried < MIN(w->team_size, MAX_SHARES_TRIED); w->num_tried++) {
        int64_t owner = (w->index + w->num_tried) % w->team_size;
        int64_t start = w->first_task + CEIL_DIV(num_tasks * owner, w->team_size),
                end = w->first_task + CEIL_DIV(num_tasks * (owner + 1), w->team_size);
        _Atomic int64_t *next = &w->next_tasks[owner].value;
        for (int64_t seen = atomic_load(next); MAX(seen, start) < end;) {
            w->task = MAX(seen, start);
            if (!atomic_compare_exchange_weak(next, &seen, w->task + 1)) continue;
            w->num_done++;
            return w->task - w->first_task;
        }
    }
    return end_phase(w, num_tasks);
}

// One phase. A late thread may pass through it long after its end, so touch no data outside the body.
#define TEAM_FOR(worker, task, count) for (int task; (task = take_task(worker, count)) >= 0;)

// Has each of OpenMP's threads call `function` with its `Worker` and the other arguments.
#define RUN_TEAM(function, ...)                                                                 \
    do {                                                                                        \
        int most = omp_get_max_threads();                                                       \
        Counter counters[1 + 2 * most];                                                         \
        memset(counters, 0, sizeof counters);                                                   \
        _Pragma("omp parallel") {                                                               \
            Worker worker = {counters, counters + 1, counters + 1 + most, omp_get_thread_num(), \
                             omp_get_num_threads()};                                            \
            function(&worker, __VA_ARGS__);                                                     \
        }                                                                                       \
    } while (0)
