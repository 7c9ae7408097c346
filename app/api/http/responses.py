"""JSON replies and streams of server-sent events."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stopline.app.api.http.errors import HttpError, to_http_error

encode_json = msgspec.json.Encoder().encode


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


def event(data: Any, name: str | None = None) -> bytes:
    """One server-sent event that holds `data` as JSON."""
    if name is None:
        return b"data: %b\n\n" % encode_json(data)
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode_json(data))


class BrokenStreamError(Exception):
    """Makes the HTTP server drop the connection, since some clients ignore an error event."""


class EventStream(Response):
    """Sends each of `chunks` at once, and closes the generator however the response ends.

    The status waits for the first chunk, so what is raised before it gets an ordinary error reply.
    What is raised later is sent as `error_event`, and then the connection is broken. A browser discards what
    it has yet to read of a broken stream, so a client that sends `Prefer: error-event` gets a clean end.
    """

    media_type = "text/event-stream"

    def __init__(
        self, chunks: AsyncGenerator[bytes, None], error_event: Callable[[HttpError], bytes]
    ) -> None:
        self._chunks = chunks
        self._error_event = error_event
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            chunk: bytes | None = await anext(chunks, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while chunk is not None:
                if chunk:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                try:
                    chunk = await anext(chunks, None)
                except Exception as error:
                    failure = to_http_error(error, scope["state"]["request_id"])
                    last = self._error_event(failure)
                    await send({"type": "http.response.body", "body": last, "more_body": True})
                    if (b"prefer", b"error-event") in scope["headers"]:
                        break
                    raise BrokenStreamError(failure.message) from None
        await send({"type": "http.response.body", "body": b""})
