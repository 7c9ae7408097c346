"""`/metrics`: what the stages recorded, gathered from every node's Ray agent under the names we gave it."""

import asyncio
import logging
from collections.abc import Iterable

import aiohttp
import ray
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray import serve
from ray._common.network_utils import build_address
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.deployments import metrics

logger = logging.getLogger("ray.serve")

DECLARED = [value for value in vars(metrics).values() if isinstance(value, metrics.Metric)]
NODE_TIMEOUT_S = 3.0  # well within Prometheus's own 10 s

_RAY_PREFIX = "ray_"
_SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}
_BY_SAMPLE = {metric.name + suffix: metric for metric in DECLARED for suffix in _SUFFIXES[metric.kind]}


def routes() -> list[BaseRoute]:
    """For a Serve replica, whose application's metrics these are."""
    application = serve.get_replica_context().app_name

    async def get_metrics(request: Request) -> Response:
        """The server's metrics, in Prometheus's text format."""
        pages = await fetch_pages(await asyncio.to_thread(_list_agents), get_auth_headers_if_auth_enabled({}))
        body = await asyncio.to_thread(render, pages, application)
        return Response(body, media_type="text/plain; version=0.0.4")

    return [Route("/metrics", get_metrics)]


def _list_agents() -> list[str]:
    nodes = (node for node in ray.nodes() if node["Alive"])
    return [build_address(node["NodeManagerAddress"], node["MetricsExportPort"]) for node in nodes]


async def fetch_pages(agents: Iterable[str], headers: dict[str, str]) -> list[str]:
    """Asks all agents at once. One that does not answer in time gives an empty page."""

    async def fetch(agent: str) -> str:
        try:
            async with session.get(f"http://{agent}/metrics", raise_for_status=True) as response:
                return await response.text()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            logger.warning("/metrics leaves out the node at %s: %s", agent, str(error) or "no answer in time")
            return ""

    async with aiohttp.ClientSession(
        headers=headers, timeout=aiohttp.ClientTimeout(NODE_TIMEOUT_S)
    ) as session:
        return await asyncio.gather(*map(fetch, agents))


def render(pages: list[str], application: str) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Relay(pages, application))
    return generate_latest(registry)


class _Relay(Collector):
    def __init__(self, pages: list[str], application: str) -> None:
        # Most of a page is Ray's own, and the parser is slow.
        lines = (line for page in pages for line in page.splitlines())
        self._text = "\n".join(line for line in lines if line.startswith(f"{_RAY_PREFIX}stopline_"))
        self._application = application

    def collect(self) -> Iterable[Metric]:
        families = {metric: Metric(metric.name, metric.description, metric.kind) for metric in DECLARED}
        for family in text_string_to_metric_families(self._text):
            for sample in family.samples:
                name = sample.name.removeprefix(_RAY_PREFIX)
                if (metric := _BY_SAMPLE.get(name)) and sample.labels.get("application") == self._application:
                    kept = sample.labels.keys() & {"replica", "le", *metric.labels}
                    families[metric].add_sample(name, {key: sample.labels[key] for key in kept}, sample.value)
        for metric, family in families.items():
            if metric.kind == "counter" and not (family.samples or metric.labels):
                family.add_sample(f"{metric.name}_total", {}, 0)  # Ray exports no counter until it has moved
        return families.values()
