"""The ingress on Serve: the one deployment that HTTP, gRPC and handle callers reach."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from app import handle
from app.pipeline import Pipeline
from app.routes import make_http_app
from app.settings import API_KEY_VARIABLE, Settings
from app.triton.grpc import TritonRpcs
from deployments.messages import ModelInfo
from deployments.serving.calls import Stub

_STATUS_LIFETIME_S = 1.0


class _Readiness:
    """Asks Serve's controller rather than the stages, so that a probe never counts as load."""

    def __init__(self, needed: list[DeploymentHandle]) -> None:
        self._application = serve.get_replica_context().app_name
        self._names = [stage.deployment_name for stage in needed]
        self._lock = asyncio.Lock()
        self._is_ready = False
        self._checked_at = -_STATUS_LIFETIME_S

    async def check(self) -> bool:
        async with self._lock:
            if not self._is_ready or time.monotonic() - self._checked_at >= _STATUS_LIFETIME_S:
                self._is_ready = await asyncio.to_thread(self._ask_controller)
                self._checked_at = time.monotonic()
            return self._is_ready

    def _ask_controller(self) -> bool:
        application = serve.status().applications.get(self._application)
        stages = application.deployments if application else {}
        return all(name in stages and stages[name].replica_states.get("RUNNING") for name in self._names)


def _http_app() -> ASGIApp:
    """Serve builds its ASGI app apart from the deployment's instance, which holds the real one."""

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await serve.get_replica_context().servable_object.http(scope, receive, send)  # type: ignore[attr-defined]

    return forward


@serve.deployment
@serve.ingress(_http_app)
class Ingress(TritonRpcs):
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        model: ModelInfo,
        preprocessor: DeploymentHandle,
        postprocessor: DeploymentHandle,
        engine: DeploymentHandle,
    ) -> None:
        readiness = _Readiness([preprocessor, postprocessor, *([engine] if settings.min_replicas else [])])
        self.api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
        self.service = Pipeline(
            settings,
            model,
            Stub(preprocessor, "preprocessor"),
            Stub(postprocessor, "postprocessor"),
            readiness.check,
            ray.util.get_node_ip_address(),
        )
        self.http = make_http_app(self.service, self.api_key, proxy_echoes_id=True)

    async def generate(self, request: dict[str, Any]) -> dict[str, Any]:
        """The whole answer, for `handle.generate.remote(request)`."""
        return await handle.generate(self.service, request)

    async def stream(self, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The answer in chunks, for `handle.options(stream=True).stream.remote(request)`."""
        async with aclosing(handle.stream(self.service, request)) as chunks:
            async for chunk in chunks:
                yield chunk
