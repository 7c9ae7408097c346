"""What coding agents send: hints, many kinds of tool, and histories that they cannot edit."""

import json

import pytest

from stopline.deployments.messages import Delta, Finish, ToolCallDelta
from tests.support.api import WEATHER, events, said, with_clients

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CALLED = Delta(0, finish=Finish(reason="tool_calls", prompt_tokens=1, completion_tokens=1))
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
BILLING = "x-anthropic-billing-header: cc_version=1; cch=a1;"
NOTES = {
    "type": "namespace",
    "name": "notes",
    "description": "Mine.",
    "tools": [{"type": "function", **WEATHER}],
}


async def send(scripted, path, history="a", **fields):
    """The prompt, the warnings and the reply."""
    history = said(history) if isinstance(history, str) else history
    reply = await scripted.http.post(
        path, json={"input" if path == RESPONSES else "messages": history, **fields}
    )
    assert reply.status_code == 200, reply.text
    return scripted.service.requests[-1].prompts[0], reply.headers.get("warning", ""), reply


def script_call(scripted, name, arguments):
    """A character at a time."""
    parts = [ToolCallDelta(0, "", "c1", name), *(ToolCallDelta(0, char) for char in arguments)]
    scripted.service.script = [*(Delta(0, tool_calls=[part]) for part in parts), CALLED]


def script_whole_call(scripted, name, arguments):
    scripted.service.script = [
        Delta(0, tool_calls=[ToolCallDelta(0, arguments, "c1", name)], finish=CALLED.finish)
    ]


def offered(prompt):
    return [tool["function"]["name"] for tool in prompt.tools]


@pytest.mark.parametrize(
    ("path", "hints"),
    [
        (CHAT, {"verbosity": "low", "prediction": {"type": "content", "content": "b"}}),
        (
            RESPONSES,
            {
                "text": {"verbosity": "high"},
                "reasoning": {"summary": "detailed"},
                "client_metadata": {"a": 1},
            },
        ),
        (RESPONSES, {"include": ["web_search_call.results"], "max_tool_calls": 3}),
        (MESSAGES, {"thinking": {"type": "adaptive", "display": "omitted"}}),
    ],
)
async def test_hints_pass_in_silence(scripted, path, hints):
    prompt, warning, _ = await send(scripted, path, **hints)
    assert (prompt.messages, warning) == (said("a"), "")


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"tools": [{"type": "web_search"}]}, "web_search"),
        (CHAT, {"response_format": {"type": "json_object", "shape": 1}}, "response_format.shape"),
        (CHAT, {"response_format": {"type": "text", "schema": {}}}, "schema is not used"),
        (
            RESPONSES,
            {"tools": [{"type": "image_generation"}, {"type": "tool_search"}]},
            "tool_search",
        ),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (
            MESSAGES,
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "context_management",
        ),
        (MESSAGES, {"inference_geo": "us"}, "inference_geo"),
    ],
)
async def test_what_is_left_out_is_named_to_the_client_and_the_log(scripted, caplog, path, fields, name):
    prompt, warning, _ = await send(scripted, path, **fields)
    assert prompt.tools == [] and name in warning and name in caplog.text


@pytest.mark.parametrize("spelling", ["notes__weather", "weather"])
async def test_a_namespaced_call_makes_a_round_trip(scripted, spelling):
    script_whole_call(scripted, spelling, "{}")
    choice = {"type": "function", "name": "weather"}
    prompt, _, reply = await send(scripted, RESPONSES, tools=[NOTES], tool_choice=choice)
    (call,) = reply.json()["output"]
    assert (offered(prompt), prompt.forced_tool) == (["notes__weather"], "notes__weather")
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "notes", "weather")
    prompt, _, _ = await send(scripted, RESPONSES, [*said("a"), call], tools=[NOTES])
    assert prompt.messages[1]["tool_calls"][0]["function"]["name"] == "notes__weather"


