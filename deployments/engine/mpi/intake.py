"""Hands submitted sequences to a backend a few at a time, so that a large request holds up no other."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from stopline.deployments.messages import Packed, SequenceRequest
from stopline.deployments.messages.packing import Unpacker

_SLICE_S = 0.004  # of each pass of the event loop; an ordinary request needs far less


class Intake:
    """Requests take turns, one sequence each."""

    def __init__(self, submit: Callable[[int, SequenceRequest], None]) -> None:
        self._submit = submit
        self._requests: deque[Iterator[tuple[int, SequenceRequest]]] = deque()
        self._wanted: set[int] = set()
        self._next_slice: asyncio.Handle | None = None

    def add(self, packed: Packed) -> None:
        self._wanted.update(packed.sequences)
        self._requests.append(Unpacker().unpack(packed))
        if self._next_slice is None:
            self._take_slice()

    def discard(self, sequence_ids: Iterable[int]) -> None:
        self._wanted.difference_update(sequence_ids)

    def _take_slice(self) -> None:
        ends_at = time.monotonic() + _SLICE_S
        while self._wanted and time.monotonic() < ends_at:
            request = self._requests.popleft()
            if (taken := next(request, None)) is None:
                continue
            self._requests.append(request)
            if taken[0] in self._wanted:
                self._wanted.remove(taken[0])
                self._submit(*taken)
        if self._wanted:
            self._next_slice = asyncio.get_running_loop().call_soon(self._take_slice)
        else:
            self._next_slice = None
            self._requests.clear()
