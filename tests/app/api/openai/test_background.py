import asyncio
import contextlib
import json

import openai
import pytest

from stopline.app.api.http.errors import HttpError
from stopline.app.store.sql import background, tasks
from stopline.app.store.sql.tasks import Task
from stopline.deployments.messages import Delta
from stopline.deployments.messages.errors import RequestError, ServingError
from tests.support.api import END, HANG, WEATHER, ScriptedService, events, serving, with_clients
from tests.support.local import local_service
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def no_pacing(monkeypatch):
    monkeypatch.setattr("stopline.app.api.openai.responses.stored.background._WRITE_EVERY_S", 0.001)


@pytest.fixture(scope="module")
async def babbling(babbler):
    with local_service(babbler) as service:
        yield service


class Mortal:
    """A service whose every call hangs after one delta, as if its replica had."""

    def __init__(self, service):
        self._service, self.num_hung = service, 0

    def __getattr__(self, name):
        return getattr(self._service, name)

    async def generate(self, request, delivered=None):
        async with contextlib.aclosing(self._service.generate(request, delivered)) as deltas:
            async for delta in deltas:
                yield delta
                if not delta.finish:
                    self.num_hung += 1
                    await asyncio.Event().wait()


async def begin(api, **body):
    reply = await api.http.post("/v1/responses", json={"input": "a", "background": True, **body})
    assert reply.json()["status"] == "queued"
    return reply.json()["id"]


async def read_events(api, name, after=-1):
    return events((await api.http.get(f"/v1/responses/{name}?stream=true&starting_after={after}")).text)


def without_ids(output):
    return [{key: value for key, value in item.items() if not key.endswith("id")} for item in output]


@pytest.fixture
def token_by_token(monkeypatch):
    """A backlog that merges nothing, so that a replica dies after every delta however fast the engine is."""
    numbers = iter(range(10**9))
    monkeypatch.setattr(
        "stopline.app.ingress.request.backlog.Backlog.add",
        lambda self, delta: (self.deltas.setdefault(next(numbers), delta), self.wake()),
    )


@pytest.mark.parametrize(
    ("model", "placement", "body"),
    [
        ("babbler", "split", {"seed": 3, "max_output_tokens": 8, "top_logprobs": 1, "presence_penalty": 1}),
        ("reciter", "colocated", {"input": "7", "temperature": 0}),
        ("reciter", "split", {"input": "7", "temperature": 0, "include_reasoning": False, "stop": "; dx"}),
        ("reciter", "split", {"input": "9", "temperature": 0, "tools": [{"type": "function", **WEATHER}]}),
    ],
)
async def test_a_response_whose_replica_dies_after_every_delta_ends_as_if_none_had(
    api, babbling, token_by_token, tmp_path, model, placement, body
):
    service, settings = (
        {"babbler": babbling, "reciter": api.service}[model],
        {"store_url": f"sqlite:///{tmp_path}/s"},
    )
    service.place(placement)
    mortal = Mortal(service)
    async with serving(service, store=settings) as healthy, serving(mortal, store=settings) as dying:
        await healthy.worker.stop()
        expected = (await healthy.http.post("/v1/responses", json={"input": "a", **body})).json()
        name, num_deaths = await begin(dying, **body), 0
        while True:
            await eventually(lambda: mortal.num_hung > num_deaths or not dying.worker._running)  # noqa: B023
            if mortal.num_hung == num_deaths:
                break
            num_deaths += 1
            await dying.store.run("", tasks.renew, [Task(name, "", background.KIND, num_deaths)], for_s=0)
            dying.worker.interrupt(name)
            await eventually(lambda: not dying.worker._running)
            await dying.worker.tend()
            if "include_reasoning" in body and num_deaths == 2:  # hidden reasoning would begin anew for ever
                mortal.generate = service.generate
        seen = await read_events(healthy, name)
        stored = (await healthy.http.get(f"/v1/responses/{name}")).json()
    service.place("split")

    assert num_deaths > 1
    assert [each["sequence_number"] for each in seen] == list(range(len(seen)))
    assert [each["type"].removeprefix("response.") for each in seen[:3]] == [
        "created",
        "queued",
        "in_progress",
    ]
    assert seen[-1]["response"] == stored
    assert (stored["status"], stored["usage"]["total_tokens"]) == (
        expected["status"],
        expected["usage"]["total_tokens"],
    )
    rounded = [
        json.loads(json.dumps(without_ids(each["output"])), parse_float=lambda f: round(float(f), 2))
        for each in (stored, expected)
    ]
    assert rounded[0] == rounded[1]
    for item in stored["output"]:
        parts = [each["delta"] for each in seen if each.get("item_id") == item["id"] and "delta" in each]
        assert "".join(parts) == (item.get("arguments") or item["content"][0]["text"])


