"""Routers and groups over the real channel."""

import asyncio
import collections
import contextlib

import pytest

from stopline.deployments.engine.replica import Replica
from stopline.deployments.engine.simulated.backend import SimulatedBackend
from stopline.deployments.engine.simulated.config import SimulatedConfig, SimulatedSpec
from stopline.deployments.fleet.routing import QUEUE_TOO_LONG, Demand
from stopline.deployments.messages import EngineCall, SequenceRequest
from stopline.deployments.messages.config import ModelConfig, RoutingConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import RESET_PREFIX_CACHE
from stopline.deployments.messages.packing import Packer
from stopline.deployments.postprocess.groups.engines import Engines
from tests.support.api import serving
from tests.support.local import RecordingMeter, local_service
from tests.support.local_group import LocalGroup
from tests.support.local_stage import LocalStage
from tests.support.reciter import PIECES
from tests.support.waiting import eventually


class Fleet:
    def __init__(self, model):
        self.model, self.stage, self.replicas = model, LocalStage("Engine", wake=self._wake), []
        self.was_woken = False

    async def _wake(self):
        self.was_woken = True

    def add_group(self, weights="w", profile="instant", **settings):
        engine = SimulatedConfig(simulated_profile=profile, **settings)
        model = ModelConfig(model=str(self.model))
        spec = SimulatedSpec(
            model=model, engine=engine, max_seq_len=9999, vocab_size=len(PIECES), link_path=""
        )
        self.replicas.append(replica := Replica("", weights, RecordingMeter(), lambda: None, engine))
        replica.group = LocalGroup(SimulatedBackend(spec), replica.on_step)
        self.stage.add(replica.handlers())
        return replica

    async def add_router(self, **settings):
        engines = Engines(self.stage.pool, RoutingConfig(**settings), None)
        await eventually(lambda: len(engines.router.groups) == len(self.replicas))
        return engines

    async def settle(self, *routers):
        def is_known(name, view):
            reporter = self.replicas[int(name) - 1].reporter
            return not reporter.has_news and view.report.number == reporter.status().number

        await eventually(lambda: all(is_known(*each) for it in routers for each in it.router.groups.items()))

    @property
    def counts(self):
        return [len(each.group.submitted) for each in self.replicas]


async def ask(engines, prompt, max_tokens=1, weights=None):
    """How much of the prompt was cached."""
    sequence, outputs = SequenceRequest(prompt_ids=prompt, max_tokens=max_tokens), []
    call = EngineCall(request_id="", model_identity="", weights=weights, packed=Packer().pack({0: sequence}))
    demand = Demand([sequence], weights=weights)
    await engines.generate(call, demand, lambda _: None, outputs.append, lambda: demand)
    return outputs[0].admission.cached_tokens


@pytest.fixture
async def fleet(reciter):
    yield (fleet := Fleet(reciter))
    fleet.stage.close()
    for replica in fleet.replicas:
        replica.group.close()


async def test_a_router_that_comes_later_finds_every_prefix_until_a_reset(fleet):
    for _ in range(3):
        fleet.add_group()
    first, prompts = await fleet.add_router(), [[number] * 641 for number in range(6)]
    assert await asyncio.gather(*(ask(first, each) for each in prompts)) == [0] * 6
    later = await fleet.add_router()
    await fleet.settle(later)
    assert [await ask(later, each) for each in prompts] == [640] * 6
    await fleet.stage.pool.broadcast(RESET_PREFIX_CACHE, b"salt")
    for expected in (0, 640):
        assert await ask(first, prompts[0]) == expected
        await fleet.settle(first)


