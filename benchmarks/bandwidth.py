"""The most bytes a second that this machine's cores read from memory, which bounds one client's decoding."""

import contextlib
import ctypes
import itertools
import mmap
import os
import shlex
import statistics
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

_NUM_BYTES = 2**30  # more than any cache


def measure_cpu_bandwidth() -> float:
    """The best of several ways to read huge pages, with nothing to compute."""
    with tempfile.TemporaryDirectory() as folder:
        compiler, built = shlex.split(os.environ.get("CC") or "cc"), Path(folder, "bandwidth.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-fPIC", "-shared"]
        subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".c"), "-o", built], check=True)
        read_all = ctypes.CDLL(str(built)).read_all
    read_all.argtypes = [ctypes.c_size_t] * 4
    with mmap.mmap(-1, _NUM_BYTES, flags=mmap.MAP_PRIVATE) as pages:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        ctypes.memset(address, 1, _NUM_BYTES)
        ways = itertools.product((1, 2, 4, 8), (0, 512))
        reads = [partial(read_all, address, _NUM_BYTES, *way) for way in ways]
        return _NUM_BYTES / min(statistics.median(timeit.repeat(read, number=1, repeat=3)) for read in reads)


if __name__ == "__main__":
    print(f"{measure_cpu_bandwidth() / 1e9:.1f} GB/s")