async def test_tools_whose_joined_names_collide_stay_distinct(scripted):
    prompt, _, _ = await send(
        scripted, RESPONSES, tools=[{"type": "function", "name": "notes__weather"}, NOTES]
    )
    assert len(set(offered(prompt))) == 2


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (json.dumps({"input": 'a\n"é🐈\\u1'}, indent=1), 'a\n"é🐈\\u1'),
        ('{"input":"\\d\n"}', "\\d\n"),
        ('{"patch": "a"}', '{"patch": "a"}'),
    ],
)
async def test_a_free_form_call_is_its_text(scripted, written, text):
    tools = [{"type": "custom", "name": "patch"}]
    script_call(scripted, "patch", written)
    prompt, _, reply = await send(scripted, RESPONSES, tools=tools, stream=True)
    stream = events(reply.text)
    (call,) = stream[-1]["response"]["output"]
    assert prompt.tools[0]["function"]["parameters"]["required"] == ["input"]
    assert "".join(e["delta"] for e in stream if e["type"] == "response.custom_tool_call_input.delta") == text
    assert (call["type"], call["input"]) == ("custom_tool_call", text)

    script_whole_call(scripted, "patch", written)
    _, _, reply = await send(scripted, CHAT, tools=[{"type": "custom", "custom": {"name": "patch"}}])
    message = reply.json()["choices"][0]["message"]
    assert message["tool_calls"] == [
        {"id": "c1", "type": "custom", "custom": {"name": "patch", "input": text}}
    ]
    for path, turn in ((RESPONSES, call), (CHAT, message)):
        prompt, _, _ = await send(scripted, path, [*said("a"), turn])
        assert prompt.messages[1]["tool_calls"][0]["function"]["arguments"] == {"input": text}


async def test_tools_that_the_client_finds_are_offered_from_then_on(scripted):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    script_whole_call(scripted, "tool_search", '{"query": "rain"}')
    (call,) = (await send(scripted, RESPONSES, tools=tools))[2].json()["output"]
    found = {"type": "tool_search_output", "call_id": "c1", "tools": [NOTES]}
    prompt, _, _ = await send(scripted, RESPONSES, [*said("a"), call, found], tools=tools)
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "rain"})
    assert offered(prompt) == ["tool_search", "notes__weather"]
    assert prompt.messages[1]["tool_calls"][0]["function"]["name"] == "tool_search"
    assert "notes__weather" in prompt.messages[2]["content"]


async def test_tools_come_and_go_within_a_conversation(scripted):
    tools = [{"name": name, "input_schema": {}} for name in "ab"]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tools[1]}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
    ]
    prompt, _, _ = await send(
        scripted, MESSAGES, [*said("a"), {"role": "system", "content": changes}], tools=tools[:1]
    )
    assert offered(prompt) == ["b"]


@pytest.mark.parametrize("arguments", ['{"city": ', "[1]", "null", '{"a": 1e999}', "[" * 99 + "]" * 99])
async def test_a_malformed_call_in_a_history_stays_what_it_was(scripted, arguments):
    call = {"name": "weather", "arguments": arguments}
    for path, turn in (
        (CHAT, {"role": "assistant", "tool_calls": [{"id": "c1", "function": call}]}),
        (RESPONSES, {"type": "function_call", "call_id": "c1", **call}),
    ):
        prompt, _, _ = await send(scripted, path, [*said("a"), turn])
        assert prompt.messages[1]["tool_calls"][0]["function"] == call


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ('{"a": [1, {"b": "\\",}"}], "c": "\\\\"}', None),
        ("{ }", None),
        ('{"city": Oslo}', {}),
        ('{"a": 1, "b": \'c\', "d": 2}', {"a": 1}),
        ('"Oslo"', {}),
        ('{"a": [1}', {}),
    ],
)
async def test_a_malformed_call_is_never_passed_off_as_a_good_one(scripted, written, kept):
    expected = json.loads(written) if kept is None else kept | {"INVALID_JSON": written}
    script_whole_call(scripted, "weather", written)
    assert (await send(scripted, MESSAGES))[2].json()["content"][0]["input"] == expected
    script_call(scripted, "weather", written)
    stream = events((await send(scripted, MESSAGES, stream=True))[2].text)
    assert json.loads("".join(e.get("delta", {}).get("partial_json", "") for e in stream)) == expected


