from types import SimpleNamespace
from typing import NamedTuple

import pytest

from stopline.deployments.messages import EngineCall, SequenceRequest
from stopline.deployments.serving.router import PrefixRouter


class ReplicaId(NamedTuple):
    unique_id: str


GROUPS = [SimpleNamespace(replica_id=ReplicaId(name)) for name in "abcd"]


class Router(PrefixRouter):
    """Without Serve's own state, of which it reads only the loads."""

    replica_queue_len_cache = None

    def __init__(self):
        self.replica_queue_len_cache = {}
        self.initialize_state(max_batch_size=8)

    async def route(self, *arguments):
        request = SimpleNamespace(args=arguments, routing_context=SimpleNamespace())
        ranks = await self.choose_replicas(GROUPS, request)
        self.on_request_routed(request, ranks[0][0].replica_id, None)
        return [[group.replica_id for group in rank] for rank in ranks]


def call(prompt_ids, **fields):
    sequences = {0: SequenceRequest(prompt_ids=list(prompt_ids), max_tokens=1)}
    return EngineCall(request_id="r", model_identity="m", weights=None, sequences=sequences, **fields)


@pytest.fixture
def router():
    return Router()


async def test_a_conversation_stays_with_its_group_until_that_is_full(router):
    [home], _ = await router.route(call(range(100)))
    assert (await router.route(call(range(300))))[0] == [home]
    router.replica_queue_len_cache[home] = 8
    assert (await router.route(call(range(400))))[0] != [home]


async def test_a_retry_is_not_held_to_the_group_that_failed_it(router):
    firsts = {(await router.route(call(range(100), is_retry=True)))[0][0] for _ in range(60)}
    assert len(firsts) > 1


async def test_a_short_prompt_and_a_call_without_one_go_by_load(router):
    assert [len(rank) for rank in await router.route(call(range(5)))] == [2]
    assert [len(rank) for rank in await router.route()] == [2]
