"""Adapters through the APIs and the whole pipeline, against peft."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import tritonclient.grpc
from safetensors.torch import load_file, save_file

from stopline.app.api import handle
from stopline.app.api.registry import ModelRegistry
from stopline.app.graph.settings import Settings
from stopline.deployments.engine.lora.files import CONFIG, WEIGHTS
from stopline.deployments.messages import TextPrompt
from tests.support.adapters import save_adapter
from tests.support.api import ScriptedService, said, serving
from tests.support.local import local_service
from tests.support.reciter import write_babbler
from tests.support.triton import grpc_client, make_inputs

PROMPT = [*range(270, 290)] * 2
GREEDY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    base, root = write_babbler(folder / "base"), folder / "root"
    places = {"listed": folder / "listed", "a": root / "a", "team/b": root / "team/b"}
    models = {
        name: save_adapter(base, place, seed, target_modules=".*_proj")
        for seed, (name, place) in enumerate(places.items())
    }
    return SimpleNamespace(base=base, root=root, places=places, models=models)


@pytest.fixture(scope="module")
async def api(made):
    settings = {"lora_adapters": {"listed": str(made.places["listed"])}, "lora_root": str(made.root)}
    options = {"served_model_names": "base", "max_loras": 2, "prompt_lookup_tokens": 3, "max_seq_len": 256}
    with local_service(made.base, **settings, **options) as service:
        async with serving(ModelRegistry.of(service)) as api:
            api.fleet, api.service = api.service, service
            yield api


@pytest.fixture
def spare(made):
    """A copy of `a`, named `spare`."""
    yield shutil.copytree(made.root / "a", made.root / "spare")
    shutil.rmtree(made.root / "spare")


async def predict(api, model, prompt=PROMPT, **options):
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "pad_token_id": 0, **options}
    return await api.service.detokenize(model.generate(torch.tensor([prompt]), **options)[0].tolist())


async def complete(api, name, **fields):
    reply = await handle.generate(api.fleet, {**GREEDY, "model": name, "echo": True, **fields})
    return reply["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def edit_weights(folder, edit):
    save_file(
        edit({name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS
    )


async def test_more_adapters_than_fit_share_the_engine_but_no_cached_block(api, made):
    expected = {name: await predict(api, model) for name, model in made.models.items()}
    with made.models["a"].disable_adapter():
        expected["base"] = await predict(api, made.models["a"])
    assert len(set(expected.values())) == 4
    for cached in (0, 32):
        answers = await asyncio.gather(*(complete(api, name) for name in expected))
        assert answers == [(text, cached) for text in expected.values()]


async def test_the_fingerprint_follows_an_adapters_files(api, made, spare):
    async def fingerprint(name):
        reply = await api.http.post("/v1/completions", json={"model": name, "prompt": "a", "max_tokens": 1})
        return reply.json()["system_fingerprint"]

    base, original, copy = [await fingerprint(name) for name in ("base", "a", "spare")]
    shutil.copyfile(made.places["listed"] / WEIGHTS, spare / WEIGHTS)
    assert original == copy and len({base, original, await fingerprint("spare")}) == 3


async def test_beams(api, made):
    body = {"text_input": "hi", "max_tokens": 12, "beam_width": 3, "exclude_input_in_output": False}
    texts = (await api.http.post("/v2/models/a/generate", json=body)).json()["text_output"]
    prompt = [token.id for token in await api.service.tokenize(TextPrompt("hi"))]
    assert texts[0] == await predict(api, made.models["a"], prompt, num_beams=3)


async def test_a_stream_resumes_with_its_adapter(api, made):
    chunks = handle.stream(api.fleet, {**GREEDY, "model": "a", "echo": True, "max_tokens": 40})
    text = (await anext(chunks))["text"]
    api.service.break_engine()
    text += "".join([chunk["text"] async for chunk in chunks])
    assert api.service.group.submitted[0].output_ids
    assert text == await predict(api, made.models["a"], max_new_tokens=40)


async def test_a_rewritten_adapter_serves_new_requests_and_never_part_of_an_old_one(api, made, spare):
    streams = [handle.stream(api.fleet, {**GREEDY, "model": "spare", "max_tokens": n}) for n in (30, 200)]
    texts = [chunk["text"] for chunk in await asyncio.gather(*map(anext, streams))]
    shutil.copyfile(made.places["listed"] / WEIGHTS, spare / WEIGHTS)
    assert (await complete(api, "spare"))[0] == await predict(api, made.models["listed"])
    text = texts[0] + "".join([chunk["text"] async for chunk in streams[0]])
    assert text == (await complete(api, "a", max_tokens=30, echo=False))[0]
    api.service.break_engine()
    with pytest.raises(RuntimeError, match="changed on disk"):
        _ = [chunk async for chunk in streams[1]]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda all_: {name: each[:, :9].clone() for name, each in all_.items()}, "for another model"),
        (
            lambda all_: {name.replace("s.1", "s.7"): each for name, each in all_.items()},
            "changes model.layers.7",
        ),
        (lambda all_: {name: each / 0 for name, each in all_.items()}, "values for"),
        (lambda all_: all_ | {"base_model.model.model.norm.weight": torch.zeros(64)}, "replaces the model's"),
        (lambda all_: {name: each * 1e30 for name, each in all_.items()}, "logits are not finite"),
    ],
)
async def test_a_bad_adapter_harms_no_other_request(api, made, spare, edit, cause):
    edit_weights(spare, edit)
    expected = await predict(api, made.models["a"])
    bad = api.http.post("/v1/completions", json={**GREEDY, "model": "spare", "prompt": PROMPT * 5})
    reply, (text, _) = await asyncio.gather(bad, complete(api, "a"))
    assert cause in reply.json()["error"]["message"]
    assert text == expected == (await complete(api, "a", cache_salt=cause))[0]


async def test_every_api_chooses_an_adapter_by_name(api):
    chat = {"messages": said("hi"), "max_tokens": 1}
    bodies = {"completions": GREEDY, "chat/completions": chat, "messages": chat}
    for path, body in (bodies | {"responses": {"input": "hi", "max_output_tokens": 16}}).items():
        assert (await api.http.post(f"/v1/{path}", json={**body, "model": "team/b"})).json()[
            "model"
        ] == "team/b"
    await api.http.post("/v2/models/team/b/generate", json={"text_input": "hi", "max_tokens": 1})
    async with grpc_client(api.fleet) as client:
        await client.infer("team/b", make_inputs(tritonclient.grpc, text_input="hi", max_tokens=1))
    assert [each.adapter.name for each in api.service.group.submitted[-6:]] == ["team/b"] * 6


async def test_the_lists_show_what_is_there_now(api, spare):
    listed = (await api.http.get("/v1/models")).json()["data"]
    adapters = ["listed", "a", "spare", "team/b"]
    assert [each["id"] for each in listed if each.get("parent") == "base"] == adapters
    assert [each["name"] for each in (await api.http.post("/v2/repository/index")).json()][-4:] == adapters
    unknown = await api.http.post("/v1/completions", json={**GREEDY, "model": "../listed"})
    assert (unknown.status_code, ", ".join(adapters) in unknown.text) == (404, True)


async def test_models_that_share_a_root_each_get_their_own_adapters(made, spare):
    services = [ScriptedService(model=name, lora_root=str(made.root)) for name in ("team/other", "team/base")]
    fleet = ModelRegistry(Settings.parse({}), services)
    await handle.generate(fleet, {"prompt": "hi", "model": "spare"})
    assert [len(service.requests) for service in services] == [0, 1]
    (spare / CONFIG).write_text(json.dumps({"base_model_name_or_path": "third"}))
    with pytest.raises(RuntimeError, match="base_model_name_or_path"):
        await handle.generate(fleet, {"prompt": "hi", "model": "spare"})
