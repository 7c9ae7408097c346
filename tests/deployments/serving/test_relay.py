"""Which requests the relay takes from Serve's proxy, against a proxy that only tells its routes."""

import asyncio
import contextlib
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import JSONResponse

from stopline.deployments.channel.http import serve_http
from stopline.deployments.serving import relay
from tests.support.local_stage import LocalStage
from tests.support.waiting import eventually


class Proxy:
    def __init__(self):
        self.routes = {"/": "stopline", "/other": "theirs", "/other/llm": "stopline"}
        self.is_draining = False
        self.open = []

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/-/routes":
            await JSONResponse(self.routes, 503 if self.is_draining else 200)(scope, receive, send)
            return
        self.open.append(scope["path"])
        await JSONResponse("proxy")(scope, receive, send)
        self.open.remove(scope["path"])


@pytest.fixture
async def served(monkeypatch):
    answers, proxy = asyncio.Event(), Proxy()
    answers.set()

    async def ingress(scope, receive, send):
        await answers.wait()
        await JSONResponse(f"ingress at {scope['root_path']}/")(scope, receive, send)

    def discover(name):
        listings = stage.listings if name == "stopline" else {}
        return SimpleNamespace(subscribe=lambda _, update: update(listings), close=lambda: None)

    monkeypatch.setattr(relay, "_READ_ROUTES_EVERY_S", 0.01)
    monkeypatch.setattr(relay, "CoordinatorClient", str)
    monkeypatch.setattr(relay, "Discovery", discover)
    with contextlib.closing(LocalStage("Ingress")) as stage:
        await stage.add(serve_http(ingress))
        app = relay.Relay(proxy)
        await eventually(lambda: app._match("/")[1])
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test:1") as http:

            async def get(path):
                return (await http.get(path)).json()

            yield SimpleNamespace(get=get, proxy=proxy, stage=stage, answers=answers, app=app)
        app._following.cancel()


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        ("/v1/models", "ingress at /"),
        ("/otherwise", "ingress at /"),
        ("/other", "proxy"),
        ("/other/v1/models", "proxy"),
        ("/other/llm/v1/models", "ingress at /other/llm/"),
        ("/-/healthz", "proxy"),
    ],
)
async def test_a_request_goes_where_serve_would_send_it(served, path, answer):
    assert await served.get(path) == answer


async def test_a_new_application_has_its_route_at_once(served):
    served.proxy.routes["/new"] = "new"
    assert await served.get("/new") == "proxy"


async def test_with_no_ingress_replica_serve_holds_the_request(served):
    served.stage.servers[0].leave()
    await eventually(lambda: not served.app._match("/")[1])
    assert await served.get("/v1/models") == "proxy"


async def test_a_draining_proxy_counts_a_request_for_as_long_as_one_is_relayed(served):
    served.answers.clear()
    asking = asyncio.create_task(served.get("/v1/models"))
    served.proxy.is_draining = True
    await eventually(lambda: served.proxy.open == ["/"])  # and never another application's
    served.answers.set()
    assert await asking == "ingress at /"
    await eventually(lambda: not served.proxy.open)
