"""The methods that a `DeploymentHandle` calls.

Callers cannot import our modules, so only plain data and builtin exceptions leave here.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from msgspec.structs import replace

from stopline.app.api.http.answers import write_whole
from stopline.app.api.http.body import parse_json, run_sized, too_large
from stopline.app.api.http.errors import to_http_error
from stopline.app.api.http.middleware import arrive
from stopline.app.api.openai.options import translate
from stopline.app.api.openai.replies import ChatReply, ChoicesReply, CompletionReply
from stopline.app.api.openai.requests import ChatRequest, ChoicesRequest, CompletionRequest
from stopline.app.api.pooling.requests import EmbeddingRequest, PoolingBody, RerankRequest
from stopline.app.api.pooling.routes import answer
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import parse
from stopline.deployments.messages import Delta, Request
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import collecting

Json = dict[str, Any]

_TRACE_FIELDS = ("traceparent", "tracestate")  # what HTTP has as headers


class _FlatChatReply(ChatReply):
    def content(self, delta: Delta) -> Json:
        return {"text": delta.text, **self.reasoning_and_calls(delta)}


class _Call:
    def __init__(self, fleet: ModelRegistry, fields: Json) -> None:
        self._fleet = fleet
        self._fields = fields
        client_id = fields.get("request_id") if isinstance(fields, dict) else None
        self._arrival = arrive(client_id if isinstance(client_id, str) else None)
        self._notes: Json = {"request_id": self._arrival.id}

    async def whole(self) -> Json:
        with self._noting_warnings():
            deltas, request, reply = await self._translate(stream=False)
            whole = await write_whole(deltas, request, reply.whole)
        choices = whole["choices"]
        others = {"choices": choices} if len(choices) > 1 else {}
        if "prompt_logprobs" in whole:
            others["prompt_logprobs"] = whole["prompt_logprobs"]
        return {**choices[0], **others, "usage": whole["usage"], **self._notes}

    async def chunks(self) -> AsyncGenerator[Json, None]:
        with self._noting_warnings():  # not across a `yield`, after which the context may be another
            deltas, request, reply = await self._translate(stream=True)
            delta = await anext(deltas, None)
        num_open = len(request.prompts) * request.n
        async with aclosing(deltas):
            while delta is not None:
                if choice := reply.choice(delta):
                    num_open -= delta.finish is not None
                    ending = {} if num_open else {"usage": reply.usage.json(), **self._notes}
                    yield {"stop_reason": None, "usage": None, **choice, **ending}
                delta = await anext(deltas, None)

    async def pool(self, kind: type[PoolingBody]) -> Json:
        data, trace = self._encode()
        body = await run_sized(len(data), lambda: parse(kind, parse_json(data, self._fleet.settings)))
        if unknown := body.unknown_fields:
            self._notes["unknown_fields"] = unknown
        request = replace(body.translate(self._arrival), trace=trace)
        return await answer(self._fleet, body, request, lambda reply: reply | self._notes)

    def builtin(self, error: Exception) -> Exception:
        failure = to_http_error(error, self._arrival.id)
        is_callers_fault = failure.status < 500 and failure.status != 429
        return ValueError(failure.message) if is_callers_fault else RuntimeError(failure.message)

    @contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        with collecting(self._arrival.id) as warnings:
            yield
        if warnings:
            self._notes["warnings"] = warnings

    def _encode(self, **more: Any) -> tuple[bytes, dict[str, str]]:
        """As JSON, so that a call meets the same checks and limits as a body; and its trace's headers."""
        fields, limit = self._fields, int(self._fleet.settings.max_body_size)
        if not isinstance(fields, dict):
            raise RequestError(f"the request must be a dict, not {type(fields).__name__}")
        trace = {name: fields[name] for name in _TRACE_FIELDS if isinstance(fields.get(name), str)}
        fields = {name: value for name, value in fields.items() if name not in _TRACE_FIELDS}
        try:
            data = json.dumps({**fields, **more}, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the request must hold only what JSON can: {error}") from None
        if len(data) > limit:
            raise too_large(limit)
        return data, trace

    async def _translate(self, stream: bool) -> tuple[AsyncGenerator[Delta, None], Request, ChoicesReply]:
        settings, fields = self._fleet.settings, self._fields
        data, trace = self._encode(stream=stream)
        is_chat = fields.get("messages") is not None
        if is_chat == (fields.get("prompt") is not None):
            raise RequestError("send either prompt or messages")
        kind: type[ChoicesRequest] = ChatRequest if is_chat else CompletionRequest
        body, request, service = await run_sized(
            len(data), lambda: translate(kind, parse_json(data, settings), self._arrival, self._fleet)
        )
        if unknown := body.unknown_fields:
            self._notes["unknown_fields"] = unknown
        reply = (_FlatChatReply if is_chat else CompletionReply)(body, request, service.settings.model)
        return body.generate(service, replace(request, trace=trace)), request, reply


# These raise after their `except` has ended, so that no exception of ours rides along as the context.


async def _await_plainly(call: _Call, result: Awaitable[Json]) -> Json:
    try:
        return await result
    except Exception as error:
        failure = call.builtin(error)
    raise failure


async def generate(fleet: ModelRegistry, request: Json) -> Json:
    call = _Call(fleet, request)
    return await _await_plainly(call, call.whole())


async def embed(fleet: ModelRegistry, request: Json) -> Json:
    call = _Call(fleet, request)
    return await _await_plainly(call, call.pool(EmbeddingRequest))


async def rerank(fleet: ModelRegistry, request: Json) -> Json:
    call = _Call(fleet, request)
    return await _await_plainly(call, call.pool(RerankRequest))


async def stream(fleet: ModelRegistry, request: Json) -> AsyncGenerator[Json, None]:
    call = _Call(fleet, request)
    try:
        async with aclosing(call.chunks()) as chunks:
            async for chunk in chunks:
                yield chunk
        return
    except Exception as error:
        failure = call.builtin(error)
    raise failure
