// Reads memory as fast as all of OpenMP's threads can.
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Piece __attribute__((vector_size(32)));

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
