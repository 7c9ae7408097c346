"""This replica's own HTTP application, as the target of a batch. A line meets all that a request does."""

import asyncio

from starlette.types import ASGIApp, Message

from stopline.app.api.http.middleware import ACTS_FOR
from stopline.app.api.registry import ModelRegistry
from stopline.app.batch.results import HttpReply

_ASK_EVERY_S = 1.0


class OwnerGoneError(Exception):
    """The batch's tenant has no key any longer."""


class LocalTarget:
    def __init__(self, app: ASGIApp, models: ModelRegistry, tenant: str) -> None:
        self._app = app
        self._models = models
        self._tenant = tenant

    async def post(self, path: str, body: bytes) -> HttpReply:
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        await self._app(scope | {ACTS_FOR: self._tenant}, incoming.get, send)
        start, *rest = sent
        if start["status"] == 401:
            raise OwnerGoneError
        headers = {name.decode(): value.decode() for name, value in start["headers"]}
        return HttpReply(start["status"], headers, b"".join(each.get("body", b"") for each in rest))

    async def wait_until_ready(self) -> None:
        while not await self._models.is_ready():
            await asyncio.sleep(_ASK_EVERY_S)
