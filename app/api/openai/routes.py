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
from stopline.app.api.generation.translation import read_generation
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.replies import ChatReply, CompletionReply
from stopline.app.api.openai.requests import ChatRequest, CompletionRequest
from stopline.app.api.registry import ModelRegistry


def routes(models: ModelRegistry) -> list[BaseRoute]:
    started_at = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        service = models.find(name)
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
        } | ({"parent": parent} if parent and models.has(parent) else {})

    def describe_all() -> Iterator[dict[str, Any]]:
        for name in models.names:
            with suppress(HttpError):  # it failed to load, or its folder has just gone
                yield describe(name)

    async def list_models(http: Request) -> Response:
        """The models, under each of their names, and their adapters."""
        data = await asyncio.to_thread(list, describe_all())
        return JsonResponse({"object": "list", "data": data, "has_more": False})

    async def get_model(http: Request) -> Response:
        """A model, under one of its names."""
        name = http.path_params["model"]
        return JsonResponse(describe(name)) if name else await list_models(http)

    @takes(CompletionRequest)
    async def complete(http: Request) -> Response:
        """Continues one or more prompts."""
        return await CompletionReply(*await read_generation(http, CompletionRequest, models)).respond()

    @takes(ChatRequest)
    async def chat(http: Request) -> Response:
        """Answers a conversation."""
        return await ChatReply(*await read_generation(http, ChatRequest, models)).respond()

    return [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", get_model),
    ]
