import typing

import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from stopline.app.api.anthropic.request import MessagesRequest
from stopline.app.api.openai.requests import ChatRequest, CompletionRequest
from stopline.app.api.openai.responses.request import ResponsesRequest
from stopline.app.api.schema.validation import parse
from stopline.app.api.triton.models.inputs import GenerationInputs
from stopline.deployments.messages.errors import RequestError
from tests.support.api import said


def refusal(kind, fields):
    with pytest.raises(RequestError) as caught:
        parse(kind, fields)
    return caught.value.failure


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": "5"}, "max_tokens must be an integer"),
        ({"max_tokens": True}, "max_tokens must be an integer"),
        ({"max_tokens": 2.5}, "max_tokens must be an integer"),
        ({"stream": 1}, "stream must be a boolean"),
        ({"temperature": True}, "temperature must be a number"),
        ({"top_p": 1.5}, "top_p must be less than or equal to 1"),
        ({"stop": ["a", [7]]}, "stop must be a string or a list of strings"),
        ({"logit_bias": {"cat": 1}}, "logit_bias must have token ids as keys, not 'cat'"),
        ({"logit_bias": {"7": 101}}, "logit_bias must have numbers from -100 to 100 as values"),
        ({"stop_criteria": ["json"]}, "stop_criteria[0] must be an object"),
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages must have at least 1 item, not 0"),
        ({"messages": [{"content": "a"}]}, "messages[0].role is required"),
        ({"messages": said(7)}, "messages[0].content must be a string or a list"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name is required"),
    ],
)
def test_a_wrong_value_gets_one_line_that_names_its_field(fields, message):
    failure = refusal(ChatRequest, {"messages": said("a"), **fields})
    assert (failure.message, failure.field) == (message, message.split()[0])


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (ChatRequest, {"tool_choice": "any"}, "tool_choice must be 'auto', 'none', 'required' or an object"),
        (
            ChatRequest,
            {"tool_choice": {"type": "tool"}},
            "tool_choice.type must be 'function', 'custom' or 'allowed_tools', not 'tool'",
        ),
        (ChatRequest, {"tools": [{"type": "custom"}]}, "tools[0].custom is required"),
        (ChatRequest, {"tools": ["weather"]}, "tools[0] must be an object"),
        (MessagesRequest, {"messages": said([{"text": "a"}])}, "messages[0].content[0].type is required"),
        (MessagesRequest, {"messages": said([{"type": 1}])}, "messages[0].content[0].type must be a string"),
        (MessagesRequest, {"tools": [{"name": "a"}]}, "tools[0].input_schema is required"),
        (ResponsesRequest, {"input": 7}, "input must be a string or a list"),
        (ResponsesRequest, {"input": [{"type": "function_call"}]}, "input[0].name is required"),
        (ResponsesRequest, {"input": "a", "tools": [{"name": "a"}]}, "tools[0].type is required"),
        (CompletionRequest, {"prompt": [None]}, "prompt[0] must be a string, an integer or a list"),
    ],
)
def test_a_value_that_fits_no_branch_of_a_union_gets_a_sentence(kind, fields, message):
    base = {"messages": said("a")} if "messages" in kind.model_fields else {}
    assert refusal(kind, base | fields).message.startswith(message)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("stop_word", "stop"),
        ("stop_sequences", "stop"),
        ("stops", "stop"),
        ("sotp", "stop"),
        ("max_token", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("temprature", "temperature"),
        ("bad_word", "bad_words"),
        ("stop_regexp", "stop_regex"),
        ("include_stop_str", "include_stop_str_in_output"),
    ],
)
def test_a_near_miss_gets_the_suggestion(typed, meant):
    failure = refusal(CompletionRequest, {"prompt": "a", typed: 1})
    assert failure.message == f"unknown field {typed!r}; did you mean {meant!r}?"


def test_other_servers_fields_are_no_near_misses():
    others = """min_keep cache_prompt keep_alive options provider transforms route stream_usage extra_body
        spaces_between_special_tokens repeat_last_n max_retries timings_per_token usage"""
    fields = dict.fromkeys(others.split(), 1)
    assert parse(ChatRequest, {"messages": said("a"), **fields}).unknown_fields == list(fields)


@pytest.mark.parametrize(
    ("kind", "published"),
    [
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming),
        (ChatRequest, chat_create_params.CompletionCreateParamsStreaming),
        (MessagesRequest, MessageCreateParamsStreaming),
    ],
)
def test_no_field_of_the_installed_clients_is_taken_for_a_near_miss(kind, published):
    base = {"prompt": "a"} if kind is CompletionRequest else {"messages": said("a")}
    others = typing.get_type_hints(published).keys() - kind.model_fields.keys() - kind.unsupported.keys()
    others -= kind.ignored.keys()
    assert set(parse(kind, base | dict.fromkeys(others, "a")).unknown_fields) == others - kind.bookkeeping


