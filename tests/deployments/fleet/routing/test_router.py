"""Routers, reporters and real schedulers together, on a virtual clock."""

import collections
import itertools
import random

import msgspec
import pytest

from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.engine.simulated.core import SimulatedCore
from stopline.deployments.fleet import prefixes
from stopline.deployments.fleet.reporter import Reporter
from stopline.deployments.fleet.routing import QUEUE_TOO_LONG, Demand, RoundRobin, Router
from stopline.deployments.messages import Adapter, PromptImage, QueueKey, SequenceRequest
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.reports import GroupInfo

PROFILE = {"base_ms": 5, "prefill_token_ms": 0.02, "decode_sequence_ms": 0.05}
SYSTEM = [7] * 512
_fresh = itertools.count(1000)


def text(length):
    return [next(_fresh)] * length


class Sevens:
    is_complete = False

    def draw(self):
        return 7, None


class Group:
    def __init__(self, kv_tokens, max_batch_size):
        profile = PROFILE | {"kv_tokens": kv_tokens}
        config = SimulatedConfig(simulated_profile=profile, max_batch_size=max_batch_size)
        self.core, self.now = SimulatedCore(config, lambda: self.now), 0.0
        info = GroupInfo(max_batch_size=max_batch_size, max_batch_tokens=8192, kv_tokens=kv_tokens)
        self.reporter, self.admissions = Reporter(info), {}

    def accept(self, ticket, request):
        if not self.reporter.accept(ticket, {(number := next(_fresh)): request}):
            return False
        seed = prefixes.salt_seed(request.cache_seed, self.reporter.info.cache_salt)
        self.core.add(Sequence(number, msgspec.structs.replace(request, cache_seed=seed)), Sevens())
        return True

    def run(self, steps=10**9):
        while self.core.scheduler.has_work and (steps := steps - 1) >= 0:
            self.now += self.core.start_step()
            self.reporter.on_step(step := self.core.finish_step())
            self.admissions |= {each.sequence: each.admission for each in step.outputs if each.admission}


class Fleet:
    def __init__(self, size=4, routers=1, kv_tokens=50_000, max_batch_size=64, kind=Router, **settings):
        self.groups = {f"g{number}": Group(kv_tokens, max_batch_size) for number in range(size)}
        self.routers = [kind(RoutingConfig(**settings), seed) for seed in range(routers)]
        self._turns = itertools.cycle(self.routers)
        for name, group in self.groups.items():
            for length in (100, 3000):  # so that it has a model
                group.accept(None, SequenceRequest(prompt_ids=text(length), max_tokens=3))
            group.run()
            group.accept(None, SequenceRequest(prompt_ids=text(500), max_tokens=3))
            group.run()
            for router in self.routers:
                router.update(name, group.reporter.snapshot())
        self.report()

    def report(self, *names):
        for name in names or self.groups:
            report = self.groups[name].reporter.report()
            assert all(router.update(name, report) for router in self.routers)

    def send(self, prompt, max_tokens=4, demand=None, **fields):
        request = SequenceRequest(prompt_ids=prompt, max_tokens=max_tokens, **fields)
        router, demand = next(self._turns), Demand([request], **demand or {})
        while booking := router.route(demand, 0):
            if self.groups[booking.group].accept(booking.ticket, request):
                return booking.group
            self.report(booking.group)
        return None

    def run(self, steps=10**9):
        for group in self.groups.values():
            group.run(steps)
        self.report()

    def foresee(self, prompt, **fields):
        demand = Demand([SequenceRequest(prompt_ids=prompt, max_tokens=4, **fields)])
        return {each.group.name: each for each in self.routers[-1].foresee(demand, 0)}


@pytest.mark.parametrize("routers", [1, 3])
def test_each_turn_of_a_chat_finds_its_group_through_any_router(routers):
    fleet, chats = Fleet(routers=routers), [SYSTEM + text(3000) for _ in range(8)]
    homes = [fleet.send(chat) for chat in chats]
    for chat, home in zip(chats, homes, strict=True):
        fleet.run()
        assert fleet.send(chat + text(100)) == home


