import asyncio
import contextlib
import socket

import pytest
from msgspec.structs import replace

from stopline.deployments.channel import Server
from stopline.deployments.channel import pool as pool_module
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import NoReplicaError, ServingError
from stopline.deployments.messages.methods import Codec, Method
from tests.support.local_stage import LocalStage
from tests.support.waiting import eventually

NAME = Method("name", result=Codec(str))


def named(name):
    return {NAME: lambda *_: asyncio.sleep(0, name)}


async def test_calls_spread_over_the_replicas_and_a_broadcast_reaches_one_just_listed(stage):
    await asyncio.gather(stage.add(named("a")), stage.add(named("b")))
    assert await stage.pool.broadcast(NAME) == {"1": "a", "2": "b"}
    with contextlib.ExitStack() as calls:
        results = [calls.enter_context((await stage.pool.pick()).open(NAME)).result for _ in range(6)]
        assert sorted(await asyncio.gather(*results)) == list("aaabbb")


async def test_a_broadcast_skips_the_dead_and_fails_on_one_that_may_live(stage, monkeypatch):
    monkeypatch.setattr(pool_module, "_SETTLE_S", 0.05)
    address = await stage.add(named("a"))
    stage.servers[0].close()
    assert await stage.pool.broadcast(NAME) == {}
    with socket.create_server(("127.0.0.1", 0)) as mute:
        stage.pool.update({"mute": replace(address, port=mute.getsockname()[1])})
        with pytest.raises(ServingError, match="cannot be reached"):
            await stage.pool.broadcast(NAME)


async def test_a_connection_outlives_its_listing(stage):
    await stage.add(named("a"))
    await stage.pool.wait()
    stage.pool.update({})
    assert await (await stage.pool.pick()).call(NAME) == "a"


async def test_a_replica_that_was_lost_while_unlisted_is_found_again(stage, monkeypatch):
    monkeypatch.setattr(pool_module, "_RECONNECT_AFTER_S", 0)
    await stage.add(named("a"))
    peer = await stage.pool.pick()
    stage.pool.update({})
    peer.abort()
    await asyncio.sleep(0.02)
    stage.pool.update(stage.listings)
    assert await (await stage.pool.pick()).call(NAME) == "a"


async def test_a_call_wakes_a_stage_and_waits_only_so_long():
    waking = []

    async def wake():
        waking.append(asyncio.current_task())
        await asyncio.Event().wait()

    with contextlib.closing(LocalStage("Echo", 0.02, wake)) as stage:
        with pytest.raises(NoReplicaError, match=r"no Echo replica came up in 0\.02 s"):
            await stage.pool.pick()
        await eventually(waking[0].cancelled)


async def test_a_replica_that_failed_to_load_speaks_only_while_no_other_serves(stage):
    waiting = asyncio.create_task(stage.pool.pick())
    await asyncio.sleep(0)
    stage.listings["failed"] = Failure("unavailable", "no such file")
    stage.pool.update(dict(stage.listings))
    with pytest.raises(NoReplicaError, match="no such file"):
        await waiting
    await stage.add(named("a"))
    assert await (await stage.pool.pick()).call(NAME) == "a"


async def test_a_follower_lasts_as_long_as_its_replica_takes_calls(stage):
    followed = []

    async def follow(peer):
        followed.append(asyncio.current_task())
        await asyncio.Event().wait()

    stage.pool.follow(follow)
    await stage.add(named("a"))
    await eventually(lambda: followed)
    await stage.servers[0].drain()
    await eventually(followed[0].cancelled)


async def test_a_successor_takes_calls_while_it_is_listed_but_is_none_of_the_stages_own():
    stage, successor = LocalStage("old"), Server({})
    await stage.add({})
    lent = replace(await successor.listen("127.0.0.1"), is_successor=True)
    stage.pool.update(stage.listings | {"new": lent})
    assert [each.name for each in await stage.pool.everyone()] == ["1"]
    assert {each.name for each in stage.pool.peers} == {"1", "new"}
    stage.pool.update(stage.listings)
    assert [each.name for each in stage.pool.peers] == ["1"]
    stage.close()
    successor.close()