def test_what_we_cannot_honour_is_refused_by_name_unless_neutral():
    neutral = {"suffix": "", "use_beam_search": False, "length_penalty": 1.0, "user": "me", "pad_id": 2}
    assert parse(CompletionRequest, {"prompt": "a", **neutral}).unknown_fields == []
    for name, value in {"best_of": 0, "use_beam_search": True, "truncation_side": "right"}.items():
        assert refusal(CompletionRequest, {"prompt": "a", name: value}).field == name


async def test_unknown_fields_are_named_in_a_header_that_stays_text(scripted):
    body = {"prompt": "a", "colour": 1, 'x"\r\nSet-Cookie: é': 1, "stream_options": {"shape": 1}}
    reply = await scripted.http.post("/v1/completions", json=body)
    assert reply.status_code == 200
    names = "colour, x%22%0D%0ASet-Cookie: %C3%A9, stream_options.shape"
    assert reply.headers["warning"] == f'299 stopline "unknown fields ignored: {names}"'


@pytest.mark.parametrize(
    ("kind", "name", "neutral", "other"),
    [
        (CompletionRequest, "beam_width", 1, 4),
        (CompletionRequest, "exclude_input_in_output", True, False),
        (CompletionRequest, "tools", [], [{"type": "function"}]),
        (CompletionRequest, "min_length", 0, 3),
        (ChatRequest, "num_return_sequences", 1, 2),
        (ChatRequest, "stop_words_list", [[""]], [["a"]]),
        (ChatRequest, "sufix", "", "a"),
        (ChatRequest, "system", "", "Be brief."),
        (ChatRequest, "typical_p", 1.0, 0.9),
        (ChatRequest, "mm_processor_kwargs", {}, {"max_pixels": 9}),
        (CompletionRequest, "num_beams", 1, 10),
        (CompletionRequest, "regex", "", "a"),
        (CompletionRequest, "lora_path", None, "a"),
        (CompletionRequest, "messages", [], said("a")),
        (MessagesRequest, "thread", None, {"type": "continue", "previous_message_id": "a"}),
        (MessagesRequest, "compaction", None, {"type": "summarize"}),
        (MessagesRequest, "mcp_servers", [], [{"name": "a"}]),
        (MessagesRequest, "resumption", {"type": "disabled"}, {"type": "enabled"}),
        (GenerationInputs, "sampling_parameters", "", '{"temperature": 1}'),
        (MessagesRequest, "n", 1, 2),
        (MessagesRequest, "prompt_logprobs", None, 0),
        (GenerationInputs, "early_stopping", False, 2),
        (GenerationInputs, "suffix", "", "a"),
        (GenerationInputs, "truncation_side", "left", "right"),
    ],
)
def test_a_field_of_another_api_is_never_just_ignored(kind, name, neutral, other):
    subjects = {CompletionRequest: {"prompt": "a"}, GenerationInputs: {"text_input": "a"}}
    base = subjects.get(kind, {"messages": said("a")})
    parse(kind, base | {name: neutral})
    assert refusal(kind, base | {name: other}).field == name


@pytest.mark.parametrize(
    ("kind", "subject", "ours"),
    [
        (CompletionRequest, {"prompt": "a"}, "max_tokens"),
        (ChatRequest, {"messages": said("a")}, "max_completion_tokens"),
        (ResponsesRequest, {"input": "a"}, "max_output_tokens"),
        (GenerationInputs, {"text_input": "a"}, "max_tokens"),
    ],
)
def test_of_two_token_limits_the_lower_holds(kind, subject, ours):
    for theirs, expected in ((8, 8), (256, 256), (999, 256)):
        body = parse(kind, subject | {ours: 256, "max_new_tokens": theirs})
        assert (getattr(body, ours), body.unknown_fields) == (expected, [])


def test_another_name_beside_ours_must_agree():
    fields = {"prompt": "a", "stop": ["b"]}
    assert parse(CompletionRequest, fields | {"stop_sequences": ["b"]}).stop == ["b"]
    assert refusal(CompletionRequest, fields | {"stop_sequences": ["c"]}).field == "stop_sequences"


def test_a_refusal_offers_our_name_for_the_same_thing():
    assert refusal(CompletionRequest, {"prompt": "a", "min_length": 3}).message.endswith("'min_tokens'?")
