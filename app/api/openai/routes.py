"""OpenAI's routes."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.answers import answer
from stopline.app.api.http.errors import check_model
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.options import read_generation
from stopline.app.api.openai.replies import ChatReply, CompletionReply
from stopline.app.api.openai.requests import ChatRequest, CompletionRequest
from stopline.app.api.openai.responses.reply import ResponsesReply
from stopline.app.api.openai.responses.request import ResponsesRequest
from stopline.app.ingress.service import Service


def routes(service: Service) -> list[BaseRoute]:
    settings = service.settings
    model_name = settings.model_names[0]
    started_at = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "stopline",
            "max_model_len": service.model.max_seq_len,
        }

    async def list_models(http: Request) -> Response:
        """The model, under each of its names."""
        return JsonResponse({"object": "list", "data": [describe(name) for name in settings.model_names]})

    async def get_model(http: Request) -> Response:
        """The model, under one of its names."""
        name = http.path_params["model"]
        check_model(name, settings)
        return JsonResponse(describe(name)) if name else await list_models(http)

    @takes(CompletionRequest)
    async def complete(http: Request) -> Response:
        """Continues one or more prompts."""
        body, request = await read_generation(http, CompletionRequest, settings)
        return await answer(
            body.generate(service, request), request, CompletionReply(body, request, model_name)
        )

    @takes(ChatRequest)
    async def chat(http: Request) -> Response:
        """Answers a conversation."""
        body, request = await read_generation(http, ChatRequest, settings)
        return await answer(body.generate(service, request), request, ChatReply(body, request, model_name))

    @takes(ResponsesRequest)
    async def respond(http: Request) -> Response:
        """Answers a conversation in the Responses form. Nothing is stored."""
        body, request = await read_generation(http, ResponsesRequest, settings)
        return await answer(
            body.generate(service, request), request, ResponsesReply(body, request, model_name)
        )

    return [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/responses", respond, methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", get_model),
    ]
