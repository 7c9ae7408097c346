"""A light client that streams completions from any OpenAI-style server and times them."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

Body = dict[str, Any]

# Each is one token in the vocabularies that we use.
_WORDS = "time year people way day man thing woman life child world school state family group country".split()  # noqa: SIM905


@dataclass
class Reply:
    sent_at: float
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that had text
    text: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def first_token_s(self) -> float:
        return self.chunk_times[0] - self.sent_at


def fresh_words(count: int) -> str:
    """Unseeded, so that no server has seen its start before."""
    return " ".join(random.choices(_WORDS, k=count))


def open_session(key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(900),
        headers={"x-api-key": key} if key else None,
    )


async def stream(
    session: aiohttp.ClientSession, url: str, body: Body, leave_after: int | None = None
) -> Reply:
    """Hangs up after `leave_after` chunks. Raises on an error status or event, or a broken connection."""
    reply = Reply(time.perf_counter())
    async with session.post(url, json={**body, "stream": True}) as response:
        response.raise_for_status()
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line[6:])
            if "error" in event:
                raise aiohttp.ClientError(event["error"])
            reply.usage = event.get("usage") or reply.usage
            for choice in event.get("choices") or ():
                reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
                if text := choice.get("text") or choice.get("delta", {}).get("content"):
                    reply.text += text
                    reply.chunk_times.append(time.perf_counter())
            if len(reply.chunk_times) == leave_after:
                response.close()
                break
    return reply


async def run_clients(url: str, bodies: Iterable[Body], num_clients: int) -> tuple[list[Reply], float]:
    """Each client sends the next body as soon as it has its answer. Also gives the seconds that all took."""
    waiting = iter(bodies)

    async def client() -> list[Reply]:
        return [await stream(session, url, body) for body in waiting]

    async with open_session() as session:
        started = time.perf_counter()
        replies = await asyncio.gather(*(client() for _ in range(num_clients)))
        return [reply for ones in replies for reply in ones], time.perf_counter() - started


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the least and the greatest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]
