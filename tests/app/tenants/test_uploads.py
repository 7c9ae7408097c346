"""Bodies that stall, over real sockets."""

import asyncio
import contextlib
import gzip

import pytest

from stopline.app.api.generation import translation
from stopline.app.ingress.tenancy.tenants import Ledger
from tests.support.api import END, HANG, ScriptedService, serving
from tests.support.local import RecordingMeter, scripted_pipeline
from tests.support.waiting import eventually

KIB = 1024


@pytest.fixture
async def start(tmp_path):
    (file := tmp_path / "keys.yaml").write_text("a: a\nb: b\ntwo: {key: two, max_concurrent_requests: 2}")
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            inner = ScriptedService(max_body_size=16 * KIB, max_upload_memory=64 * KIB, **settings)
            ledger = Ledger(inner.settings, RecordingMeter())
            service = scripted_pipeline(inner, ledger)
            api = await stack.enter_async_context(serving(service, None, file, reserve=ledger.reserve))

            async def stall(key, num_bytes):
                """A task that ends with the reply's status. Cancelling it hangs up."""
                reader, writer = await asyncio.open_connection("127.0.0.1", api.port)
                head = f"POST /v1/completions HTTP/1.1\r\nHost: h\r\nx-api-key: {key}\r\n"
                writer.write(f"{head}Content-Length: {16 * KIB}\r\n\r\n".encode() + b" " * num_bytes)

                async def status():
                    with contextlib.closing(writer):
                        return int((await reader.readline()).split()[1])

                stack.callback((task := asyncio.create_task(status())).cancel)
                await asyncio.sleep(0.002)
                return task

            async def ask(key, size=1):
                body, headers = {"prompt": "x" * size}, {"x-api-key": key}
                return (await api.http.post("/v1/completions", json=body, headers=headers)).status_code

            api.inner, api.stall, api.ask = inner, stall, ask
            return api

        yield start


def statuses(tasks):
    return [task.result() for task in tasks if task.done()]


async def test_a_request_is_admitted_before_its_body_is_read(start):
    api = await start()
    stalled = [await api.stall("two", KIB) for _ in range(5)]
    await eventually(lambda: statuses(stalled) == [429] * 3)
    stalled[0].cancel()
    await asyncio.sleep(0.05)
    assert [await api.ask("two") for _ in range(3)] == [200] * 3


async def test_a_body_has_a_deadline_and_an_answer_has_none(start):
    api = await start(body_timeout_s=0.1)
    api.inner.script = [HANG]
    answering = asyncio.create_task(api.ask("two"))
    await eventually(lambda: api.inner.num_open)
    assert await (await api.stall("two", KIB)) == 408
    api.inner.script = [END]
    assert await api.ask("two") == 200
    assert answering.cancel()


@pytest.mark.parametrize(("num_bytes", "settings"), [(15 * KIB, {}), (0, {"max_open_requests": 4})])
async def test_stalled_uploads_give_way(start, num_bytes, settings):
    api = await start(**settings)
    neighbour = await api.stall("b", num_bytes)
    stalled = [await api.stall("a", num_bytes) for _ in range(10)]
    await eventually(lambda: statuses(stalled) == [429] * 7)
    assert [await api.ask(key, 15 * KIB) for key in "ab"] == [200, 200]
    assert not neighbour.done()


async def test_a_body_leaves_the_budget_once_a_model_has_it(start):
    api = await start()
    api.inner.script = [HANG]
    body, headers = gzip.compress(b'{"prompt": "%b"}' % (b"x" * 15 * KIB)), {"content-encoding": "gzip"}
    tasks = []
    for _ in range(6):
        asking = api.http.post("/v1/completions", content=body, headers=headers | {"x-api-key": "a"})
        tasks.append(asyncio.create_task(asking))
        await eventually(lambda: api.inner.num_open == len(tasks))
    assert all(task.cancel() for task in tasks)


async def test_a_whole_body_that_waits_to_be_parsed_is_not_ended_for_a_newer_one(start, monkeypatch):
    api, waiting, goes_on = await start(max_open_requests=2), [], asyncio.Event()

    async def run_sized(size, work):
        waiting.append(work)
        await goes_on.wait()
        return work()

    monkeypatch.setattr(translation, "run_sized", run_sized)
    first = asyncio.gather(api.ask("a"), api.ask("a"))
    await eventually(lambda: len(waiting) == 2)
    assert await asyncio.wait_for(api.ask("a"), 5) == 429
    goes_on.set()
    assert await first == [200, 200]


async def test_a_full_server_refuses_before_it_reads_a_body(start):
    api = await start(max_open_requests=1)
    api.inner.script = [HANG]
    answering = asyncio.create_task(api.ask("a"))
    await eventually(lambda: api.inner.num_open)
    assert await asyncio.wait_for(await api.stall("b", 0), 5) == 429
    assert answering.cancel()