async def test_routers_that_choose_at_once_spread_their_calls(fleet):
    for _ in range(4):
        fleet.add_group(profile={"prefill_token_ms": 0.02}, max_batch_tokens=1024)
    routers = [await fleet.add_router() for _ in range(8)]
    await ask(routers[0], [0] * 2000)
    await fleet.settle(*routers)
    before = fleet.counts
    await asyncio.gather(*(ask(each, [number] * 4000) for number, each in enumerate(routers, 1)))
    assert max(new - old for new, old in zip(fleet.counts, before, strict=True)) <= 3
    await fleet.settle(*routers)
    loads = [view.load for each in routers for view in each.router.groups.values()]
    assert not any(load.waiting or load.running or load.prefill_tokens for load in loads)


async def test_a_missed_report_brings_a_snapshot(fleet):
    replica, engines = fleet.add_group(), await fleet.add_router()
    await ask(engines, [1] * 641)
    replica.reporter.report()  # that nobody is sent
    await ask(engines, [2])
    await fleet.settle(engines)
    demand = Demand([SequenceRequest(prompt_ids=[1] * 641, max_tokens=1)])
    await eventually(lambda: engines.router.foresee(demand, 0)[0].cached_tokens == 640)


async def test_groups_that_would_refuse_are_not_called(fleet):
    broken, _, sound = fleet.add_group(), fleet.add_group("other weights"), fleet.add_group()
    engines = await fleet.add_router()
    broken.on_broken("a test broke it")
    await fleet.settle(engines)
    await asyncio.gather(*(ask(engines, [number] * 99, weights="w") for number in range(9)))
    assert len(sound.group.submitted) == 9
    with pytest.raises(ServingError, match="no engine group has the weights"):
        await ask(engines, [1], weights="a third")


async def test_a_call_that_is_given_up_while_it_waits_leaves_no_load(fleet):
    replica = fleet.add_group(profile={"base_ms": 5}, max_batch_size=1)
    engines = await fleet.add_router()
    calls = [asyncio.create_task(ask(engines, [number], 999)) for number in range(5)]
    await eventually(lambda: engines.router.groups["1"].report.load.waiting == 4)
    for call in calls:
        call.cancel()
    await eventually(lambda: not (replica.reporter.status().load.tokens_left or replica.num_calls))


async def test_a_burst_on_a_new_group_is_cut_to_what_can_start_in_time(fleet):
    fleet.add_group(profile={"base_ms": 10}, max_batch_size=2)
    routers = [await fleet.add_router(max_queue_wait_s=0.15) for _ in range(2)]
    calls = (ask(routers[number % 2], [number], 30) for number in range(8))
    results = await asyncio.gather(*calls, return_exceptions=True)
    codes = collections.Counter(each and each.failure.code for each in results)
    assert codes == {0: 2, QUEUE_TOO_LONG: 6}


async def test_a_client_that_waits_for_each_answer_is_never_refused(fleet):
    fleet.add_group(profile={"base_ms": 10}, max_batch_size=1)
    engines = await fleet.add_router(max_queue_wait_s=0)
    for number in range(4):
        await ask(engines, [number], 4)
    assert fleet.counts == [4]


async def test_with_no_group_it_refuses_in_time_and_still_starts_one(fleet):
    engines = await fleet.add_router(max_queue_wait_s=0.05)
    with pytest.raises(ServingError, match="max_queue_wait_s"):
        await ask(engines, [1])
    assert fleet.was_woken
    fleet.add_group()
    await eventually(lambda: engines.router.groups)
    assert await ask(engines, [1]) == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_the_refusal_is_a_429(reciter, stream):
    settings = {"engine": "simulated", "simulated_profile": {"base_ms": 20}, "max_batch_size": 1}
    with local_service(reciter, max_queue_wait_s=0.5, **settings) as service:
        async with serving(service) as api:
            body = {"prompt": "a", "max_tokens": 400, "stream": stream}
            first = asyncio.create_task(api.http.post("/v1/completions", json=body))
            await eventually(lambda: service.group.stats.running)
            reply = await api.http.post("/v1/completions", json=body)
            first.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await first
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, QUEUE_TOO_LONG)
    assert "retry-after" in reply.headers
