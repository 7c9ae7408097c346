"""The methods that a `DeploymentHandle` calls.

Callers cannot import our modules, so only plain data and builtin exceptions leave here.
"""

import json
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from stopline.app.api.generation.reply import Json, Result
from stopline.app.api.generation.translation import translate
from stopline.app.api.http.body import parse_json, run_sized, too_large
from stopline.app.api.http.errors import to_http_error
from stopline.app.api.http.middleware import arrive
from stopline.app.api.openai.replies import ChatReply, ChoicesReply, CompletionReply
from stopline.app.api.openai.requests import ChatRequest, ChoicesRequest, CompletionRequest
from stopline.app.api.pooling.requests import EmbeddingRequest, PoolingBody, RerankRequest
from stopline.app.api.pooling.routes import answer
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import parse
from stopline.deployments.messages import Delta
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import collecting

_TRACE_FIELDS = ("traceparent", "tracestate")  # what HTTP has as headers


class _FlatChatReply(ChatReply):
    def content(self, delta: Delta) -> Json:
        return {"text": delta.text, **self.reasoning_and_calls(delta)}


class _HandleCall:
    def __init__(self, models: ModelRegistry, fields: Json) -> None:
        self._models = models
        self._fields = fields
        client_id = fields.get("request_id") if isinstance(fields, dict) else None
        self._arrival = arrive(client_id if isinstance(client_id, str) else None)
        self.notes: Json = {"request_id": self._arrival.id}  # they go with the result's end

    async def run(self, step: Awaitable[Result]) -> Result:
        """Notes the step's warnings, and gives its failure as a builtin exception."""
        try:
            with collecting(self._arrival.id) as warnings:
                result = await step
        except Exception as error:
            failure = to_http_error(error, self._arrival.id)
        else:
            if warnings:
                self.notes.setdefault("warnings", []).extend(warnings)
            return result
        # Raised out here, so that no exception of ours rides along as the context.
        is_callers_fault = failure.status < 500 and failure.status != 429
        raise ValueError(failure.message) if is_callers_fault else RuntimeError(failure.message)

    async def whole(self) -> Json:
        whole = await (await self._translate(stream=False)).collect(dict)
        choices = whole["choices"]
        shared = ("prompt_logprobs", "prompt_token_ids", "usage", "weight_version")
        others = {name: whole[name] for name in shared if name in whole}
        return choices[0] | ({"choices": choices} if len(choices) > 1 else {}) | others

    async def chunks(self) -> AsyncGenerator[Json, None]:
        reply = await self._translate(stream=True)
        num_open = len(reply.request.prompts) * reply.request.n
        async with aclosing(await reply.generate()) as deltas:
            async for delta in deltas:
                reply.note_admission(delta.admission)
                if choice := reply.choice(delta):
                    if reply.weight_version is not None:
                        choice["weight_version"] = reply.weight_version
                    num_open -= delta.finish is not None
                    yield {"stop_reason": None, "usage": None if num_open else reply.usage(), **choice}

    async def pool(self, kind: type[PoolingBody]) -> Json:
        data, trace = self._encode()
        body = await run_sized(len(data), lambda: parse(kind, parse_json(data, self._models.settings)))
        if unknown := body.unknown_fields:
            self.notes["unknown_fields"] = unknown
        return await answer(self._models, body, replace(body.translate(self._arrival), trace=trace), dict)

    def _encode(self, **more: Any) -> tuple[bytes, dict[str, str]]:
        """As JSON, so that a call meets the same checks and limits as a body; and its trace's headers."""
        fields, limit = self._fields, int(self._models.settings.max_body_size)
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

    async def _translate(self, stream: bool) -> ChoicesReply[Any]:
        models, fields = self._models, self._fields
        data, trace = self._encode(stream=stream)
        is_chat = fields.get("messages") is not None
        if is_chat == (fields.get("prompt") is not None):
            raise RequestError("send either prompt or messages")
        kind: type[ChoicesRequest] = ChatRequest if is_chat else CompletionRequest
        writer: type[ChoicesReply[Any]] = _FlatChatReply if is_chat else CompletionReply
        body, request, service = await run_sized(
            len(data), lambda: translate(kind, parse_json(data, models.settings), self._arrival, models)
        )
        if unknown := body.unknown_fields:
            self.notes["unknown_fields"] = unknown
        return writer(body, replace(request, trace=trace), service)


async def generate(models: ModelRegistry, request: Json) -> Json:
    call = _HandleCall(models, request)
    return await call.run(call.whole()) | call.notes


async def embed(models: ModelRegistry, request: Json) -> Json:
    call = _HandleCall(models, request)
    return await call.run(call.pool(EmbeddingRequest)) | call.notes


async def rerank(models: ModelRegistry, request: Json) -> Json:
    call = _HandleCall(models, request)
    return await call.run(call.pool(RerankRequest)) | call.notes


async def stream(models: ModelRegistry, request: Json) -> AsyncGenerator[Json, None]:
    call = _HandleCall(models, request)
    async with aclosing(call.chunks()) as chunks:
        while chunk := await call.run(anext(chunks, None)):
            yield chunk | call.notes if chunk["usage"] else chunk
