"""The ingress on Serve: the one deployment that HTTP, gRPC and handle callers reach."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ray import serve
from starlette.types import Receive, Scope, Send

from stopline.app.api import handle
from stopline.app.api.http.middleware import PROXY_ECHOES_ID
from stopline.app.api.http.pacing import paced
from stopline.app.api.http.request_ids import guard_log_prefix
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.routes import make_http_app
from stopline.app.api.triton.grpc.servicer import TritonRpcs
from stopline.app.api.web import routes as web
from stopline.app.graph.settings import Settings
from stopline.app.ingress import metrics, prefix_cache
from stopline.app.ingress.connect import Subgraph, connect
from stopline.app.ingress.pipeline import Pipeline
from stopline.app.ingress.quotas import Quotas
from stopline.app.ingress.scaling_rules import publish_rules
from stopline.app.ingress.service import FailedModel
from stopline.app.ingress.shared_keys import load_keys, watch_keys
from stopline.app.ingress.tenants import Ledger
from stopline.app.store.client import Store
from stopline.app.store.config import StoreConfig
from stopline.app.store.storage.head import HeadStorage
from stopline.app.store.worker import Worker
from stopline.deployments.channel import Pool
from stopline.deployments.channel.http import serve_http
from stopline.deployments.messages.config import TracingConfig
from stopline.deployments.observability.tracing import send_last_spans
from stopline.deployments.serving import relay
from stopline.deployments.serving.coordinator import call_coordinator
from stopline.deployments.serving.discovery import open_pool
from stopline.deployments.serving.meter import ServeMeter, send_last_report
from stopline.deployments.serving.ray_compat import AsgiApp
from stopline.deployments.serving.stage import StageReplica

_STREAM_INTERVAL_ON_CPU_S = 0.04


class _Forwarder(AsgiApp):
    """Serve takes its ASGI app before there is an instance of the deployment, which holds the real one."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            ingress: Any = serve.get_replica_context().servable_object
            await ingress.http({**scope, PROXY_ECHOES_ID: True}, receive, send)


def _choose_stream_interval(settings: Settings, subgraphs: list[Subgraph | FailedModel]) -> float:
    if settings.stream_interval_s is not None:
        return settings.stream_interval_s
    on_cpu = (each.settings.device == "cpu" and each.settings.engine != "simulated" for each in subgraphs)
    return _STREAM_INTERVAL_ON_CPU_S if any(on_cpu) else 0


@serve.deployment
@serve.ingress(_Forwarder())
class Ingress(TritonRpcs, StageReplica):
    async def __init__(self, build: str, settings: Settings, subgraphs: list[Subgraph | FailedModel]) -> None:  # type: ignore[misc]
        self._tracing = settings.part(TracingConfig)
        StageReplica.__init__(self)
        checked = [each for each in subgraphs if isinstance(each, Subgraph)]
        own_name = serve.get_replica_context().deployment
        self._publishing = asyncio.create_task(publish_rules(build, own_name, settings, checked))
        guard_log_prefix(logging.getLogger("ray.serve"))
        self.keys = await load_keys(keys_file := settings.api_keys_file)
        self._meter, self._quotas = ServeMeter(), Quotas(call_coordinator if keys_file else None)
        if keys_file:
            self._watching_keys = asyncio.create_task(watch_keys(self.keys, keys_file, self._meter))
        joining = asyncio.create_task(self._quotas.join())
        ledger = self._ledger = Ledger(settings, self._meter, self._quotas)
        engines: list[Pool] = []
        models: list[Pipeline | FailedModel] = []
        for model in subgraphs:
            if isinstance(model, FailedModel):
                models.append(model)
            else:
                engines.append(open_pool(model.engine, model.settings.engine_wait_s))
                models.append(await connect(model, engines[-1], ledger, is_alone=len(subgraphs) == 1))
        self._pipelines = [each for each in models if isinstance(each, Pipeline)]
        self._asking = [  # so that `/v1/models` has the length before the first answer
            asyncio.create_task(each.learn_max_seq_len())
            for each in self._pipelines
            if each.settings.engine == "tensorrt" and each.settings.min_replicas
        ]
        self.models = ModelRegistry(settings, models)
        own_routes = [*metrics.routes(), *prefix_cache.routes(engines), *web.routes()]
        config = settings.part(StoreConfig)
        store = Store(config, HeadStorage(config, serve.get_replica_context().app_name))
        self._worker = Worker(store, [each.settings.model_names[0] for each in self._pipelines])
        http = make_http_app(self.models, self.keys, own_routes, reserve=ledger.reserve, worker=self._worker)
        self.http = paced(http, _choose_stream_interval(settings, subgraphs))
        await joining
        stage = relay.HTTP_STAGE if await relay.is_routed_here() else None
        await self.listen(serve_http(self.http), stage)
        self._worker.open()

    async def generate(self, request: dict[str, Any]) -> dict[str, Any]:
        """The whole answer, for `handle.generate.remote(request)`."""
        return await handle.generate(self.models, request)

    async def stream(self, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The answer in chunks, for `handle.options(stream=True).stream.remote(request)`."""
        async with aclosing(handle.stream(self.models, request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def embed(self, request: dict[str, Any]) -> dict[str, Any]:
        """What `/v1/embeddings` answers, for `handle.embed.remote(request)`."""
        return await handle.embed(self.models, request)

    async def rerank(self, request: dict[str, Any]) -> dict[str, Any]:
        """What `/v1/rerank` answers, for `handle.rerank.remote(request)`."""
        return await handle.rerank(self.models, request)

    async def stop_admitting(self) -> tuple[str, int, float]:
        """Internal, for `draining`. Returns this replica's id, its open requests and their time to finish."""
        await self._worker.stop()
        num_open = sum(pipeline.stop_admitting() for pipeline in self._pipelines)
        replica = serve.get_replica_context().replica_id.unique_id
        return replica, num_open, self.models.settings.drain_timeout_s

    def measure_load(self) -> float:
        """By any API, and not those that are only here to be refused."""
        return self._ledger.num_calls

    async def __del__(self) -> None:
        await self._worker.stop()
        await self.drain()
        await self._quotas.leave()
        await send_last_spans(self._tracing)
        await send_last_report()
