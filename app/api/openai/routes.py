"""OpenAI's routes."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.adapters import AdaptedService
from stopline.app.api.http.answers import answer
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.options import count_prompt, read_generation
from stopline.app.api.openai.replies import ChatReply, ChoicesReply, CompletionReply
from stopline.app.api.openai.requests import ChatRequest, ChoicesRequest, CompletionRequest
from stopline.app.api.openai.responses.reply import ResponsesReply
from stopline.app.api.openai.responses.request import ResponsesRequest
from stopline.app.api.registry import ModelRegistry


def routes(fleet: ModelRegistry) -> list[BaseRoute]:
    started_at = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        service = fleet.find(name)
        parent = service.parent if isinstance(service, AdaptedService) else None
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "stopline",
            "max_model_len": service.model.max_seq_len,
            "task": service.model.task,
            # Anthropic's clients ask the same route.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started_at, timezone.utc),
            "lifecycle": "active",
            "max_input_tokens": service.model.max_seq_len,
        } | ({"parent": parent} if parent and fleet.has(parent) else {})

    def describe_all() -> Iterator[dict[str, Any]]:
        for name in fleet.names:
            with suppress(HttpError):  # it failed to load, or its folder has just gone
                yield describe(name)

    async def list_models(http: Request) -> Response:
        """The models, under each of their names, and their adapters."""
        models = await asyncio.to_thread(lambda: [*describe_all()])
        return JsonResponse({"object": "list", "data": models, "has_more": False})

    async def get_model(http: Request) -> Response:
        """A model, under one of its names."""
        name = http.path_params["model"]
        return JsonResponse(describe(name)) if name else await list_models(http)

    async def choose(http: Request, kind: type[ChoicesRequest], writer: type[ChoicesReply]) -> Response:
        body, request, service = await read_generation(http, kind, fleet)
        reply = writer(body, request, service.settings.model_names[0], service.model.fingerprint)
        usage = body.stream_options
        if request.stream and usage and usage.include_usage and usage.continuous_usage_stats:
            reply.prompt_sizes = [await count_prompt(service, request, each) for each in request.prompts]
        return await answer(body.generate(service, request), request, reply)

    @takes(CompletionRequest)
    async def complete(http: Request) -> Response:
        """Continues one or more prompts."""
        return await choose(http, CompletionRequest, CompletionReply)

    @takes(ChatRequest)
    async def chat(http: Request) -> Response:
        """Answers a conversation."""
        return await choose(http, ChatRequest, ChatReply)

    @takes(ResponsesRequest)
    async def respond(http: Request) -> Response:
        """Answers a conversation in the Responses form. Nothing is stored."""
        body, request, service = await read_generation(http, ResponsesRequest, fleet)
        return await answer(body.generate(service, request), request, ResponsesReply(body, request, service))

    return [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/responses", respond, methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", get_model),
    ]
