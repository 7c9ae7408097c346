"""Runs in Serve's proxy, and passes each request for a Stopline to its ingress over the channel.

Serve's own way costs a call for each request and a message for each write, several times what all our
stages spend together. Other applications' requests, and any that find no ingress, still go that way.
"""

import asyncio
import json
from collections import Counter
from typing import NamedTuple

from ray import serve
from ray.serve.exceptions import RayServeException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stopline.deployments.channel import Pool
from stopline.deployments.channel.http import forward
from stopline.deployments.serving.coordinator import CoordinatorClient
from stopline.deployments.serving.discovery import Discovery
from stopline.deployments.serving.garbage import start_collecting

HTTP_STAGE = "/"  # in the directory: the replicas to which Serve would send the application's HTTP

_READ_ROUTES_EVERY_S = 1.0
_BUSY_PATHS = ("/v1/", "/v2/")  # for any other path the routes are read afresh, in case a new one has it


def middleware() -> list[Middleware]:
    try:
        serve.get_replica_context()
    except RayServeException:
        return [Middleware(_start_relay)]
    return []  # in high-throughput mode each replica has its own HTTP server, and asks too


def _start_relay(app: ASGIApp) -> ASGIApp:
    start_collecting()
    return Relay(app)


async def is_routed_here() -> bool:
    """In a replica. Not if it is part of a user's application, whose own deployment has the routes."""
    context = serve.get_replica_context()
    handle = await asyncio.to_thread(serve.get_app_handle, context.app_name)
    return bool(handle.deployment_name == context.deployment)


class _Application(NamedTuple):
    discovery: Discovery
    ingress: Pool


class Relay:
    def __init__(self, app: ASGIApp) -> None:
        self._proxy = app
        self._routes: list[tuple[str, str]] = []  # a prefix and its application, the longest first
        self._applications: dict[str, _Application] = {}
        self._open: Counter[str] = Counter()  # requests, by prefix
        self._following = asyncio.create_task(self._follow_routes())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        prefix, ingress = self._match(path) if scope["type"] == "http" else ("", None)
        if ingress and not path.removeprefix(prefix).startswith(_BUSY_PATHS):
            await self._read_routes()
            prefix, ingress = self._match(path)
        if ingress is None:
            await self._proxy(scope, receive, send)
            return
        scope["root_path"] = scope.get("root_path", "") + prefix
        self._open[prefix] += 1
        try:
            await forward(await ingress.pick(), scope, receive, send)
        finally:
            self._open[prefix] -= 1

    def _match(self, path: str) -> tuple[str, Pool | None]:
        for prefix, name in self._routes:
            if f"{path}/".startswith(f"{prefix}/") and not path.startswith("/-/"):  # those are Serve's own
                ingress = self._applications[name].ingress
                return prefix, ingress if ingress.peers else None
        return "", None

    async def _follow_routes(self) -> None:
        while True:
            if not await self._read_routes() and (prefixes := list(+self._open)):
                # The proxy is draining, and Serve ends it once it counts no request.
                await self._get(f"{prefixes[0]}/", self._read_when_idle)
            await asyncio.sleep(_READ_ROUTES_EVERY_S)

    async def _read_when_idle(self, message: Message) -> None:
        while self._open.total():
            await asyncio.sleep(_READ_ROUTES_EVERY_S)

    async def _read_routes(self) -> bool:
        """False if the proxy has no routes yet, or is draining."""
        reply: list[Message] = []

        async def keep(message: Message) -> None:
            reply.append(message)

        await self._get("/-/routes", keep)
        if reply[0]["status"] != 200:
            return False
        routes: dict[str, str] = json.loads(b"".join(message.get("body", b"") for message in reply))
        for name in self._applications.keys() - routes.values():
            self._applications.pop(name).discovery.close()
        for name in routes.values() - self._applications.keys():
            self._applications[name] = found = _Application(
                Discovery(CoordinatorClient(name)), Pool("Ingress")
            )
            found.discovery.subscribe(HTTP_STAGE, found.ingress.update)
        self._routes = sorted(((prefix.rstrip("/"), name) for prefix, name in routes.items()), reverse=True)
        return True

    async def _get(self, path: str, send: Send) -> None:
        """Asks Serve's proxy, as a client would."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
        await self._proxy(scope, messages.get, send)
