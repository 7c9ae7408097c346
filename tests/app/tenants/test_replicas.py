"""Several replicas' quotas around one broker, whose calls take a random while."""

import asyncio
import contextlib
import random

import pytest

from stopline.app.api.http.key_file import Tenant
from stopline.app.ingress.tenancy import quotas
from stopline.app.ingress.tenancy.quotas import Quotas
from stopline.deployments.fleet.tables import broker
from stopline.deployments.fleet.tables.broker import Broker
from tests.support.waiting import eventually


class Wire:
    def __init__(self):
        self.broker, self.random, self.num_loans = Broker(), random.Random(0), 0

    async def __call__(self, method, *arguments):
        self.num_loans += method == "borrow"
        await self._delay()
        result = await getattr(self.broker, method)(*arguments)
        await self._delay()
        return result

    async def _delay(self):
        for _ in range(self.random.randrange(8)):
            await asyncio.sleep(0)


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
async def replicas(wire):
    replicas = [Quotas(wire) for _ in range(3)]
    for each in replicas:
        await each.join()
    yield replicas
    for each in replicas:
        await each.leave()


def limited(slots=None, tokens=None):
    return Tenant(name="t", key="k", max_concurrent_requests=slots, tokens_per_minute=tokens)


async def enter(replica, tenant):
    await replica.borrow_slot(tenant)
    has_slot = replica.has_slot(tenant)
    replica["t"].num_open += has_slot
    return has_slot


@pytest.mark.parametrize("limit", [1, 2, 7])
async def test_a_tenant_gets_its_whole_limit_and_no_more_wherever_its_requests_land(
    replicas, limit, monkeypatch
):
    monkeypatch.setattr(quotas, "_REFUSAL_PAUSE_S", 0)
    chance, tenant, held = random.Random(limit), limited(limit), []
    for _ in range(50):
        targets = chance.choices(chance.sample(replicas, chance.randint(1, 3)), k=chance.randint(1, 9))
        results = await asyncio.gather(*(enter(each, tenant) for each in targets))
        assert sum(results) == min(len(targets), limit - len(held))
        held += [each for each, result in zip(targets, results, strict=True) if result]
        for _ in range(chance.randint(0, len(held))):
            held.pop(chance.randrange(len(held)))["t"].num_open -= 1


async def test_requests_and_refusals_do_not_each_cost_a_call(replicas, wire):
    tenant = limited(8)
    for replica in replicas * 100:
        assert await enter(replica, tenant)
        replica["t"].num_open -= 1
    assert wire.num_loans == 3
    assert sum(await asyncio.gather(*(enter(each, tenant) for each in replicas * 100))) == 8
    assert wire.num_loans <= 9


async def test_refusals_that_trickle_in_share_calls_and_a_freed_slot_is_not_refused(replicas, wire):
    first, second, _ = replicas
    assert await enter(first, limited(1))
    refused = []
    for _ in range(20):
        refused.append(asyncio.create_task(enter(second, limited(1))))
        for _ in range(100):  # time for a whole call
            await asyncio.sleep(0)
    assert not any(await asyncio.gather(*refused))
    assert wire.num_loans < 12
    first["t"].num_open -= 1
    assert await enter(second, limited(1))


async def test_a_lowered_limit_holds_over_slots_that_were_lent_before(replicas):
    for each in replicas:
        await each.borrow_slot(limited(30))
    assert sum([await enter(each, limited(2)) for each in replicas * 3]) == 2


async def test_a_replica_that_leaves_or_dies_loses_its_slots(replicas, monkeypatch):
    monkeypatch.setattr(broker, "RECALL_WAIT_S", 0.01)
    monkeypatch.setattr(broker, "REPORT_EVERY_S", 0)
    first, second, third = replicas
    assert await enter(first, limited(1))
    await first.leave()
    assert await enter(second, limited(1))
    for task in second._tasks:
        task.cancel()
    assert not await enter(third, limited(1))
    monkeypatch.setattr(broker, "LEASE_S", 0.005)
    assert await enter(third, limited(1))


async def test_tokens_spent_anywhere_count_everywhere_and_on_a_new_replica(replicas, wire):
    tenant, num_admitted = limited(tokens=1000), 0
    for replica in replicas * 100:
        if replica.charge(tenant, 0) < 0:
            num_admitted += 1
            replica.charge(tenant, 10)
            await asyncio.sleep(0.001)
    assert 100 <= num_admitted <= 115
    replicas[0].charge(tenant, 1000)
    await eventually(lambda: replicas[1].charge(tenant, 0) > 50)
    replicas.append(new := Quotas(wire))
    await new.join()
    assert new.charge(tenant, 0) > 50


async def test_a_new_broker_learns_the_slots_and_debts_from_the_replicas(wire, monkeypatch):
    monkeypatch.setattr(broker, "RECALL_WAIT_S", 0.01)
    for module in (broker, quotas):
        monkeypatch.setattr(module, "REPORT_EVERY_S", 0.05)
    tenant, replicas = limited(1, 60), [Quotas(wire) for _ in range(3)]
    async with contextlib.AsyncExitStack() as stack:
        for each in replicas:
            stack.push_async_callback(each.leave)
        await asyncio.gather(replicas[0].join(), replicas[1].join())
        assert await enter(replicas[0], tenant)
        replicas[0].charge(tenant, 120)
        wire.broker = Broker()
        assert not await enter(replicas[1], tenant)
        await replicas[2].join()
        assert 50 < replicas[2].charge(tenant, 0) <= 60
