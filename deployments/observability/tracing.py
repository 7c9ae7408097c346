"""OpenTelemetry spans, sent over OTLP. They hold numbers and the server's own words, never a user's text."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stopline.deployments.messages.config import TracingConfig
from stopline.deployments.messages.errors import ServingError

Call = Callable[..., Awaitable[Any]]

_W3C = TraceContextTextMapPropagator()
_EXPORT_EVERY_MS = 1000  # a replica that is killed loses its last spans
_LAST_EXPORT_S = 3.0


@cache
def get_provider(endpoint: str) -> TracerProvider:
    """Ours alone: the process's global provider belongs to whoever composes with us."""
    unnamed = str(Resource.create().attributes["service.name"]).startswith("unknown_service")
    provider = TracerProvider(resource=Resource.create({"service.name": "stopline"} if unnamed else {}))
    delay_ms = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else _EXPORT_EVERY_MS
    provider.add_span_processor(BatchSpanProcessor(_make_exporter(endpoint), schedule_delay_millis=delay_ms))
    return provider


async def send_last_spans(config: TracingConfig) -> None:
    """Call it when a replica shuts down: Serve kills the process, so no exit handler runs."""
    if config.otlp_traces_endpoint:
        flush = get_provider(config.otlp_traces_endpoint).force_flush
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(flush), _LAST_EXPORT_S)


def _make_exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    if url.scheme == "grpc" or protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme != "https")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(
        endpoint if url.path.strip("/") else f"{endpoint.rstrip('/')}/v1/traces"
    )


class Tracer:
    """Makes one model's spans. A parent is named by its W3C headers, which is how it crosses processes."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        self._tracer = get_provider(endpoint).get_tracer("stopline")
        self._attributes = {"gen_ai.provider.name": "stopline", "gen_ai.request.model": model_name}

    @contextlib.contextmanager
    def span(
        self, name: str, parent: Mapping[str, str], kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[Span]:
        span = self._tracer.start_span(name, _W3C.extract(parent, Context()), kind, self._attributes)
        try:
            yield span
        except (asyncio.CancelledError, GeneratorExit):
            span.set_attribute("stopline.cancelled", True)
            raise
        except Exception as error:  # its message may quote the prompt
            kind_name = error.failure.kind if isinstance(error, ServingError) else type(error).__name__
            span.set_attribute("error.type", str(getattr(error, "status", kind_name)))
            span.set_status(StatusCode.ERROR)
            raise
        finally:
            span.end()


def make_tracer(config: TracingConfig, model_name: str) -> Tracer | None:
    return Tracer(config.otlp_traces_endpoint, model_name) if config.otlp_traces_endpoint else None


def traced(tracer: Tracer | None, name: str, call: Call) -> Call:
    """Gives a span to each call of a stage, under the one that its first argument names."""
    if tracer is None:
        return call

    async def call_in_span(message: Any, *arguments: Any) -> Any:
        with tracer.span(name, message.trace):
            return await call(message, *arguments)

    return call_in_span


def as_parent(span: Span) -> dict[str, str]:
    headers: dict[str, str] = {}
    _W3C.inject(headers, set_span_in_context(span))
    return headers
