"""The ingress on Serve: the one deployment that HTTP, gRPC and handle callers reach."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from stopline.app.api import handle
from stopline.app.api.fleet import Fleet
from stopline.app.api.http.keys import Keys
from stopline.app.api.routes import make_http_app
from stopline.app.api.triton.grpc import TritonRpcs
from stopline.app.api.web import routes as web
from stopline.app.graph.settings import Settings, read_api_key
from stopline.app.ingress import metrics
from stopline.app.ingress.pipeline import Pipeline
from stopline.deployments.messages import ModelInfo
from stopline.deployments.serving.calls import Stub
from stopline.deployments.serving.census import Census


class _Forwarder:
    """Serve takes its ASGI app before there is an instance of the deployment, which holds the real one."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            ingress: Any = serve.get_replica_context().servable_object
            await ingress.http(scope, receive, send)

    def add_exception_handler(self, *_: Any) -> None:
        """Ray 2.55 calls this on any app. Ours turns exceptions into each API's own errors."""


@serve.deployment
@serve.ingress(_Forwarder())
class Ingress(TritonRpcs):
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        model: ModelInfo,
        preprocessor: DeploymentHandle,
        postprocessor: DeploymentHandle,
        engine: DeploymentHandle,
    ) -> None:
        census = Census()
        needed = [preprocessor, postprocessor, *([engine] if settings.min_replicas else [])]

        async def is_ready() -> bool:
            return all([await census.is_running(stage.deployment_name) for stage in needed])

        self.keys = Keys(read_api_key(), settings.api_keys_file)
        service = Pipeline(
            settings,
            model,
            Stub(preprocessor, census, settings.stage_wait_s),
            Stub(postprocessor, census, settings.stage_wait_s),
            is_ready,
            ray.util.get_node_ip_address(),
        )
        self.fleet = Fleet.of(service)
        self.http = make_http_app(
            self.fleet, self.keys, [*metrics.routes(), *web.routes()], proxy_echoes_id=True
        )

    async def generate(self, request: dict[str, Any]) -> dict[str, Any]:
        """The whole answer, for `handle.generate.remote(request)`."""
        return await handle.generate(self.fleet, request)

    async def stream(self, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The answer in chunks, for `handle.options(stream=True).stream.remote(request)`."""
        async with aclosing(handle.stream(self.fleet, request)) as chunks:
            async for chunk in chunks:
                yield chunk
