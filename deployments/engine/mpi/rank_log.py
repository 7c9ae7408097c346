"""Passes the ranks' output on to the replica's, and reads from it why a start went wrong.

It is the one channel that every rank has, on every node and in a vendor's program too.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator

# A TensorRT-LLM rank logs this and stays alive. Unless it is rank 0, the others wait for it for ever.
_GIVEN_UP = re.compile(rb"Failed to initialize executor on rank (\d+):\s*(\S.*)\n")
_EXCEPTION = re.compile(rb"^[\w.]+(?:Error|Exception): .*(?=\n)", re.MULTILINE)
_KEPT_BYTES = 4096


class RankLog:
    def __init__(self, on_given_up: Callable[[str], object]) -> None:
        """`on_given_up` is called from another thread, with the rank and its error."""
        self._on_given_up = on_given_up
        self.is_reading = True  # until the group has started; later lines may quote requests
        self.last_exception: str | None = None

    @contextlib.contextmanager
    def pipe_to(self, target: int) -> Iterator[int]:
        """A descriptor to give `mpirun` in place of `target`."""
        ours, theirs = os.pipe()
        threading.Thread(target=self._relay, args=(ours, target), daemon=True).start()
        try:
            yield theirs
        finally:
            os.close(theirs)

    def _relay(self, source: int, target: int) -> None:
        recent = b""
        with open(source, "rb", buffering=0) as pipe:
            while chunk := pipe.read(2**16):
                with contextlib.suppress(OSError), open(target, "wb", closefd=False) as log:
                    log.write(chunk)
                if self.is_reading:
                    self._read(recent := recent[-_KEPT_BYTES:] + chunk)

    def _read(self, text: bytes) -> None:
        if found := _GIVEN_UP.search(text):
            self.is_reading = False
            self._on_given_up(f"rank {int(found[1])} did not start: {_as_text(found[2])}")
        elif exceptions := _EXCEPTION.findall(text):
            self.last_exception = _as_text(exceptions[-1])


def _as_text(line: bytes) -> str:
    return line.decode(errors="replace").strip()
