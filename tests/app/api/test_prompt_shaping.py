"""Prefills, loosened schemas and vLLM's fields, through the whole pipeline on the reciter."""

import json
from importlib.metadata import version

import httpx
import pytest

from stopline.app.api.http.openapi import server_version
from tests.support.api import events, said
from tests.support.reciter import BOS, CONTEXT, EOS, IDS

CHAT = "/v1/chat/completions"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
PAIR = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


async def post(api, path=CHAT, **fields):
    return await api.http.post(path, json={"temperature": 0, "max_tokens": 200, **fields})


async def complete(api, **fields):
    return (await post(api, "/v1/completions", **fields)).json()["choices"][0]


def prefilled(text):
    return [*said("a"), {"role": "assistant", "content": text, "prefix": True}]


@pytest.mark.parametrize("prefill", ['{"city": "O', '{"city": "Oslo"}'])
async def test_a_prefill_continues_its_format(api, prefill):
    reply = await post(api, messages=prefilled(prefill), guided_json=CITY, echo=True)
    text = reply.json()["choices"][0]["message"]["content"]
    assert text.startswith(prefill) and json.loads(text) == {"city": "Oslo"}


async def test_a_prefill_outside_its_format_is_refused(api):
    reply = await post(api, messages=prefilled('{"town'), guided_json=CITY)
    assert reply.status_code == 400 and "'town' on" in reply.json()["error"]["message"]


async def test_only_a_prefill_is_echoed_in_chat(api):
    reply = await post(api, "/v1/messages", messages=prefilled("2"), echo=True, stop_sequences="\n")
    assert reply.json()["content"][0]["text"] == "2 first line"
    assert (await post(api, messages=said("2"), echo=True)).json()["error"]["param"] == "echo"


async def test_a_loosened_answer_that_fits_comes_with_a_warning(api):
    schema = CITY | {"not": {"required": ["town"]}}
    reply = await post(api, messages=prefilled('{"ci'), guided_json=schema, echo=True)
    assert json.loads(reply.json()["choices"][0]["message"]["content"]) == {"city": "Oslo"}
    assert reply.headers["warning"].endswith('checked at the end: not"')


async def test_a_loosened_answer_that_does_not_fit_is_an_error(api):
    error = (await post(api, "/v1/completions", prompt="a", guided_json=PAIR)).json()["error"]
    assert (error["param"], error["code"]) == ("guided_json", "schema_violation")
    assert (await complete(api, prompt="a", guided_json=PAIR, max_tokens=2))["finish_reason"] == "length"


async def test_a_call_that_does_not_fit_never_finishes(api):
    schema = CITY | {"properties": {"pair": PAIR}, "required": ["pair"]}
    body = {"input": "a", "tools": [{"type": "function", "name": "f", "parameters": schema}], "stream": True}
    body |= {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    text = ""
    async with api.http.stream("POST", "/v1/responses", json=body) as reply:
        with pytest.raises(httpx.RemoteProtocolError):
            async for chunk in reply.aiter_text():
                text += chunk
    assert "the tool 'f'" in reply.headers["warning"] and "uniqueItems of 'pair'" in reply.headers["warning"]
    assert events(text)[-1]["code"] == "schema_violation" and "arguments.done" not in text


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
async def test_overflow_has_its_code(api, path):
    reply = await api.http.post(
        path, json={"input" if "responses" in path else "messages": said("a" * CONTEXT)}
    )
    assert reply.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("prompt", "count", "kept"),
    [
        ("a" * 2**17 + "b1", 3, [BOS, IDS["b"], IDS["1"]]),
        ("ab1", 1, [IDS["1"]]),
        ("1", 9, [BOS, IDS["▁"], IDS["1"]]),
        ([BOS, IDS["b"], IDS["1"]], 2, [IDS["b"], IDS["1"]]),
    ],
    ids=["huge", "one", "short", "ids"],
)
async def test_a_truncated_prompt_keeps_its_end_and_one_bos(api, prompt, count, kept):
    choice = await complete(api, prompt=prompt, truncate_prompt_tokens=count, max_tokens=1, explain=True)
    assert ([token["id"] for token in choice["explanation"]["prompt_tokens"]], choice["text"]) == (
        kept,
        " Oaks",
    )


async def test_minus_one_truncates_to_the_room_that_max_tokens_leaves(api):
    body = {"text_input": "a" * 9 + "1", "truncate_prompt_tokens": -1, "max_tokens": CONTEXT - 4}
    reply = await api.http.post("/v2/models/ensemble/generate", json=body | {"return_num_input_tokens": True})
    assert reply.json()["num_input_tokens"] == 4


async def test_only_allowed_tokens_are_drawn(api):
    choice = await complete(api, prompt="1", allowed_token_ids=[IDS["▁else"], EOS])
    assert (choice["text"], choice["finish_reason"]) == (" else", "stop")
    reply = await post(api, "/v1/completions", prompt="1", allowed_token_ids=[len(IDS)])
    assert reply.json()["error"]["param"] == "allowed_token_ids"


async def test_prompt_logprobs_have_vllms_form(api):
    ids = [IDS["1"], IDS["▁Oaks"], IDS["a"]]
    choice = await complete(api, prompt=ids, prompt_logprobs=1, logprobs=2, max_tokens=1)
    first, likely, unlikely = choice["prompt_logprobs"]
    assert first is None and len(choice["logprobs"]["tokens"]) == 1
    assert [(key, each["rank"], each["decoded_token"]) for key, each in likely.items()] == [
        (str(ids[1]), 1, " Oaks")
    ]
    assert unlikely[str(ids[2])]["logprob"] < unlikely[str(IDS["▁have"])]["logprob"]
    chat = (await post(api, messages=said("1"), prompt_logprobs=0, max_tokens=1)).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


async def test_a_suffix_needs_a_model_that_fills_in(api):
    assert (await post(api, "/v1/completions", prompt="a", suffix="b")).json()["error"]["param"] == "suffix"


async def test_the_version_is_told(scripted):
    told = (await scripted.http.get("/version")).json()
    assert (told["version"], told["libraries"]["ray"]) == (server_version(), version("ray"))
