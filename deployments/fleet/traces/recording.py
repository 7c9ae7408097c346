"""Appends requests to a trace. Without the key, which is in no file, a hash confirms no guess at a text."""

import hashlib
import logging
import math
import os
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from stopline.deployments.fleet.traces.trace import VERSION, TraceLine
from stopline.deployments.messages import Job
from stopline.deployments.messages.errors import StartupError

logger = logging.getLogger("ray.serve")

BLOCK_SIZE = 64

_HASH_BYTES = 6  # which any reader of JSON holds exactly
_MAX_PENDING = 1024
_WARN_EVERY_S = 60.0


class TraceRecorder:
    """Several may share a file. A slow or full disk costs lines, and never a request's time."""

    def __init__(self, path: str, model: str, key: bytes) -> None:
        """Raises `StartupError`."""
        self._path, self._model, self._key = Path(path).expanduser(), model, key
        self._writer = ThreadPoolExecutor(1, "trace")
        self._places = threading.Semaphore(_MAX_PENDING)
        self._warned_at = -math.inf
        try:
            self._append(b"")
        except OSError as error:
            raise StartupError(f"trace_file: cannot write {path}: {error.strerror}") from None

    def record(self, job: Job, num_made: int) -> None:
        """A line for each choice, with an equal share of the tokens that were made."""
        if self._places.acquire(blocking=False):
            self._writer.submit(self._write, job, num_made)
        else:
            self._warn("the disk is too slow")

    def close(self) -> None:
        """Waits for what is still to be written."""
        self._writer.shutdown()

    def _write(self, job: Job, num_made: int) -> None:
        lines = [
            TraceLine(
                stopline_trace=VERSION,
                timestamp=round(job.arrived_at * 1000),
                model=self._model,
                input_length=len(prompt.token_ids),
                output_length=round(num_made / len(job.prompts) / job.n),
                block_size=BLOCK_SIZE,
                hash_ids=self._hash(job.sequence(prompt, [], 0).routing_ids, prompt.cache_seed),
            )
            for prompt in job.prompts
        ]
        try:
            self._append(msgspec.json.Encoder().encode_lines(lines) * job.n)
        except OSError as error:
            self._warn(error.strerror)
        finally:
            self._places.release()

    def _hash(self, token_ids: list[int], cache_seed: bytes) -> list[int]:
        """Prompts that could share no blocks, such as two tenants', share no hashes."""
        so_far = hashlib.blake2b(msgspec.msgpack.encode(cache_seed), key=self._key, digest_size=_HASH_BYTES)
        tokens, hashes = memoryview(array("q", token_ids)), []
        for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE):
            so_far.update(tokens[end - BLOCK_SIZE : end])
            hashes.append(int.from_bytes(so_far.digest(), "big"))
        return hashes

    def _append(self, lines: bytes) -> None:
        """In one write, which no other's can split. Opening it each time lets the file be rotated."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(lines)

    def _warn(self, reason: object) -> None:
        if time.monotonic() - self._warned_at >= _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            logger.warning("trace_file is missing requests: %s", reason)
