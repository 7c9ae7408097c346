"""The routes that embed and rerank."""

from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.fleet import Fleet
from stopline.app.api.http.body import Result, read_request, run_sized
from stopline.app.api.http.door import arrival
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.pooling.requests import EmbeddingRequest, PoolingBody, RerankRequest
from stopline.deployments.pooling import PoolingRequest


async def answer(
    fleet: Fleet, body: PoolingBody, request: PoolingRequest, write: Callable[[dict[str, Any]], Result]
) -> Result:
    service = fleet.find(body.model, request.task)
    vectors = await service.pool(request)
    name = service.settings.model_names[0]
    return await run_sized(sum(map(len, vectors.rows)), lambda: write(body.reply(request.id, name, vectors)))


def routes(fleet: Fleet) -> list[BaseRoute]:
    @takes(EmbeddingRequest)
    async def embed(http: Request) -> Response:
        """A vector for each text, or for each list of token ids."""
        body = await read_request(http, EmbeddingRequest, fleet.settings)
        return await answer(fleet, body, body.translate(arrival(http)), JsonResponse)

    @takes(RerankRequest)
    async def rerank(http: Request) -> Response:
        """Scores documents for a query, and lists them best first."""
        body = await read_request(http, RerankRequest, fleet.settings)
        return await answer(fleet, body, body.translate(arrival(http)), JsonResponse)

    return [
        Route("/v1/embeddings", embed, methods=["POST"]),
        *(Route(f"{prefix}/rerank", rerank, methods=["POST"]) for prefix in ("/v1", "/v2", "")),
    ]
