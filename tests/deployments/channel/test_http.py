"""An HTTP request over the channel, with the test as both the client's socket and the app."""

import asyncio

import pytest

from stopline.deployments.channel.http import WINDOW_BYTES, forward, serve_http
from stopline.deployments.messages.errors import ServingError
from tests.support.waiting import eventually

SCOPE = {
    "type": "http",
    "http_version": "1.1",
    "method": "POST",
    "scheme": "http",
    "path": "/llm/é",
    "raw_path": b"/llm/%C3%A9",
    "root_path": "/llm",
    "query_string": b"a=1",
    "headers": [(b"x-odd", b"caf\xe9")],
    "client": ("127.0.0.1", 5),
    "server": ("127.0.0.1", 8000),
}
START = {"type": "http.response.start", "status": 200, "headers": [(b"a", b"b")]}


def part(body, more_body=True, kind="http.response.body"):
    return {"type": kind, "body": body, "more_body": more_body}


class Client:
    def __init__(self, *body):
        self.unread, self.reply = asyncio.Queue(), []
        for number, data in enumerate(body, 1):
            self.unread.put_nowait(part(data, number < len(body), "http.request"))
        self.reads = asyncio.Event()
        self.reads.set()

    async def ask(self, stage, app):
        await stage.add(serve_http(app))
        await forward(await stage.pool.pick(), SCOPE, self.unread.get, self._send)

    async def _send(self, message):
        await self.reads.wait()
        self.reply.append(message)


async def test_a_request_and_its_reply_cross_whole_and_a_body_only_as_it_is_read(stage):
    client, seen = Client(b"a", b"b", b"c"), {}

    async def app(scope, receive, send):
        await asyncio.sleep(0.05)
        seen.update(scope, num_unread=client.unread.qsize())
        await send(START)
        for _ in range(3):
            message = await receive()
            await send(part(message["body"], message["more_body"]))
        await asyncio.sleep(0.02)
        seen["has_tidied_up"] = True

    await client.ask(stage, app)
    assert (SCOPE | {"num_unread": 2, "has_tidied_up": True}).items() <= seen.items()
    assert client.reply == [START, part(b"a"), part(b"b"), part(b"c", False)]


async def test_an_app_waits_for_a_slow_reader_and_loses_nothing(stage):
    client, sent = Client(b""), []

    async def app(scope, receive, send):
        await send(START)
        for number in range(100):
            await send(part(bytes([number]) * (WINDOW_BYTES // 10), number < 99))
            sent.append(number)

    client.reads.clear()
    asking = asyncio.create_task(client.ask(stage, app))
    await eventually(lambda: sent)
    await asyncio.sleep(0.05)
    assert len(sent) == 11
    client.reads.set()
    await asking
    assert b"".join(each["body"] for each in client.reply[1:])[:: WINDOW_BYTES // 10] == bytes(range(100))


async def test_a_hang_up_cancels_the_app(stage):
    client, running = Client(b""), []

    async def app(scope, receive, send):
        running.append(asyncio.current_task())
        client.unread.put_nowait({"type": "http.disconnect"})
        await asyncio.Event().wait()

    await client.ask(stage, app)
    await eventually(running[0].cancelled)


async def test_a_reply_that_breaks_off_is_delivered_up_to_there_and_never_ended(stage):
    client = Client(b"")

    async def app(scope, receive, send):
        await send(START)
        await send(part(b"an error event"))
        raise ServingError("unavailable", "broken")

    with pytest.raises(ServingError, match="broken"):
        await client.ask(stage, app)
    assert client.reply == [START, part(b"an error event")]


async def test_a_replica_that_dies_before_it_replies_leaves_a_503(stage):
    client = Client(b"")

    async def app(scope, receive, send):
        stage.servers[0].close()
        await asyncio.Event().wait()

    await client.ask(stage, app)
    start, body = client.reply
    assert (start["status"], dict(start["headers"])[b"retry-after"]) == (503, b"1")
    assert b"replica died" in body["body"]
