"""An HTTP request as a call: `forward` on the side of the client's socket, and `serve_http` beside the app.

Neither side holds more than a window of bytes. A body is read only as the app asks for it, and the app's
writes wait for a client that reads slowly.
"""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from msgspec import Struct
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stopline.deployments.channel.client import Call, Peer
from stopline.deployments.channel.server import Handler, IncomingCall
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import Codec, Method

WINDOW_BYTES = 2**18
CANCELS_ON_HANGUP = "cancels_on_hangup"  # in the scope of an app that need not listen for one


class _Head(Struct, array_like=True):
    """The fields of an ASGI scope."""

    http_version: str
    method: str
    scheme: str
    path: str
    raw_path: bytes
    root_path: str
    query_string: bytes
    headers: list[tuple[bytes, bytes]]
    client: tuple[str, int] | None
    server: tuple[str, int | None] | None


class _Start(Struct, array_like=True, tag=0):
    status: int
    headers: list[tuple[bytes, bytes]]


class _Body(Struct, array_like=True, tag=1):
    data: bytes
    has_more: bool


class _Pull(Struct, array_like=True, tag=2):
    """Asks for the next part of the request's body. The first comes unasked."""


class _Written(Struct, array_like=True, tag=3):
    num_bytes: int  # of the reply, in all


HTTP = Method("http", Codec(_Head), row=Codec(_Start | _Body | _Pull), feedback=Codec(_Body | _Written))


async def forward(peer: Peer, scope: Scope, receive: Receive, send: Send) -> None:
    """Raises `ServingError` if the reply breaks off, so that the HTTP server drops the connection.

    One that has not begun becomes a 503. The request is not sent again, since it may have had an effect.
    """
    exchange = _ClientExchange()
    try:
        with peer.open(HTTP, _Head(*map(scope.get, _Head.__struct_fields__)), exchange.on_row) as call:  # type: ignore[arg-type]
            reading = asyncio.create_task(exchange.read(call, receive))
            try:
                await exchange.write(call, send)
            finally:
                reading.cancel()
    except ServingError as error:
        if exchange.has_begun:
            raise
        # OpenAI's clients and Anthropic's both read this shape.
        body = {"type": "error", "error": {"type": "api_error", "message": str(error)}}
        await JSONResponse(body, 503, {"Retry-After": "1"})(scope, receive, send)


class _ClientExchange:
    def __init__(self) -> None:
        self.has_begun = False
        self._rows: deque[_Start | _Body] = deque()
        self._has_news = asyncio.Event()
        self._is_pulled = asyncio.Event()
        self._has_hung_up = False

    def on_row(self, row: _Start | _Body | _Pull) -> None:
        if isinstance(row, _Pull):
            self._is_pulled.set()
        else:
            self._rows.append(row)
            self._has_news.set()

    async def read(self, call: Call, receive: Receive) -> None:
        while (message := await receive())["type"] == "http.request":
            has_more = message.get("more_body", False)
            call.tell(_Body(message.get("body", b""), has_more))
            if has_more:
                await self._is_pulled.wait()
                self._is_pulled.clear()
        self._has_hung_up = True
        self._has_news.set()

    async def write(self, call: Call, send: Send) -> None:
        call.result.add_done_callback(lambda _: self._has_news.set())
        rows, num_written, num_told = self._rows, 0, 0
        while not self._has_hung_up:
            if not rows:
                if call.result.done():
                    return call.result.result()
                self._has_news.clear()
                await self._has_news.wait()
            elif isinstance(row := rows.popleft(), _Start):
                self.has_begun = True
                await send({"type": "http.response.start", "status": row.status, "headers": row.headers})
            else:
                parts = [row]
                while rows and isinstance(later := rows[0], _Body):  # what came together is one write
                    parts.append(later)
                    rows.popleft()
                data, has_more = b"".join([part.data for part in parts]), parts[-1].has_more
                await send({"type": "http.response.body", "body": data, "more_body": has_more})
                if not has_more:
                    return await call.result  # the app may have work left, which must not be cancelled
                num_written += len(data)
                if num_written - num_told >= WINDOW_BYTES // 2:
                    num_told = num_written
                    call.tell(_Written(num_written))
        return None


def serve_http(app: ASGIApp) -> dict[Method, Handler]:
    """For a `Server`. The app is cancelled when its client hangs up."""
    return {HTTP: partial(_run_app, app)}


async def _run_app(app: ASGIApp, head: _Head, call: IncomingCall) -> None:
    scope: dict[str, Any] = {name: getattr(head, name) for name in _Head.__struct_fields__}
    scope |= {"type": "http", "asgi": {"version": "3.0", "spec_version": "2.4"}, CANCELS_ON_HANGUP: True}
    exchange = _AppExchange(call)
    await app(scope, exchange.receive, exchange.send)


class _AppExchange:
    def __init__(self, call: IncomingCall) -> None:
        self._call = call
        self._parts: asyncio.Queue[_Body] = asyncio.Queue()
        self._must_pull = False
        self._num_sent = self._num_written = 0
        self._has_room = asyncio.Event()
        call.listen(self._on_feedback)

    async def receive(self) -> Message:
        if self._must_pull:
            self._must_pull = False
            self._call.send(_Pull())
        part = await self._parts.get()
        self._must_pull = part.has_more
        return {"type": "http.request", "body": part.data, "more_body": part.has_more}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._call.send(_Start(message["status"], message.get("headers", [])))
            return
        while self._num_sent - self._num_written > WINDOW_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
        data = message.get("body", b"")
        self._num_sent += len(data)
        self._call.send(_Body(data, message.get("more_body", False)))

    def _on_feedback(self, feedback: _Body | _Written) -> None:
        if isinstance(feedback, _Body):
            self._parts.put_nowait(feedback)
        else:
            self._num_written = feedback.num_bytes
            self._has_room.set()
