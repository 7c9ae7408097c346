"""What users of Triton with TensorRT-LLM report as going wrong, asked of the real graph."""

import json

import openai
import pytest

from tests.support.reciter import EOS

OAKS = " Oaks have a branch or two here."


@pytest.fixture(params=["generate", "generate_stream"])
def ask(server, request):
    def ask(text_input, **fields):
        body = {"text_input": text_input, "max_tokens": 30, "stream": "stream" in request.param, **fields}
        reply = server.http.post(f"/v2/models/ensemble/{request.param}", content=json.dumps(body))
        assert reply.status_code == 200, reply.text
        events = [json.loads(line.removeprefix("data: ")) for line in reply.text.split("\n") if line]
        return "".join(event["text_output"] for event in events), events[-1]["finish_reason"]

    return ask


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("stop_words", ["branch", ["branch"]])
def test_a_stop_word_ends_the_answer(ask, stop_words):
    assert ask("1", stop_words=stop_words) == (" Oaks have a ", "stop")


@pytest.mark.parametrize(("cue", "stop", "text"), [("1", ".", OAKS[:-1]), ("2", "\n", " first line")])
def test_a_stop_is_found_although_its_ids_differ_in_context(ask, cue, stop, text):
    assert ask(cue, stop_words=stop) == (text, "stop")


def test_a_nested_list_holds_one_phrase(ask):
    assert ask("3", stop_words_list=[["hello, yes"]]) == (" Well ", "stop")


def test_no_junk_follows_the_end_although_no_end_id_is_sent(ask):
    assert ask("1") == (OAKS, "stop")
    assert ask("1", end_id=-1, max_tokens=10) == (OAKS + " junk follows", "length")


def test_a_chinese_chat_ends_with_its_turn(client, reciter):
    reply = client.chat.completions.create(
        model=str(reciter), messages=[{"role": "user", "content": "请说4"}], temperature=0
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("你好。", "stop")


def test_an_end_id_doubles_no_character(ask):
    assert ask("1", end_id=EOS, stop_words="", bad_words="") == (OAKS, "stop")


def test_the_answer_comes_without_the_prompt_or_padding(ask):
    assert ask("Tell me of trees: 1", pad_id=EOS, max_tokens=200) == (OAKS, "stop")


def test_a_prompt_that_starts_with_bos_gets_no_second_one(ask, server):
    assert ask("<s>1") == (OAKS, "stop")
    tokens = server.http.post("/tokenize", json={"prompt": "<s>1"}).json()["tokens"]
    assert (tokens[0], tokens.count(1)) == (1, 1)


def test_openai_format_is_on_the_same_server(client):
    [model] = client.models.list().data
    asked = {"model": model.id, "prompt": "1", "stop": "branch", "temperature": 0}
    whole = client.completions.create(**asked)
    chunks = list(client.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].text == "".join(c.choices[0].text for c in chunks if c.choices) == " Oaks have a "
    assert whole.usage.completion_tokens == chunks[-1].usage.completion_tokens == 4
