"""The ingress on Serve: the one deployment that HTTP, gRPC and handle callers reach."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ray import serve
from starlette.types import Receive, Scope, Send

from stopline.app.api import handle, rl
from stopline.app.api.admin import routes as admin
from stopline.app.api.http.middleware import PROXY_ECHOES_ID
from stopline.app.api.http.openapi import server_version
from stopline.app.api.http.pacing import paced
from stopline.app.api.http.request_ids import guard_log_prefix
from stopline.app.api.routes import make_http_app
from stopline.app.api.triton.grpc.servicer import TritonRpcs
from stopline.app.api.web import routes as web
from stopline.app.control.client import ManagerClient
from stopline.app.control.state import FleetState
from stopline.app.graph.settings import Settings
from stopline.app.ingress.connect import Subgraph
from stopline.app.ingress.follower import Follower
from stopline.app.ingress.routes import metrics, prefix_cache
from stopline.app.ingress.service import FailedModel
from stopline.app.ingress.tenancy.quotas import Quotas
from stopline.app.ingress.tenancy.shared_keys import load_keys, watch_keys
from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.app.store.client import Store
from stopline.app.store.config import StoreConfig
from stopline.app.store.storage.head import HeadStorage
from stopline.app.store.worker import Worker
from stopline.deployments.channel.http import serve_http
from stopline.deployments.messages.config import TracingConfig
from stopline.deployments.observability.metrics import RESPONSES
from stopline.deployments.observability.tracing import send_last_spans
from stopline.deployments.serving import relay
from stopline.deployments.serving.coordinator import call_coordinator
from stopline.deployments.serving.meter import ServeMeter, send_last_report
from stopline.deployments.serving.ray_compat import AsgiApp
from stopline.deployments.serving.stage import StageReplica

logger = logging.getLogger("ray.serve")


class _Forwarder(AsgiApp):
    """Serve takes its ASGI app before there is an instance of the deployment, which holds the real one."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            ingress: Any = serve.get_replica_context().servable_object
            await ingress.http({**scope, PROXY_ECHOES_ID: True}, receive, send)


@serve.deployment
@serve.ingress(_Forwarder())
class Ingress(TritonRpcs, StageReplica):
    async def __init__(  # type: ignore[misc]
        self, build: str, settings: Settings, subgraphs: list[Subgraph | FailedModel]
    ) -> None:
        self._tracing = settings.part(TracingConfig)
        StageReplica.__init__(self)
        guard_log_prefix(logger)
        self.keys = await load_keys(keys_file := settings.api_keys_file)
        self._meter, self._quotas = ServeMeter(), Quotas(call_coordinator if keys_file else None)
        if keys_file:
            self._watching_keys = asyncio.create_task(watch_keys(self.keys, keys_file, self._meter))
        joining = asyncio.create_task(self._quotas.join())
        ledger = self._ledger = Ledger(settings, self._meter, self._quotas)
        stage = relay.HTTP_STAGE if await relay.is_routed_here() else None
        self.control = ManagerClient(build, stage)
        self._follower = follower = Follower(FleetState.first(build, settings, subgraphs), ledger)
        await follower.start()
        self._user_config = follower.state.user_config
        self.models = follower.models
        self.models.control = self.control
        own_routes = [
            *admin.routes(self.models, self.control, follower.describe),
            *metrics.routes(),
            *prefix_cache.routes(lambda: [each.groups for each in follower.connections]),
            *rl.routes(self.models, lambda: [each.control for each in follower.connections]),
            *web.routes(),
        ]
        config = settings.part(StoreConfig).for_realm(self.keys.realm)
        store = Store(config, HeadStorage(config, serve.get_replica_context().app_name, server_version()))
        self._worker = Worker(store, self.models.list_origins)
        http = make_http_app(
            self.models,
            self.keys,
            own_routes,
            reserve=ledger.reserve,
            worker=self._worker,
            count_response=self.count_response,
        )
        self.http = paced(http, max(each.settings.hold_s for each in subgraphs))
        await joining
        await self.listen(serve_http(self.http) | follower.handlers(), stage)
        self._worker.open()

    async def reconfigure(self, user_config: object) -> None:
        """Settings that a Serve config lays over `args`. To raise would have Serve replace this replica."""
        if not isinstance(user_config, dict):
            logger.error("The Ingress's user_config must be a mapping of settings; it is ignored.")
        elif user_config != self._user_config:  # a replica that starts later is given it again
            self._user_config = user_config
            self._passing_on = asyncio.create_task(self.control.take_user_config(user_config))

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
        num_open = self._follower.stop_admitting()
        replica = serve.get_replica_context().replica_id.unique_id
        return replica, num_open, self.models.settings.drain_timeout_s

    def count_response(self, route: str, status: int) -> None:
        self._meter.record(RESPONSES, route=route, status=str(status))

    def measure_open_s(self, span_s: float) -> float:
        """By any API, and not those that are only here to be refused."""
        return self._ledger.num_calls * span_s

    async def __del__(self) -> None:
        await self._worker.stop()
        await self.drain()
        await asyncio.gather(*(each.control.close() for each in self._follower.connections))
        await self._quotas.leave()
        await send_last_spans(self._tracing)
        await send_last_report()
