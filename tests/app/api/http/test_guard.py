import httpx
import pytest
from starlette.responses import Response

from stopline.app.api.http.guard import admin_route
from stopline.app.api.http.keys import Keys
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.routes import make_http_app
from tests.support.api import ScriptedService


async def post(headers, peer="127.0.0.1", keys=None):
    async def act(request):
        return Response("done")

    app = make_http_app(ModelRegistry.of(ScriptedService()), keys or Keys(), [admin_route("/act", act)])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(peer, 1))) as client:
        return await client.post("http://localhost:8000/act", headers=headers)


@pytest.mark.parametrize(
    ("peer", "headers"),
    [
        ("127.0.0.1", {}),
        ("::1", {"host": "[::1]:8000"}),
        ("::ffff:127.0.0.1", {"host": "127.0.0.1"}),
        ("127.0.0.1", {"host": "0.0.0.0:8000"}),
        ("127.0.0.1", {"origin": "http://localhost:8000", "sec-fetch-site": "same-origin"}),
    ],
)
async def test_with_no_keys_this_machine_and_its_own_page_may(peer, headers):
    assert (await post(headers, peer)).text == "done"


@pytest.mark.parametrize(
    ("peer", "headers", "reason"),
    [
        ("192.0.2.7", {}, "loopback"),
        ("192.0.2.7", {"x-forwarded-for": "127.0.0.1"}, "proxy"),
        ("127.0.0.1", {"x-forwarded-for": "127.0.0.1"}, "proxy"),
        ("127.0.0.1", {"Forwarded": "for=192.0.2.7"}, "proxy"),
        ("127.0.0.1", {"origin": "http://localhost:3000"}, "web page"),
        ("127.0.0.1", {"origin": "null"}, "web page"),
        ("127.0.0.1", {"sec-fetch-site": "same-site"}, "web page"),
        ("127.0.0.1", {"host": "rebound.example:8000", "origin": "http://rebound.example:8000"}, "Host"),
        ("127.0.0.1", {"host": "localhost.example"}, "Host"),
        ("127.0.0.1", {"host": "[::1"}, "Host"),
    ],
)
async def test_with_no_keys_nobody_else_may(peer, headers, reason):
    reply = await post(headers, peer)
    assert reply.status_code == 403 and reason in reply.json()["error"]["message"]


async def test_behind_serves_haproxy_loopback_proves_nothing(monkeypatch):
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    assert (await post({})).status_code == 403


async def test_with_keys_only_an_admin_may_and_from_anywhere(tmp_path):
    (tmp_path / "keys.yaml").write_text("ann: a-key\nops: {key: o-key, admin: true}")
    keys = Keys("operator", str(tmp_path / "keys.yaml"))
    assert (await post({}, keys=keys)).status_code == 401
    assert (await post({"x-api-key": "a-key"}, keys=keys)).status_code == 403
    for key in ("o-key", "operator"):
        assert (await post({"x-api-key": key, "via": "1.1 edge"}, "192.0.2.7", keys)).text == "done"
