import openai
import pytest

from stopline.deployments.messages import OutputFormat
from tests.support.api import events
from tests.support.reciter import BOS, CONTEXT, IDS


async def complete(api, prompt, **fields):
    return await api.openai.completions.create(model="reciter", prompt=prompt, temperature=0, **fields)


async def chunks_of(api, prompt, **fields):
    """By plain HTTP: the client's own type wants a finish reason even on a chunk."""
    body = {"prompt": prompt, "temperature": 0, "stream": True, **fields}
    reply = await api.http.post("/v1/completions", json=body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.endswith("\n\ndata: [DONE]\n\n")
    return events(reply.text)


async def test_the_model_answers_to_each_of_its_names_and_to_none(api):
    names = [model.id async for model in api.openai.models.list()]
    assert names == ["reciter", "team/alias", api.service.settings.model]
    assert (await api.openai.models.retrieve("team/alias")).id == "team/alias"
    for name in [*names, None]:
        reply = await api.http.post("/v1/completions", json={"model": name, "prompt": "a", "max_tokens": 1})
        assert reply.json()["model"] == "reciter"
    with pytest.raises(openai.NotFoundError) as caught:
        await api.openai.completions.create(model="other", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


async def test_a_stream_equals_the_whole_answer(api):
    whole = await complete(api, "1", stop="branch")
    *chunks, last = await chunks_of(api, "1", stop="branch", stream_options={"include_usage": True})
    choice = whole.choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" Oaks have a ", "stop", "branch")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (3, 4, 7)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice.text
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last["choices"], last["usage"]) == ([], whole.usage.to_dict())
    assert all(chunk["usage"] is None for chunk in chunks)


@pytest.mark.parametrize(
    "prompts", [["2", "3"], [[BOS, 0, IDS["2"]], [BOS, 0, IDS["3"]]]], ids=["texts", "ids"]
)
async def test_choices_are_ordered_by_prompt_and_a_prompt_counts_once(api, prompts):
    reply = await complete(api, prompts, n=2, max_tokens=1)
    assert [(c.index, c.text) for c in reply.choices] == list(
        enumerate([" first", " first", " Well", " Well"])
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 4)


async def test_a_repeated_prompt_reports_its_cached_tokens(api):
    usages = [(await complete(api, "cached " * 20, max_tokens=1)).usage for _ in range(2)]
    assert usages[0].prompt_tokens_details.cached_tokens == 0
    assert 0 < usages[1].prompt_tokens_details.cached_tokens < usages[1].prompt_tokens


async def test_logprobs_and_ids_cover_the_counted_tokens_streamed_or_not(api):
    fields = {"stop": "purr", "logprobs": 2}
    (choice,) = (await complete(api, "5", **fields, extra_body={"return_token_ids": True})).choices
    scores = choice.logprobs
    assert scores.tokens == [" cat", r"\xf0", r"\x9f", r"\x90", r"\x88", "<|aside|>", " purrs"]
    assert len(choice.token_ids) == 7
    assert list(scores.top_logprobs[0]) == [" cat", " else"]
    assert scores.top_logprobs[0][" cat"] == scores.token_logprobs[0]
    streamed = [chunk["choices"][0]["logprobs"] for chunk in await chunks_of(api, "5", **fields)]
    for name in ("tokens", "text_offset"):
        assert [item for part in streamed for item in part[name]] == getattr(scores, name)


@pytest.mark.parametrize(("max_tokens", "text"), [(0, "é1"), (2, "é1 Oaks have")])
async def test_echo_scores_the_prompt_as_evaluation_harnesses_ask(api, max_tokens, text):
    body = {"prompt": "é1", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    (choice,) = (await api.http.post("/v1/completions", json=body)).json()["choices"]
    scores = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert scores["tokens"] == ["<s>", " ", r"\xc3", r"\xa9", "1", " Oaks", " have"][: 5 + max_tokens]
    assert scores["text_offset"] == [0, 0, 0, 1, 1, 2, 7][: 5 + max_tokens]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert (
        scores["token_logprobs"][4]
        == scores["top_logprobs"][4]["1"]
        < max(scores["top_logprobs"][4].values())
    )


async def test_logit_bias_changes_the_choice(api):
    reply = await complete(api, "1", logit_bias={str(IDS["▁have"]): -100})
    assert reply.choices[0].text == " Oaks else"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_with_no_room_gets_a_400_with_both_sizes(api, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        await complete(api, [BOS] * 5000, stream=stream)
    assert "5000" in caught.value.message
    assert str(CONTEXT) in caught.value.message


async def test_defaults_are_openais(scripted):
    await scripted.http.post("/v1/completions", json={"prompt": "a"})
    await scripted.http.post("/v1/completions", json={"prompt": "a", "top_p": 0, "top_k": -1})
    plain, narrowest = scripted.service.requests
    assert (plain.sampling.temperature, plain.max_tokens, plain.echo) == (1, None, False)
    assert (narrowest.sampling.temperature, narrowest.sampling.top_k) == (0, 0)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, OutputFormat("json_object")),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
            OutputFormat("json_schema", {}),
        ),
        ({"guided_json": '{"type": "array"}'}, OutputFormat("json_schema", {"type": "array"})),
        ({"guided_regex": "a+"}, OutputFormat("regex", "a+")),
        ({"guided_grammar": 'start: "a"'}, OutputFormat("grammar", 'start: "a"')),
        ({"structured_outputs": {"json": {"const": 1}}}, OutputFormat("json_schema", {"const": 1})),
        ({"structured_outputs": {"choice": ["a", "b"]}}, OutputFormat("choice", ["a", "b"])),
    ],
)
async def test_each_name_for_structured_output_is_understood(scripted, fields, expected):
    await scripted.http.post("/v1/completions", json={"prompt": "a", **fields})
    assert scripted.service.requests[0].output_format == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], "a"]}, "prompt[1]"),
        ({"prompt": ["a"] * 257}, "prompt"),
        ({"best_of": 3}, "best_of"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
async def test_a_refusal_names_its_field(scripted, fields, param):
    reply = await scripted.http.post("/v1/completions", json={"prompt": "a", **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


async def test_logprobs_false_is_neutral_and_zero_is_not(scripted):
    for logprobs in (False, 0):
        await scripted.http.post("/v1/completions", json={"prompt": "a", "logprobs": logprobs})
    assert [request.sampling.logprobs for request in scripted.service.requests] == [None, 0]
