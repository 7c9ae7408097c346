"""The server under test, and the ways in which a check can end badly."""

import json
from dataclasses import dataclass, field
from typing import Any

import aiohttp

Body = dict[str, Any]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class FailedError(Exception):
    """The server broke a rule."""


class SkippedError(Exception):
    """The check can tell nothing about this server."""


class StatusError(FailedError):
    def __init__(self, path: str, status: int, text: str) -> None:
        super().__init__(f"{path} answered {status}: {text[:300]}")
        self.status, self.text = status, text
        self.is_refusal_by_name = status == 400 and "is not available here" in text


def expect(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise FailedError(f"{what}: expected {expected!r}, got {actual!r}")


@dataclass
class Answer:
    text: str = ""
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    num_tokens: int | None = None
    # A streamed answer is compared with a whole one on the fields above.
    token_ids: list[int] = field(default_factory=list, compare=False, repr=False)
    reply: Body = field(default_factory=dict, compare=False, repr=False)  # unless streamed

    def add(self, reply: Body) -> None:
        self.num_tokens = (reply.get("usage") or {}).get("completion_tokens", self.num_tokens)
        for choice in reply["choices"]:
            self.text += choice.get("text") or (choice.get("message") or {}).get("content") or ""
            self.token_ids += choice.get("token_ids") or []
            if choice.get("finish_reason"):
                self.finish_reason, self.stop_reason = choice["finish_reason"], choice.get("stop_reason")

    def add_line(self, line: bytes) -> None:
        """Of a stream."""
        if line.startswith(b"data: {"):
            if "error" in (event := json.loads(line[6:])):
                raise FailedError(f"the stream ended in an error: {event['error']}")
            self.add(event)


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self.model: str | None = None

    async def open(self, path: str, body: Body | None = None) -> aiohttp.ClientResponse:
        """A GET, or with a body a POST."""
        method, body = ("GET", None) if body is None else ("POST", {"model": self.model, **body})
        response = await self._session.request(method, self._url + path, json=body, allow_redirects=False)
        if response.status != 200:
            raise StatusError(path, response.status, await response.text(errors="replace"))
        return response

    async def call(self, path: str, body: Body | None = None) -> Any:
        return json.loads(await (await self.open(path, body)).read())

    async def tokenize(self, prompt: str, **fields: Any) -> list[int]:
        return list((await self.call("/tokenize", {"prompt": prompt, **fields}))["tokens"])

    async def detokenize(self, token_ids: list[int], **fields: Any) -> str:
        return str((await self.call("/detokenize", {"tokens": token_ids, **fields}))["prompt"])

    async def ask(self, body: Body, path: str = COMPLETIONS) -> Answer:
        answer = Answer(reply=await self.call(path, body))
        answer.add(answer.reply)
        return answer

    async def stream(self, body: Body) -> Answer:
        answer, streaming = Answer(), {"stream": True, "stream_options": {"include_usage": True}}
        response = await self.open(COMPLETIONS, body | streaming)
        for line in (await response.read()).splitlines():
            answer.add_line(line)
        return answer
