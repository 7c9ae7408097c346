"""OpenAI's routes."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.adapters import AdaptedService
from stopline.app.api.fleet import Fleet
from stopline.app.api.http.answers import answer
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.options import read_generation
from stopline.app.api.openai.replies import ChatReply, CompletionReply
from stopline.app.api.openai.requests import ChatRequest, CompletionRequest
from stopline.app.api.openai.responses.reply import ResponsesReply
from stopline.app.api.openai.responses.request import ResponsesRequest


def routes(fleet: Fleet) -> list[BaseRoute]:
    started_at = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        service = fleet.find(name)
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "stopline",
            "max_model_len": service.model.max_seq_len,
            "task": service.model.task,
        } | ({"parent": service.parent} if isinstance(service, AdaptedService) else {})

    def describe_all() -> Iterator[dict[str, Any]]:
        for name in fleet.names:
            with suppress(HttpError):  # it failed to load, or its folder has just gone
                yield describe(name)

    async def list_models(http: Request) -> Response:
        """The models, under each of their names, and their adapters."""
        return JsonResponse({"object": "list", "data": await asyncio.to_thread(lambda: [*describe_all()])})

    async def get_model(http: Request) -> Response:
        """A model, under one of its names."""
        name = http.path_params["model"]
        return JsonResponse(describe(name)) if name else await list_models(http)

    @takes(CompletionRequest)
    async def complete(http: Request) -> Response:
        """Continues one or more prompts."""
        body, request, service = await read_generation(http, CompletionRequest, fleet)
        return await answer(
            body.generate(service, request),
            request,
            CompletionReply(body, request, service.settings.model_names[0]),
        )

    @takes(ChatRequest)
    async def chat(http: Request) -> Response:
        """Answers a conversation."""
        body, request, service = await read_generation(http, ChatRequest, fleet)
        return await answer(
            body.generate(service, request),
            request,
            ChatReply(body, request, service.settings.model_names[0]),
        )

    @takes(ResponsesRequest)
    async def respond(http: Request) -> Response:
        """Answers a conversation in the Responses form. Nothing is stored."""
        body, request, service = await read_generation(http, ResponsesRequest, fleet)
        return await answer(
            body.generate(service, request),
            request,
            ResponsesReply(body, request, service.settings.model_names[0]),
        )

    return [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/responses", respond, methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", get_model),
    ]
