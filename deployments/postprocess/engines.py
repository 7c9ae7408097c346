"""A model's engine groups, as a session calls them."""

import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext

from stopline.deployments.channel import Call, Pool
from stopline.deployments.messages import EngineCall, Output, SequenceRequest
from stopline.deployments.messages.methods import GENERATE
from stopline.deployments.observability.tracing import Tracer


class Engines:
    def __init__(self, pool: Pool, tracer: Tracer | None) -> None:
        self._pool = pool
        self._tracer = tracer

    @asynccontextmanager
    async def generate(
        self, call: EngineCall, first: SequenceRequest, on_output: Callable[[Output], None], *, is_retry: bool
    ) -> AsyncIterator[Call]:
        """Opens the call on a group, chosen by its `first` sequence. Raises `NoReplicaError`."""
        with self._tracer.span("engine", call.trace) if self._tracer else nullcontext():
            # A retry does not go by load: a group that refuses everything has the least.
            group = random.choice(await self._pool.wait()) if is_retry else await self._pool.pick()
            with group.open(GENERATE, call, on_output) as opened:
                yield opened
