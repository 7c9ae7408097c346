"""Lets calls into the library, so that none shares a batch with one that would corrupt it.

If one prompt asks for a row of logits for each token, every prompt in the batch gets them, but the sampler
counts only those that asked. A grammar or a processor finds its row by the request's index. So a prompt is
scored only beside requests that are decoding, with neither of those, and that will not be paused.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from stopline.deployments.engine.tensorrt.llm.client import LibraryClient, LibraryRequestError
from stopline.deployments.engine.tensorrt.sampling.logprobs import read_prompt
from stopline.deployments.messages import Adapter, Logprob

_MAX_PROMPT_LOGITS = 2**29  # 2 GiB, which cross to this process
_BYTES_PER_LOGIT = 14  # on the GPU, with the library's copies. Running out there fails every request.


@dataclass(eq=False)
class GatePass:
    may_be_paused: bool


class _Passes(set[GatePass]):
    def __init__(self) -> None:
        self._has_emptied = asyncio.Event()

    def release(self, gate_pass: GatePass) -> None:
        self.discard(gate_pass)
        if not self:
            self._has_emptied.set()

    async def wait_until_empty(self) -> None:
        while self:
            self._has_emptied.clear()
            await self._has_emptied.wait()


class Gate:
    """Both locks are fair, and only one scoring waits to be admitted, so neither kind starves the other."""

    def __init__(self, library: LibraryClient) -> None:
        self._library = library
        self._admitting = asyncio.Lock()
        self._scoring = asyncio.Lock()
        self._prefilling = _Passes()
        self._exposed = _Passes()  # for as long as they run, scoring could corrupt them
        self.num_tokens = 0  # that the calls under way may come to

    @contextlib.asynccontextmanager
    async def admit(self, num_tokens: int, *, needs_its_row: bool = False) -> AsyncIterator[GatePass]:
        """For one call of at most `num_tokens`, its prompt included. Make it before any other `await`."""
        library = self._library
        self.num_tokens += num_tokens
        # The latest request is paused first, so only earlier ones count. Half, since blocks are counted
        # over all the pools of a cache that has several.
        gate_pass = GatePass(library.may_pause and self.num_tokens > library.cache_tokens // 2)
        try:
            if needs_its_row or gate_pass.may_be_paused:
                async with self._scoring if library.obstacle else contextlib.nullcontext():
                    self._exposed.add(gate_pass)
            async with self._admitting:
                self._prefilling.add(gate_pass)
            yield gate_pass
        finally:
            self.num_tokens -= num_tokens
            self._prefilling.release(gate_pass)
            self._exposed.release(gate_pass)

    def end_prefill(self, gate_pass: GatePass) -> None:
        self._prefilling.release(gate_pass)

    async def probe(self, adapter: Adapter | None = None) -> None:
        """The smallest request. Only a broken engine fails it. By its end, any aborted earlier has gone."""
        async with self.admit(2):
            await self._library.generate([0], 1, adapter=adapter).aresult()

    async def score(
        self, prompt_ids: list[int], num_top: int, salt: str, adapter: Adapter | None
    ) -> list[Logprob] | None:
        """In one pass, or None if that cannot be now. Reused blocks have no logits, so give a new salt."""
        library = self._library
        ways: dict[str, Any] = {"prompt_logprobs": max(1, num_top), "return_context_logits": True}
        way = next((name for name in ways if name in library.native), None)
        if not way or len(prompt_ids) * library.vocab_size > _count_affordable_logits(library):
            return None
        async with self._scoring:
            if library.obstacle:  # which leaves no other way
                await self._exposed.wait_until_empty()
            if self._exposed:
                return None
            async with self._admitting:  # meanwhile the library has no other prompt, and answers go on
                await self._prefilling.wait_until_empty()
                await self._outwait_aborts()
                result = library.generate(prompt_ids, 1, cache_salt=salt, adapter=adapter, **{way: ways[way]})
                try:
                    await result.aresult()
                except asyncio.CancelledError:
                    result.abort()
                    with contextlib.suppress(LibraryRequestError):  # an aborted sequence has no more to say
                        await self._outwait_aborts()
                    raise
            return await asyncio.to_thread(read_prompt, result, prompt_ids, num_top)

    async def _outwait_aborts(self) -> None:
        """A probe, for the holder of both locks."""
        await self._library.generate([0], 1).aresult()


def _count_affordable_logits(library: LibraryClient) -> int:
    """The library reserves no memory for them. Adapters may take half of what is spare."""
    num_bytes = library.spare_bytes * (1 if library.config.has_adapters else 2) // 3
    return min(_MAX_PROMPT_LOGITS, num_bytes // _BYTES_PER_LOGIT if library.spare_bytes else 2**27)
