"""What the library's events and statistics tell the routers."""

import random

import pytest

from stopline.deployments.engine.tensorrt.llm.cache_events import CacheEvents
from stopline.deployments.engine.tensorrt.llm.iterations import Iterations
from stopline.deployments.fleet.prefixes import hash_prefixes, make_mask
from stopline.deployments.messages.reports import StepLoad, Timing
from tests.support.sequences import recite
from tests.support.tensorrt_host import NEWEST, OLDEST, ReuseTree
from tests.support.waiting import eventually


def name(token_ids, seed, num_tokens=None):
    num_tokens = len(token_ids) if num_tokens is None else num_tokens
    return {each ^ make_mask(seed) for each in hash_prefixes(token_ids, num_tokens)}


class Cache:
    def __init__(self, block=32, capacity=1000):
        self.tree, self.events, self.changes = ReuseTree(block, [capacity, 0], 9999, True), CacheEvents(), {}

    def store(self, token_ids, seed=b""):
        self.events.expect(token_ids, seed.hex() or None)
        self.tree.store(seed, [*token_ids, 0], with_partial=True)

    def read(self):
        self.changes |= self.events.read(self.tree.flush(), self.tree.block)
        return {key for key, is_held in self.changes.items() if is_held}


@pytest.mark.parametrize("block", [32, 48, 128])
def test_the_keys_are_those_of_the_blocks_that_the_library_holds(block):
    cache, rng, prompts = Cache(block, 8000 // block), random.Random(block), [([], b"")]
    for _ in range(25):
        start, seed = rng.choice(prompts)
        ids = start[: rng.randrange(4000)] + [rng.randrange(999) for _ in range(rng.randrange(130, 2500))]
        prompts.append((ids, rng.choice([seed, seed, b"a", b"b"])))
        cache.store(*prompts[-1])
        held = (name(ids, seed, cache.tree.count_reused(seed, [*ids, 0])) for ids, seed in prompts)
        assert cache.read() == set().union(*held)


def test_tenants_with_one_prompt_each_get_their_own_keys():
    cache, ids = Cache(), list(range(200))
    cache.store(ids, b"a")
    cache.store(ids, b"b")
    assert cache.read() == name(ids, b"a") | name(ids, b"b")


def test_lost_events_are_made_up_for():
    cache, ids = Cache(capacity=20), list(range(640))
    cache.read()
    cache.store(ids[:224], b"a")
    cache.tree.flush()
    cache.store(ids, b"a")
    assert cache.read() == name(ids, b"a")
    cache.store(ids[::-1])
    del cache.tree.events[0]  # the removals
    assert cache.read() == name(ids[::-1], b"")


def row(number, ms, new=0, **batch):
    counts = {"numCtxTokens": 0, "numContextRequests": 0, "numGenRequests": 0} | batch
    top = {"iter": number, "iterLatencyMS": ms, "numActiveRequests": 1, "numNewActiveRequests": new}
    return top | {"inflightBatchingStats": counts}


def test_an_overlapped_latency_covers_two_steps_unless_the_engine_was_idle():
    rows = [row(1, 20, new=1, numCtxTokens=4, numContextRequests=1)]
    rows += [row(2, 25, numGenRequests=1), row(3, 10, numGenRequests=1)]
    assert Iterations(True, 1).read(rows, [], [50]) == [
        Timing(StepLoad(4, 10, 0, 0), 0.02),
        Timing(StepLoad(0, 0, 2, 100), 0.01, 2),
    ]
    assert [each.seconds for each in Iterations(False, 1).read(rows, [], [50])] == [0.02, 0.025, 0.01]


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_steps_carry_the_cache_and_timings(start, version):
    driver, request = start(version), recite("6", 100, padding=200, cache_seed=b"a tenant")
    answer = await driver.run(request)
    expected = name(request.prompt_ids + answer.token_ids, b"a tenant")
    await eventually(lambda: {key for step in driver.steps for key in step.cache} >= expected)
    driver.submit(recite("6", 400))
    timings = lambda: [each for step in driver.steps for each in step.timings]  # noqa: E731
    await eventually(lambda: sum(each.load.decode_sequences for each in timings()) > 90)
    assert max(each.load.prefill_tokens for each in timings()) == len(request.prompt_ids)
    assert driver.steps[-1].stats.block_size == 32
