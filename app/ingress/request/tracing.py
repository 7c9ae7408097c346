"""A request's own span, with the attributes of OpenTelemetry's conventions for generative AI."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import Span, SpanKind

from stopline.app.api.http.keys import CALLER
from stopline.deployments.messages import ChatPrompt, Delta, Finish, Request
from stopline.deployments.observability.tracing import Tracer, as_parent


class RequestSpan:
    def __init__(self, span: Span, request: Request, model_name: str) -> None:
        self.headers = as_parent(span)
        self._span = span
        self._request = request
        self._model_name = model_name
        self._awaits_first = request.stream
        self._num_choices = 1 if request.pooling else len(request.prompts) * request.n
        self._finishes: dict[int, Finish] = {}

    def record(self, delta: Delta) -> None:
        """Before the API gets it, which may not come back after the last."""
        if self._awaits_first:
            self._awaits_first = False
            waited_s = time.time() - self._request.arrived_at
            self._span.set_attribute("gen_ai.response.time_to_first_chunk", waited_s)
        if delta.finish:
            self._finishes[delta.index] = delta.finish
            if len(self._finishes) == self._num_choices:
                self._span.set_attribute("gen_ai.response.model", self._model_name)
                self._span.set_attributes(_describe_end(self._finishes, self._request.n))


@contextmanager
def trace_request(tracer: Tracer, request: Request, model_name: str) -> Iterator[RequestSpan]:
    generation = "chat" if isinstance(request.prompts[0], ChatPrompt) else "text_completion"
    operation = {"generate": generation, "embed": "embeddings", "rerank": "rerank"}[request.task]
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": model_name,
        "stopline.request_id": request.id,
        "stopline.priority": request.priority,
        "stopline.tenant": request.tenant or None,
        **({"stopline.num_inputs": len(request.prompts)} if request.pooling else _describe_sampling(request)),
    }
    with tracer.span(
        f"{operation} {model_name}", request.trace or CALLER.get().headers, SpanKind.SERVER
    ) as span:
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        yield RequestSpan(span, request, model_name)


def _describe_sampling(request: Request) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.choice.count": request.n,
        "gen_ai.request.stream": request.stream,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.top_k": sampling.top_k or None,
        "gen_ai.request.frequency_penalty": sampling.frequency_penalty,
        "gen_ai.request.presence_penalty": sampling.presence_penalty,
        "gen_ai.request.seed": sampling.seed if (sampling.seed or 0) < 2**63 else None,  # OTLP's largest
    }


def _describe_end(finishes: dict[int, Finish], n: int) -> dict[str, Any]:
    in_order = [finishes[index] for index in sorted(finishes)]
    return {
        "gen_ai.response.finish_reasons": [finish.reason for finish in in_order],
        "gen_ai.usage.input_tokens": sum(finish.prompt_tokens for finish in in_order[::n]),
        "gen_ai.usage.cache_read.input_tokens": sum(finish.cached_tokens for finish in in_order[::n]),
        "gen_ai.usage.output_tokens": sum(finish.completion_tokens for finish in in_order),
    }
