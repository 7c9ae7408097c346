"""Several models behind one set of APIs."""

import pytest

from stopline.app.api import handle
from stopline.app.api.registry import ModelRegistry
from stopline.app.graph.settings import Settings
from stopline.app.ingress.service import FailedModel
from tests.support.api import ScriptedService, said, serving

CHAT = {"messages": said("hi"), "max_tokens": 5}


@pytest.fixture
async def api():
    first = ScriptedService(model="team/first")
    second = ScriptedService(model="team/first", served_model_names="second,2nd")
    broken = FailedModel(Settings.parse({"model": "broken"}), "it has no weights")
    async with serving(ModelRegistry(Settings.parse({}), [first, second, broken])) as api:
        api.counts = lambda: [len(first.requests), len(second.requests)]
        api.second = second
        yield api


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "hi"}),
    ],
)
async def test_a_request_chooses_its_model(api, path, body):
    async def ask(name):
        return await api.http.post(path, json={**body, "model": name})

    assert (await ask("2nd")).json()["model"] == "second"
    assert api.counts() == [0, 1]
    assert (await ask("team/first")).json()["model"] == "team/first"
    assert api.counts() == [1, 1]
    unknown, broken = await ask("third"), await ask("broken")
    assert (unknown.status_code, broken.status_code) == (404, 503)
    assert "team/first, second, broken, 2nd" in unknown.text
    assert "it has no weights" in broken.text


async def test_triton_chooses_by_path_and_the_handle_by_field(api):
    await api.http.post("/v2/models/second/generate", json={"text_input": "hi", "max_tokens": 1})
    await handle.generate(api.service, {"prompt": "hi", "model": "second"})
    assert api.counts() == [0, 2]
    await api.http.post("/v2/models/ensemble/generate", json={"text_input": "hi", "max_tokens": 1})
    await handle.generate(api.service, {"prompt": "hi"})
    assert api.counts() == [2, 2]


async def test_lists_and_readiness_are_for_each_model(api):
    api.second.ready = False
    listed = (await api.http.get("/v1/models")).json()["data"]
    assert [model["id"] for model in listed] == ["team/first", "second", "2nd"]
    index = {each["name"]: each for each in (await api.http.post("/v2/repository/index")).json()}
    assert [index[name]["state"] for name in ("ensemble", "second")] == ["READY", "UNAVAILABLE"]
    assert index["broken"]["reason"] == "it has no weights"
    assert (await api.http.get("/health")).is_success
    assert not (await api.http.get("/v2/models/second/ready")).is_success


async def test_the_index_keeps_a_failures_cause_from_a_key_that_names_its_models(api, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("ann: {key: a-key, models: [broken]}\nbob: b-key")
    async with serving(api.service, keys_file=keys) as guarded:
        for key, is_told in (("a-key", False), ("b-key", True)):
            index = await guarded.http.post("/v2/repository/index", headers={"x-api-key": key})
            assert "broken" in index.text and ("no weights" in index.text) == is_told
