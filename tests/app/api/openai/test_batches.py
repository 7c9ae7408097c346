import asyncio
import itertools
import random

import openai
import pytest

from stopline.app.api.openai.batches import recorder
from stopline.app.batch import runner
from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.app.store import errors, worker
from stopline.app.store.sql import tasks
from stopline.deployments.messages.errors import ServingError
from tests.support.api import END, HANG, ScriptedService, said, serving, with_clients
from tests.support.batches import follow, line, numbered, results, submit
from tests.support.local import RecordingMeter, scripted_pipeline
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(runner, "TICK_S", 0.02)
    monkeypatch.setattr(runner, "_PAUSE_S", 0.01)
    monkeypatch.setattr(recorder, "_MIN_PAUSE_S", 0.01)
    monkeypatch.setattr(worker, "_TEND_EVERY_S", 0.05)


class Metered(ScriptedService):
    """Answers as many requests as it is given turns."""

    def __init__(self, turns=0, **settings):
        super().__init__(**settings)
        self.turns = asyncio.Semaphore(turns)

    async def generate(self, request):
        self.requests.append(request)
        self.num_open += 1
        try:
            await self.turns.acquire()
            yield END
        finally:
            self.num_open -= 1


def ids(*files):
    return sorted(int(each["custom_id"]) for file in files for each in file)


@pytest.mark.parametrize(
    ("url", "body", "answer"),
    [
        ("/v1/completions", {"prompt": "The", "max_tokens": 5}, "choices"),
        ("/v1/chat/completions", {"messages": said("Hi"), "max_tokens": 5}, "choices"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}, "status"),
    ],
)
async def test_a_line_gets_what_the_same_request_would(api, url, body, answer):
    body = body | {"model": "reciter", "temperature": 0}
    data = line("good", url, **body) + b"\noops\n" + line("bad", url, **body | {"top_p": 7})
    batch, [good], bad = await results(api.openai, await submit(api.openai, data, url, metadata={"a": "b"}))
    direct = (await api.http.post(url, json=body)).json()
    assert (good["custom_id"], good["response"]["body"][answer]) == ("good", direct[answer])
    assert [(each["custom_id"], each["error"]["line"]) for each in bad] == [(None, 3), ("bad", 4)]
    assert bad[1]["response"]["status_code"] == 400 and "top_p" in bad[1]["error"]["message"]
    assert (batch.status, batch.model, batch.metadata) == ("completed", "reciter", {"a": "b"})
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 1, "failed": 2}
    assert batch.usage.total_tokens == direct["usage"]["total_tokens"]
    assert (await api.openai.files.retrieve(batch.error_file_id)).purpose == "batch_output"
    with pytest.raises(openai.ConflictError):
        await api.openai.batches.cancel(batch.id)


async def test_a_file_with_no_good_line_fails_with_their_numbers(api):
    batch, *files = await results(api.openai, await submit(api.openai, numbered(2), "/v1/embeddings"))
    assert (batch.status, files) == ("failed", [[], []])
    assert [(each.code, each.line) for each in batch.errors.data] == [("invalid_url", 1), ("invalid_url", 2)]


async def test_another_replica_goes_on_although_the_input_was_deleted(store_settings, tmp_path):
    first, second = Metered(7), Metered(100)
    async with serving(second, store=store_settings) as other, with_clients(other):
        async with serving(first, store=store_settings) as one, with_clients(one):
            batch = await submit(one.openai, numbered(20))
            await one.openai.files.delete(batch.input_file_id)
            await follow(one.openai, batch, lambda batch: batch.request_counts.completed == 7)
        batch, answers, _ = await results(other.openai, batch)
        assert (ids(answers), len(second.requests)) == (list(range(20)), 13)
        assert all(request.is_flex for request in second.requests)
        await other.store.sweep()
        assert [each.name for each in tmp_path.rglob("file-*")] == [batch.output_file_id]


async def test_each_id_has_one_result_wherever_the_store_fails(monkeypatch):
    """A failed write may have happened. Meanwhile the two replicas keep taking the lease from each other."""
    chance, service = random.Random(0), Metered(max_batch_size=4)
    monkeypatch.setattr(tasks, "LEASE_S", 0.01)
    monkeypatch.setattr(tasks.renew, "__defaults__", (0.01,))

    def flaky(call):
        async def call_or_fail(*args, **kwargs):
            when = chance.random() if is_flaky else 1
            result = None if when < 0.05 else await call(*args, **kwargs)
            if when < 0.1:
                raise errors.unavailable("a test says so")
            return result

        return call_or_fail

    async with serving(service) as one, with_clients(one):
        batch, is_flaky = await submit(one.openai, numbered(120)), True
        async with serving(service, store=one.store.config.model_dump()) as other:
            for store, name in itertools.product((one.store, other.store), ("run", "write")):
                setattr(store, name, flaky(getattr(store, name)))
            for _ in range(120):
                service.turns.release()
                await asyncio.sleep(0.01)
            is_flaky = False
            monkeypatch.undo()
            for _ in range(1000):
                service.turns.release()
            batch, answers, failures = await results(one.openai, batch)
    assert (ids(answers), failures, batch.request_counts.completed) == (list(range(120)), [], 120)
    assert len(service.requests) > 120 and batch.usage.output_tokens == 120


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_a_batch_that_ends_early_keeps_its_answers_and_names_the_rest(ending):
    async with serving(service := Metered(3)) as api, with_clients(api):
        batch = await submit(api.openai, numbered(200), window="1s" if ending == "expired" else "24h")
        await follow(api.openai, batch, lambda batch: batch.request_counts.completed == 3)
        if ending == "cancelled":
            assert (await api.openai.batches.cancel(batch.id)).status == "cancelling"
        batch, answers, failures = await results(api.openai, batch)
    assert (batch.status, len(answers), ids(answers, failures)) == (ending, 3, list(range(200)))
    assert {each["error"]["code"] for each in failures} == {f"batch_{ending}"}
    assert service.num_open == 0


