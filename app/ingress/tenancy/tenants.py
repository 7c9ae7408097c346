"""Puts each request in its tenant's name, holds tenants to their limits, and counts what they use."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NoReturn

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.key_file import Tenant
from stopline.app.api.http.keys import CALLER, OPERATOR, Caller
from stopline.app.graph.settings import Settings
from stopline.app.ingress.tenancy.quotas import Quotas
from stopline.deployments.messages import QueueKey
from stopline.deployments.observability import metrics

# A tenant may hold this many times the room that it leaves, so one alone gets 8/9 of `max_open_requests`.
_SHARE_OF_ROOM = 8
# Flex work leaves half a minute's tokens for its tenant's other requests. Answers are charged as they are
# made, so few enough are open that those of ordinary length cannot eat up that half.
_FLEX_LEAVES_S = 30
_TOKENS_PER_OPEN_FLEX = 2048


@dataclass
class _OpenRequest:
    num_calls: int = 0  # a Triton batch makes several
    is_billed: bool = False  # for a prompt


class Ledger:
    """One ingress replica's accounts, over all its models. It refuses with a 429."""

    def __init__(self, settings: Settings, meter: metrics.Meter, quotas: Quotas | None = None) -> None:
        self.reconfigure(settings)
        self._meter = meter
        self._quotas = quotas or Quotas()
        self._tenants: dict[str, Tenant] = {}  # as last admitted, so that a revoked key is still charged
        self._reserved: dict[Caller, tuple[str, Callable[[], None]]] = {}
        self._open: dict[Hashable, _OpenRequest] = {}
        self._calls: Counter[str] = Counter()
        self._open_by_model: Counter[str] = Counter()
        self.num_calls = 0  # not flex ones, for which nobody is refused and no replica is added
        self._flex_calls: Counter[str] = Counter()
        self._num_flex = 0

    def reconfigure(self, settings: Settings) -> None:
        self._capacity = settings.max_open_requests if settings.api_keys_file else math.inf
        self._flex_capacity = settings.max_open_requests // 2

    @asynccontextmanager
    async def reserve(self, on_taken: Callable[[], None]) -> AsyncIterator[None]:
        """Holds a place for an HTTP request whose body is yet to be read. Its first `admit` takes it."""
        caller = CALLER.get()
        tenant = caller.identify()
        self._check_room(tenant, "")
        self._check_tokens(tenant, "")
        await self._quotas.borrow_slot(tenant)
        self._take_slot(tenant, "")
        self._reserved[caller] = tenant.name, on_taken
        try:
            yield
        finally:
            if self._reserved.pop(caller, None):
                self._quotas[tenant.name].num_open -= 1

    @asynccontextmanager
    async def admit(self, model: str, arrived_at: float | None = None) -> AsyncIterator[Tenant]:
        """Holds a place for the caller. Its calls with one `arrived_at` are one request."""
        caller = CALLER.get()
        tenant = caller.identify()
        key, quota = (caller, tenant.name, arrived_at), self._quotas[tenant.name]
        has_place = self._take_reservation(caller) == tenant.name
        if key not in self._open:
            self._check_tokens(tenant, model)
            if not has_place:
                await self._quotas.borrow_slot(tenant)
        self._check_room(tenant, model)
        if (request := self._open.get(key)) is None:
            if has_place:
                quota.num_open += 1
            else:
                self._take_slot(tenant, model)
            request = self._open[key] = _OpenRequest()
            self._record(metrics.TENANT_REQUESTS, tenant, 1, model=model)
        self._tenants[tenant.name] = tenant
        self._count_call(tenant, request, 1)
        try:
            yield tenant
        finally:
            self._count_call(tenant, request, -1)
            if not request.num_calls:
                del self._open[key]
                quota.num_open -= 1

    @asynccontextmanager
    async def admit_flex(self, model: str) -> AsyncIterator[Tenant]:
        """Flex requests have places of their own on each replica, so they use up no other request's."""
        caller = CALLER.get()
        tenant = caller.identify()
        self._take_reservation(caller)
        self._check_tokens(tenant, model, _FLEX_LEAVES_S)
        most = min(
            _SHARE_OF_ROOM * (self._flex_capacity - self._num_flex),
            tenant.max_concurrent_requests or math.inf,
            (tenant.tokens_per_minute or math.inf) / _TOKENS_PER_OPEN_FLEX,
        )
        if (num_open := self._flex_calls[tenant.name]) >= max(1, most):
            self._refuse(tenant, model, f"this key has {num_open} flex requests open, the most that it may")
        self._tenants[tenant.name] = tenant
        self._record(metrics.TENANT_REQUESTS, tenant, 1, model=model)
        self._flex_calls[tenant.name] += 1
        self._num_flex += 1
        try:
            yield tenant
        finally:
            self._flex_calls[tenant.name] -= 1
            self._num_flex -= 1

    def bill_prompt(self, queue_key: QueueKey, model: str, num_tokens: int) -> None:
        """For a call that was admitted. A request is refused at its first prompt or not at all."""
        request = self._open.get((CALLER.get(), queue_key.tenant, queue_key.arrived_at))
        if request and not request.is_billed:
            self._check_tokens(self._tenants[queue_key.tenant], model)
            request.is_billed = True
        elif queue_key.is_flex:
            self._check_tokens(self._tenants[queue_key.tenant], model, _FLEX_LEAVES_S)
        self.charge(queue_key.tenant, num_tokens)
        self.count(queue_key.tenant, model, prompt=num_tokens)

    def charge(self, tenant: str, num_tokens: int) -> None:
        self._quotas.charge(self._tenants.get(tenant, OPERATOR), num_tokens)

    def count(self, tenant: str, model: str, **num_tokens: int) -> None:
        """Records tokens of each kind in the metrics."""
        for kind, number in num_tokens.items():
            self._record(metrics.TENANT_TOKENS, self._tenants[tenant], number, kind=kind, model=model)

    def _take_reservation(self, caller: Caller) -> str | None:
        """Returns the name that it was made in, if there is one."""
        if (reservation := self._reserved.pop(caller, None)) is None:
            return None
        name, on_taken = reservation
        self._quotas[name].num_open -= 1
        on_taken()
        return name

    def count_open(self, model: str, change: int) -> None:
        """A model has two pipelines while it rolls, and one gauge."""
        self._open_by_model[model] += change
        self._meter.record(metrics.OPEN_REQUESTS, self._open_by_model[model], model=model)

    def count_time(self, model: str, duration_s: float) -> None:
        self._meter.record(metrics.REQUEST_TIME, duration_s, model=model)

    def _count_call(self, tenant: Tenant, request: _OpenRequest, change: int) -> None:
        request.num_calls += change
        self._calls[tenant.name] += change
        self.num_calls += change

    def _take_slot(self, tenant: Tenant, model: str) -> None:
        if not self._quotas.has_slot(tenant):
            limit = tenant.max_concurrent_requests
            self._refuse(tenant, model, f"this key may have {limit} requests open (max_concurrent_requests)")
        self._quotas[tenant.name].num_open += 1

    def _check_room(self, tenant: Tenant, model: str) -> None:
        if self._calls[tenant.name] >= max(1, _SHARE_OF_ROOM * (self._capacity - self.num_calls - 1)):
            self._refuse(tenant, model, "the server is full for this key; the rest is kept for others")

    def _check_tokens(self, tenant: Tenant, model: str, leaving_s: float = 0) -> None:
        if (wait_s := self._quotas.charge(tenant, 0) + leaving_s) >= 0:
            used = "the half that flex requests may of its" if leaving_s else "its"
            reason = f"this key has used {used} {tenant.tokens_per_minute} tokens (tokens_per_minute)"
            self._refuse(tenant, model, reason, int(wait_s) + 1)

    def _refuse(self, tenant: Tenant, model: str, reason: str, wait_s: int = 1) -> NoReturn:
        self._record(metrics.TENANT_REFUSALS, tenant, 1, model=model)
        message = f"{reason}; retry in {wait_s} s"
        raise HttpError(429, message, code="rate_limit_exceeded", headers={"Retry-After": str(wait_s)})

    def _record(self, metric: metrics.Metric, tenant: Tenant, value: int, **labels: str) -> None:
        self._meter.record(metric, value, tenant=tenant.name or "(default)", **labels)
