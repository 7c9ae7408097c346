import asyncio
import json

import httpx
import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from stopline.app.api.http.keys import Keys
from stopline.app.api.routes import make_http_app
from stopline.deployments.channel.http import CANCELS_ON_HANGUP
from stopline.deployments.messages import Delta
from stopline.deployments.messages.errors import RequestError, ServingError
from tests.support.api import HANG, ScriptedService, as_fleet, events, said, serving
from tests.support.waiting import eventually

BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": said("a")},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": said("a")},
}
every_api = pytest.mark.parametrize("path", BODIES)
both_modes = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def test_the_key_guards_every_route_but_health_and_the_page():
    page = [Route(path, lambda _: PlainTextResponse("")) for path in ("/", "/static/a.js", "/metrics")]
    async with serving(ScriptedService(), "s3cret", extra_routes=page) as api:
        document = await api.http.get("/openapi.json", headers={"Authorization": "Bearer s3cret"})
        paths = [*document.json()["paths"], "/nowhere", "/v2/health/more"]
        statuses = {path: (await api.http.get(path)).status_code for path in paths}
    is_open = {path for path, status in statuses.items() if status != 401}
    assert is_open == {"/", "/static/a.js", "/health", "/v2/health/live", "/v2/health/ready"}
    assert {"/metrics", "/tokenize", "/v1/messages", "/openapi.json", "/v2"} < statuses.keys()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer s3cret"}, 200),
        ({"Authorization": "bearer  s3cret"}, 200),
        ({"x-api-key": "s3cret", "Authorization": "Bearer other"}, 200),
        ({"Authorization": "Bearer s3cre"}, 401),
        ({"Authorization": "Basic s3cret"}, 401),
        ({"x-api-key": "s3crét".encode()}, 401),
    ],
)
async def test_the_key_may_come_in_either_header(headers, status):
    async with serving(ScriptedService(), "s3cret") as api:
        reply = await api.http.get("/v1/models", headers=headers)
    assert reply.status_code == status
    assert "s3cr" not in reply.text


@pytest.mark.parametrize(("sent", "is_kept"), [("job-7.a", True), ("a b", False), ("x" * 65, False)])
async def test_one_id_is_in_the_header_the_reply_and_the_request(scripted, sent, is_kept):
    reply = await scripted.http.post("/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": sent})
    (request_id,) = reply.headers.get_list("x-request-id")
    assert (request_id == sent) == is_kept
    assert request_id == scripted.service.requests[0].id
    assert reply.json()["id"] == f"cmpl-{request_id}"


async def test_unknown_routes_and_methods_answer_in_each_apis_shape(scripted):
    openai, anthropic, triton = [await scripted.http.get(path) for path in ("/v1/x", "/v1/messages", "/v2/x")]
    assert (openai.status_code, openai.json()["error"]["type"]) == (404, "invalid_request_error")
    assert (anthropic.status_code, anthropic.json()["type"], anthropic.headers["allow"]) == (
        405,
        "error",
        "POST",
    )
    assert (triton.status_code, triton.json()) == (404, {"error": "Not Found"})
    assert all(reply.headers["x-request-id"] for reply in (openai, anthropic, triton))


async def test_health_follows_the_service(scripted):
    assert (await scripted.http.get("/health")).status_code == 200
    scripted.service.ready = False
    assert (await scripted.http.get("/health")).status_code == 503


@every_api
@both_modes
async def test_a_failure_before_the_first_delta_sets_the_status(scripted, path, stream):
    for error, status in [
        (RequestError("why"), 400),
        (ServingError("overloaded", "why"), 429),
        (ServingError("internal", "why"), 500),
        (ServingError("unavailable", "why"), 503),
    ]:
        scripted.service.script = [error]
        reply = await scripted.http.post(path, json={**BODIES[path], "stream": stream})
        assert (reply.status_code, reply.json()["error"]["message"]) == (status, "why")
        assert ("retry-after" in reply.headers) == (status in (429, 503))


async def test_a_bug_shows_only_where_to_look(scripted):
    scripted.service.script = [KeyError("inner detail")]
    reply = await scripted.http.post("/v1/completions", json={"prompt": "a"})
    assert reply.status_code == 500
    assert "inner detail" not in reply.text
    assert reply.headers["x-request-id"] in reply.json()["error"]["message"]


@every_api
async def test_a_failure_in_a_stream_is_an_event_and_then_a_broken_connection(scripted, path):
    scripted.service.script = [Delta(0, "so far"), ServingError("unavailable", "the engine died")]
    received = ""
    with pytest.raises(httpx.RemoteProtocolError):
        async with scripted.http.stream("POST", path, json={**BODIES[path], "stream": True}) as reply:
            async for text in reply.aiter_text():
                received += text
    assert "so far" in received
    assert events(received)[-1]["error"]["message"] == "the engine died"
    assert "[DONE]" not in received


@every_api
@pytest.mark.parametrize(
    ("stream", "script"),
    [(False, [HANG]), (True, [HANG]), (True, [Delta(0, "a"), HANG]), (True, [Delta(0, "a" * 2**20)] * 64)],
    ids=["whole", "before the first delta", "between deltas", "while it does not read"],
)
async def test_a_client_that_hangs_up_closes_the_generator(scripted, path, stream, script):
    scripted.service.script = [*script, HANG]
    body = json.dumps({**BODIES[path], "stream": stream})
    _, writer = await asyncio.open_connection("127.0.0.1", scripted.port)
    writer.write(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    await eventually(lambda: scripted.service.num_open == 1)
    writer.transport.abort()
    await eventually(lambda: scripted.service.num_open == 0, timeout_s=5)


@pytest.mark.parametrize("is_stalled", [False, True])
async def test_where_a_hang_up_cancels_the_task_a_late_body_still_gets_its_408(is_stalled):
    service, unread, reply = ScriptedService(HANG, body_timeout_s=0.05), asyncio.Queue(), asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": b'{"prompt": "a"}', "more_body": is_stalled})
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/v1/completions",
        "headers": [],
        CANCELS_ON_HANGUP: True,
    }
    call = asyncio.create_task(make_http_app(as_fleet(service), Keys())(scope, unread.get, reply.put))
    if is_stalled:
        await call
        assert reply.get_nowait()["status"] == 408
    else:
        await eventually(lambda: service.num_open == 1)
        call.cancel()
        await asyncio.wait([call])
        assert (call.cancelled(), service.num_open, reply.qsize()) == (True, 0, 0)
