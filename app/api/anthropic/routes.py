"""Anthropic's routes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.anthropic.reply import MessagesReply
from stopline.app.api.anthropic.request import CountRequest, MessagesRequest
from stopline.app.api.http.answers import answer
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.options import count_prompt, read_generation
from stopline.app.api.registry import ModelRegistry


def routes(fleet: ModelRegistry) -> list[BaseRoute]:
    @takes(MessagesRequest)
    async def create_message(http: Request) -> Response:
        """Answers a conversation in Anthropic's form."""
        body, request, service = await read_generation(http, MessagesRequest, fleet)
        input_tokens = await count_prompt(service, request, request.prompts[0]) if request.stream else 0
        reply = MessagesReply(request, service, input_tokens, body.shows_reasoning)
        return await answer(body.generate(service, request), request, reply)

    @takes(CountRequest)
    async def count_tokens(http: Request) -> Response:
        """How many tokens the model would see."""
        _, request, service = await read_generation(http, CountRequest, fleet)
        return JsonResponse({"input_tokens": len(await service.tokenize(request.prompts[0]))})

    return [
        Route("/v1/messages", create_message, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
