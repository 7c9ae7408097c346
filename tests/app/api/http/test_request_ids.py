import logging

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from stopline import proxy_middleware
from stopline.app.api.http.request_ids import guard_log_prefix


@pytest.mark.parametrize(
    ("sent", "passed"),
    [([b"a-1.b"], ["a-1.b"]), ([b"caf\xe9"], []), ([b"a -- forged"], []), ([b""], []), ([b"a", b"\xe9"], [])],
)
async def test_serves_proxy_sees_only_a_plain_id(sent, passed):
    async def proxy(scope, receive, send):
        await JSONResponse(Request(scope).headers.getlist("x-request-id"))(scope, receive, send)

    middleware = proxy_middleware()[-1]
    async with httpx.AsyncClient(transport=httpx.ASGITransport(middleware.cls(proxy)), verify=False) as http:
        reply = await http.get("http://test/", headers=[(b"x-request-id", value) for value in sent])
    assert reply.json() == passed


def test_an_odd_id_stays_out_of_the_log_prefix(capsys):
    logger, handler = logging.Logger("alone"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(request_id)s %(message)s"))
    logger.addHandler(handler)
    guard_log_prefix(logger)
    for request_id in ("plain", "a\x1b[2J"):
        logger.info("said", extra={"request_id": request_id})
    assert capsys.readouterr().err == "plain said\n- said\n"
