"""The simulated engine as users meet it: its settings, its answers and its rank."""

import asyncio
import contextlib
import json
import re
import shutil
from pathlib import Path

import msgspec
import psutil
import pytest

from stopline.app.cli.check import run
from stopline.app.cli.serve.addresses import Addresses
from stopline.app.cli.serve.console import make_banner
from stopline.app.graph.preflight import preflight, settle
from stopline.app.graph.settings import Settings
from stopline.deployments.engine.simulated.backend import SimulatedBackend
from stopline.deployments.engine.simulated.config import Profile, SimulatedSpec
from stopline.deployments.messages import Reasoning
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from tests.support.api import said, serving
from tests.support.local import LocalService
from tests.support.local_group import LocalGroup
from tests.support.reciter import EOS, IDS, PIECES
from tests.support.sequences import Driver, recite, start_group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]


def simulated(model, **settings):
    return Settings.parse({"model": str(model), "engine": "simulated", **settings})


@pytest.fixture(scope="module")
def weightless(reciter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return shutil.copytree(reciter, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
async def api():
    checked = settle(simulated(MODEL, simulated_profile="instant", max_seq_len=20_000), has_gpus=False)
    with contextlib.closing(LocalService(*checked)) as service:
        service.group.step_s = 0
        async with serving(service) as api:
            yield api


@pytest.fixture(scope="module")
async def driver(weightless):
    model, engine = (
        ModelConfig(model=str(weightless)),
        simulated("x", simulated_profile="instant").backend_part(),
    )
    spec = SimulatedSpec(model=model, engine=engine, max_seq_len=512, vocab_size=len(PIECES), link_path="")
    driver = Driver()
    driver.engine = LocalGroup(SimulatedBackend(spec), driver.on_step)
    driver.engine.step_s = 0
    yield driver
    driver.engine.close()


async def chat(api, text="Hello", **fields):
    return (await api.http.post("/v1/chat/completions", json={"messages": said(text), **fields})).json()


@pytest.mark.parametrize("given", [' {"base_ms": 20}\n', {"base_ms": 20}])
def test_numbers_that_are_left_out_are_zero_or_ample(given):
    profile = simulated("x", simulated_profile=given).profile
    assert profile == Profile(base_ms=20, prefill_token_ms=0, kv_tokens=2_000_000, startup_s=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"simulated_profile": "h100"}, "give llama-8b-h100 or instant, or a JSON object"),
        ({"simulated_profile": "{base_ms: 1}"}, "it is not JSON"),
        ({"simulated_profile": '{"base": 1}'}, "unknown key 'base'; the keys are base_ms, "),
        ({"simulated_profile": '{"base_ms": -1}'}, "base_ms: .* greater than or equal to 0"),
        ({"simulated_profile": '{"base_ms": NaN}'}, "base_ms: "),
        ({"simulated_profile": '{"startup_s": 2000}'}, "less than start_timeout_s"),
        ({"simulated_profile": "instant", "engine": "pytorch"}, "set engine=simulated"),
        ({"device": "cuda"}, "uses no GPU"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size is not a setting of engine=simulated"),
        ({"kv_cache_memory": "1GiB"}, "kv_cache_memory is not a setting"),
        ({"lora_root": "/"}, "lora_root is not a setting"),
        ({"quantization": "int8"}, "quantization is not a setting"),
        ({"task": "embed"}, "engine=simulated cannot serve a model with task=embed"),
    ],
)
def test_wrong_settings_are_refused_by_name(reciter, settings, message):
    with pytest.raises(StartupError, match=message):
        preflight(simulated(reciter, **settings))


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({}, 1_000_000),
        ({"max_seq_len": 100_000}, 100_000),
        ({"max_seq_len": 100_000, "simulated_profile": {"kv_tokens": 1000}}, 1000),
    ],
)
def test_it_needs_no_weights_and_only_its_cache_bounds_its_context(weightless, settings, context):
    [(_, info)] = preflight(simulated(weightless, **settings))
    assert (info.max_seq_len, info.weight_digests) == (context, {})