async def test_a_stream_goes_on_after_any_event_on_any_replica(store_settings):
    service = ScriptedService(Delta(0, reasoning="hm"), Delta(0, "a\n\n"), Delta(0, "b"), END)
    async with serving(service, store=store_settings) as one, serving(service, store=store_settings) as other:
        name = await begin(one)
        seen = await read_events(other, name)
        for after in range(len(seen) + 2):
            assert await read_events(one, name, after) == seen[after + 1 :]
        async with (
            with_clients(other),
            other.openai.responses.stream(response_id=name, starting_after=3) as stream,
        ):
            assert [each.sequence_number async for each in stream] == list(range(4, len(seen)))
            assert (await stream.get_final_response()).output_text == "a\n\nb"


async def test_cancelling_on_another_replica_frees_the_engine_and_ends_the_streams(store_settings):
    service = ScriptedService(Delta(0, "a"), HANG)
    async with serving(service, store=store_settings) as one, serving(service, store=store_settings) as other:
        name = await begin(one)
        async with with_clients(other):
            responses = other.openai.responses
            stream = await responses.retrieve(name, stream=True)
            while (await anext(stream)).type != "response.output_text.delta":
                pass
            with pytest.raises(openai.BadRequestError, match="still in_progress"):
                await responses.create(previous_response_id=name, input="b")
            assert [(await responses.cancel(name)).status for _ in "12"] == ["cancelled"] * 2
            assert [each async for each in stream] == []
        await one.worker.tend()
        await eventually(lambda: not service.num_open)


async def test_a_replica_that_stops_hands_its_responses_on_and_tells_its_clients_where_to_resume(tmp_path):
    settings = {"store_url": f"sqlite:///{tmp_path}/s"}
    async with serving(ScriptedService(Delta(0, "a"), HANG), store=settings) as first, with_clients(first):
        stream = await first.openai.responses.create(input="a", background=True, stream=True)
        name = (await anext(stream)).response.id
        with pytest.raises(openai.APIError, match="starting_after=5"):
            async for event in stream:
                if event.type == "response.output_text.delta":
                    await first.worker.stop()
    async with serving(ScriptedService(Delta(0, "b"), END), store=settings) as second:
        seen = await read_events(second, name, after=5)
        assert (seen[0]["delta"], seen[-1]["response"]["output"][0]["content"][0]["text"]) == ("b", "ab")


@pytest.mark.parametrize("other", [{"model": "other"}, {"engine": "simulated"}])
async def test_another_model_of_the_same_name_leaves_a_response_alone_and_at_last_fails_it(tmp_path, other):
    settings = {"store_url": f"sqlite:///{tmp_path}/s"}
    async with serving(ScriptedService(HANG, served_model_names="llm"), store=settings) as first:
        name = await begin(first)
    async with serving(ScriptedService(served_model_names="llm", **other), store=settings) as stranger:
        await stranger.worker.tend()
        assert not stranger.worker._running
        await stranger.store.run("", tasks.expire, name)
        await stranger.worker.tend()
        assert "no longer served" in (await read_events(stranger, name))[-1]["response"]["error"]["message"]
        assert not stranger.service.requests


@pytest.mark.parametrize(
    ("error", "code"),
    [(RequestError("too long"), "invalid_prompt"), (ServingError("unavailable", "gave up"), "server_error")],
)
async def test_a_failure_is_the_last_event_and_is_not_tried_again(scripted, error, code):
    scripted.service.script = [Delta(0, "a"), error]
    name = await begin(scripted)
    response = (await read_events(scripted, name))[-1]["response"]
    assert (response["status"], response["error"]) == ("failed", {"code": code, "message": str(error)})
    assert (await scripted.http.get(f"/v1/responses/{name}")).json() == response
    assert len(scripted.service.requests) == 1


async def test_a_response_waits_where_a_request_would_be_refused_and_only_so_many_do():
    async with serving(ScriptedService(HttpError(429, "busy"), max_open_requests=1)) as api:
        name = await begin(api)
        await eventually(lambda: len(api.service.requests) > 1)
        assert (
            await api.http.post("/v1/responses", json={"input": "a", "background": True})
        ).status_code == 429
        api.service.script = [END]
        assert (await read_events(api, name))[-1]["type"] == "response.completed"
