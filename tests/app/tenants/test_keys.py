"""Named keys, their limits and their usage, over real sockets."""

import asyncio
import contextlib

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.deployments.fleet.tables import broker
from stopline.deployments.observability import metrics
from tests.support.api import END, HANG, ScriptedService, serving
from tests.support.local import RecordingMeter, scripted_pipeline
from tests.support.triton import grpc_client, make_inputs
from tests.support.waiting import eventually

KEYS = """\
ann: a-key
bob: {key: [b-key, b-next], max_concurrent_requests: 1}
cid: {key: c-key, tokens_per_minute: 60}
ops: {key: o-key, admin: true}
"""


@pytest.fixture
def keys_file(tmp_path):
    (tmp_path / "keys.yaml").write_text(KEYS)
    return tmp_path / "keys.yaml"


@pytest.fixture
async def api(keys_file):
    inner, meter = ScriptedService(api_keys_file=str(keys_file), max_open_requests=4), RecordingMeter()
    ledger = Ledger(inner.settings, meter)
    async with serving(
        scripted_pipeline(inner, ledger), "operator", keys_file, reserve=ledger.reserve
    ) as api:
        api.inner, api.meter, api.ledger = inner, meter, ledger
        yield api


def ask(api, key, path="/v1/completions", **body):
    return api.http.post(path, json=body or {"prompt": "x"}, headers={"x-api-key": key})


@contextlib.asynccontextmanager
async def holding(api, *keys):
    api.inner.script = [HANG]
    held = [asyncio.create_task(ask(api, key)) for key in keys]
    await eventually(lambda: api.inner.num_open == len(keys))
    api.inner.script = [END]
    yield
    for task in held:
        task.cancel()
    await eventually(lambda: api.inner.num_open == 0)


async def test_a_request_runs_in_its_keys_name_and_the_file_is_reread(api, keys_file, caplog):
    async def statuses(*keys):
        return [(await ask(api, key)).status_code for key in keys]

    assert await statuses("a-key", "b-key", "b-next", "operator", "ann", "") == [200] * 4 + [401] * 2
    assert [request.tenant for request in api.inner.requests] == ["ann", "bob", "bob", ""]
    assert "wrong" in (await ask(api, "ann")).text
    assert "missing" in (await ask(api, "")).text

    keys_file.write_text("dot: d-key")
    assert await statuses("a-key", "d-key") == [401, 200]
    keys_file.write_text("dot: [d-key, new-secret")
    assert await statuses("new-secret", "d-key") == [401, 200]
    keys_file.unlink()
    assert await statuses("", "d-key") == [401, 401]
    assert caplog.text.count("still in the file") == 2
    keys_file.write_text("")
    assert await statuses("", "d-key", "operator") == [401, 401, 200]


async def test_a_refusal_has_its_id_where_each_sdk_looks(api):
    headers = (await ask(api, "wrong", "/v1/messages")).headers
    assert headers["request-id"] == headers["x-request-id"]


async def test_only_admins_see_or_touch_what_concerns_every_tenant(api):
    for path in ("/metrics", "/reset_prefix_cache"):  # which this app lacks
        statuses = [(await ask(api, key, path)).status_code for key in ("a-key", "o-key", "operator")]
        assert statuses == [403, 404, 404]


async def test_concurrent_requests_are_limited_for_each_tenant(api):
    async with holding(api, "b-key"):
        refused = await ask(api, "b-next")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "max_concurrent_requests" in refused.text
        assert (await ask(api, "b-key", "/tokenize")).status_code == 429
        assert (await ask(api, "a-key")).status_code == 200
    rows = {"text_input": ["x", "y", "z"], "top_k": [1, 2, 3]}
    assert (await ask(api, "b-key", "/v2/models/ensemble/generate", **rows)).status_code == 200
    assert sum(api.meter.values[metrics.TENANT_REFUSALS, "bob"]) == 2
    assert sum(api.meter.values[metrics.TENANT_REQUESTS, "bob"]) == 2


async def test_no_tenant_can_fill_the_ingress(api):
    async with holding(api, *["a-key"] * 3):
        assert [(await ask(api, key)).status_code for key in ("a-key", "c-key")] == [429, 200]


async def test_tokens_come_back_when_retry_after_says(api, monkeypatch):
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(broker, "time", clock)
    assert (await ask(api, "c-key")).status_code == 200
    api.ledger.charge("cid", 90)
    refused = await ask(api, "c-key")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "31")
    clock.now = 29
    assert (await ask(api, "c-key")).status_code == 429
    clock.now = 31
    assert (await ask(api, "c-key")).status_code == 200


async def test_grpc_has_the_same_keys_and_limits_and_a_stream_loses_a_revoked_key(api, keys_file):
    inputs = make_inputs(tritonclient.grpc, text_input="x")

    async def requests():
        yield {"model_name": "ensemble", "inputs": inputs}
        await eventually(lambda: api.inner.requests)
        keys_file.write_text(KEYS.replace("a-key", "another"))
        yield {"model_name": "ensemble", "inputs": inputs}

    async with grpc_client(api.service, None, keys_file) as client:
        stream = client.stream_infer(requests(), headers={"authorization": "Bearer a-key"})
        assert [error and error.message() async for _, error in stream] == [None, "wrong API key"]
        assert [request.tenant for request in api.inner.requests] == ["ann"]
        async with holding(api, "b-key"):
            with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*retry in 1 s"):
                await client.infer("ensemble", inputs, headers={"x-api-key": "b-key"})
