from concurrent.futures import ThreadPoolExecutor

import pytest

from stopline.deployments.messages import (
    Beams,
    ChatPrompt,
    OutputFormat,
    Request,
    Sampling,
    Stops,
    TextPrompt,
    TokenPrompt,
)
from stopline.deployments.messages.config import Limits, StopConfig
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess.preparer import Preparer
from stopline.deployments.preprocess.text.encoder import PromptEncoder
from tests.support.tokenizer_families import CONTEXT, FAMILIES, family_config, make_preparer

HELLO = TextPrompt("hello")
USER = {"role": "user", "content": "the philosophy"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def make_request(prompt=HELLO, **fields):
    return Request(**{"id": "r", "arrived_at": 0.0, "prompts": [prompt]} | fields)


def prepare(prompt, family="byte_level", **fields):
    return make_preparer(family).prepare(make_request(prompt, **fields)).prompts[0]


def chat(*messages, **fields):
    return ChatPrompt(messages=list(messages or [USER]), **fields)


def pieces(family, prompt, **settings):
    return [token.piece for token in make_preparer(family, **settings).tokenize(prompt)]


@pytest.mark.parametrize("family", ["sentencepiece", "baichuan"])
@pytest.mark.parametrize("text", ["", "a", "<s>", "<s>a", "<s><s>a", "\n<s>a"])
def test_exactly_one_bos(family, text):
    first, *rest = pieces(family, TextPrompt(text))
    assert first == b"<s>"
    assert b"".join(rest).strip() == text.replace("<s>", "").strip().encode()


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_exactly_one_bos_in_chat(template):
    seen = pieces("sentencepiece", chat(), chat_template=template)
    assert (seen[0], seen.count(b"<s>")) == (b"<s>", 1)


def test_no_bos_when_not_wanted():
    assert pieces("sentencepiece", TextPrompt("a", add_special_tokens=False)) == [b" a"]
    assert pieces("byte_level", TextPrompt("a")) == pieces("tiktoken", TextPrompt("a")) == [b"a"]
    assert prepare(TokenPrompt([1, 1, 7]), "sentencepiece").token_ids == [1, 1, 7]


def test_chatglm_gets_its_prefix_once_and_whole_role_tokens():
    seen = pieces("chatglm", chat())
    assert (seen[:3], seen[-1]) == ([b"[gMASK]", b"sop", b"<|user|>"], b"<|assistant|>")
    assert b"".join(seen[3:-1]).strip() == b"the philosophy"
    assert seen.count(b"sop") == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_echo(family):
    assert prepare(HELLO, family).echo == ""
    assert prepare(TextPrompt(" <s>a\r\n"), family, echo=True).echo == " <s>a\r\n"
    ids = prepare(TextPrompt("the 你🐈"), family).token_ids
    assert (
        prepare(TokenPrompt(ids), family, echo=True).echo
        == make_preparer(family).detokenize(ids)
        == "the 你🐈"
    )


@pytest.mark.parametrize(
    ("length", "asked", "given"), [(2, None, 510), (2, 9999, 510), (2, 0, 0), (511, 5, 1)]
)
def test_max_tokens_is_lowered_to_the_room(length, asked, given):
    assert prepare(TokenPrompt([5] * length), max_tokens=asked).max_tokens == given


@pytest.mark.parametrize("prompt", [TokenPrompt([5] * CONTEXT), TextPrompt("~" * CONTEXT)])
def test_no_room_names_both_sizes(prompt):
    with pytest.raises(RequestError, match=r"has 512 tokens.*this model's maximum context length is 512"):
        prepare(prompt)


def test_a_huge_prompt_is_refused_after_reading_little_of_it(monkeypatch):
    preparer, read, encode = make_preparer("byte_level"), [], PromptEncoder.encode
    monkeypatch.setattr(
        PromptEncoder, "encode", lambda self, text: read.append(len(text)) or encode(self, text)
    )
    with pytest.raises(RequestError, match=r"more than \d+ tokens \(16000000 characters\).* 512"):
        preparer.prepare(make_request(TextPrompt("a cat's " * 2_000_000)))
    assert sum(read) <= 2**16


def test_a_long_prompt_that_just_fits_is_tokenized_once(monkeypatch):
    encoder, read = make_preparer("byte_level")._encoder, []
    monkeypatch.setattr(encoder, "encode", lambda text: read.append(len(text)) or [9] * (len(text) // 5))
    assert len(encoder.encode_prompt("a" * 150_000, add_start=False, limit=30_000)) == 30_000
    assert read == [150_000]


def test_tokenize_counts_beyond_the_context():
    assert len(pieces("byte_level", TextPrompt("~" * 70_000))) == 70_000


@pytest.mark.parametrize(
    ("begun", "think", "is_open"),
    [
        (None, False, False),
        (None, True, True),
        ("", False, False),
        ("<think>So ", False, True),
        ("<think>So</think>", False, None),
        ("The tag <think>", False, None),
    ],
)
def test_where_the_prompt_leaves_the_reasoning(begun, think, is_open):
    messages = [{"role": "user", "content": "<think>"}]
    messages += [] if begun is None else [{"role": "assistant", "content": begun}]
    prompt = chat(*messages, continue_final_message=begun is not None, template_kwargs={"think": think})
    prepared, decode = prepare(prompt, max_reasoning_tokens=7), make_preparer("byte_level").detokenize
    assert prepared.strips_leading_space is (begun is None)
    assert decode(prepared.token_ids).endswith(begun or "")
    if is_open is None:
        assert prepared.reasoning is None
    else:
        reasoning = prepared.reasoning
        assert (reasoning.is_open, reasoning.max_tokens, decode(reasoning.closing_ids)) == (
            is_open,
            7,
            "</think>",
        )


def test_calls_are_read_only_where_they_are_allowed():
    assert prepare(chat(tools=TOOLS)).calls.syntaxes[0].openings == ("<tool_call>\n",)
    assert (
        prepare(chat(tools=TOOLS), "sentencepiece").calls.syntaxes[0].envelope.arguments_key == "parameters"
    )
    assert prepare(chat(tools=TOOLS, tool_choice="none")).calls is prepare(chat()).calls is None


def test_defaults_and_word_biases_are_merged():
    config = family_config("tiktoken", eos_token_ids="258")
    defaults = StopConfig(
        default_stop='["b", "c"]', default_stop_regex="d+", default_stop_criteria='[{"type": "json"}]'
    )
    preparer = Preparer(config, inspect_model(config), defaults, Limits())
    request = make_request(
        stops=Stops(strings=("a", "", "b")), sampling=Sampling(logit_bias={97: 1}), word_bias={"ab": 2}
    )
    job = preparer.prepare(request)
    assert job.stops == Stops(strings=("a", "b", "c"), patterns=("d+",), criteria=({"type": "json"},))
    assert (job.sampling.logit_bias, job.eos_token_ids) == ({97: 3, 98: 2}, (258,))
    job = preparer.prepare(make_request(stops=Stops(token_ids=(258,), ignore_eos=True)))
    assert (job.eos_token_ids, job.stops.token_ids) == ((), (258,))


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("prompt", {"prompt": TextPrompt("")}),
        ("prompt", {"prompt": TokenPrompt([])}),
        ("prompt", {"prompt": TokenPrompt([448])}),
        ("prompt", {"prompt": TokenPrompt([-1])}),
        ("prompt", {"prompts": []}),
        ("prompt", {"prompts": [HELLO] * 257}),
        ("n", {"n": 129}),
        ("n", {"n": 128, "prompts": [HELLO] * 9}),
        ("n", {"n": 3, "beams": Beams(2)}),
        ("beam_width", {"beams": Beams(17)}),
        ("min_tokens", {"max_tokens": 2, "sampling": Sampling(min_tokens=3)}),
        ("logprobs", {"sampling": Sampling(logprobs=21)}),
        ("logit_bias", {"sampling": Sampling(logit_bias={448: 1})}),
        ("bad_words", {"sampling": Sampling(bad_words=("a" * 1025,))}),
        ("bad_words_list", {"sampling": Sampling(bad_token_sequences=((1, 448),))}),
        ("stop", {"stops": Stops(strings=("a",) * 1025)}),
        ("stop_regex", {"stops": Stops(patterns=("a",) * 33)}),
        ("stop_criteria", {"stops": Stops(criteria=({},) * 33)}),
        ("stop_token_ids", {"stops": Stops(token_ids=(448,))}),
        ("response_format", {"output_format": OutputFormat("regex", "a" * 2**18)}),
        ("max_reasoning_tokens", {"max_reasoning_tokens": 5}),
        ("echo", {"prompt": chat(), "echo": True}),
        ("messages", {"prompt": ChatPrompt(messages=[])}),
        ("messages", {"prompt": chat(), "family": "baichuan"}),
        ("continue_final_message", {"prompt": chat(continue_final_message=True)}),
        ("chat_template_kwargs", {"prompt": chat(template_kwargs={"chat_template": "{{ 1 }}"})}),
        ("chat_template_kwargs", {"prompt": chat(template_kwargs={"tokenize": True})}),
        ("tools", {"prompt": chat(tools=TOOLS * 9999)}),
        ("tool_choice", {"prompt": chat(tool_choice="required")}),
        ("tool_choice", {"prompt": chat(tools=TOOLS, tool_choice="required", forced_tool="g")}),
        (None, {"prompt": TextPrompt("\ud800")}),
    ],
)
def test_refusals_name_the_field(field, fields):
    with pytest.raises(RequestError) as caught:
        prepare(**{"prompt": HELLO} | fields)
    assert caught.value.failure.field == field


def test_threads_get_the_same_jobs():
    prompts = [chat({"role": "user", "content": "the " * i}) for i in range(64)]
    with ThreadPoolExecutor(8) as threads:
        assert list(map(prepare, prompts)) == list(threads.map(prepare, prompts))
