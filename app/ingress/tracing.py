"""A request's own span, with the attributes of OpenTelemetry's conventions for generative AI."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace
from opentelemetry.trace import SpanKind

from stopline.app.api.http.keys import CALLER
from stopline.app.ingress.service import Service
from stopline.deployments.messages import ChatPrompt, Delta, Finish, QueueKey, Request
from stopline.deployments.messages.pooling import PoolingRequest, Vectors
from stopline.deployments.observability.tracing import Tracer, as_parent


class TracedService:
    """A `Service` around another."""

    def __init__(self, service: Service, tracer: Tracer) -> None:
        self._service = service
        self._tracer = tracer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._service, name)

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        operation = "chat" if isinstance(request.prompts[0], ChatPrompt) else "text_completion"
        model_name = request.adapter.name if request.adapter else self._service.settings.model_names[0]
        parent = request.trace or CALLER.get().headers
        finishes: dict[int, Finish] = {}
        with self._tracer.span(f"{operation} {model_name}", parent, SpanKind.SERVER) as span:
            span.set_attributes({"gen_ai.operation.name": operation, **_describe_request(request)})
            span.set_attribute("gen_ai.request.model", model_name)
            is_first = request.stream
            async with aclosing(self._service.generate(replace(request, trace=as_parent(span)))) as deltas:
                async for delta in deltas:
                    if is_first:
                        is_first = False
                        span.set_attribute(
                            "gen_ai.response.time_to_first_chunk", time.time() - request.arrived_at
                        )
                    if delta.finish:
                        finishes[delta.index] = delta.finish
                    if len(finishes) == len(request.prompts) * request.n:
                        span.set_attributes(
                            {"gen_ai.response.model": model_name, **_describe_end(finishes, request.n)}
                        )
                    yield delta

    async def pool(self, request: PoolingRequest) -> Vectors:
        operation = "embeddings" if request.task == "embed" else "rerank"
        model_name, parent = self._service.settings.model_names[0], request.trace or CALLER.get().headers
        with self._tracer.span(f"{operation} {model_name}", parent, SpanKind.SERVER) as span:
            span.set_attributes({"gen_ai.operation.name": operation, **_describe_claim(request.queue_key)})
            span.set_attribute("stopline.num_inputs", len(request.inputs))
            vectors = await self._service.pool(replace(request, trace=as_parent(span)))
            span.set_attributes(
                {"gen_ai.response.model": model_name, "gen_ai.usage.input_tokens": vectors.num_tokens}
            )
            return vectors


def _describe_claim(queue_key: QueueKey) -> dict[str, Any]:
    tenant = {"stopline.tenant": queue_key.tenant} if queue_key.tenant else {}
    return {"stopline.request_id": queue_key.request_id, "stopline.priority": queue_key.priority, **tenant}


def _describe_request(request: Request) -> dict[str, Any]:
    sampling = request.sampling
    attributes = {
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.choice.count": request.n,
        "gen_ai.request.stream": request.stream,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.top_k": sampling.top_k or None,
        "gen_ai.request.frequency_penalty": sampling.frequency_penalty,
        "gen_ai.request.presence_penalty": sampling.presence_penalty,
        "gen_ai.request.seed": sampling.seed if (sampling.seed or 0) < 2**63 else None,  # OTLP's largest
        **_describe_claim(request.queue_key),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _describe_end(finishes: dict[int, Finish], n: int) -> dict[str, Any]:
    in_order = [finishes[index] for index in sorted(finishes)]
    return {
        "gen_ai.response.finish_reasons": [finish.reason for finish in in_order],
        "gen_ai.usage.input_tokens": sum(finish.prompt_tokens for finish in in_order[::n]),
        "gen_ai.usage.cache_read.input_tokens": sum(finish.cached_tokens for finish in in_order[::n]),
        "gen_ai.usage.output_tokens": sum(finish.completion_tokens for finish in in_order),
    }
