"""Every HTTP API as one application."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp

from stopline.app.api.admin.versions import library_versions
from stopline.app.api.anthropic import reply as anthropic_reply
from stopline.app.api.anthropic import routes as anthropic
from stopline.app.api.http import openapi
from stopline.app.api.http.errors import ErrorShape, HttpError
from stopline.app.api.http.keys import Keys
from stopline.app.api.http.middleware import RequestMiddleware
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.http.starts import StartQueue
from stopline.app.api.http.uploads import Reserve, Uploads, reserve_nothing
from stopline.app.api.openai import replies as openai_replies
from stopline.app.api.openai import routes as openai
from stopline.app.api.openai import tokens
from stopline.app.api.openai.batches import routes as batches
from stopline.app.api.openai.batches.work import BatchWork
from stopline.app.api.openai.responses import routes as responses
from stopline.app.api.pooling import routes as pooling
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.triton.http import routes as triton
from stopline.app.store.client import Store
from stopline.app.store.config import StoreConfig
from stopline.app.store.sql.batches import TASK_KIND
from stopline.app.store.worker import Worker

# Health checks, and the playground's own files, which hold no data.
OPEN_PATHS = frozenset({"/health", "/v2/health/live", "/v2/health/ready", "/"})
OPEN_PREFIX = "/static/"
ADMIN_PATHS = frozenset({"/metrics", "/reset_prefix_cache"})  # these concern every tenant


def make_http_app(
    models: ModelRegistry,
    keys: Keys,
    extra_routes: Sequence[BaseRoute] = (),
    *,
    reserve: Reserve = reserve_nothing,
    worker: Worker | None = None,
    count_response: Callable[[str, int], None] = lambda route, status: None,
) -> ASGIApp:
    """The APIs that keep state register their background work with `worker`, and use its store."""
    worker = worker or Worker(Store(StoreConfig(store_url="none")))

    async def health(http: Request) -> Response:
        """200 when requests will be answered, else 503."""
        if not await models.is_ready():
            raise HttpError(503, "the server is not ready")
        return JsonResponse({"status": "ok"})

    async def version(http: Request) -> Response:
        """The server's version, and those of the libraries in this replica's Python."""
        libraries = await asyncio.to_thread(library_versions)
        return JsonResponse({"version": openapi.server_version(), "libraries": libraries})

    @cache
    def document() -> dict[str, Any]:
        return openapi.describe(routes, needs_key=lambda path: keys.is_needed and not _is_open(path))

    def get_document(http: Request) -> Response:  # Starlette runs a plain function in a thread
        """This document."""
        return JsonResponse(document())

    routes: list[BaseRoute] = [
        *openai.routes(models),
        *batches.routes(models, worker),
        *responses.routes(models, keys, worker),
        *anthropic.routes(models),
        *pooling.routes(models),
        *triton.routes(models),
        *tokens.routes(models),
        Route("/health", health),
        Route("/version", version),
        Route("/openapi.json", get_document),
        *extra_routes,
    ]
    make_app = partial(
        RequestMiddleware,
        Router(routes),
        keys=keys,
        starts=StartQueue(partial(_count_places, models)),
        is_open=_is_open,
        admin_paths=ADMIN_PATHS,
        error_shape=_error_shape,
        count_response=count_response,
    )
    for_lines = make_app(uploads=_follow_limits(models, reserve_nothing))  # they take no client's room
    worker.register(TASK_KIND, BatchWork(for_lines, models, keys, worker.store))
    return make_app(uploads=_follow_limits(models, reserve))


def _count_places(models: ModelRegistry) -> int:
    num_places = sum(each.settings.max_open_requests for each in models.services)
    return num_places or models.settings.max_open_requests


def _follow_limits(models: ModelRegistry, reserve: Reserve) -> Uploads:
    uploads = Uploads(models.settings, reserve)
    models.on_update.append(lambda: uploads.reconfigure(models.settings))
    return uploads


def _is_open(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith(OPEN_PREFIX)


def _error_shape(path: str, headers: Headers) -> ErrorShape:
    if path == "/v2" or path.startswith("/v2/"):
        return lambda error: {"error": error.message}
    if path.startswith("/v1/messages") or "anthropic-version" in headers:
        return anthropic_reply.error_json
    return openai_replies.error_json