def test_it_takes_no_gpu_and_says_that_its_text_means_nothing(weightless):
    model = settle(simulated(weightless), has_gpus=True)
    assert (model.settings.device, model.settings.max_batch_size) == ("cpu", 256)
    assert model.info.fingerprint.endswith("simulated_text_means_nothing")
    banner = make_banner([model], Addresses("127.0.0.1", 8000, 8001), Path(), has_key=False)
    assert "simulated (llama-8b-h100): its text means nothing" in banner


async def test_its_rank_has_no_torch_even_after_a_grammar(weightless):
    group = await start_group(weightless, engine="simulated")
    try:
        answer = await group.run(recite("1", grammar='start: "ab"', sampling={"presence_penalty": 1}))
        ranks = psutil.Process(group.engine.pid).children(recursive=True)
        files = [each.path for rank in ranks for each in rank.memory_maps()]
    finally:
        await group.engine.close()
    assert answer.token_ids[-1] == EOS
    assert any("llguidance" in path for path in files)
    assert not any("libtorch" in path for path in files)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"sampling": {"temperature": 1, "seed": -3}},
        {"sampling": {"temperature": 1, "seed": 5, "frequency_penalty": 1, "min_tokens": 150}},
        {"reasoning": Reasoning(is_open=True, closing_ids=(IDS["</think>"], IDS["\n\n"]))},
    ],
)
async def test_a_resumed_answer_goes_on_exactly_to_its_own_end(driver, fields):
    request = recite("1", 510, **fields)
    whole = (await driver.run(request)).token_ids
    assert whole[-2:] == [IDS["."], EOS]
    assert len(whole) > request.sampling.min_tokens
    assert (IDS["</think>"] in whole) == ("reasoning" in fields)
    cuts = [1, whole.index(IDS["."]) + 1, whole.index(IDS["."]) + 2, len(whole) - 1]
    rests = await driver.run_all(*(msgspec.structs.replace(request, output_ids=whole[:cut]) for cut in cuts))
    assert [rest.token_ids for rest in rests] == [whole[cut:] for cut in cuts]


async def test_a_limit_is_the_length_and_the_text_follows_from_the_prompt_and_seed(api):
    first, again, other = [await chat(api, text, max_tokens=300, seed=1, n=2) for text in ("a", "a", "b")]
    texts = [each["message"]["content"] for reply in (first, other) for each in reply["choices"]]
    assert again["choices"] == first["choices"]
    assert len(set(texts)) == 4
    assert all(re.fullmatch(r"[a-z .]+", text) for text in texts)
    assert first["usage"]["completion_tokens"] == 600
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 16
    assert "means_nothing" in first["system_fingerprint"]


@pytest.mark.parametrize("temperature", [0, 1])
async def test_tools_are_called_only_when_required(api, temperature):
    fields = {"tools": TOOLS, "temperature": temperature, "seed": 1}
    [free], [forced] = [
        (await chat(api, tool_choice=each, **fields))["choices"] for each in ("auto", "required")
    ]
    assert (free["finish_reason"], forced["finish_reason"]) == ("stop", "tool_calls")
    assert isinstance(json.loads(forced["message"]["tool_calls"][0]["function"]["arguments"])["city"], str)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {"regex": "( [a-z]+)+!"}}, "no way to end"),
        ({"structured_outputs": {"regex": "x"}, "bad_words": ["x"]}, "No token is left"),
    ],
)
async def test_what_it_cannot_answer_is_refused(api, fields, message):
    assert message in (await chat(api, **fields))["error"]["message"]


async def test_beams_are_refused_by_name(api):
    reply = await api.http.post("/v2/models/ensemble/generate", json={"text_input": "a", "beam_width": 2})
    assert "beam_width is not available here" in reply.json()["error"]


async def test_an_agents_cap_is_not_taken_for_a_length(api):
    assert (await chat(api, max_tokens=17_000))["choices"][0]["finish_reason"] == "stop"


async def test_stopline_check_passes_and_says_what_it_has_tested(api, capsys, monkeypatch):
    quick = run.CHECKS.keys() - {"mixed batch", "random mixes", "no max_tokens", "cancellation"}
    monkeypatch.setattr(run, "CHECKS", {name: run.CHECKS[name] for name in sorted(quick)})
    status = await asyncio.to_thread(run.check, api.url, None, "Once")
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert "- Engine: simulated" in printed
    assert re.findall(r"\| (.+?) +\| skip", printed) == ["one BOS", "the model's own end"]
