"""Runs the manual's `curl` and Python examples as printed, on a real model, with only the port changed."""

import asyncio
import collections
import json
import re
import subprocess

import pytest

from stopline.deployments.messages.config import ModelConfig
from tests.support.adapters import save_adapter
from tests.support.api import events, serving
from tests.support.doc_pages import HTTP_ADDRESS, PAGES, find_examples, run_python
from tests.support.local import local_service
from tests.support.local_pooling import local_pooler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEED_RAY = {"ray", "tritonclient"}  # tests/graph/test_doc_examples.py runs these

# A curl command goes on over escaped line breaks, and those within single quotes.
CURL = re.compile(r"^curl (?:'[^']*'|\\\n|[^'\n])*", re.MULTILINE)
STRICT_CURL = "curl() { command curl --silent --show-error --fail-with-body --noproxy '*' \"$@\"; }"


def find_imports(example):
    return set(re.findall(r"^(?:from|import) (\w+)", example.code, re.MULTILINE))


def each(examples):
    return pytest.mark.parametrize("example", examples, ids=lambda example: example.place)


EXAMPLES = list(find_examples(*PAGES))
ALL_CURLS = [example for example in EXAMPLES if CURL.search(example.code)]
POOLING_CURLS = [example for example in ALL_CURLS if re.search("/v1/(embeddings|rerank)", example.code)]
ADAPTER_CURLS = [example for example in ALL_CURLS if "--lora-adapters" in example.code]
CURLS = [example for example in ALL_CURLS if example not in POOLING_CURLS + ADAPTER_CURLS]
CLIENTS = [
    example
    for example in EXAMPLES
    if example.language == "python" and "localhost" in example.code and not find_imports(example) & NEED_RAY
]


class Overheard:
    """A service that keeps what the model said in its last answer."""

    def __init__(self, service):
        self._service = service
        self.said = ""

    def __getattr__(self, name):
        return getattr(self._service, name)

    async def generate(self, request, delivered=None):
        self.said = ""
        async for delta in self._service.generate(request, delivered):
            if delta.index == 0:
                self.said += delta.text + "".join(call.arguments for call in delta.tool_calls)
            yield delta

    def find_words_not_in(self, output):
        said, self.said = self.said, ""
        return [word for word in re.findall(r"\w+", said) if word not in output]


def read_strings(reply):
    """A reply's text, with the pieces that a stream sends under one key joined again."""
    by_key = collections.defaultdict(str)

    def note(pairs):
        for key, value in pairs:
            by_key[key] += value if isinstance(value, str) else ""

    for event in events(reply):
        json.loads(json.dumps(event), object_pairs_hook=note)
    return " ".join(by_key.values()) or reply


@pytest.fixture(scope="module")
async def api():
    with local_service(MODEL, max_seq_len=512) as service:
        async with serving(Overheard(service)) as api:
            yield api


@pytest.fixture(scope="module")
async def default_api():
    """The replies in the manual are the default model's, which is too large to download for this alone."""
    from huggingface_hub import try_to_load_from_cache

    model = ModelConfig().model
    if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
        pytest.skip(f"needs {model}, which the first `serve run app:build` downloads")
    with local_service(model, max_seq_len=128) as service:
        async with serving(service) as api:
            yield api


def aim(code, api):
    assert HTTP_ADDRESS.search(code), "an example calls the address that `stopline serve` opens"
    return HTTP_ADDRESS.sub(f"127.0.0.1:{api.port}", code)


async def run_curl(command, api):
    script = f"{STRICT_CURL}\n{aim(command, api)}"
    result = await asyncio.to_thread(
        subprocess.run, ["bash", "-o", "pipefail", "-c", script], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr + result.stdout
    return result.stdout


def test_the_examples_are_found():
    pages = {example.place.partition(":")[0] for example in CURLS + CLIENTS}
    assert pages >= {"README.md", "tutorial.md", "openai.md", "anthropic.md", "sampling.md"}
    assert any(example.shown for example in CURLS)
    assert POOLING_CURLS and ADAPTER_CURLS


@each(CURLS)
async def test_curl(example, api):
    replies = [await run_curl(command, api) for command in CURL.findall(example.code)]
    assert not any('"error":' in reply for reply in replies)
    assert api.service.find_words_not_in(read_strings(replies[-1])) == []
    if example.shown:
        assert json.loads(example.shown).keys() <= json.loads(replies[-1]).keys()


@each(POOLING_CURLS)
async def test_curl_to_the_embedder_or_reranker_that_it_names(example):
    models = re.findall(r"--model (\S+)", example.code)
    for model, command in zip(models, CURL.findall(example.code), strict=True):
        with local_pooler(model) as service:
            async with serving(service) as api:
                reply = json.loads(await run_curl(command, api))
        assert {each["index"] for each in reply.get("data") or reply["results"]} == {0, 1}


@each(ADAPTER_CURLS)
async def test_curl_to_an_adapter(example, reciter, tmp_path):
    save_adapter(reciter, tmp_path, target_modules=["v_proj"])
    with local_service(reciter, lora_adapters={"sql": str(tmp_path)}, max_seq_len=64) as service:
        async with serving(service) as api:
            assert json.loads(await run_curl(CURL.search(example.code)[0], api))["model"] == "sql"


@each([example for example in CURLS if example.shown])
async def test_the_default_model_gives_the_reply_shown(example, default_api):
    reply = await run_curl(CURL.findall(example.code)[-1], default_api)
    assert json.loads(example.shown).items() <= json.loads(reply).items()


@each(CLIENTS)
async def test_python_client(example, api):
    printed, _ = await asyncio.to_thread(run_python, aim(example.code, api))
    assert printed.strip()
    assert api.service.find_words_not_in(printed) == []
