"""The way from Serve's proxy to the ingress, and the loss of what it stands on."""

import contextlib

import httpx
import psutil
import pytest
import ray

from tests.graph.test_cancelling import HOG, engine_is_free
from tests.support.waiting import wait_for


def is_relayed(server):
    """Serve's own way gives a request an id of its own, with dashes."""
    with contextlib.suppress(httpx.TransportError):
        reply = server.http.get("/health")
        return reply.is_success and "-" not in reply.headers["x-request-id"]
    return False


def test_a_clients_request_id_comes_back_once(server):
    wait_for(lambda: is_relayed(server), 30, "the relay")
    reply = server.http.post("/v1/completions", json={"prompt": "1"}, headers={"X-Request-Id": "mine"})
    assert reply.headers.get_list("x-request-id") == ["mine"]


def test_a_dead_proxys_requests_end_and_another_finds_the_ingress_through_a_new_coordinator(server):
    [proxy] = [
        each
        for each in psutil.Process().children(recursive=True)
        if each.status() != psutil.STATUS_ZOMBIE and "ProxyActor" in each.cmdline()[0]
    ]
    ray.kill(ray.get_actor("coordinator of default", "stopline"))
    with server.http.stream("POST", "/v1/completions", json={**HOG, "stream": True}) as stream:
        assert stream.is_success
        proxy.kill()
        with pytest.raises(httpx.TransportError):
            stream.read()
    wait_for(lambda: is_relayed(server), 90, "another proxy")
    wait_for(lambda: engine_is_free(server), 30, "the engine to be freed")
