"""Requests through all three stages and the channel, in one process."""

import asyncio
import time
from contextlib import aclosing

import pytest

from stopline.deployments.engine import replica
from stopline.deployments.messages import Beams, OutputFormat, Request, Sampling, Stops, TextPrompt
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.observability import metrics
from stopline.deployments.postprocess import session
from tests.support.local import local_service
from tests.support.waiting import eventually

ENDLESS = "6"
both_ways = pytest.mark.parametrize("stream", [False, True])


def make_request(prompt, sampling=None, **fields):
    sampling = sampling or Sampling(temperature=0)
    return Request(id="r", arrived_at=time.time(), prompts=[TextPrompt(prompt)], sampling=sampling, **fields)


async def answer(service, request):
    answers = {}
    async for delta in service.generate(request):
        delta.merge_into(answers)
    return [answers[index] for index in sorted(answers)]


def break_engine_after(service, num_steps, times=1, **replacement):
    """Breaks each of the next groups once it has sent `num_steps` steps."""
    group, seen = service.group, []
    on_step = group._on_step

    def counting(step):
        on_step(step)
        seen.append(step)
        if len(seen) == num_steps:
            service.break_engine(**replacement)
            if times > 1:
                break_engine_after(service, num_steps, times - 1, **replacement)

    group._on_step = counting


@both_ways
async def test_a_stop_frees_the_engine(service, stream, monkeypatch):
    monkeypatch.setattr(replica, "_SETTLE_S", 0.05)
    request = make_request(ENDLESS, stops=Stops(strings=("tock tick",)), stream=stream)
    [choice] = await answer(service, request)
    assert (choice.text, choice.finish.completion_tokens) == (" tick ", 3)
    await service.group.wait_until_idle()
    await eventually(lambda: service.meter.values[metrics.PAST_STOP])
    assert 0 <= service.meter.values[metrics.PAST_STOP][0] < 100


@both_ways
async def test_a_caller_that_leaves_frees_the_engine(service, stream):
    service.group.step_s = 0.05
    asking = asyncio.create_task(answer(service, make_request(ENDLESS, stream=stream)))
    await eventually(lambda: service.group.stats.running)
    asking.cancel()
    await service.group.wait_until_idle()
    assert service.meter.values[metrics.FINISHES, "cancelled"] == [1]


@both_ways
async def test_an_ingress_that_dies_frees_the_engine(service, stream, monkeypatch):
    monkeypatch.setattr(service.postprocessors.pool, "patience_s", 0.01)
    service.group.step_s = 0.05
    asking = asyncio.create_task(answer(service, make_request(ENDLESS, stream=stream)))
    await eventually(lambda: service.group.stats.running)
    service.postprocessors.pool.close()
    await service.group.wait_until_idle()
    with pytest.raises(ServingError, match="no Postprocessor replica"):
        await asking


async def test_a_reader_that_lags_gets_merged_deltas(service):
    async with aclosing(service.generate(make_request(ENDLESS, max_tokens=40, stream=True))) as deltas:
        first = await anext(deltas)
        await eventually(lambda: service.meter.values[metrics.FINISHES, "length"])
        await asyncio.sleep(0.1)
        [rest] = [delta async for delta in deltas]
    assert first.text + rest.text == " tick tock" * 20


hard_to_resume = pytest.mark.parametrize(
    "fields",
    [
        {"stops": Stops(strings=("tick tock tick tock tick tock tick",))},
        {"stops": Stops(criteria=({"type": "repetition", "repeats": 5},))},
        {"sampling": Sampling(temperature=30, seed=3, min_tokens=12, frequency_penalty=1), "n": 3},
        {"sampling": Sampling(temperature=0, presence_penalty=2, repetition_penalty=3, min_tokens=9)},
        {"sampling": Sampling(temperature=30, seed=1), "output_format": OutputFormat("regex", "[a-f]{9}!")},
        {"sampling": Sampling(temperature=0, logprobs=2, prompt_logprobs=1), "echo": True},
        {"beams": Beams(2), "n": 2},
    ],
    ids=["held-back text", "criteria", "seeded choices", "penalties", "grammar", "logprobs", "beams"],
)


def essence(choices):
    return [
        (c.text, c.token_ids, c.finish.reason, c.finish.completion_tokens, len(c.logprobs or ()))
        for c in choices
    ]


async def test_a_beam_search_is_one_engine_call(service):
    calls, run = [], service.replica._run
    service.replica._run = lambda *call: calls.append(call) or run(*call)
    [choice] = await answer(service, make_request(ENDLESS, max_tokens=6, beams=Beams(2)))
    assert (choice.text, len(calls)) == (" tick tock" * 3, 1)
    await service.group.wait_until_idle()


@both_ways
async def test_a_request_that_breaks_every_engine_is_given_up(service, stream):
    break_engine_after(service, 2, times=10)
    with pytest.raises(ServingError, match=r"gave up after 3 attempt.*a test broke it"):
        await answer(service, make_request(ENDLESS, stream=stream))
    assert not service.group.submitted


