"""Makes tenants' limits hold over all ingress replicas: it lends them slots, and sums the tokens they spend.

A replica keeps a slot until another needs it, so most requests cost no call. Messages hold running totals,
so one that is late, lost or repeated does no harm, and a new broker learns everything from the next reports.
"""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

REPORT_EVERY_S = 1.0
RECALL_WAIT_S = 2.0
LEASE_S = 10.0  # a replica that is silent for this long has lost its slots


class TokenBucket:
    """Counts what is owed, which is paid off at the rate last given."""

    def __init__(self, owed: float = 0.0, tokens_per_minute: int = 0) -> None:
        self.tokens_per_minute = tokens_per_minute
        self._owed = owed
        self._settled_at = time.monotonic()

    def charge(self, num_tokens: float = 0) -> float:
        """Returns what is owed."""
        now = time.monotonic()
        paid = self.tokens_per_minute / 60 * (now - self._settled_at)
        self._owed, self._settled_at = max(0.0, self._owed - paid) + num_tokens, now
        return self._owed


class TenantUse(NamedTuple):
    """Of one tenant on one replica, which holds `borrowed - returned` slots."""

    borrowed: int
    returned: int
    spent: int
    owed: float  # on the whole server, as far as the replica knows
    tokens_per_minute: int


class UseReport(NamedTuple):
    replica: str
    tenants: dict[str, TenantUse]


class Allowance(NamedTuple):
    borrowed: int
    held_by_others: int
    spent: int  # how much of this replica's is in `owed`
    owed: float
    tokens_per_minute: int


class BrokerNews(NamedTuple):
    tenants: dict[str, Allowance]
    recalls: dict[int, str]  # the tenants whose spare slots are wanted, by a number for the reply


@dataclass
class _Member:
    heard_at: float = 0.0
    borrowed: Counter[str] = field(default_factory=Counter)
    returned: Counter[str] = field(default_factory=Counter)
    spent: Counter[str] = field(default_factory=Counter)
    recalls: dict[int, tuple[str, asyncio.Future[None]]] = field(default_factory=dict)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    def held(self, tenant: str) -> int:
        return self.borrowed[tenant] - self.returned[tenant]


class Broker:
    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._buckets: defaultdict[str, TokenBucket] = defaultdict(TokenBucket)
        self._lending: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._num_recalls = 0
        self._made_at = self._lends_from = time.monotonic()

    async def report(self, report: UseReport, recalls: list[int], is_last: bool = False) -> BrokerNews:
        """`recalls` are those that the report answers."""
        member = self._merge(report)
        for number in list(member.recalls) if is_last else recalls:
            if recall := member.recalls.pop(number, None):
                recall[1].set_result(None)
        if is_last:
            del self._members[report.replica]
        return self._news(member)

    async def listen(self, replica: str) -> BrokerNews:
        """Waits a while for a recall, or for tokens spent elsewhere."""
        if (member := self._members.get(replica)) is None:
            await asyncio.sleep(REPORT_EVERY_S / 4)
            return BrokerNews({}, {})
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(member.has_news.wait(), LEASE_S / 2)
        member.has_news.clear()
        return self._news(member)._replace(recalls={at: each[0] for at, each in member.recalls.items()})

    async def borrow(self, report: UseReport, tenant: str, limit: int, needed: int) -> BrokerNews:
        """Raises the replica's slots to `needed` or more, as far as others are not using them."""
        member = self._merge(report)
        async with self._lending[tenant]:
            await asyncio.sleep(self._lends_from - time.monotonic())
            if limit - self._held_by_others(member, tenant) < needed:
                await self._recall(member, tenant)
            free = limit - self._held_by_others(member, tenant)
            share = min(free, needed + max(0, free - needed) // max(1, len(self._members)))
            member.borrowed[tenant] += max(0, share - member.held(tenant))
        return self._news(member)

    def _merge(self, report: UseReport) -> _Member:
        now = time.monotonic()
        self._members = {name: each for name, each in self._members.items() if now - each.heard_at < LEASE_S}
        is_new = report.replica not in self._members
        member = self._members.setdefault(report.replica, _Member())
        member.heard_at = now
        if is_new and report.tenants:  # it has borrowed from an earlier broker, and so may others have
            self._lends_from = self._made_at + 2 * REPORT_EVERY_S
        has_spent = False
        for tenant, use in report.tenants.items():
            member.borrowed[tenant] = max(member.borrowed[tenant], use.borrowed)
            member.returned[tenant] = max(member.returned[tenant], use.returned)
            bucket = self._buckets[tenant]
            num_tokens = max(0, use.spent - member.spent[tenant])
            bucket.charge(max(0, use.owed - bucket.charge()) if is_new else num_tokens)
            member.spent[tenant] += num_tokens
            if num_tokens:
                bucket.tokens_per_minute, has_spent = use.tokens_per_minute, True
        for other in self._members.values():
            if has_spent and other is not member:
                other.has_news.set()
        return member

    async def _recall(self, borrower: _Member, tenant: str) -> None:
        number = self._num_recalls = self._num_recalls + 1
        holders = [each for each in self._members.values() if each is not borrower and each.held(tenant)]
        for holder in holders:
            holder.recalls[number] = tenant, asyncio.get_running_loop().create_future()
            holder.has_news.set()
        if holders:
            await asyncio.wait([each.recalls[number][1] for each in holders], timeout=RECALL_WAIT_S)
        for holder in holders:
            holder.recalls.pop(number, None)

    def _held_by_others(self, member: _Member, tenant: str) -> int:
        return sum(each.held(tenant) for each in self._members.values() if each is not member)

    def _news(self, member: _Member) -> BrokerNews:
        allowances = {
            tenant: Allowance(
                member.borrowed[tenant],
                self._held_by_others(member, tenant),
                member.spent[tenant],
                bucket.charge(),
                bucket.tokens_per_minute,
            )
            for tenant, bucket in self._buckets.items()
        }
        return BrokerNews(allowances, {})
