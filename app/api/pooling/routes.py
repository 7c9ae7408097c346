"""The routes that embed and rerank."""

from collections.abc import Callable
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.body import Result, read_request, run_sized
from stopline.app.api.http.middleware import arrival
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.pooling.requests import EmbeddingRequest, PoolingBody, RerankRequest, TeiEmbedRequest
from stopline.app.api.registry import ModelRegistry
from stopline.deployments.messages import Request
from stopline.deployments.messages.errors import RequestError


async def answer(
    models: ModelRegistry,
    body: PoolingBody,
    request: Request,
    write: Callable[[dict[str, Any]], Result],
) -> Result:
    service = models.find(body.model, request.task)
    if (count := len(request.prompts)) > (most := service.settings.max_inputs):
        field = "input" if request.task == "embed" else "documents"
        raise RequestError(f"{field} has {count} entries, but the server's max_inputs is {most}", field)
    [delta] = [each async for each in service.generate(request)]
    vectors, finish = delta.vectors, delta.finish
    assert vectors is not None and finish is not None
    name = service.settings.model_names[0]
    shared: dict[str, Any] = {
        "usage": {"prompt_tokens": finish.prompt_tokens, "total_tokens": finish.prompt_tokens},
        "system_fingerprint": service.model.fingerprint,
    }
    if (admission := delta.admission) and admission.weight_version is not None:
        shared |= {"system_fingerprint": admission.weights, "weight_version": admission.weight_version}
    return await run_sized(
        sum(map(len, vectors)), lambda: write(body.reply(request.id, name, vectors) | shared)
    )


def routes(models: ModelRegistry) -> list[BaseRoute]:
    async def respond(http: HttpRequest, kind: type[PoolingBody]) -> Response:
        models.check_room()
        body = await read_request(http, kind, models.settings)
        request = body.translate(arrival(http))
        return await answer(models, body, request, lambda reply: JsonResponse(body.reshape(reply)))

    @takes(EmbeddingRequest)
    async def embed(http: HttpRequest) -> Response:
        """A vector for each text, or for each list of token ids."""
        return await respond(http, EmbeddingRequest)

    @takes(TeiEmbedRequest)
    async def embed_as_tei(http: HttpRequest) -> Response:
        """A bare list of vectors, as Text Embeddings Inference gives."""
        return await respond(http, TeiEmbedRequest)

    @takes(RerankRequest)
    async def rerank(http: HttpRequest) -> Response:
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
