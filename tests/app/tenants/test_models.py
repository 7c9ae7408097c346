"""To a key, a model that it may not use does not exist."""

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from stopline.app.api.registry import ModelRegistry
from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import FailedModel
from tests.support.api import ScriptedService, said, serving
from tests.support.triton import grpc_client, make_inputs

KEYS = """\
ann: {key: a-key, models: [open, ann/*]}
bob: {key: b-key, models: bob/one}
cid: {key: c-key, models: []}
dot: d-key
"""
HIDDEN = ("hidden", "hidden-tuned", "bob/one")
ROUTES = [
    ("/v1/models/NAME", None),
    *((f"/v2/models/NAME{tail}", None) for tail in ("", "/config", "/stats", "/ready", "/versions/2")),
    ("/v2/models/NAME/generate", {"text_input": "x"}),
    ("/v2/models/NAME/infer", {"inputs": []}),
    ("/v2/repository/models/NAME/load", {}),
    ("/v2/repository/models/NAME/unload", {}),
    ("/v1/completions", {"prompt": "x"}),
    ("/v1/chat/completions", {"messages": said("x")}),
    ("/v1/responses", {"input": "x"}),
    ("/v1/messages", {"messages": said("x"), "max_tokens": 1}),
    ("/v1/messages/count_tokens", {"messages": said("x")}),
    ("/v1/embeddings", {"input": "x"}),
    ("/v1/rerank", {"query": "x", "documents": ["y"]}),
    ("/tokenize", {"prompt": "x"}),
    ("/detokenize", {"tokens": [1]}),
]


@pytest.fixture
async def api(tmp_path):
    for name in ("ann/one", "bob/one"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "adapter_config.json").write_text("{}")
    (file := tmp_path / "keys.yaml").write_text(KEYS)
    hidden = ScriptedService(model="hidden", lora_root=str(tmp_path), lora_adapters={"hidden-tuned": "/x"})
    other = ScriptedService(served_model_names=["first", "open"])
    async with serving(ModelRegistry(Settings.parse({}), [hidden, other]), None, file) as api:
        api.file, api.hidden, api.other = file, hidden, other
        api.http.headers["x-api-key"] = "a-key"
        yield api


async def test_every_route_answers_as_for_a_name_that_nobody_has(api):
    async def ask(path, body, name):
        if body is not None and "NAME" not in path:
            body = body | {"model": name}
        method = "GET" if body is None else "POST"
        headers = {"x-request-id": "same"}
        reply = await api.http.request(method, path.replace("NAME", name), json=body, headers=headers)
        return reply.status_code, reply.text.replace(name, "NAME")

    for path, body in ROUTES:
        status, text = await ask(path, body, "nothing")
        assert status >= 400 and "hidden" not in text and "bob" not in text
        assert [await ask(path, body, name) for name in HIDDEN] == [(status, text)] * len(HIDDEN), path


async def test_lists_and_defaults_hold_only_the_keys_models(api):
    async def listed(key):
        reply = await api.http.get("/v1/models", headers={"x-api-key": key})
        assert "hidden" not in reply.text
        return [each["id"] for each in reply.json()["data"]]

    assert {"first", "open", "ann/one"} <= set(await listed("a-key"))
    assert (await listed("b-key"), await listed("c-key")) == (["bob/one"], [])
    for reply in (await api.http.post("/v2/repository/index"), await api.http.get("/v2/models/stats")):
        assert "ann/one" in reply.text and "hidden" not in reply.text and "bob" not in reply.text
    refused = await api.http.post("/v1/embeddings", json={"model": "ann/one", "input": "x"})
    assert refused.status_code == 400 and "hidden" not in refused.text
    await api.http.post("/v1/completions", json={"prompt": "x"})
    await api.http.post("/v2/models/ensemble/generate", json={"text_input": "x"})
    refused = await api.http.post("/v1/completions", json={"prompt": "x"}, headers={"x-api-key": "c-key"})
    assert (len(api.other.requests), api.hidden.requests, refused.status_code) == (2, [], 404)


async def test_a_failure_does_not_name_an_adapters_base(api, caplog):
    settings = Settings.parse({"model": "hidden", "lora_adapters": {"ann/one": "/x"}})
    models = ModelRegistry(settings, [api.other, FailedModel(settings, "/models/hidden has no weights")])
    body, headers = {"model": "ann/one", "prompt": "x"}, {"x-api-key": "a-key"}
    async with serving(models, None, api.file) as broken:
        reply = await broken.http.post("/v1/completions", json=body, headers=headers)
        told = await broken.http.post("/v1/completions", json=body, headers={"x-api-key": "d-key"})
    assert (reply.status_code, "hidden" in reply.text, "hidden" in told.text) == (503, False, True)
    assert f"request {reply.headers['x-request-id']}: model 'ann/one' failed to load: /models" in caplog.text
    async with grpc_client(models, None, api.file) as client:
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE\] the model cannot answer"):
            await client.infer("ann/one", make_inputs(tritonclient.grpc, text_input="x"), headers=headers)


async def test_grpc_hides_the_same(api):
    headers, inputs = {"x-api-key": "a-key"}, make_inputs(tritonclient.grpc, text_input="x")
    async with grpc_client(api.service, None, api.file) as client:
        assert "hidden" not in str(await client.get_model_repository_index(headers=headers))
        assert not await client.is_model_ready("hidden", headers=headers)
        with pytest.raises(InferenceServerException, match="NOT_FOUND"):
            await client.infer("hidden", inputs, headers=headers)
        await client.infer("open", inputs, headers=headers)