async def test_another_model_of_the_same_name_runs_no_line_and_ends_a_batch_that_is_cancelled(tmp_path):
    settings = {"store_url": f"sqlite:///{tmp_path}/s"}
    async with serving(Metered(1, served_model_names="llm"), store=settings) as first, with_clients(first):
        batch = await submit(first.openai, numbered(3))
        await follow(first.openai, batch, lambda batch: batch.request_counts.completed == 1)
    service = Metered(9, served_model_names="llm", model="other")
    async with serving(service, store=settings) as stranger, with_clients(stranger):
        await stranger.worker.tend()
        assert not stranger.worker._running
        await stranger.openai.batches.cancel(batch.id)
        batch, answers, failures = await results(stranger.openai, batch)
    assert (batch.status, len(answers), len(failures), service.requests) == ("cancelled", 1, 2, [])


async def test_a_tenants_third_batch_waits_and_can_be_cancelled_there():
    async with serving(ScriptedService(HANG)) as api, with_clients(api):
        made = [await submit(api.openai, numbered(1)) for _ in range(3)]
        await eventually(lambda: api.service.num_open == 2)
        assert (await api.openai.batches.cancel(made[2].id)).status == "cancelled"
        listed = [(each.id, each.status) async for each in api.openai.batches.list(limit=2)]
        assert listed[::-1] == list(
            zip([each.id for each in made], [*["in_progress"] * 2, "cancelled"], strict=True)
        )


async def test_a_line_that_keeps_losing_its_engine_is_given_up():
    async with serving(ScriptedService(ServingError("unavailable", "it died"))) as api, with_clients(api):
        _, _, [failure] = await results(api.openai, await submit(api.openai, numbered(1)))
        assert (failure["response"]["status_code"], len(api.service.requests)) == (503, runner.MAX_TRIES)


async def test_results_beyond_the_quota_fail_the_batch_and_lose_nothing():
    async with serving(service := Metered(40), store={"store_quota": 12_000}) as api, with_clients(api):
        batch, answers, failures = await results(api.openai, await submit(api.openai, numbered(60)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "store_quota_exceeded")
    assert (ids(answers, failures), service.num_open) == (list(range(60)), 0)


async def test_a_batch_is_its_tenants_and_takes_none_of_its_slots(tmp_path):
    (keys := tmp_path / "keys").write_text("ann: {key: sk-ann-1, max_concurrent_requests: 2}\nbob: sk-bob-1")
    service = Metered(api_keys_file=str(keys))
    ledger = Ledger(service.settings, RecordingMeter())
    async with (
        serving(scripted_pipeline(service, ledger), keys_file=str(keys), reserve=ledger.reserve) as api,
        with_clients(api),
    ):
        ann, bob = (api.openai.with_options(api_key=f"sk-{name}-1") for name in ("ann", "bob"))
        batch = await submit(ann, numbered(9))
        await eventually(lambda: service.num_open == 2)
        own = [asyncio.ensure_future(ann.completions.create(model="scripted", prompt="a")) for _ in range(2)]
        await eventually(lambda: service.num_open == 4)
        assert ledger.num_calls == 2
        for call in (
            bob.batches.retrieve(batch.id),
            bob.batches.cancel(batch.id),
            bob.files.content(batch.input_file_id),
            bob.files.delete(batch.input_file_id),
            bob.batches.create(
                input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
            ),
        ):
            with pytest.raises(openai.NotFoundError):
                await call
        assert (await bob.batches.list()).data == (await bob.files.list()).data == []
        for _ in range(11):
            service.turns.release()
        await asyncio.gather(*own)
        assert ids((await results(ann, batch))[1]) == list(range(9))
        assert {request.tenant for request in service.requests} == {"ann"}


async def test_a_batch_ends_with_its_key(tmp_path):
    (keys := tmp_path / "keys").write_text("ann: sk-ann-1")
    async with serving(service := Metered(max_batch_size=1), keys_file=str(keys)) as api, with_clients(api):
        client = api.openai.with_options(api_key="sk-ann-1")
        batch = await submit(client, numbered(5))
        await eventually(lambda: service.num_open == 2)
        keys.write_text("")
        service.turns.release()
        await eventually(lambda: service.num_open == 0)
        keys.write_text("ann: sk-ann-1")
        batch, answers, failures = await results(client, batch)
    assert (batch.status, len(answers), ids(answers, failures)) == ("failed", 1, list(range(5)))
