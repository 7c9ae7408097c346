"""Keeps two kinds of work out of each other's batches."""

import asyncio
from collections import deque


class Gate:
    """Any number of holders of one kind pass together. Kinds take turns, in order of arrival."""

    def __init__(self) -> None:
        self._kind: str | None = None
        self._num_holders = 0
        self._waiting: deque[tuple[str, asyncio.Future[None]]] = deque()

    async def enter(self, kind: str) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((kind, turn))
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # admitted in the same instant
                self._num_holders -= 1
            self._admit()
            raise

    def leave(self) -> None:
        self._num_holders -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting:
            kind, turn = self._waiting[0]
            if not turn.cancelled():
                if self._num_holders and kind != self._kind:
                    return
                self._kind = kind
                self._num_holders += 1
                turn.set_result(None)
            self._waiting.popleft()
