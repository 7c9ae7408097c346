"""Anthropic's routes."""

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.anthropic.reply import MessagesReply
from stopline.app.api.anthropic.request import MessagesRequest
from stopline.app.api.fleet import Fleet
from stopline.app.api.http.answers import answer
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.options import read_generation
from stopline.deployments.errors import RequestError


def routes(fleet: Fleet) -> list[BaseRoute]:
    @takes(MessagesRequest)
    async def create_message(http: Request) -> Response:
        """Answers a conversation in Anthropic's form."""
        body, request, service = await read_generation(http, MessagesRequest, fleet)
        input_tokens = 0
        if request.stream:
            with suppress(RequestError):  # generating refuses it too, and in the words of an unstreamed reply
                input_tokens = len(await service.tokenize(request.prompts[0]))
        reply = MessagesReply(request, service.settings.model_names[0], input_tokens)
        return await answer(body.generate(service, request), request, reply)

    @takes(MessagesRequest)
    async def count_tokens(http: Request) -> Response:
        """How many tokens the model would see."""
        _, request, service = await read_generation(http, MessagesRequest, fleet)
        return JsonResponse({"input_tokens": len(await service.tokenize(request.prompts[0]))})

    return [
        Route("/v1/messages", create_message, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
