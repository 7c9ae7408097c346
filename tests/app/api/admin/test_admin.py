"""The admin routes, through the commands that call them."""

import asyncio
import json
import time

import pytest
from tritonclient.utils import InferenceServerException

from stopline.app.api.registry import ModelRegistry
from stopline.app.cli.main import main
from stopline.app.graph.settings import API_KEY_VARIABLE, Settings
from stopline.app.ingress.service import UNLOADED, FailedModel
from stopline.deployments.fleet.scaling.scaler import Decision
from stopline.deployments.messages.errors import ServingError
from tests.support.api import ScriptedService, serving
from tests.support.fleet_state import ScriptedControl, make_group, make_state, serving_admin
from tests.support.triton import grpc_client


@pytest.fixture
async def server():
    models = [{"model": "chat", "max_replicas": 4, "token_target_s": 0.02}, {"model": "z", "min_replicas": 0}]
    state = make_state(models=models, otlp_traces_endpoint="https://user:secret@collector")
    async with serving_admin(state) as server:
        yield server


@pytest.fixture
def run(capsys):
    async def run(*arguments):
        return await asyncio.to_thread(main, list(map(str, arguments))), "".join(capsys.readouterr())

    return run


async def test_status_shows_each_model_and_group(server, run):
    load = {"running": 12, "waiting": 3, "kv_use": 0.5, "hit_rate": 0.25, "adapters": ["sql", "\x1b[2J"]}
    server.groups += [
        make_group("g1", "chat", weight_version="step-7", **load),
        make_group("g2", "chat", state="starting"),
    ]
    server.decisions["chat"] = Decision(2, "first tokens are late", time.time() - 600)
    server.latencies["chat"] = {"token_s": {"count": 9, "p50": 0.012, "p90": 0.025, "p99": 0.03}}
    status, output = await run("status", server.url)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0 and lines[0] == "chat: serving" and "z: idle" in lines
    assert r"g1 10.0.0.7 serving mixed step-7 12 3 50% 25% sql, \x1b[2J" in lines
    assert "Latency later tokens p50 12 ms, p90 25 ms, target 20 ms" in lines
    assert "Scaler 10 min ago, first tokens are late" in lines

    _, output = await run("status", "--json", f"127.0.0.1:{server.port}/v1/")
    assert json.loads(output)["models"][0]["settings"]["device"] == "cpu", "what auto chose"
    assert "secret" not in output


async def test_status_does_not_need_the_manager(server):
    async def lost():
        raise ServingError("unavailable", "it was restarted")

    server.control.watch = lost
    status = (await server.http.get("/admin/status")).raise_for_status().json()
    assert len(status["models"]) == 2 and status["change"] is None


async def test_apply_follows_the_change_and_exits_with_its_reason(server, run, tmp_path):
    (file := tmp_path / "fleet.yaml").write_text(f"model: chat\nmax-n: 2\nport: {server.port}")
    control = server.control
    control.changes = [{"action": "roll", "model": "chat", "settings": {"dtype": {"from": None, "to": "x"}}}]
    status, output = await run("apply", file, "--dry-run")
    assert status == 0 and "chat rolls" in output and 'dtype: unset -> "x"' in output
    control.steps, control.error = ["starting", "going back"], "out of memory"
    status, output = await run("apply", file, server.url)
    assert status == 1 and output.count("going back") == 1 and output.endswith("stopline: out of memory\n")
    assert control.asked == [({"model": "chat", "max_n": 2}, True), ({"model": "chat", "max_n": 2}, False)]


async def test_a_misspelt_dry_run_applies_nothing(server):
    reply = await server.http.post("/admin/apply", json={"settings": {"model": "m"}, "dryrun": True})
    assert reply.status_code == 400 and not server.control.asked


async def test_every_route_is_guarded(server):
    for method, path in (("GET", "status"), ("POST", "apply"), ("GET", "changes/1")):
        reply = await server.http.request(
            method, f"/admin/{path}", headers={"origin": "https://other.example"}
        )
        assert reply.status_code == 403


async def test_the_commands_send_the_key_or_ask_for_it(run, monkeypatch):
    async with serving_admin(make_state(model="m"), api_key="schlüssel") as server:
        assert API_KEY_VARIABLE in (await run("status", server.url))[1]
        monkeypatch.setenv(API_KEY_VARIABLE, "schlüssel")
        assert (await run("status", server.url))[0] == 0
    assert "cannot reach" in (await run("status", server.url))[1]


@pytest.fixture
def models():
    service = ScriptedService(served_model_names="first,alias")
    models = ModelRegistry(
        service.settings, [service, FailedModel(Settings.parse({"model": "off"}), UNLOADED)]
    )
    models.control = ScriptedControl()
    return models


async def test_triton_loads_and_unloads_listed_models_for_admins(models, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("ann: a-key\nops: {key: o-key, admin: true}")
    async with serving(models, keys_file=keys) as api:

        async def ask(key, path):
            return (
                await api.http.post(f"/v2/repository/models/{path}", headers={"x-api-key": key})
            ).status_code

        assert [await ask("a-key", path) for path in ("first/load", "off/load", "first/unload")] == [
            200,
            403,
            403,
        ]
        assert [await ask("o-key", path) for path in ("other/load", "ensemble/unload")] == [404, 400]
        assert [await ask("o-key", path) for path in ("off/load", "alias/unload")] == [200, 200]
    assert models.control.asked == [("load", "off"), ("unload", "first")]


async def test_over_grpc_too(models):
    async with grpc_client(models) as rpc:
        await rpc.unload_model("first")
        await rpc.load_model("off")
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            await rpc.unload_model("first", headers={"x-forwarded-for": "192.0.2.7"})
    assert models.control.asked == [("unload", "first"), ("load", "off")]


async def test_replies_are_counted_by_route_and_status_and_the_version_names_libraries():
    counted = []
    async with serving(ScriptedService(), count_response=lambda *labels: counted.append(labels)) as api:
        assert {"python", "ray", "transformers"} <= (await api.http.get("/version")).json()[
            "libraries"
        ].keys()
        await api.http.get("/v2/models/anything/config")
        await api.http.get("/anything")
    assert counted == [("/version", 200), ("/v2/models/{model}/config", 404), ("", 404)]
