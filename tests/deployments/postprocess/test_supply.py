"""Separate prefill, neighbours' prefixes, hand-overs and warm starts, from HTTP to real schedulers."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

import pytest

from stopline.deployments.fleet.routing import sources
from stopline.deployments.messages.methods import RESET_PREFIX_CACHE
from stopline.deployments.observability import metrics
from stopline.deployments.postprocess.groups import hand_over
from tests.support.api import serving
from tests.support.lending_fleet import LendingFleet
from tests.support.reciter import PIECES
from tests.support.waiting import eventually

PYTORCH = {"engine": "pytorch", "device": "cpu", "kv_cache_memory": "16MiB", "max_seq_len": 1024}
SIMULATED = {
    "engine": "simulated",
    "simulated_profile": {
        "base_ms": 1,
        "prefill_token_ms": 0.05,
        "kv_token_bytes": 40_000,
        "kv_tokens": 20_000,
    },
    "max_batch_tokens": 128,
    "token_target_s": 0.01,
}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(10, len(PIECES)), k=length)


@pytest.fixture
async def start(babbler):
    async with contextlib.AsyncExitStack() as stack:

        async def start(backend, **settings):
            fleet = stack.enter_context(contextlib.closing(LendingFleet(babbler, **backend | settings)))
            api = await stack.enter_async_context(serving(fleet))

            async def ask(token_ids, **fields):
                if "beam_width" in fields:  # only Triton's API has beams, and it has no `explain`
                    body = {
                        "text_input": " tick tock" * (len(token_ids) // 10),
                        "max_tokens": 6,
                        "min_tokens": 6,
                        **fields,
                    }
                    reply = await api.http.post("/v2/models/ensemble/generate", json=body)
                    return (reply.raise_for_status().json()["text_output"], None), None
                body = {"prompt": token_ids, "max_tokens": 6, "explain": True, "ignore_eos": True, **fields}
                reply = (await api.http.post("/v1/completions", json=body)).raise_for_status().json()
                why = [choice.pop("explanation") for choice in reply["choices"]]
                sources = {each["prompt_source"] for each in why}
                return (reply["choices"], reply["usage"]), (
                    *sources,
                    sum(each["fetched_tokens"] for each in why),
                )

            return fleet, ask

        yield start


async def check_idle(*members):
    for member in members:
        await member.group.wait_until_idle()
        assert not member.replica.num_calls


async def give_true_prices(fleet):
    """A fit would depend on how busy the machine is."""
    for member in fleet.members:
        member.replica.reporter._fit = SimpleNamespace(model=fleet.settings.profile, add=lambda _: None)
        member.replica.reporter.describe()
    await asyncio.sleep(0.05)


async def test_answers_and_usage_are_the_same_with_separate_prefill(start, monkeypatch):
    monkeypatch.setattr(sources, "_pays", lambda *_: True)  # a tiny model's times would say anything
    (mixed, ask_mixed), (split, ask_split) = await start(PYTORCH), await start(PYTORCH)
    await mixed.add()
    members = await split.add("decode"), await split.add("prefill")
    cases = [
        {"temperature": 0, "logprobs": 2},
        {"temperature": 1, "seed": 1, "n": 3},
        {"temperature": 1, "seed": 2, "guided_regex": "[a-z]{4}", "ignore_eos": False},
        {"beam_width": 2},
    ]
    for seed, fields in enumerate(cases):
        answer, why = await ask_split(prompt(400, seed), **fields)
        assert why in (("prefill", 384), None)
        assert answer == (await ask_mixed(prompt(400, seed), **fields))[0]
    assert (await ask_split(prompt(400, 9), prompt_logprobs=0))[1] == ("local", 0)
    assert [request.max_tokens for request in members[1].group.submitted] == [0] * len(cases)
    await check_idle(*members)


async def test_only_a_long_new_prompt_is_read_elsewhere_and_serving_outlives_the_reader(start):
    fleet, ask = await start(SIMULATED)
    decoder, reader = await fleet.add("decode"), await fleet.add("prefill")
    assert (await ask(prompt(800)))[1] == ("prefill", 784)  # with no step model to go by
    await give_true_prices(fleet)
    assert (await ask(prompt(800, 1)))[1] == ("prefill", 784)
    assert (await ask(prompt(100, 3)))[1] == ("local", 0)
    assert (await ask(prompt(150, 4)))[1] == ("local", 0)  # within the token target
    assert (await ask(prompt(800, 0) + prompt(50, 5)))[1] == ("local", 0)

    asking = asyncio.create_task(ask(prompt(2000, 6)))
    await eventually(lambda: decoder.backend._blocks._pulls)
    reader.kill()
    (_, usage), why = await asking
    assert usage["completion_tokens"] == 6 and why[1] < 1984
    assert (await ask(prompt(800, 7)))[1] == ("local", 0)
    assert metrics.RESUMES not in fleet.meter.values
    await check_idle(decoder)


async def test_a_reader_that_never_starts_is_not_waited_for(start, monkeypatch):
    monkeypatch.setattr(sources, "_UNFORESEEN_S", 0.05)
    fleet, ask = await start(SIMULATED)
    _, reader = await fleet.add("decode"), await fleet.add("prefill")
    reader.group.close()
    assert (await ask(prompt(500)))[1] == ("local", 0)
    await eventually(lambda: not reader.replica.num_calls)


async def test_a_new_group_warms_up_and_fetches_from_a_busy_neighbour(start, monkeypatch):
    monkeypatch.setattr(sources, "_LATE_FACTOR", 1000)  # a busy machine may take longer than computing would
    fleet, ask = await start(SIMULATED, max_batch_size=1)
    first = await fleet.add()
    await fleet.engines.pool.broadcast(RESET_PREFIX_CACHE, b"a new salt")
    hot, cold = prompt(640), prompt(1280, 1)
    for token_ids in (cold, *(hot + prompt(30, seed) for seed in range(1, 4))):
        await ask(token_ids)
    second = await fleet.add()
    assert [len(request.prompt_ids) for request in second.group.submitted] == [641]
    assert not second.replica.reporter.status().total.load.prefill_tokens > 1

    await give_true_prices(fleet)
    busy = asyncio.create_task(ask(cold, max_tokens=700))
    await eventually(lambda: len(first.group.submitted) == 5)
    (_, usage), why = await ask(hot + prompt(30, 8))
    assert (usage["prompt_tokens_details"]["cached_tokens"], why) == (640, ("local", 0))
    assert (await ask(cold + prompt(30, 9)))[1] == ("neighbour", 1280)
    assert len(second.group.submitted) == 3
    busy.cancel()


async def test_groups_that_start_together_all_warm_up_on_an_older_one(start, monkeypatch):
    fleet, ask = await start(SIMULATED)
    await fleet.add()
    for seed in range(1, 4):
        await ask(prompt(640) + prompt(30, seed))
    monkeypatch.setattr(random, "sample", lambda items, count: items[::-1][:count])  # the newest first
    for _ in range(2):
        assert len((await fleet.add()).group.submitted) == 1


@pytest.mark.parametrize("fields", [{"seed": 1, "n": 2, "logprobs": 1}, {"beam_width": 2, "min_tokens": 40}])
async def test_a_leaving_group_hands_over_only_to_one_with_its_weights(start, monkeypatch, fields):
    monkeypatch.setattr(hand_over, "_LOOK_AGAIN_S", 0.01)
    fleet, ask = await start(PYTORCH, max_resumes=0)
    leaving, fields = await fleet.add(), {"max_tokens": 40, **fields}
    (expected, _), _ = await ask(prompt(200), **fields)
    leaving.group.step_s = 0.05
    num_before = len(leaving.group.submitted)
    asking = asyncio.create_task(ask(prompt(200), **fields))
    await eventually(lambda: len(leaving.group.submitted) > num_before)
    draining = asyncio.create_task(leaving.server.drain())
    other = await fleet.add(weights="other weights")
    await asyncio.sleep(0.1)
    assert not (draining.done() or other.group.submitted)
    taker = await fleet.add()
    await asyncio.wait_for(draining, 1)
    assert not asking.done()
    assert (await asking)[0][0] == expected
    if "beam_width" not in fields:  # whose every round reads a few tokens
        assert taker.replica.reporter.status().total.load.prefill_tokens < 100  # the rest was fetched
    assert fleet.meter.values[metrics.HAND_OVERS] == [1]
    await check_idle(leaving, taker)
