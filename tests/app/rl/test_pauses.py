"""Pauses and sleep, and what becomes of the answers under way."""

import asyncio

import pytest

from tests.support.waiting import eventually

LONG = {"max_tokens": 150}


async def begin(fleet, **fields):
    """A long answer that has some of its tokens."""
    answering = asyncio.create_task(fleet.complete(**LONG, **fields))
    sequences = fleet.groups[0].replica._sequences
    while not any(len(each.token_ids) > 2 for each in sequences.values()):
        assert not answering.done()
        await asyncio.sleep(0)
    return answering


async def stays_open(task):
    done, _ = await asyncio.wait([task], timeout=0.15)
    return not done


async def test_a_pause_aborts_with_the_tokens_so_far_and_holds_new_requests(open_fleet):
    fleet = await open_fleet()
    [whole] = (await fleet.complete(**LONG))["choices"]
    answering = await begin(fleet)
    await fleet.post("/pause")
    [cut] = (await answering)["choices"]
    assert cut["finish_reason"] == "abort" and 0 < len(cut["token_ids"]) < 150
    assert cut["token_ids"] == whole["token_ids"][: len(cut["token_ids"])]

    late, asking = await fleet.add_group(), asyncio.create_task(fleet.ask())
    assert await stays_open(asking) and late.replica.gate.state == "paused"
    assert (await fleet.http.get("/is_paused")).json() == {"is_paused": True}
    await fleet.update("a")
    assert await stays_open(asking)
    await fleet.post("/resume")
    assert await asking == "a"


async def test_a_pause_can_wait_and_an_update_can_abort(open_fleet):
    fleet = await open_fleet()
    answering = await begin(fleet)
    await fleet.post("/pause?mode=wait")
    assert not fleet.groups[0].replica.num_calls
    assert (await answering)["choices"][0]["finish_reason"] == "length"
    await fleet.post("/resume")
    answering = await begin(fleet)
    await fleet.update("a", abort_all_requests=True)
    assert (await answering)["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize(
    ("stop", "go"),
    [("/pause?mode=keep", "/resume"), ("/sleep?mode=keep", "/wake_up"), ("/sleep?mode=keep&level=2", None)],
)
async def test_kept_answers_end_exactly_as_they_would_have(open_fleet, stop, go):
    """With an update in the place of `go`, on the weights that they began on."""
    fleet = await open_fleet()
    fields = {"temperature": 1, "seed": 1, "n": 2}
    undisturbed = await fleet.complete(**LONG, **fields)
    answering = await begin(fleet, **fields)
    await fleet.post(stop)
    assert await stays_open(answering)
    await (fleet.post(go) if go else fleet.update("a"))
    reply = await answering
    assert (reply["choices"], reply["weight_version"]) == (undisturbed["choices"], "default")


async def test_sleep_at_level_1_needs_no_files_and_at_level_2_keeps_no_ranks(open_fleet, run):
    fleet = await open_fleet()
    [group] = fleet.groups
    await fleet.update(folder := run.copy("sleeping"), "a")
    await fleet.post("/sleep")
    (folder / "model.safetensors").unlink()
    asking = asyncio.create_task(fleet.ask())
    await fleet.post("/wake_up?tags=weights")
    assert await stays_open(asking) and (await fleet.http.get("/is_sleeping")).json()["is_sleeping"]
    await fleet.post("/wake_up?tags=kv_cache")
    assert await asking == "a" and group.num_starts == 1

    await fleet.post("/sleep?level=2")
    await eventually(group.replica.group.rank.done)
    assert (await fleet.add_group()).num_starts == 0
    failed = await fleet.http.post("/wake_up")
    assert failed.status_code == 503 and "is missing" in failed.text
    await fleet.update("b")
    assert await fleet.ask() == "b"
