"""What happens to every HTTP request: its id, the API key, warnings, hang-ups and error replies."""

import asyncio
import hashlib
import hmac
import re
import time
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stopline.app.api.http.errors import ErrorShape, HttpError, to_http_error
from stopline.app.api.http.responses import JsonResponse
from stopline.deployments.notices import collecting

MAX_WARNING_BYTES = 2048
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")


class Arrival(NamedTuple):
    id: str
    at: float  # Unix time


def arrive(client_id: str | None = None) -> Arrival:
    """A client's own id goes into logs and headers, so it is kept only if it is short and plain."""
    is_plain = client_id is not None and _PLAIN_ID.fullmatch(client_id)
    return Arrival(client_id if client_id and is_plain else uuid.uuid4().hex, time.time())


def arrival(request: Request) -> Arrival:
    return Arrival(request.state.request_id, request.state.arrived_at)


def warning_header(warnings: Sequence[str]) -> bytes:
    """Percent-encoded, so that the user's text stays text, and short enough for a proxy's buffer."""
    values, room = [], MAX_WARNING_BYTES
    for warning in warnings:
        if room <= 0:
            values.append(f"and {len(warnings) - len(values)} more in the server's log")
            break
        values.append(quote(warning, safe=" !#$&'()*+,/:;=?@[]^{|}")[:1024])
        room -= len(values[-1])
    return ", ".join(f'299 stopline "{value}"' for value in values).encode()


def holds_key(api_key: str, authorization: str | None, x_api_key: str | None) -> bool:
    """Whether either header has the key. Comparing digests hides its length as well."""
    scheme, _, token = (authorization or "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", x_api_key or "")
    wanted = hashlib.sha256(api_key.strip().encode()).digest()
    # Header values arrive decoded as Latin-1.
    digests = [hashlib.sha256(offer.strip().encode("latin-1", "replace")).digest() for offer in offers]
    return sum(hmac.compare_digest(digest, wanted) for digest in digests) > 0


class Door:
    """Pure ASGI middleware, which adds no task or queue for a response's chunks."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        api_key: str | None,
        is_open: Callable[[str], bool],
        error_shape: Callable[[str, Headers], ErrorShape],
        proxy_echoes_id: bool,
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._is_open = is_open
        self._error_shape = error_shape
        self._proxy_echoes_id = proxy_echoes_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        headers = Headers(scope=scope)
        client_id = headers.get("x-request-id")
        request_id, arrived_at = arrive(client_id)
        scope["state"] = {"request_id": request_id, "arrived_at": arrived_at}
        scope["app"] = self._app  # with it, Starlette's router raises its 404 and 405 for us to render
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                added = message["headers"] = list(message.get("headers", ()))
                if not (self._proxy_echoes_id and request_id == client_id):
                    added.append((b"x-request-id", request_id.encode()))
                if warnings:
                    added.append((b"warning", warning_header(warnings)))
            await send(message)

        try:
            with collecting(request_id) as warnings:
                self._check_key(path, headers)
                await _run_until_hangup(self._app, scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            failure = to_http_error(error, request_id)
            error.__traceback__ = None  # its frames hold the body in a cycle, until a full collection
            reply = JsonResponse(self._error_shape(path, headers)(failure), failure.status, failure.headers)
            await reply(scope, receive, send_with_headers)

    def _check_key(self, path: str, headers: Headers) -> None:
        if not self._api_key or self._is_open(path):
            return
        if not holds_key(self._api_key, headers.get("authorization"), headers.get("x-api-key")):
            message = "missing or wrong API key; send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def _run_until_hangup(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Cancels the app when its client leaves. Serve does so itself; uvicorn only tells who listens."""
    listener: asyncio.Task[None] | None = None

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        work.cancel()

    async def receive_then_listen() -> Message:
        nonlocal listener
        message = await receive()
        if listener is None and message["type"] == "http.request" and not message.get("more_body"):
            listener = asyncio.create_task(listen())
        return message

    work = asyncio.ensure_future(app(scope, receive_then_listen, send))
    try:
        await work
    except asyncio.CancelledError:
        if listener is None or not listener.done():
            raise
    finally:
        if listener is not None:
            listener.cancel()
