"""A model as the APIs see it, whichever of its revisions answers."""

import asyncio
import random
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing

from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Delta, ModelInfo, Prompt, Request, Token
from stopline.deployments.messages.errors import NoReplicaError, ServingError


class ServedModel:
    """A `Service` that gives each request to one revision, by their shares. With no shares, requests wait."""

    def __init__(self, shares: Mapping[Service, int]) -> None:
        self.num_waiting = 0
        self._changed = asyncio.Event()
        self._is_removed = False
        self.share_out(shares)

    def share_out(self, shares: Mapping[Service, int]) -> None:
        self._shares = {revision: share for revision, share in shares.items() if share}
        self._leading = max(shares, key=shares.__getitem__)
        self._changed.set()
        self._changed = asyncio.Event()

    def remove(self, others: Iterable["ServedModel"] = ()) -> None:
        """Its waiting requests go to the one of `others` that now answers to its name, if any does."""
        name = self.settings.model_names[0]
        successor = next((each for each in others if name in each.settings.model_names), None)
        self._is_removed, self._shares = True, {}
        if successor:
            self.share_out({successor: 1})
        self._changed.set()

    @property
    def settings(self) -> Settings:
        return self._leading.settings

    @property
    def model(self) -> ModelInfo:
        return self._leading.model

    @property
    def is_full(self) -> bool:
        return bool(self._shares) and all(revision.is_full for revision in self._shares)

    def generate(self, request: Request, delivered: Delta | None = None) -> AsyncGenerator[Delta, None]:
        """The revision's own generator, so that no token pays for this layer."""
        if len(self._shares) == 1:
            return self._leading.generate(request, delivered)
        return self._generate_when_able(request, delivered)

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        return await self._leading.tokenize(prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        return await self._leading.detokenize(token_ids, skip_special_tokens)

    async def is_ready(self) -> bool:
        """Also between two revisions, as at zero groups: a load balancer must not cut the requests off."""
        return not self._shares or any([await revision.is_ready() for revision in self._shares])

    async def _generate_when_able(
        self, request: Request, delivered: Delta | None
    ) -> AsyncGenerator[Delta, None]:
        if not self._shares:
            await self._wait()
        shares = self._shares
        if began_on := delivered and delivered.admission and delivered.admission.weights:
            shares = {each: n for each, n in shares.items() if each.model.fingerprint == began_on} or shares
        [revision] = random.choices(list(shares), list(shares.values()))
        async with aclosing(revision.generate(request, delivered)) as deltas:
            async for delta in deltas:
                yield delta

    async def _wait(self) -> None:
        settings, loop = self.settings, asyncio.get_running_loop()
        if self.num_waiting >= settings.max_open_requests:
            raise ServingError("overloaded", f"the server is full, with {self.num_waiting} open requests")
        deadline = loop.time() + settings.engine_wait_s
        self.num_waiting += 1
        try:
            while not self._shares:
                if self._is_removed:
                    raise NoReplicaError(f"model {settings.model_names[0]!r} has just been removed")
                await asyncio.wait_for(self._changed.wait(), deadline - loop.time())
        except asyncio.TimeoutError:
            raise NoReplicaError(f"no engine group came up in {settings.engine_wait_s:g} s") from None
        finally:
            self.num_waiting -= 1
