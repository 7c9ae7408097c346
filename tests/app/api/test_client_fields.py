"""What clients send is honoured or refused by name, on every API."""

import pytest
from msgspec.structs import replace

from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import MAX_TOOLS
from stopline.deployments.fleet.queues.fairness import FairQueue
from stopline.deployments.model.files.pin import Pin
from tests.support.api import WEATHER, ScriptedService, events, said, serving
from tests.support.reciter import BOS, EOS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COMPLETIONS, GENERATE = "/v1/completions", "/v2/models/ensemble/generate"
CHATS = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
REPLY = {"role": "assistant", "content": "b"}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def chat(api, path, history, **fields):
    return api.http.post(path, json={"input" if path == RESPONSES else "messages": history, **fields})


@CHATS
@pytest.mark.parametrize("part", [PDF, PICTURE])
async def test_what_the_model_cannot_take_is_refused_only_in_the_newest_message(scripted, path, part):
    begun = [*said("a"), REPLY, *said([part])]
    prefill = [] if path == RESPONSES else [[REPLY | {"prefix": True}]]
    for rest in ([], [{"role": "system", "content": "Be brief."}], *prefill):
        reply = await chat(scripted, path, begun + rest)
        assert reply.status_code == 400 and "[2].content[0]" in reply.text
    for rest in ([REPLY, *said("c")], said("So?")):
        reply = await chat(scripted, path, begun + rest)
        assert part["type"] in reply.headers["warning"]
        assert "omitted" in scripted.service.requests[-1].prompts[0].messages[2]["content"]


async def test_a_file_that_comes_beside_a_tools_result_is_the_tools(scripted):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "Read", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "PDF file read: a.pdf"}
    reply = await chat(scripted, MESSAGES, [*said("a"), call, *said([result, PDF])])
    assert "document" in reply.headers["warning"]
    assert "omitted" in scripted.service.requests[0].prompts[0].messages[-1]["content"]


async def test_messages_takes_a_format_under_the_betas_name(scripted):
    await chat(
        scripted, MESSAGES, said("a"), output_format={"type": "json_schema", "schema": {"type": "null"}}
    )
    assert scripted.service.requests[0].output_format.value == {"type": "null"}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        pytest.param(
            RESPONSES,
            {"instructions": "Code.", "tools": [], "tool_choice": "auto", "parallel_tool_calls": False}
            | {"reasoning": None, "store": False, "stream": True, "prompt_cache_key": "a"}
            | {"include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}},
            id="Codex",
        ),
        pytest.param(RESPONSES, {"include": [], "tools": []}, id="OpenAI Agents SDK"),
        pytest.param(CHAT, {"response_format": {"type": "json_object"}, "user": "a"}, id="Vercel AI SDK"),
        pytest.param(CHAT, {"stream": False, "n": 1, "max_completion_tokens": 9}, id="LangChain chat"),
        pytest.param(
            COMPLETIONS,
            {"prompt": ["a"], "temperature": 0.7, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
            | {"n": 1, "seed": None, "logprobs": None, "max_tokens": 256},
            id="LangChain completions",
        ),
        pytest.param(
            COMPLETIONS,
            {
                "prompt": [[1]],
                "max_tokens": 256,
                "max_new_tokens": 16,
                "num_beams": 1,
                "stop": [],
                "seed": 1234,
            },
            id="lm-eval",
        ),
    ],
)
async def test_what_clients_send_by_default_is_served_without_a_warning(scripted, path, fields):
    if path == COMPLETIONS:
        reply = await scripted.http.post(path, json=fields)
    else:
        reply = await chat(scripted, path, said("a"), **fields)
    assert reply.status_code == 200 and "warning" not in reply.headers


async def test_trl_gets_the_ids_that_it_asks_for_by_default(api):
    async def tokenize(**prompt):
        return (await api.http.post("/tokenize", json=prompt)).json()["tokens"]

    async def complete(**fields):
        return (await api.http.post(COMPLETIONS, json=asked | fields)).json()["choices"]

    def read(spelled):
        return [int(token.removeprefix("token_id:")) for token in spelled]

    asked = {"n": 2, "max_tokens": 2, "return_token_ids": True, "return_tokens_as_token_ids": True}
    ids = [await tokenize(prompt=text) for text in "12"]
    for prompts in (["1", "2"], ids):
        choices = await complete(prompt=prompts, logprobs=1)
        assert [choice["prompt_token_ids"] for choice in choices[::2]] == ids
        scores = choices[0]["logprobs"]
        assert read(scores["tokens"]) == choices[0]["token_ids"]
        assert choices[0]["token_ids"][0] in read(scores["top_logprobs"][0])
    assert (await complete(prompt="1", truncate_prompt_tokens=1))[0]["prompt_token_ids"] == ids[0][-1:]

    reply = (await chat(api, CHAT, said("1"), logprobs=True, top_logprobs=0, **asked)).json()
    assert reply["prompt_token_ids"] == await tokenize(messages=said("1"))
    first = reply["choices"][0]
    assert read(each["token"] for each in first["logprobs"]["content"]) == first["token_ids"]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["AA=="]}]}, "messages[0].images"),
        (RESPONSES, {"tools": [{"type": "mcp", "server_label": "a"}]}, "mcp"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"system": [PDF]}, "system[0]"),
    ],
)
async def test_what_the_answer_would_lack_is_refused(scripted, path, fields, name):
    reply = await chat(scripted, path, said("a"), **fields)
    assert reply.status_code == 400 and name in reply.json()["error"]["message"]


