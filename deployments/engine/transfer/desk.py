"""An engine replica's side of moving blocks: it tells routers how to borrow, and new groups what to."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import cast

from msgspec.structs import replace

from stopline.deployments.channel import Handler, IncomingCall
from stopline.deployments.engine.transfer.warmth import WARM_UP_S, HotPrefixes
from stopline.deployments.fleet.reporter import Reporter
from stopline.deployments.messages import Admission, EngineCall, Lending, Loan, SequenceRequest, Warmth
from stopline.deployments.messages.methods import FOLLOW_TERMS, GET_WARMTH, Method
from stopline.deployments.messages.packing import Packer


class _Nobody:
    """As a caller."""

    def send(self, _: object) -> None:
        pass

    listen = send


class LoanDesk:
    def __init__(
        self, reporter: Reporter, generate: Callable[[EngineCall, IncomingCall], Awaitable[None]]
    ) -> None:
        self._reporter, self._generate = reporter, generate
        self._terms: bytes | None = None
        self._followers: set[IncomingCall] = set()
        self._hot = HotPrefixes()

    def handlers(self) -> dict[Method, Handler]:
        return {FOLLOW_TERMS: self._follow, GET_WARMTH: self._describe_warmth}

    def on_lending(self, lending: Lending) -> None:
        if lending.terms != self._terms:
            self._terms = lending.terms
            for caller in self._followers:
                caller.send(self._terms)

    def on_admission(self, key: int, request: SequenceRequest, admission: Admission) -> None:
        if self._terms and not key:  # a request's further choices are no further hits
            self._hot.note(request, admission.cached_tokens - admission.fetched_tokens, time.monotonic())

    def forget_prompts(self) -> None:
        self._hot = HotPrefixes()

    def attach(self, loan: Loan, sequences: dict[int, SequenceRequest]) -> dict[int, SequenceRequest]:
        """A call's loan is of its first prompt, or else of all that are only to be cached."""
        if loan.weights != self._reporter.info.weights:
            return sequences
        prompt_ids = next(iter(sequences.values())).prompt_ids
        return {
            key: replace(each, loan=loan) if each.is_lending or each.prompt_ids is prompt_ids else each
            for key, each in sequences.items()
        }

    async def take(self, warmth: Warmth) -> bool:
        """Whether it is of a group like this one. Blocks cross only under one salt, so it takes that."""
        info = self._reporter.info
        if (warmth.model_identity, warmth.weights) != (info.model_identity, info.weights) or not info.is_open:
            return False
        self._reporter.describe(cache_salt=warmth.cache_salt)
        if warmth.terms and warmth.prefixes:
            length = max(len(each.prompt_ids) for each in warmth.prefixes)
            call = EngineCall(
                request_id="warm-up",
                model_identity=info.model_identity,
                weights=info.weights,
                packed=Packer().pack(dict(enumerate(warmth.prefixes))),
                loan=Loan(warmth.terms, length, WARM_UP_S, warmth.weights),
            )
            await self._generate(call, cast(IncomingCall, _Nobody()))
        return True

    async def _follow(self, _: None, caller: IncomingCall) -> None:
        caller.send(self._terms)
        self._followers.add(caller)
        try:
            await asyncio.get_running_loop().create_future()
        finally:
            self._followers.remove(caller)

    async def _describe_warmth(self, *_: object) -> Warmth:
        info = self._reporter.info
        prefixes = self._hot.list_hottest(info.kv_tokens // 2, time.monotonic())
        terms = self._terms if info.is_open else None  # its ranks may have other weights by now
        return Warmth(info.model_identity, info.weights, info.cache_salt, terms, prefixes if terms else [])
