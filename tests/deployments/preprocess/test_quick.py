import pytest

from stopline.deployments.messages import (
    ChatPrompt,
    ImagePart,
    OutputFormat,
    PoolingParams,
    Request,
    TextPrompt,
    TokenPrompt,
)
from stopline.deployments.preprocess.quick import is_quick

HELLO = {"role": "user", "content": "Hello"}
LONG = "a" * 3000


def ask(*prompts, **fields):
    return Request(id="", arrived_at=0, prompts=list(prompts), **fields)


def chat(*messages, **fields):
    return ask(ChatPrompt(messages=list(messages), **fields))


@pytest.mark.parametrize(
    "asked",
    [ask(TextPrompt("a" * 1000)), ask(TokenPrompt([1])), chat(HELLO, template_kwargs={"think": True})],
)
def test_a_little_plain_text_is_quick(asked):
    assert is_quick(asked)


@pytest.mark.parametrize(
    "asked",
    [
        ask(TextPrompt("a", suffix=LONG)),
        ask(*[TextPrompt("")] * 100),
        ask(TextPrompt("a"), output_format=OutputFormat("regex", "a")),
        ask(TextPrompt("a"), word_bias={"a": 1}),
        ask(TextPrompt("a"), pooling=PoolingParams(query=LONG)),
        chat(*[HELLO] * 100),
        chat(HELLO | {"name": LONG}),
        chat(HELLO | {"content": [ImagePart(url="", kind="image_url", field="")]}),
        chat(HELLO, tools=[{}]),
        chat(HELLO, template_kwargs={"documents": []}),
        chat(HELLO, template_kwargs={"repeats": 10**9}),
    ],
)
def test_whatever_may_take_long_gets_a_thread(asked):
    assert not is_quick(asked)