def test_a_shared_system_prompt_draws_no_crowd():
    fleet = Fleet()
    fleet.send(SYSTEM + text(10))
    fleet.run()
    counts = collections.Counter(fleet.send(SYSTEM + text(2000)) for _ in range(20))
    assert sorted(counts.values()) == [5, 5, 5, 5]


def test_a_burst_shares_one_prefill_before_any_report_has_come():
    fleet, document = Fleet(), text(20_000)
    assert len({fleet.send(document + text(20)) for _ in range(4)}) == 1


def test_routers_that_choose_at_the_same_moment_do_not_herd():
    fleet = Fleet(routers=12)
    for _ in range(3):
        fleet.send(text(4000), max_tokens=500)
    fleet.run(5)  # one group is idle, and every router knows it
    assert max(collections.Counter(fleet.send(text(10_000)) for _ in range(12)).values()) <= 4


def test_one_long_prompt_outweighs_several_short_ones():
    fleet = Fleet(size=2)
    busy = fleet.send(text(40_000))
    fleet.report()
    assert busy not in {fleet.send(text(200)) for _ in range(10)}


def test_many_short_requests_spread_though_none_has_a_prefix():
    fleet = Fleet()
    assert set(collections.Counter(fleet.send(text(5), 200) for _ in range(40)).values()) == {10}


def test_ties_do_not_all_go_to_one_group():
    fleet, chosen = Fleet(), set()
    for _ in range(30):
        chosen.add(fleet.send(text(5)))
        fleet.run()
    assert len(chosen) == 4


def test_a_router_knows_the_load_that_others_have_sent():
    fleet = Fleet(size=2, routers=2)
    busy = fleet.send(text(30_000))
    fleet.report()
    forecasts = fleet.foresee(text(10))
    assert forecasts.pop(busy).wait_s == pytest.approx(0.615, rel=0.05)
    assert forecasts.popitem()[1].wait_s == 0


def test_the_backlog_shrinks_as_a_long_prompt_is_computed():
    fleet = Fleet(size=1)
    fleet.send(text(30_000))
    fleet.run(2)
    assert fleet.routers[0].groups["g0"].load.prefill_tokens == 30_000 - 2 * 8192


@pytest.mark.parametrize("seed", range(3))
def test_the_view_of_a_cache_follows_it_through_evictions_and_answers(seed):
    fleet, rng, prompts = Fleet(size=1, kv_tokens=12_000), random.Random(seed), [[1]]
    for _ in range(40):
        prompt = rng.choice(prompts)[:5000] + text(rng.randrange(1, 1500))
        foreseen = fleet.foresee(prompt)["g0"].cached_tokens
        fleet.send(prompt, max_tokens=(length := rng.choice([2, 70])))
        fleet.run()
        found = fleet.groups["g0"].admissions.popitem()[1].cached_tokens
        assert foreseen == prefixes.count_tokens(prefixes.count_keys(found))
        prompts.append(prompt + [7] * (length - 1))
    assert fleet.groups["g0"].reporter.snapshot().load.tokens_left == 0


def test_a_gap_asks_for_a_snapshot_which_mends_it():
    fleet, prompt = Fleet(size=1), text(1000)
    [router], group = fleet.routers, fleet.groups["g0"]
    group.accept(None, SequenceRequest(prompt_ids=prompt, max_tokens=1))
    group.run()
    group.reporter.report()
    assert not router.update("g0", group.reporter.report())
    assert fleet.foresee(prompt)["g0"].cached_tokens == 0
    assert router.update("g0", group.reporter.snapshot())
    assert router.update("g0", group.reporter.report())
    assert fleet.foresee(prompt)["g0"].cached_tokens == 960


def test_a_prefix_is_found_only_under_its_own_seed_salt_and_pictures():
    fleet, prompt = Fleet(size=1), text(1000)
    own = {"cache_seed": b"a", "images": (PromptImage(3, 4, b"a picture", b""),)}
    fleet.send(prompt, **own)
    fleet.run()
    others = [own, own | {"cache_seed": b"b"}, own | {"images": (PromptImage(3, 4, b"another", b""),)}]
    assert [fleet.foresee(prompt, **each)["g0"].cached_tokens for each in others] == [960, 0, 0]
    fleet.groups["g0"].reporter.describe(cache_salt=b"reset")
    fleet.report()
    assert fleet.foresee(prompt, **own)["g0"].cached_tokens == 0
    fleet.send(prompt, **own)
    fleet.run()
    assert fleet.foresee(prompt, **own)["g0"].cached_tokens == 960


