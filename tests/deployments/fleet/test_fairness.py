import asyncio
import collections
import random

import pytest

from stopline.deployments.fleet.queues import fairness
from stopline.deployments.fleet.queues.fairness import FairQueue, FairSemaphore
from stopline.deployments.messages import QueueKey
from stopline.deployments.messages.cache_seed import mix_seed
from stopline.deployments.messages.errors import ServingError


def fill(clock=lambda: 0, **queue_keys):
    queue = FairQueue(clock)
    for item, queue_key in queue_keys.items():
        queue.add(item, queue_key)
    return queue


def start_all(queue, *, one_place=False):
    order = []
    while item := queue.first():
        order.append(item)
        queue.start(item)
        if one_place:
            queue.remove(item)
    return order


@pytest.mark.parametrize("one_place", [False, True])
def test_tenants_take_turns_and_priority_counts_within_each(one_place):
    queue = fill(
        a1=QueueKey("a", 0, 1),
        a2=QueueKey("a", 0, 2),
        a3=QueueKey("a", -99, 3),
        b1=QueueKey("b", 5, 4),
        b2=QueueKey("b", 5, 5),
    )
    assert start_all(queue, one_place=one_place) == ["a3", "b1", "a1", "b2", "a2"]


def test_a_request_with_many_choices_takes_turns_with_a_later_one():
    many, later = QueueKey(arrived_at=1), QueueKey(arrived_at=2)
    queue = fill(m1=many, m2=many, m3=many)
    start_all(queue)
    queue.add("m4", many)
    queue.add("small", later)
    assert (queue.first(), queue.displaced_by("small"), queue.displaced_by("m4")) == ("small", "m3", None)


def test_a_low_priority_is_served_in_the_end_but_one_request_at_a_time():
    now = 0
    queue = fill(lambda: now, low1=QueueKey("", 9, 1), low2=QueueKey("", 9, 2), high=QueueKey("", 0, 3))
    assert queue.first() == "high"
    now = fairness.PROMOTE_EVERY_S + 1
    assert start_all(queue) == ["low1", "high", "low2"]


@pytest.mark.parametrize("seed", range(30))
def test_displacing_comes_to_rest_with_equal_shares(seed):
    rng = random.Random(seed)
    queue_keys = {
        f"s{i}": QueueKey(rng.choice("aaabc"), rng.randrange(2), rng.randrange(4)) for i in range(30)
    }
    queue, running = fill(**queue_keys), rng.sample(sorted(queue_keys), rng.randrange(1, 12))
    for item in running:
        queue.start(item)
    for _ in range(100):
        if (rival := queue.displaced_by(item := queue.first())) is None:
            break
        queue.set_aside(rival)
        queue.start(item)
        running[running.index(rival)] = item
    assert rival is None
    held = collections.Counter(queue_keys[item].tenant for item in running)
    assert all(
        held[queue_keys[item].tenant] >= max(held.values()) - 1 for item in queue_keys.keys() - running
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_order_is_that_of_a_search_through_all_requests(seed):
    rng, queue = random.Random(seed), FairQueue(lambda: 0)
    keys = [QueueKey("", rng.randrange(2), arrived_at) for arrived_at in range(8)]
    waiting, running = {}, {}

    def rank(key):
        return key.priority, list(running.values()).count(key), key.arrived_at

    for item in range(1, 200):
        waiting[item] = rng.choice(keys)
        queue.add(item, waiting[item])
        if rng.random() < 0.7:
            queue.start(chosen := rng.choice(list(waiting)))
            running[chosen] = waiting.pop(chosen)
        if running and rng.random() < 0.2:
            queue.set_aside(chosen := rng.choice(list(running)))
            waiting[chosen] = running.pop(chosen)
        if rng.random() < 0.8:
            queue.remove(chosen := rng.choice([*waiting, *running]))
            del (waiting if chosen in waiting else running)[chosen]
        assert waiting.get(queue.first()) == min(waiting.values(), key=rank, default=None)
        assert not running or running[queue.last()] == max(running.values(), key=rank)


async def test_a_semaphore_lets_the_deserving_past_a_flood_and_loses_no_place():
    semaphore, inside = FairSemaphore(2), []

    async def visit(name, queue_key):
        async with semaphore.enter(queue_key):
            inside.append(name)
            await asyncio.Event().wait()

    async def arrive(**queue_keys):
        tasks = [asyncio.create_task(visit(*each)) for each in queue_keys.items()]
        for _ in range(4):
            await asyncio.sleep(0)
        return tasks

    flood = await arrive(**{f"f{i}": QueueKey("flood", 0, i) for i in range(6)})
    urgent = await arrive(**{f"u{i}": QueueKey("flood", -1, i) for i in range(3)})
    others = await arrive(quiet=QueueKey("quiet"))
    assert inside == ["f0", "f1", "u0", "u1", "quiet"]
    for task in (*flood[:3], *urgent, *others):
        task.cancel()
    await arrive()
    assert (inside[5:], semaphore.num_waiting) == (["f3", "f4"], 1)
    semaphore.turn_away("try elsewhere")
    with pytest.raises(ServingError, match="try elsewhere"):
        await flood[5]
    assert [task.cancel() for task in flood[3:5]] == [True, True]


def test_no_two_mixtures_give_one_seed():
    parts = [{}, {"tenant": "ab"}, {"salt": "ab"}, {"tenant": "a", "salt": "b"}, {"tenant": "b", "salt": "a"}]
    assert len({mix_seed(seed, **each) for seed in (b"", b"x") for each in parts}) == 10
    assert mix_seed(tenant="", salt=None) == b""