async def test_an_answer_never_resumes_on_other_weights(service, monkeypatch):
    monkeypatch.setattr(session, "RESUME_WAIT_S", 0.2)
    break_engine_after(service, 2, next_weights="retrained")
    with pytest.raises(ServingError, match="weights"):
        await answer(service, make_request(ENDLESS))
    assert not service.group.submitted
    assert (await answer(service, make_request("3")))[0].text == " Well hello, yes please"


@both_ways
async def test_a_deadline_fires_while_the_engine_is_silent(service, stream):
    service.group.step_s = 60
    stops = Stops(strings=("tick tock",), criteria=({"type": "deadline", "seconds": 0.5},))
    [choice] = await answer(service, make_request(ENDLESS, stops=stops, stream=stream))
    assert (choice.text, choice.finish.reason, choice.finish.stop_reason) == (" tick", "length", "deadline")


async def test_a_deadline_fires_while_no_engine_is_there(service):
    await service.engines.pool.wait()
    service.engines.pool.close()
    stops = Stops(criteria=({"type": "deadline", "seconds": 0.05},))
    [choice] = await answer(service, make_request(ENDLESS, stops=stops))
    assert (choice.text, choice.finish.stop_reason, choice.finish.completion_tokens) == ("", "deadline", 0)


async def test_a_full_server_turns_requests_away_until_there_is_room(reciter):
    with local_service(reciter, max_open_requests=1) as service:
        async with aclosing(service.generate(make_request(ENDLESS, stream=True))) as open_stream:
            await anext(open_stream)
            with pytest.raises(ServingError) as refusal:
                await answer(service, make_request("3"))
        assert refusal.value.failure.kind == "overloaded"
        assert (await answer(service, make_request("3")))[0].finish.reason == "stop"


def kill_postprocessor_after(service, num_deltas, times=1):
    """Each of the next replicas dies, and is replaced, once it has made `num_deltas` for a call."""
    real_answer = service.postprocessor.answer

    async def dying(*arguments):
        service.postprocessor.answer = real_answer
        if times > 1:
            kill_postprocessor_after(service, num_deltas, times - 1)
        running = asyncio.create_task(real_answer(*arguments))
        steps = service.meter.values[metrics.BETWEEN_TOKENS]
        enough = len(steps) + num_deltas
        while len(steps) < enough and not running.done():
            await asyncio.sleep(0.001)
        running.cancel()
        service.postprocessors.servers[-1].close()
        service.postprocessors.add(service.postprocessor.handlers())

    service.postprocessor.answer = dying


@both_ways
@hard_to_resume
async def test_an_answer_is_the_same_in_each_placement_and_after_any_failure(service, stream, fields):
    request = make_request(ENDLESS, max_tokens=14, stream=stream, **fields)
    service.place("colocated")
    undisturbed = essence(await answer(service, request))
    await service.group.wait_until_idle()

    service.place("split")
    break_engine_after(service, 2, times=2)
    assert essence(await answer(service, request)) == undisturbed
    assert service.meter.values[metrics.RESUMES]

    service.group.step_s = 0.004
    kill_postprocessor_after(service, 3, times=2)
    assert essence(await answer(service, request)) == undisturbed
    await service.group.wait_until_idle()


async def test_a_resumed_stream_repeats_no_work_and_keeps_its_usage(service):
    service.group.step_s = 0.004
    kill_postprocessor_after(service, 30)
    [choice] = await answer(service, make_request(ENDLESS, max_tokens=60, stream=True))
    assert (choice.text, choice.finish.cached_tokens) == (" tick tock" * 30, 0)
    assert [len(request.output_ids) > 20 for request in service.group.submitted] == [False, True]


async def test_a_stream_that_makes_progress_outlives_any_number_of_postprocessors(service):
    service.group.step_s = 0.004
    kill_postprocessor_after(service, 6, times=5)
    [choice] = await answer(service, make_request(ENDLESS, max_tokens=60, stream=True))
    assert choice.text == " tick tock" * 30


async def test_a_request_that_kills_every_postprocessor_is_given_up(service):
    kill_postprocessor_after(service, 0, times=9)
    with pytest.raises(ServingError, match="Postprocessor replica died"):
        await answer(service, make_request(ENDLESS, stream=True))


async def test_a_draining_server_lets_open_requests_finish_and_no_other_in(service):
    asking = asyncio.create_task(answer(service, make_request(ENDLESS, max_tokens=20)))
    await asyncio.sleep(0)
    assert service.stop_admitting() == 1
    with pytest.raises(ServingError, match="shutting down"):
        await answer(service, make_request("3"))
    assert (await asking)[0].text == " tick tock" * 10
    assert (service.stop_admitting(), await service.is_ready()) == (0, False)
