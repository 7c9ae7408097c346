"""A server at a URL, as the target of a batch."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from stopline.app.batch.results import HttpReply
from stopline.app.graph.settings import API_KEY_VARIABLE
from stopline.deployments.messages.errors import StartupError, one_line

PATIENCE_S = 600  # for a server that has gone, which may have a large model to load again
_ASK_EVERY_S = 1.0
_CONNECT_S = 30
_LOST = 502


class RemoteTarget:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session

    async def check(self) -> None:
        """So that a wrong address or key is one message, and not an error for each line."""
        reply = await self._call("GET", "/v1/models")
        if reply.status != 200:
            reason = (
                reply.body.decode(errors="replace") if reply.status == _LOST else f"status {reply.status}"
            )
            raise StartupError(f"no server answers at {self._url}/v1/models: {reason[:200]}")

    async def post(self, path: str, body: bytes) -> HttpReply:
        return await self._call("POST", path, body)

    async def wait_until_ready(self) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while (await self._call("GET", "/health")).status >= 500:
            if time.monotonic() > deadline:
                raise StartupError(f"{self._url} has been down for {PATIENCE_S} s; run this again to go on")
            await asyncio.sleep(_ASK_EVERY_S)

    async def _call(self, method: str, path: str, body: bytes | None = None) -> HttpReply:
        try:
            async with self._session.request(method, self._url + path, data=body) as response:
                headers = {name.lower(): value for name, value in response.headers.items()}
                reply = HttpReply(response.status, headers, await response.read())
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            return HttpReply(_LOST, {}, one_line(error).encode())
        if reply.status == 401:
            raise StartupError(f"{self._url} needs another API key; set it in {API_KEY_VARIABLE}")
        return reply


@asynccontextmanager
async def connect_to(url: str, key: str | None) -> AsyncIterator[RemoteTarget]:
    """`url` may end in /v1, as OpenAI's clients have it. A line may wait for spare capacity without limit."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
    ) as session:
        target = RemoteTarget(url, session)
        await target.check()
        yield target
