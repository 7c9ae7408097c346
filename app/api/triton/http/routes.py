"""Triton's HTTP routes."""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.body import parse_json, read_body, run_sized
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.guard import find_peer
from stopline.app.api.http.middleware import arrival
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import EventStream, JsonResponse, event
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import Strict, parse
from stopline.app.api.triton.http import generate, infer
from stopline.app.api.triton.models.base import Responses
from stopline.app.api.triton.models.inputs import GenerationInputs
from stopline.app.api.triton.repository import (
    Invocation,
    Repository,
    only_response,
    server_metadata,
    unsupported,
)

_VERSIONED = re.compile(r"(.+)/versions/([^/]+)", re.DOTALL)
_UNSUPPORTED_PATHS = {
    "/v2/systemsharedmemory/{rest:path}": "shared memory",
    "/v2/cudasharedmemory/{rest:path}": "shared memory",
    "/v2/trace/setting": "tracing",
    "/v2/models/{model:path}/trace/setting": "tracing",
    "/v2/logging": "changing log settings",
}


class _RepositoryRequest(Strict):
    ready: bool = False
    """On `index`, list only the models that are."""
    parameters: dict[str, Any] | None = None
    """On `load`, a config or files to use instead."""


def routes(models: ModelRegistry) -> list[BaseRoute]:
    api = _Endpoints(models)
    model = "/v2/models/{model:path}"  # a name may hold slashes, and may be followed by a version
    return [
        Route(f"{model}/generate", api.generate, methods=["POST"]),
        Route(f"{model}/generate_stream", api.generate_stream, methods=["POST"]),
        Route(f"{model}/infer", api.infer, methods=["POST"]),
        Route("/v2/health/live", api.live),
        Route("/v2/health/ready", api.ready),
        Route("/v2", api.server_metadata),
        Route("/v2/repository/index", api.index, methods=["POST"]),
        Route("/v2/repository/models/{model:path}/load", api.load, methods=["POST"]),
        Route("/v2/repository/models/{model:path}/unload", api.unload, methods=["POST"]),
        *(
            Route(path, _refuse(feature), methods=["GET", "POST"], include_in_schema=False)
            for path, feature in _UNSUPPORTED_PATHS.items()
        ),
        Route("/v2/models/stats", api.statistics),
        Route(f"{model}/stats", api.statistics),
        Route(f"{model}/ready", api.model_ready),
        Route(f"{model}/config", api.config),
        Route(model, api.metadata),
    ]


class _Endpoints:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._repository = Repository(models)

    @takes(GenerationInputs)
    async def generate(self, request: Request) -> Response:
        """Runs a model on flat JSON inputs, and replies once."""
        head, responses = await self._start_generate(request, can_stream=False)
        return JsonResponse(generate.write_reply(head, (await only_response(responses)).outputs))

    @takes(GenerationInputs)
    async def generate_stream(self, request: Request) -> Response:
        """Runs a model on flat JSON inputs, and replies with an event for each response."""
        head, responses = await self._start_generate(request, can_stream=True)
        return EventStream(_events(head, responses), lambda error: event({"error": error.message}))

    @takes(infer.InferRequest)
    async def infer(self, request: Request) -> Response:
        """Runs a model on JSON or binary tensors."""
        name, version = self._name_and_version(request)
        body = await read_body(request, self._models.settings)

        def start() -> tuple[infer.InferRequest, Responses]:
            asked, inputs = infer.read_request(
                body, request.headers.get(infer.HEADER_LENGTH), self._models.settings
            )
            invocation = Invocation(name, version, inputs, [output.name for output in asked.outputs])
            return asked, self._repository.start(invocation, arrival(request), can_stream=False)

        asked, responses = await run_sized(len(body), start)
        outputs = (await only_response(responses)).outputs
        num_elements = sum(len(tensor.values) for tensor in outputs.values())
        encodings = request.headers.get("accept-encoding", "")
        return await run_sized(num_elements, lambda: infer.write_response(asked, name, outputs, encodings))

    async def live(self, request: Request) -> Response:
        """Whether the server is running."""
        return JsonResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        """Whether requests will be answered."""
        return _readiness(await self._models.is_ready())

    async def model_ready(self, request: Request) -> Response:
        """Whether the model exists and requests to it will be answered."""
        name, version = self._name_and_version(request)
        return _readiness(await self._repository.is_ready(name, version), name=name)

    async def server_metadata(self, request: Request) -> Response:
        """The server's name, version and protocol extensions."""
        return JsonResponse(server_metadata())

    async def metadata(self, request: Request) -> Response:
        """The model's inputs and outputs."""
        name, version = self._name_and_version(request)
        if name.endswith(("/generate", "/generate_stream", "/infer")) and not self._repository.has(name):
            raise HttpError(405, "Method Not Allowed", headers={"Allow": "POST"})
        return JsonResponse(self._repository.metadata(name, version))

    async def config(self, request: Request) -> Response:
        """The model's configuration."""
        return JsonResponse(self._repository.config(*self._name_and_version(request)))

    async def statistics(self, request: Request) -> Response:
        """Counts and durations of the calls that this ingress replica has handled."""
        return JsonResponse(self._repository.statistics(*self._name_and_version(request)))

    async def index(self, request: Request) -> Response:
        """The models and their states."""
        options = await self._read_options(request)
        return JsonResponse(await self._repository.index(only_ready=options.ready))

    async def load(self, request: Request) -> Response:
        """Serves a listed model that is unloaded, has failed, or has new files."""
        options = await self._read_options(request)
        name = request.path_params["model"]
        await self._repository.load(name, find_peer(request), has_overrides=bool(options.parameters))
        return Response()

    async def unload(self, request: Request) -> Response:
        """Stops a model's groups, once its requests have ended. It stays listed."""
        await self._repository.unload(request.path_params["model"], find_peer(request))
        return Response()

    def _name_and_version(self, request: Request) -> tuple[str, str]:
        path: str = request.path_params.get("model", "")
        versioned = None if self._repository.has(path) else _VERSIONED.fullmatch(path)
        return (versioned[1], versioned[2]) if versioned else (path, "")

    async def _start_generate(
        self, request: Request, *, can_stream: bool
    ) -> tuple[dict[str, Any], Responses]:
        name, version = self._name_and_version(request)
        data = await read_body(request, self._models.settings)

        def start() -> tuple[dict[str, Any], Responses]:
            body = parse_json(data, self._models.settings)
            head = generate.reply_head(name, body)
            invocation = Invocation(name, version, generate.read_inputs(body))
            return head, self._repository.start(invocation, arrival(request), can_stream=can_stream)

        return await run_sized(len(data), start)

    async def _read_options(self, request: Request) -> _RepositoryRequest:
        """The repository's routes need no body."""
        data = await read_body(request, self._models.settings)
        return await run_sized(
            len(data),
            lambda: parse(_RepositoryRequest, parse_json(data.strip() or b"{}", self._models.settings)),
        )


async def _events(head: dict[str, Any], responses: Responses) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            # Without `is_finished`, LiteLLM passes `stop_reason` on as the finish reason.
            yield event(generate.write_reply(head, response.outputs) | {"is_finished": response.is_final})


def _readiness(is_ready: bool, **more: str) -> Response:
    """Triton's clients read the status, and KServe's the body."""
    return JsonResponse({**more, "ready": is_ready}, 200 if is_ready else 400)


def _refuse(feature: str) -> Callable[[Request], Awaitable[Response]]:
    async def refuse(request: Request) -> Response:
        raise unsupported(feature)

    return refuse
