"""Lets calls into the library, so that none shares a batch with one that would corrupt it.

If one prompt asks for a row of logits for each token, every prompt in the batch gets them, but the sampler
counts only those that asked. A grammar or a processor finds its row by the request's index. So a prompt is
scored only beside requests that are decoding, with neither of those, and that will not be paused.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from stopline.deployments.engine.tensorrt.engine import Engine
from stopline.deployments.messages import Adapter


@dataclass(eq=False)
class Ticket:
    may_be_paused: bool


class _Tickets(set[Ticket]):
    def __init__(self) -> None:
        self._has_emptied = asyncio.Event()

    def release(self, ticket: Ticket) -> None:
        self.discard(ticket)
        if not self:
            self._has_emptied.set()

    async def wait_until_empty(self) -> None:
        while self:
            self._has_emptied.clear()
            await self._has_emptied.wait()


class Gate:
    """Both locks are fair, and only one scoring waits at the entrance, so neither kind starves the other."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._entrance = asyncio.Lock()
        self._scoring = asyncio.Lock()
        self._prefilling = _Tickets()
        self._exposed = _Tickets()  # for as long as they run, scoring could corrupt them
        self._num_tokens = 0  # that the calls under way may come to

    @contextlib.asynccontextmanager
    async def admit(self, num_tokens: int, *, needs_its_row: bool = False) -> AsyncIterator[Ticket]:
        """For one call of at most `num_tokens`, its prompt included. Make it before any other `await`."""
        engine = self._engine
        self._num_tokens += num_tokens
        # The latest request is paused first, so only earlier ones count. Half, since blocks are counted
        # over all the pools of a cache that has several.
        ticket = Ticket(engine.may_pause and self._num_tokens > engine.cache_tokens // 2)
        try:
            if needs_its_row or ticket.may_be_paused:
                async with self._scoring if engine.obstacle else contextlib.nullcontext():
                    self._exposed.add(ticket)
            async with self._entrance:
                self._prefilling.add(ticket)
            yield ticket
        finally:
            self._num_tokens -= num_tokens
            self._prefilling.release(ticket)
            self._exposed.release(ticket)

    def end_prefill(self, ticket: Ticket) -> None:
        self._prefilling.release(ticket)

    async def probe(self, adapter: Adapter | None = None) -> None:
        async with self.admit(2):
            await self._engine.probe(adapter)

    @contextlib.asynccontextmanager
    async def scoring_turn(self) -> AsyncIterator[bool]:
        """One at a time. Whether `shut` may follow, at once; if not, the processor has to do the scoring."""
        async with self._scoring:
            if self._engine.obstacle:  # which leaves no other way
                await self._exposed.wait_until_empty()
            yield not self._exposed

    @contextlib.asynccontextmanager
    async def shut(self) -> AsyncIterator[None]:
        """Meanwhile the library has no other prompt, not even an aborted one. Running answers go on."""
        async with self._entrance:
            await self._prefilling.wait_until_empty()
            await self._engine.probe()
            yield
