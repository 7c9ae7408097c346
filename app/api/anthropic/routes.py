"""Anthropic's routes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.anthropic.reply import MessagesReply
from stopline.app.api.anthropic.request import CountRequest, MessagesRequest
from stopline.app.api.generation.translation import read_generation
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.registry import ModelRegistry


def routes(models: ModelRegistry) -> list[BaseRoute]:
    @takes(MessagesRequest)
    async def create_message(http: Request) -> Response:
        """Answers a conversation in Anthropic's form."""
        return await MessagesReply(*await read_generation(http, MessagesRequest, models)).respond()

    @takes(CountRequest)
    async def count_tokens(http: Request) -> Response:
        """How many tokens the model would see."""
        _, request, service = await read_generation(http, CountRequest, models)
        return JsonResponse({"input_tokens": len(await service.tokenize(request.prompts[0]))})

    return [
        Route("/v1/messages", create_message, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
