"""An ingress replica's part of each tenant's limits, kept in step with the other replicas' by the broker."""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable

from stopline.app.api.http.key_file import Tenant
from stopline.deployments.fleet.tables.broker import (
    LEASE_S,
    REPORT_EVERY_S,
    BrokerNews,
    TenantUse,
    TokenBucket,
    UseReport,
)
from stopline.deployments.messages.errors import ServingError

logger = logging.getLogger("ray.serve")

_UNREPORTED_SHARE = 0.02  # of a minute's tokens; a replica that has spent more reports at once
_RETRY_S = 0.25
_REFUSAL_PAUSE_S = 0.05  # between calls for a tenant at its limit; requests that come meanwhile share one


class Quota:
    """One tenant's."""

    def __init__(self) -> None:
        self.num_open = self.num_waiting = 0
        self.borrowed = self.returned = self.held_by_others = 0
        self.spent = self.reported = 0
        self.bucket = TokenBucket()
        self.borrowing = asyncio.Lock()
        self.num_arrived = self.num_answered = 0  # requests that found no slot; those that a loan answers
        self.next_borrow_at = 0.0

    @property
    def held(self) -> int:
        return self.borrowed - self.returned

    def return_spare(self) -> None:
        self.returned += max(0, self.held - self.num_open - self.num_waiting)


class Quotas:
    """Without a broker this replica is the whole server."""

    def __init__(self, call_broker: Callable[..., Awaitable[BrokerNews]] | None = None) -> None:
        """`call_broker` takes a `Broker` method's name and arguments. It may raise `ServingError`."""
        self._call_broker = call_broker
        self._replica = uuid.uuid4().hex
        self._quotas: dict[str, Quota] = {}
        self._recalls: list[int] = []
        self._must_report = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def __getitem__(self, tenant: str) -> Quota:
        return self._quotas.get(tenant) or self._quotas.setdefault(tenant, Quota())

    async def join(self) -> None:
        """Learns what tenants owe, and keeps in step from then on."""
        if self._call_broker:
            with contextlib.suppress(ServingError):
                await self._report()
            self._tasks = [asyncio.create_task(_repeat(each)) for each in (self._listen, self._report_later)]

    async def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._call_broker:
            with contextlib.suppress(ServingError, asyncio.TimeoutError):
                await asyncio.wait_for(self._ask("report", self._describe(), [], True), REPORT_EVERY_S)

    def has_slot(self, tenant: Tenant) -> bool:
        if (limit := tenant.max_concurrent_requests) is None:
            return True
        quota = self[tenant.name]
        if self._call_broker:  # replicas hold more than the limit after it has been lowered
            limit = min(quota.held, limit - quota.held_by_others)
        return quota.num_open < limit

    async def borrow_slot(self, tenant: Tenant) -> None:
        """Afterwards `has_slot` is true for the whole server. Requests that wait together share one call."""
        quota, limit = self[tenant.name], tenant.max_concurrent_requests
        if limit is None or quota.num_open >= limit or self.has_slot(tenant):
            return
        turn = quota.num_arrived = quota.num_arrived + 1
        quota.num_waiting += 1
        try:
            await asyncio.wait_for(self._borrow(tenant, limit, turn), LEASE_S)
        except asyncio.TimeoutError:
            raise ServingError("unavailable", "this key's open requests could not be counted") from None
        finally:
            quota.num_waiting -= 1

    def charge(self, tenant: Tenant, num_tokens: int) -> float:
        """Returns the seconds until tokens are left again, which is negative while some are."""
        if (limit := tenant.tokens_per_minute) is None:
            return -math.inf
        quota = self[tenant.name]
        owed = quota.bucket.charge(num_tokens)
        quota.bucket.tokens_per_minute = limit
        quota.spent += num_tokens
        unreported = quota.spent - quota.reported
        if unreported > _UNREPORTED_SHARE * limit and owed - unreported < 2 * limit:  # or all refuse anyway
            self._must_report.set()
        return (owed - limit) / (limit / 60)

    async def _borrow(self, tenant: Tenant, limit: int, turn: int) -> None:
        quota = self[tenant.name]
        async with quota.borrowing:
            while quota.num_answered < turn and quota.num_open < limit and not self.has_slot(tenant):
                await asyncio.sleep(quota.next_borrow_at - time.monotonic())
                num_arrived, needed = quota.num_arrived, quota.num_open + quota.num_waiting
                try:
                    await self._ask("borrow", self._describe(), tenant.name, limit, needed)
                except ServingError:
                    quota.next_borrow_at = time.monotonic() + _RETRY_S
                    continue
                quota.num_answered = num_arrived
                if not self.has_slot(tenant):
                    quota.next_borrow_at = time.monotonic() + _REFUSAL_PAUSE_S

    async def _listen(self) -> None:
        await self._ask("listen", self._replica)

    async def _report_later(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._must_report.wait(), REPORT_EVERY_S)
        await self._report()

    async def _report(self) -> None:
        self._must_report.clear()
        recalls, self._recalls = self._recalls, []
        await self._ask("report", self._describe(), recalls)

    def _describe(self) -> UseReport:
        tenants = {}
        for name, quota in self._quotas.items():
            quota.reported, bucket = quota.spent, quota.bucket
            use = quota.borrowed, quota.returned, quota.spent, bucket.charge(), bucket.tokens_per_minute
            tenants[name] = TenantUse(*use)
        return UseReport(self._replica, tenants)

    async def _ask(self, method: str, *arguments: object) -> None:
        """Calls the broker, and applies its news."""
        assert self._call_broker is not None
        news = await self._call_broker(method, *arguments)
        for name, allowance in news.tenants.items():
            quota = self[name]
            quota.borrowed = max(quota.borrowed, allowance.borrowed)
            quota.held_by_others = allowance.held_by_others
            owed = allowance.owed + quota.spent - allowance.spent
            quota.bucket = TokenBucket(owed, quota.bucket.tokens_per_minute or allowance.tokens_per_minute)
        for number, name in news.recalls.items():
            self[name].return_spare()
            self._recalls.append(number)
            self._must_report.set()


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except Exception as error:
            logger.warning("Tenants' limits are not in step between replicas: %s", error)
            await asyncio.sleep(REPORT_EVERY_S)
