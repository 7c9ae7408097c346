"""What only the running graph can show of OpenAI's and Anthropic's routes: Serve's proxy is in the way."""

import anthropic
import httpx
import openai
import pytest

from tests.support.api import events, said


def test_openais_client_streams_and_gets_errors(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        fields = {"model": client.models.list().data[0].id, "temperature": 0}
        chunks = client.completions.create(prompt="1", stop="branch", stream=True, **fields)
        assert "".join(chunk.choices[0].text for chunk in chunks) == " Oaks have a "
        chat = client.chat.completions.create(messages=said("4"), **fields)
        assert chat.choices[0].message.content == "你好。"
        response = client.responses.create(input="4", **fields)
        assert client.responses.retrieve(response.id).output_text == response.output_text == "你好。"
        stream = client.responses.create(input="4", background=True, stream=True, **fields)
        assert list(stream)[-1].response.output_text == "你好。"
        with pytest.raises(openai.BadRequestError, match="stop_regex"):
            client.completions.create(prompt="1", stream=True, extra_body={"stop_regex": "("}, **fields)


def test_anthropics_client_streams(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        fields = {"model": client.models.list().data[0].id, "extra_body": {"temperature": 0}}
        with client.messages.stream(
            messages=said("3"), max_tokens=9, stop_sequences=[","], **fields
        ) as stream:
            message = stream.get_final_message()
    assert (message.content[0].text, message.stop_sequence) == ("Well hello", ",")


@pytest.mark.parametrize("headers", [{}, {"X-Request-Id": "job-7"}])
def test_a_reply_has_its_request_id_once(server, headers):
    reply = server.http.post("/v1/completions", json={"prompt": "1"}, headers=headers)
    (request_id,) = reply.headers.get_list("x-request-id")
    assert reply.json()["id"] == f"cmpl-{request_id}"
    assert request_id == headers.get("X-Request-Id", request_id)


def test_a_failed_stream_ends_with_its_error_and_a_broken_connection(server):
    # After " Oaks" every token is banned, which fails the request when its stream has begun.
    body = {"prompt": "1", "guided_regex": " Oaks!", "bad_words": "!", "temperature": 0, "stream": True}
    received = ""
    with (
        pytest.raises(httpx.RemoteProtocolError),
        server.http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        for text in reply.iter_text():
            received += text
    first, *_, last = events(received)
    assert first["choices"][0]["text"] == " Oaks"
    assert last["error"]["message"]
