"""What happens to every HTTP request: its id, the API key, warnings, hang-ups and error replies."""

import asyncio
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stopline.app.api.http.errors import ErrorShape, HttpError, to_http_error
from stopline.app.api.http.key_file import Tenant
from stopline.app.api.http.keys import Keys, act_for, authenticate
from stopline.app.api.http.request_ids import is_plain
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.http.starts import StartQueue
from stopline.app.api.http.uploads import Upload, Uploads
from stopline.deployments.channel.http import CANCELS_ON_HANGUP
from stopline.deployments.messages.notices import collecting

MAX_WARNING_BYTES = 2048
_CLIENT_LEFT = 499  # as nginx counts it
PROXY_ECHOES_ID = (
    "proxy_echoes_id"  # in the scope of a request whose `X-Request-Id` Serve copies to its reply
)
ACTS_FOR = "acts_for"  # in the scope of a request that this process makes itself: its tenant's name


class Arrival(NamedTuple):
    id: str
    at: float  # Unix time


def arrive(client_id: str | None = None) -> Arrival:
    return Arrival(client_id if client_id and is_plain(client_id) else uuid.uuid4().hex, time.time())


def arrival(request: Request) -> Arrival:
    return Arrival(request.state.request_id, request.state.arrived_at)


def warning_header(warnings: Sequence[str]) -> bytes:
    """Percent-encoded, so that the user's text stays text, and short enough for a proxy's buffer."""
    values: list[str] = []
    room = MAX_WARNING_BYTES
    for warning in warnings:
        if room <= 0:
            values.append(f"and {len(warnings) - len(values)} more in the server's log")
            break
        values.append(quote(warning, safe=" !#$&'()*+,/:;=?@[]^{|}")[:1024])
        room -= len(values[-1])
    return ", ".join(f'299 stopline "{value}"' for value in values).encode()


class RequestMiddleware:
    """Pure ASGI middleware, which adds no task or queue for a response's chunks."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        keys: Keys,
        uploads: Uploads,
        starts: StartQueue,
        is_open: Callable[[str], bool],
        admin_paths: Collection[str],
        error_shape: Callable[[str, Headers], ErrorShape],
        count_response: Callable[[str, int], None],
    ) -> None:
        self._count_response = count_response
        self._app = app
        self._keys = keys
        self._uploads = uploads
        self._is_open = is_open
        self._admin_paths = admin_paths
        self._error_shape = error_shape
        self._starts = starts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        headers = Headers(scope=scope)
        client_id = headers.get("x-request-id")
        request_id, arrived_at = arrive(client_id)
        upload = Upload(self._uploads)
        scope["state"] = {"request_id": request_id, "arrived_at": arrived_at, "upload": upload}
        scope["app"] = self._app  # with it, Starlette's router raises its 404 and 405 for us to render
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        has_started, status = False, _CLIENT_LEFT

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started, status
            if message["type"] == "http.response.start":
                has_started, status = True, message["status"]
                added = message["headers"] = list(message.get("headers", ()))
                if not (PROXY_ECHOES_ID in scope and request_id == client_id):
                    added.append((b"x-request-id", request_id.encode()))
                added.append((b"request-id", request_id.encode()))  # where Anthropic's clients look
                if warnings:
                    added.append((b"warning", warning_header(warnings)))
            await send(message)

        try:
            with collecting(request_id) as warnings:
                if ACTS_FOR in scope:
                    act_for(self._keys, scope[ACTS_FOR])
                elif (tenant := self._check_key(path, headers)) and scope["method"] == "POST":
                    await self._starts.take_turn(tenant.name)  # health checks and metrics never wait
                async with upload:
                    await self._run(upload, scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            failure = to_http_error(error, request_id)
            error.__traceback__ = None  # its frames hold the body in a cycle, until a full collection
            reply = JsonResponse(self._error_shape(path, headers)(failure), failure.status, failure.headers)
            await reply(scope, receive, send_with_headers)
        finally:
            self._count_response(getattr(scope.get("route"), "path_format", ""), status)

    async def _run(self, upload: Upload, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if CANCELS_ON_HANGUP in scope:
                await self._app(scope, receive, send)
            else:
                await _run_until_hangup(self._app, scope, receive, send)
        except asyncio.CancelledError:
            if upload.failure:
                raise upload.failure from None
            raise

    def _check_key(self, path: str, headers: Headers) -> Tenant | None:
        tenant = authenticate(self._keys, headers, needs_key=not self._is_open(path))
        if tenant and not tenant.admin and path in self._admin_paths:
            raise HttpError(403, f"{path} needs an API key with 'admin: true'")
        return tenant


async def _run_until_hangup(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Cancels the app when its client leaves. Uvicorn only tells who listens."""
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