@CHATS
async def test_reasoning_is_steered_under_every_name(scripted, path):
    for fields in (
        {"enable_thinking": False, "thinking_token_budget": 5},
        {"thinking": {"type": "disabled", "budget_tokens": 5}, "max_reasoning_tokens": 9},
        {"reasoning": {"enabled": False, "max_tokens": 5}},
        {"reasoning_effort": "none", "max_reasoning_tokens": 5},
    ):
        assert "warning" not in (await chat(scripted, path, said("a"), **fields)).headers
        request = scripted.service.requests[-1]
        assert request.prompts[0].template_kwargs["enable_thinking"] is False
        assert request.max_reasoning_tokens == 5


@CHATS
@pytest.mark.parametrize("stream", [False, True])
async def test_reasoning_can_be_left_out_of_the_reply(api, path, stream):
    reply = await chat(api, path, said("7"), include_reasoning=False, do_sample=False, stream=stream)
    assert "done" in reply.text and "hmm" not in reply.text


@pytest.mark.parametrize("fields", [{"do_sample": False}, {"top_p": 0}])
async def test_no_default_temperature_undoes_greedy_decoding(scripted, fields):
    await chat(scripted, CHAT, said("a"), **fields)
    (request,) = scripted.service.requests
    assert request.sampling.temperature == 0 and "temperature" not in request.unsent_sampling


async def test_each_chunk_can_have_the_usage_so_far(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    reply = await chat(api, CHAT, said("1"), temperature=0, stream=True, stream_options=options)
    *running, total = (chunk["usage"] for chunk in events(reply.text))
    assert {usage["prompt_tokens"] for usage in running} == {total["prompt_tokens"]}
    assert running[0]["completion_tokens"] > 0 and running[-1].items() <= total.items()


async def test_replies_and_chunks_show_the_pin(scripted):
    scripted.service.model = replace(scripted.service.model, fingerprint="fp_1")
    for path, body in ((CHAT, {"messages": said("a")}), (COMPLETIONS, {"prompt": "a"})):
        whole = (await scripted.http.post(path, json=body)).json()
        chunks = events((await scripted.http.post(path, json=body | {"stream": True})).text)
        assert {each["system_fingerprint"] for each in (whole, *chunks)} == {"fp_1"}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        (CHAT, {"messages": said("a"), "tools": [{"function": WEATHER}] * (MAX_TOOLS + 1)}, "tools"),
        (RESPONSES, {"input": "a", "tools": [{"type": "function", "name": "a" * 2**18}]}, "tools"),
        (MESSAGES, {"messages": said("a"), "stop_sequences": [*map(str, range(2000))]}, "stop_sequences"),
        (COMPLETIONS, {"prompt": [1] * 64}, "context length"),
        (GENERATE, {"input_ids": [1] * 64}, "input_ids"),
    ],
)
async def test_an_oversized_request_never_leaves_the_ingress(scripted, path, body, name):
    reply = await scripted.http.post(path, json=body)
    assert (reply.status_code, scripted.service.requests) == (400, []) and name in reply.text


async def test_tritons_levels_come_before_requests_that_have_none(scripted):
    queue = FairQueue()
    for level in (None, 2, 1):
        await scripted.http.post(GENERATE, json={"text_input": "a", "parameters": {"priority": level}})
        queue.add(str(level), scripted.service.requests[-1].queue_key)
    order = []
    while first := queue.first():
        order.append(first)
        queue.remove(first)
    assert order == ["1", "2", "None"]


async def test_kserves_client_can_read_the_health_routes(scripted):
    paths = ("/v2/health/live", "/v2/health/ready", "/v2/models/ensemble/ready")
    for ready in (True, False):
        scripted.service.ready = ready
        bodies = [(await scripted.http.get(path)).json() for path in paths]
        assert bodies == [{"live": True}, {"ready": ready}, {"name": "ensemble", "ready": ready}]


async def test_triton_refuses_to_load_files_that_it_does_not_serve(scripted, tmp_path):
    config = tmp_path / "config.json"
    config.write_text("{}")
    (tmp_path / "rank0.engine").touch()
    pin = Pin()
    pin.add_engines(str(tmp_path))
    scripted.service.model = pin.attach(scripted.service.model)
    assert (await scripted.http.post("/v2/repository/models/ensemble/load")).status_code == 200
    config.write_text('{"a": 1}')
    reply = await scripted.http.post("/v2/repository/models/ensemble/load")
    assert reply.status_code == 400 and "config.json differs" in reply.json()["error"]


async def test_lm_eval_can_leave_tokenizing_to_the_server(api):
    async def encode(prompt):
        reply = await api.http.post("/tokenize", json={"prompt": prompt, "add_special_tokens": False})
        return reply.json()["tokens"]

    info = (await api.http.get("/tokenizer_info")).json()
    assert [await encode(info[name]) for name in ("bos_token", "eos_token")] == [[BOS], [EOS]]
    assert "messages" in info["chat_template"]
    as_chat = await api.http.post("/tokenize", json={"messages": said("a")})
    assert await encode(said("a")) == as_chat.json()["tokens"]


async def test_no_tokenizer_passes_for_that_of_another_model():
    first, second = ScriptedService(), ScriptedService(model="second")
    second.model = replace(second.model, identity="other", tokenizer_info={"eos_token": "."})
    async with serving(ModelRegistry(first.settings, [first, second])) as api:
        assert (await api.http.get("/tokenizer_info")).status_code == 400
        assert (await api.http.get("/tokenizer_info?model=second")).json()["eos_token"] == "."