@pytest.mark.parametrize(
    ("path", "turns"),
    [
        (CHAT, [*said([{"type": "input_audio"}]), {"role": "assistant", "content": "c"}, *said("b")]),
        (CHAT, [{"role": "tool", "tool_call_id": "c1", "content": [{"type": "file", "file": {}}]}]),
        (RESPONSES, [{"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_file"}]}]),
        (RESPONSES, [{"type": "compaction", "encrypted_content": "a"}, *said("b")]),
        (RESPONSES, [{"type": "computer_call_output", "call_id": "c1", "output": {"type": "screenshot"}}]),
        (MESSAGES, said([{"type": "tool_result", "tool_use_id": "c1", "content": [PICTURE]}])),
        (
            MESSAGES,
            [
                {"role": "assistant", "content": [{"type": "web_search_tool_result", "content": []}]},
                *said("b"),
            ],
        ),
    ],
)
async def test_what_cannot_be_shown_becomes_a_note(scripted, path, turns):
    prompt, warning, _ = await send(scripted, path, [*said("a"), *turns])
    assert "omitted" in prompt.messages[1]["content"] and "cannot be shown" in warning


async def test_items_of_another_server_are_left_out(scripted):
    prompt, warning, _ = await send(scripted, RESPONSES, [{"type": "web_search_call", "id": "a"}, *said("a")])
    assert prompt.messages == said("a") and "web_search_call" in warning


async def test_blocks_that_hold_text_are_shown(scripted):
    blocks = [
        {"type": "tool_reference", "tool_name": "weather"},
        {"type": "document", "title": "Trees", "source": {"type": "text", "data": "Oak"}},
        {"type": "search_result", "source": "a", "content": [{"type": "text", "text": "Elm"}]},
    ]
    prompt, warning, _ = await send(scripted, MESSAGES, said(blocks))
    assert (prompt.messages, warning) == (said("weather\nTrees\nOak\nElm"), "")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"content": "b", "reasoning": "hmm"}),
        (CHAT, {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hmm"}]}, "b"]}),
        (
            RESPONSES,
            {"content": [{"type": "reasoning_text", "text": "hmm"}, {"type": "output_text", "text": "b"}]},
        ),
        (
            MESSAGES,
            {
                "content": [
                    {"type": "redacted_thinking", "data": "a"},
                    {"type": "thinking", "thinking": "hmm"},
                    {"type": "text", "text": "b"},
                ]
            },
        ),
    ],
)
async def test_reasoning_is_read_in_each_spelling(scripted, path, fields):
    prompt, _, _ = await send(scripted, path, [*said("a"), {"role": "assistant", **fields}, *said("c")])
    assert prompt.messages[1] == {"role": "assistant", "content": "b", "reasoning_content": "hmm"}


@pytest.mark.parametrize("stream", [False, True])
async def test_our_own_reply_is_the_same_history_on_every_api(scripted, stream):
    call = ToolCallDelta(0, '{"city": "Oslo"}', "c1", "weather")
    scripted.service.script = [Delta(0, "Looking.", reasoning="hmm", tool_calls=[call], finish=CALLED.finish)]
    async with with_clients(scripted) as api:
        asked = {"model": "scripted", "messages": said("a"), "max_tokens": 9}
        if stream:
            async with api.openai.chat.completions.stream(**asked) as chunks:
                chat = await chunks.get_final_completion()
            async with api.openai.responses.stream(model="scripted", input="a") as chunks:
                response = await chunks.get_final_response()
            async with api.anthropic.messages.stream(**asked) as chunks:
                message = await chunks.get_final_message()
        else:
            chat = await api.openai.chat.completions.create(**asked)
            response = await api.openai.responses.create(model="scripted", input="a")
            message = await api.anthropic.messages.create(**asked)
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    expected = {"role": "assistant", "content": "Looking.", "reasoning_content": "hmm"}
    expected["tool_calls"] = [{"id": "c1", "type": "function", "function": function}]
    for path, turns in (
        (CHAT, [chat.choices[0].message.model_dump(warnings=False)]),
        (RESPONSES, [item.model_dump(warnings=False) for item in response.output]),
        (MESSAGES, [message.model_dump(include={"role", "content"}, warnings=False)]),
    ):
        prompt, warning, _ = await send(scripted, path, [*said("a"), *turns])
        assert (prompt.messages[1:], warning) == ([expected], "")


@pytest.mark.parametrize(
    "system", [[{"type": "text", "text": text} for text in (BILLING, "Be brief.")], f"{BILLING}\nBe brief."]
)
async def test_the_billing_line_stays_out_of_the_prompt(scripted, system):
    expected = [{"role": "system", "content": "Be brief."}, *said("a")]
    assert (await send(scripted, MESSAGES, system=system))[0].messages == expected
    assert (await send(scripted, CHAT, [{"role": "system", "content": system}, *said("a")]))[
        0
    ].messages == expected
