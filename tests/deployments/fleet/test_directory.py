import asyncio

from stopline.deployments.fleet.tables import directory
from stopline.deployments.fleet.tables.directory import Directory


async def test_a_watcher_hears_of_each_change_and_of_nothing_else(monkeypatch):
    monkeypatch.setattr(directory, "_WATCH_S", 0.02)
    listed = Directory()
    version, listings = await listed.watch("")
    assert listings == {}
    watching = asyncio.create_task(listed.watch(version))
    await asyncio.sleep(0)
    listed.announce("Engine", "a", "here")
    version, listings = await watching
    assert listings == {"Engine": {"a": "here"}}
    listed.announce("Engine", "a", "here")
    assert await listed.watch(version) == (version, None)
    listed.announce("Engine", "a", None)
    assert (await listed.watch(version))[1] == {}


async def test_a_replica_that_has_fallen_silent_is_dropped(monkeypatch):
    listed = Directory()
    listed.announce("Engine", "a", "here")
    monkeypatch.setattr(directory, "_EXPIRES_S", -1)
    assert (await listed.watch(""))[1] == {}


async def test_a_stage_that_is_being_replaced_also_lists_its_successors_replicas():
    listed = Directory(lambda listing: None if listing == "failed" else listing.upper())
    for stage, replica, listing in [("old", "a", "one"), ("new", "b", "two"), ("new", "c", "failed")]:
        listed.announce(stage, replica, listing)
    version, before = await listed.watch("")
    listed.set_successors({"old": "new"})
    version, during = await listed.watch(version)
    assert during == {"old": {"a": "one", "b": "TWO"}, "new": before["new"]}
    listed.set_successors({})
    assert (await listed.watch(version))[1] == before
