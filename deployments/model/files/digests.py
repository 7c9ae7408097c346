"""Tells files apart by their content alone, so that a copy on another node is the same file."""

import functools
import hashlib
import json
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from stopline.deployments.messages.errors import StartupError

ABSENT, SAMPLED = "", "sampled:"

_NUM_READERS = 16
_CHUNK_BYTES = 2**20
_SAMPLE_BYTES, _LONGEST_GAP, _FEWEST_SAMPLES = 8192, 64 * 2**20, 64
_MAX_HEADER_BYTES = 10**8  # safetensors' own limit
_CLOCK_TICK_S = 2  # on the coarsest file systems


def digest_files(sampling: Mapping[str, bool]) -> dict[str, str]:
    """For each path, which is read whole unless it maps to True. Raises `StartupError`."""
    with ThreadPoolExecutor(_NUM_READERS) as pool:
        return dict(zip(sampling, pool.map(_digest, sampling, sampling.values()), strict=True))


def read_tensor_bounds(file: BinaryIO) -> list[int] | None:
    """Where a safetensors file's header and each of its tensors end. None for any other file."""
    file.seek(0)
    if (length := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
        return None
    try:
        header = json.loads(file.read(length))
        ends = {each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"}
        return sorted(8 + length + end for end in {0, *ends})
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _digest(name: str, is_sampled: bool) -> str:
    path = Path(name).expanduser().absolute()
    try:
        if not path.is_file():
            return ABSENT
        status = path.stat()
        stamp = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        # A second write within the tick of the first would leave the stamp as it is.
        is_settled = time.time() - status.st_ctime > _CLOCK_TICK_S
        return (_read if is_settled else _read.__wrapped__)(path, is_sampled, status.st_size, stamp)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


@functools.lru_cache(maxsize=4096)
def _read(path: Path, is_sampled: bool, size: int, stamp: object) -> str:
    digest = hashlib.sha256(f"{size}:".encode())
    with path.open("rb") as file:
        for offset, length in _choose_samples(file, size) if is_sampled else _cover(size):
            file.seek(offset)
            digest.update(file.read(length))
    return SAMPLED * is_sampled + digest.hexdigest()[:32]


def _cover(size: int) -> list[tuple[int, int]]:
    return [(offset, _CHUNK_BYTES) for offset in range(0, size, _CHUNK_BYTES)]


def _choose_samples(file: BinaryIO, size: int) -> list[tuple[int, int]]:
    """The header, both ends of every tensor, and evenly spaced places. Training one tensor shows in them."""
    bounds = read_tensor_bounds(file) or [0]
    spaced = range(0, size, min(max(size // _FEWEST_SAMPLES, _SAMPLE_BYTES), _LONGEST_GAP))
    around = (max(0, bound - _SAMPLE_BYTES // 2) for bound in bounds if bound <= size)
    return [(0, bounds[0]), *((offset, _SAMPLE_BYTES) for offset in sorted({*spaced, *around}))]
