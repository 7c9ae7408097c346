"""Puts each request in its tenant's name, holds tenants to their limits, and counts what they use."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn

from msgspec.structs import replace

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.key_file import Tenant
from stopline.app.api.http.keys import CALLER
from stopline.app.graph.settings import Settings
from stopline.app.ingress.pipeline import Preprocessor
from stopline.app.ingress.service import Service
from stopline.deployments import metrics
from stopline.deployments.messages import Delta, Failure, Job, Prompt, Request, Token
from stopline.deployments.pooling import PoolingJob, PoolingRequest, Vectors, count_prompt_tokens

# A tenant may hold this many times the room that it leaves, so one alone gets 8/9 of `max_open_requests`.
_SHARE_OF_ROOM = 8


class _Account:
    def __init__(self) -> None:
        self.open: Counter[Hashable] = Counter()  # the calls of each request; a Triton batch makes several
        self.billed: set[Hashable] = set()  # open requests that have been charged for a prompt
        self.num_calls = 0
        self._owed = 0.0
        self._settled_at = time.monotonic()

    def charge(self, num_tokens: int, tokens_per_minute: int | None) -> float:
        """Returns the seconds until tokens are left again, which is negative while some are."""
        if tokens_per_minute is None:
            return -math.inf
        rate, now = tokens_per_minute / 60, time.monotonic()
        self._owed = max(0.0, self._owed - rate * (now - self._settled_at)) + num_tokens
        self._settled_at = now
        return (self._owed - tokens_per_minute) / rate


class Ledger:
    """One ingress replica's accounts, over all its models. It refuses with a 429."""

    def __init__(self, settings: Settings, meter: metrics.Meter) -> None:
        self._room = settings.max_open_requests if settings.api_keys_file else math.inf
        self._meter = meter
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)

    @contextmanager
    def admit(self, model: str, arrived_at: float | None = None) -> Iterator[Tenant]:
        """Holds a place for the caller. Its calls with one `arrived_at` are one request."""
        caller = CALLER.get()
        tenant, request = caller.identify(), (caller, arrived_at)
        account = self._accounts[tenant.name]
        if account.num_calls and account.num_calls >= _SHARE_OF_ROOM * (self._room - 1):
            self._refuse(tenant, model, "the server is full for this key; the rest is kept for others")
        if request not in account.open:
            if len(account.open) >= (limit := tenant.max_concurrent_requests or math.inf):
                self._refuse(
                    tenant, model, f"this key may have {limit} requests open (max_concurrent_requests)"
                )
            self._check_tokens(tenant, model)
            self._record(metrics.TENANT_REQUESTS, tenant, 1, model=model)
        account.open[request] += 1
        account.num_calls += 1
        self._room -= 1
        try:
            yield tenant
        finally:
            self._room += 1
            account.num_calls -= 1
            account.open[request] -= 1
            if not account.open[request]:
                del account.open[request]
                account.billed.discard(request)

    def bill_prompt(self, model: str, arrived_at: float, num_tokens: int) -> None:
        """For a call that was admitted. A request is refused at its first prompt or not at all."""
        caller = CALLER.get()
        tenant, request = caller.identify(), (caller, arrived_at)
        account = self._accounts[tenant.name]
        if request not in account.billed:
            self._check_tokens(tenant, model)
            if request in account.open:  # or its key has just been renamed
                account.billed.add(request)
        self.charge(tenant, num_tokens)
        self.count(tenant, model, prompt=num_tokens)

    def _check_tokens(self, tenant: Tenant, model: str) -> None:
        if (wait_s := self.charge(tenant, 0)) >= 0:
            limit = tenant.tokens_per_minute
            self._refuse(
                tenant, model, f"this key has used its {limit} tokens (tokens_per_minute)", int(wait_s) + 1
            )

    def charge(self, tenant: Tenant, num_tokens: int) -> float:
        return self._accounts[tenant.name].charge(num_tokens, tenant.tokens_per_minute)

    def count(self, tenant: Tenant, model: str, **num_tokens: int) -> None:
        """Records tokens of each kind in the metrics."""
        for kind, number in num_tokens.items():
            self._record(metrics.TENANT_TOKENS, tenant, number, kind=kind, model=model)

    def _refuse(self, tenant: Tenant, model: str, reason: str, wait_s: int = 1) -> NoReturn:
        self._record(metrics.TENANT_REFUSALS, tenant, 1, model=model)
        message = f"{reason}; retry in {wait_s} s"
        raise HttpError(429, message, code="rate_limit_exceeded", headers={"Retry-After": str(wait_s)})

    def _record(self, metric: metrics.Metric, tenant: Tenant, value: int, **labels: str) -> None:
        self._meter.record(metric, value, tenant=tenant.name or "(default)", **labels)


class TenantService:
    """A `Service` around another."""

    def __init__(self, service: Service, ledger: Ledger) -> None:
        self._service = service
        self._ledger = ledger
        self._model = service.settings.model_names[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._service, name)

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        with self._ledger.admit(self._model, request.arrived_at) as tenant:
            num_made = 0
            try:
                async with aclosing(self._service.generate(replace(request, tenant=tenant.name))) as deltas:
                    async for delta in deltas:
                        num_made += len(delta.token_ids)
                        self._ledger.charge(tenant, len(delta.token_ids))
                        yield delta
            finally:
                self._ledger.count(tenant, self._model, completion=num_made)

    async def pool(self, request: PoolingRequest) -> Vectors:
        with self._ledger.admit(self._model, request.claim.arrived_at) as tenant:
            claim = replace(request.claim, tenant=tenant.name)
            return await self._service.pool(replace(request, claim=claim))

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        with self._ledger.admit(self._model):
            return await self._service.tokenize(prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        with self._ledger.admit(self._model):
            return await self._service.detokenize(token_ids, skip_special_tokens)


class BilledPreprocessor:
    """Charges a prompt as soon as its size is known, so that neither a burst nor a hang-up escapes."""

    def __init__(self, preprocessor: Preprocessor, ledger: Ledger, model_name: str) -> None:
        self._preprocessor = preprocessor
        self._ledger = ledger
        self._model = model_name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._preprocessor, name)

    async def prepare(self, request: Request | PoolingRequest) -> Job | PoolingJob | Failure:
        job = await self._preprocessor.prepare(request)
        if not isinstance(job, Failure):
            self._ledger.bill_prompt(self._model, request.claim.arrived_at, count_prompt_tokens(job))
        return job
