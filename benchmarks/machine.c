// The most that all of OpenMP's threads can read from memory, and compute.
#include <stddef.h>
#include <stdint.h>

#ifdef __AVX512F__
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#define NUM_SUMS 12  // enough to hide the latency of a multiply-add

typedef uint64_t Piece __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(4 * LANES)));

// Each thread reads its share as `num_streams` runs at once, and prefetches `lead` bytes ahead of each.
uint64_t read_all(const char *data, size_t num_bytes, size_t num_streams, size_t lead) {
    const size_t share = 1 << 22, run = share / num_streams;
    uint64_t total = 0;
#pragma omp parallel for reduction(^ : total)
    for (size_t first = 0; first < num_bytes; first += share) {
        Piece sum = {0};
        for (size_t at = first; at < first + run; at += 64)
            for (size_t stream = 0; stream < num_streams; stream++) {
                const Piece *line = (const Piece *)(data + at + stream * run);
                if (lead) __builtin_prefetch((const char *)line + lead);
                sum ^= line[0] ^ line[1];
            }
        total ^= sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
    }
    return total;
}

// Multiplies and adds float32 in registers alone. Returns the number of operations.
double multiply_add(size_t num_rounds, float half) {
    double count = 0;
#pragma omp parallel reduction(+ : count)
    {
        Floats sums[NUM_SUMS], factor = half - (Floats){0}, total = {0};
#define FOR_SUMS _Pragma("GCC unroll 16") for (int i = 0; i < NUM_SUMS; i++)
        FOR_SUMS sums[i] = factor + (float)i;
        for (size_t round = 0; round < num_rounds; round++) FOR_SUMS sums[i] = sums[i] * factor + factor;
        FOR_SUMS total += sums[i];
        // Every sum has reached 1. Counting them keeps the compiler from leaving any out.
        for (int lane = 0; lane < LANES; lane++) count += 2. * num_rounds * total[lane];
    }
    return count;
}
