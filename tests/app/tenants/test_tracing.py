"""Spans, as a collector receives them over OTLP."""

import concurrent.futures
import contextlib
import http.server
import threading

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from stopline.app.api import handle
from stopline.app.api.registry import ModelRegistry
from stopline.deployments.messages.config import TracingConfig
from stopline.deployments.observability.tracing import Tracer, send_last_spans
from tests.support.api import said, serving
from tests.support.local import local_service
from tests.support.local_pooling import local_pooler

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context=None):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    async def take(self):
        """The spans since the last call, in the order that they began."""
        await send_last_spans(TracingConfig(otlp_traces_endpoint=self.endpoint))
        exports, self.exports = self.exports, []
        scopes = [scope for each in exports for one in each.resource_spans for scope in one.scope_spans]
        spans = (span for scope in scopes for span in scope.spans)
        return sorted(spans, key=lambda span: span.start_time_unix_nano)


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.fixture(scope="module")
def collector():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        collector.endpoint = f"http://127.0.0.1:{server.server_port}"
        yield collector
        server.shutdown()


@pytest.fixture(scope="module")
async def traced(reciter, collector):
    settings = {"served_model_names": "reciter", "otlp_traces_endpoint": collector.endpoint}
    with local_service(reciter, log_prompts=True, **settings) as service:
        async with serving(service) as api:
            yield api


async def test_each_stage_has_a_span_in_the_callers_trace_and_none_has_text(traced, collector):
    body = {"messages": said("my secret 1"), "stop": "branch", "temperature": 0, "max_tokens": 9}
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    usage = (await traced.http.post("/v1/chat/completions", json=body, headers=headers)).json()["usage"]
    root, *stages = spans = await collector.take()

    assert [span.name for span in spans] == ["chat reciter", "preprocess", "postprocess", "engine"]
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert root.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in stages} == {root.span_id}
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "reciter",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
    }.items() <= attributes(root).items()
    wire = b"".join(span.SerializeToString() for span in spans)
    assert not [word for word in (b"secret", b"Oaks", b"branch") if word in wire]


async def test_a_handles_caller_names_its_parent_and_decides_on_sampling(traced, collector):
    for flags, num_spans in (("00", 0), ("01", 4)):
        request = {"prompt": "1", "traceparent": f"00-{TRACE}-{PARENT}-{flags}"}
        assert "unknown_fields" not in await handle.generate(ModelRegistry.of(traced.service), request)
        assert [span.trace_id.hex() for span in await collector.take()] == [TRACE] * num_spans


async def test_a_refusal_and_a_hang_up_are_marked(traced, collector):
    body = {"prompt": "x", "stop_regex": "(secret"}
    assert (
        await traced.http.post("/v1/completions", json=body, headers={"traceparent": "?"})
    ).is_client_error
    spans = await collector.take()
    assert [attributes(span).get("error.type") for span in spans] == ["invalid", None, "invalid"]
    assert not any(b"secret" in span.SerializeToString() for span in spans)

    endless = handle.stream(ModelRegistry.of(traced.service), {"prompt": "6", "temperature": 0})
    async with contextlib.aclosing(endless):
        await anext(endless)
    await traced.service.group.wait_until_idle()
    assert attributes((await collector.take())[0])["stopline.cancelled"]


async def test_an_embedding_has_spans_too(collector):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with local_pooler(model, otlp_traces_endpoint=collector.endpoint) as service:
        await handle.embed(
            ModelRegistry.of(service), {"input": "a secret", "traceparent": f"00-{TRACE}-{PARENT}-01"}
        )
    root, *stages = spans = await collector.take()
    assert [span.name for span in spans] == [f"embeddings {model}", "preprocess", "engine"]
    assert root.trace_id.hex() == TRACE and {span.parent_span_id for span in stages} == {root.span_id}
    assert attributes(root)["gen_ai.usage.input_tokens"] == 4
    assert not any(b"secret" in span.SerializeToString() for span in spans)


async def test_spans_go_over_grpc_too():
    collector, server = Collector(), grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with Tracer(collector.endpoint, "model").span("work", {}):
        pass
    assert [span.name for span in await collector.take()] == ["work"]
    server.stop(None)
