"""What this machine's cores can do at most: memory bounds one client's decoding, and arithmetic a batch's."""

import ctypes
import itertools
import math
import os
import shlex
import statistics
import subprocess
import tempfile
import time
import timeit
from functools import cache, partial
from pathlib import Path

import torch

from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Arena, Format, PackedLinear, RowBuffer
from stopline.deployments.engine.pytorch.runtime.memory import reserve

_NUM_BYTES = 2**30  # more than any cache


@cache
def _build() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        compiler, built = shlex.split(os.environ.get("CC") or "cc"), Path(folder, "machine.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared"]
        subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".c"), "-o", built], check=True)
        library = ctypes.CDLL(str(built))
    library.read_all.argtypes = [ctypes.c_size_t] * 4
    library.multiply_add.argtypes = [ctypes.c_size_t, ctypes.c_float]
    library.multiply_add.restype = ctypes.c_double
    return library


@cache
def _fill_pages() -> torch.Tensor:
    return reserve([_NUM_BYTES], torch.uint8).fill_(1)


def measure_cpu_bandwidth() -> float:
    """Bytes a second, by the best of several ways to read huge pages with nothing to compute."""
    ways = itertools.product((1, 2, 4, 8), (0, 512))
    reads = [partial(_build().read_all, _fill_pages().data_ptr(), _NUM_BYTES, *way) for way in ways]
    return _NUM_BYTES / min(statistics.median(timeit.repeat(read, number=1, repeat=3)) for read in reads)


def measure_cpu_peak() -> float:
    """Operations a second in float32, of which a multiply-add is two."""
    multiply_add, started = _build().multiply_add, time.perf_counter()
    return multiply_add(10**8, 0.5) / (time.perf_counter() - started)


def measure_matmul(shape: tuple[int, int], num_rows: int) -> float:
    """Operations a second of our kernel, on more 16-bit matrices of this shape than any cache holds."""
    library, matrices = load_library(), _pack_matrices(shape)
    assert library is not None
    inputs, outputs = (RowBuffer.padded(num_rows, width) for width in reversed(shape))
    inputs.tensor.normal_()

    def multiply() -> None:
        for each in matrices:
            library.linear(each.matrix, inputs.rows, num_rows, outputs.rows)

    seconds = statistics.median(timeit.repeat(multiply, number=1, repeat=3))
    return 2 * num_rows * math.prod(shape) * len(matrices) / seconds


@cache
def _pack_matrices(shape: tuple[int, int]) -> list[PackedLinear]:
    weight, library, arena = torch.randn(shape), load_library(), Arena()
    assert library is not None
    count = math.ceil(_NUM_BYTES / 8 / (2 * weight.numel()))
    return [PackedLinear(weight, None, Format.BFLOAT16, library, arena) for _ in range(count)]


if __name__ == "__main__":
    print(f"{measure_cpu_bandwidth() / 1e9:.1f} GB/s, {measure_cpu_peak() / 1e9:.0f} GFLOP/s")
