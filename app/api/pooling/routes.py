"""The routes that embed and rerank."""

from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.body import Result, read_request, run_sized
from stopline.app.api.http.middleware import arrival
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.pooling.requests import EmbeddingRequest, PoolingBody, RerankRequest, TeiEmbedRequest
from stopline.app.api.registry import ModelRegistry
from stopline.deployments.messages.pooling import PoolingRequest


async def answer(
    fleet: ModelRegistry,
    body: PoolingBody,
    request: PoolingRequest,
    write: Callable[[dict[str, Any]], Result],
) -> Result:
    service = fleet.find(body.model, request.task)
    vectors = await service.pool(request)
    name, pin = service.settings.model_names[0], {"system_fingerprint": service.model.fingerprint}
    size = sum(map(len, vectors.rows))
    return await run_sized(size, lambda: write(body.reply(request.id, name, vectors) | pin))


def routes(fleet: ModelRegistry) -> list[BaseRoute]:
    async def respond(http: Request, kind: type[PoolingBody]) -> Response:
        body = await read_request(http, kind, fleet.settings)
        request = body.translate(arrival(http))
        return await answer(fleet, body, request, lambda reply: JsonResponse(body.reshape(reply)))

    @takes(EmbeddingRequest)
    async def embed(http: Request) -> Response:
        """A vector for each text, or for each list of token ids."""
        return await respond(http, EmbeddingRequest)

    @takes(TeiEmbedRequest)
    async def embed_as_tei(http: Request) -> Response:
        """A bare list of vectors, as Text Embeddings Inference gives."""
        return await respond(http, TeiEmbedRequest)

    @takes(RerankRequest)
    async def rerank(http: Request) -> Response:
        """Scores documents for a query, and lists them best first."""
        return await respond(http, RerankRequest)

    return [
        Route("/v1/embeddings", embed, methods=["POST"]),
        Route("/embed", embed_as_tei, methods=["POST"]),
        *(
            Route(path, rerank, methods=["POST"])
            for path in ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/ranking")
        ),
    ]