def test_without_prefix_routing_the_cache_draws_nothing():
    fleet, prompt, chosen = Fleet(prefix_routing=False), text(5000), set()
    for _ in range(10):
        chosen.add(fleet.send(prompt))
        fleet.run()
    assert len(chosen) > 1


def test_an_adapter_draws_its_requests_until_the_wait_outweighs_a_load():
    fleet, adapter = Fleet(), Adapter("a", "/a", "digest", 1)
    for name, group in fleet.groups.items():
        group.reporter.describe(adapters=("digest",) * (name == "g2"), adapter_load_s=0.5)
    fleet.report()
    chosen = [fleet.send(text(5000), 99, adapter=adapter) for _ in range(12)]
    assert chosen[:2] == ["g2", "g2"]
    assert len(set(chosen)) > 1


@pytest.mark.parametrize("change", [{"is_open": False}, {"weights": "new"}, {"model_identity": "other"}])
def test_an_idle_group_that_would_refuse_draws_nothing(change):
    fleet = Fleet(size=2)
    fleet.groups["g0"].reporter.describe(**change)
    fleet.report()
    assert {fleet.send(text(9000), demand={"weights": ""}) for _ in range(5)} == {"g1"}
    fleet.routers[0].remove("g1")
    assert fleet.send(text(1), demand={"weights": ""}) == ("g0" if "is_open" in change else None)


def test_a_group_that_has_gone_silent_is_tried_last():
    fleet, prompt = Fleet(size=2), text(9000)
    [router], demand = fleet.routers, Demand([SequenceRequest(prompt_ids=prompt, max_tokens=1)])
    silent = router.route(demand, 0).group
    assert router.route(demand, 1).group == silent
    assert router.route(demand, 3).group != silent


def test_a_call_that_never_arrived_leaves_no_load():
    [router] = Fleet(size=1).routers
    router.release(router.route(Demand([SequenceRequest(prompt_ids=text(900), max_tokens=1)]), 0))
    assert router.groups["g0"].load == router.groups["g0"].report.load


@pytest.mark.parametrize(
    ("room", "length", "max_tokens"),
    [({}, 20_000, 1), ({"max_batch_size": 2}, 10, 150), ({"kv_tokens": 5000}, 2200, 150)],
)
def test_only_what_could_not_start_in_time_is_refused(room, length, max_tokens):
    fleet = Fleet(size=1, max_queue_wait_s=0.55, **room)
    with pytest.raises(ServingError, match="max_queue_wait_s") as raised:
        for _ in range(9):
            fleet.send(text(length), max_tokens)
    assert (raised.value.failure.kind, raised.value.failure.code) == ("overloaded", QUEUE_TOO_LONG)
    assert fleet.routers[0].groups["g0"].load.waiting == 2
    assert fleet.send(text(length), demand={"weights": ""})  # an answer that has begun
    assert fleet.send(text(length), queue_key=QueueKey(is_flex=True))
    fleet.run()
    assert fleet.send(text(length))


def test_flex_work_is_spread_and_is_no_load_to_others():
    fleet, flex = Fleet(), QueueKey(is_flex=True)
    counts = collections.Counter(fleet.send(text(3000), queue_key=flex) for _ in range(20))
    fleet.report()
    assert set(counts.values()) == {5}
    assert {each.wait_s for each in fleet.foresee(text(1)).values()} == {0}


def test_round_robin_takes_turns():
    fleet = Fleet(kind=RoundRobin)
    assert len({fleet.send(SYSTEM) for _ in range(4)}) == 4


def test_a_long_prompt_goes_where_the_streams_can_make_up_for_it():
    fleet = Fleet(size=2, first_token_target_s=4, token_target_s=0.05)
    for name, other, count, max_tokens in (("g0", "g1", 1, 8), ("g1", "g0", 3, 2000)):
        for _ in range(count):
            assert fleet.send(text(10), max_tokens, demand={"avoid": {other}}) == name
    fleet.run(1)
    assert fleet.send(text(30_000)) == "g1"
