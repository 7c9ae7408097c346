"""Holds each Triton kernel to its plain reference, over more random shapes than the tests have time for.

python -m benchmarks.kernels --seeds 20
TRITON_INTERPRET=1 python -m benchmarks.kernels
"""

import argparse
import warnings

from tests.support.cuda import DEVICE, DTYPES, references


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=12)
    num_seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, on lanes that a kernel masks
    for seed in range(num_seeds):
        layer, dtype, fp8 = references.random_layer(seed), DTYPES[seed % len(DTYPES)], seed % 5 == 4
        print(f"{seed}: {dtype}{', fp8' * fp8}, {layer[:5]}", flush=True)
        references.check_attention(layer, seed, dtype, fp8)
        references.check_experts(seed, dtype)
        references.check_layers(seed, dtype)
        vocab_size = (50, 1000, 20_000)[seed % 3]
        references.check_edits(seed, vocab_size)
        references.check_draws(seed, vocab_size, num_rows=6)
    print(f"All kernels match their references on {DEVICE}, for {num_seeds} seeds.")


if __name__ == "__main__":
    main()
