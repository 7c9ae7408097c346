import msgspec
import pytest

from stopline.app.api.schema.fields import flatten_words
from stopline.deployments.messages import Sampling, Stops
from tests.support.api import said
from tests.support.reciter import BOS, CONTEXT, IDS


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ("a, b", ["a, b"]),
        (["a", " ", "a"], ["a", " "]),
        ([["hello, yes"], "b", [None, ""]], ["hello, yes", "b"]),
        ("", []),
        (None, []),
    ],
)
def test_strings_lists_and_nested_lists_all_give_words(sent, words):
    assert flatten_words(sent) == words


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_our_fields_have_the_same_name_on_every_api(scripted, path):
    sampling = {"min_tokens": 2, "min_p": 0.1, "repetition_penalty": 1.2, "top_k": 3, "seed": -1}
    options = {"skip_special_tokens": False, "max_reasoning_tokens": 5, "explain": True}
    body = {
        "input" if path == "/v1/responses" else "messages": said("a"),
        "stop_regex": r"\d",
        "stop_criteria": [{"type": "json"}],
        "stop_token_ids": [4],
        "include_stop_str_in_output": True,
        "ignore_eos": True,
        "bad_words": [["cat"]],
    }
    reply = await scripted.http.post(path, json=body | sampling | options)
    assert "warning" not in reply.headers
    (request,) = scripted.service.requests
    assert request.sampling == Sampling(bad_words=("cat",), **sampling)
    assert request.stops == Stops(
        patterns=(r"\d",), criteria=({"type": "json"},), token_ids=(4,), include_match=True, ignore_eos=True
    )
    assert options.items() <= msgspec.structs.asdict(request).items()


async def test_explain_shows_the_tokens_and_what_was_cut(api):
    body = {"prompt": "1", "temperature": 0, "stop": "av", "explain": True}
    explanation = (await api.http.post("/v1/completions", json=body)).json()["choices"][0]["explanation"]
    assert explanation["prompt_tokens"][0] == {"id": BOS, "text": "<s>"}
    assert explanation["tokens"] == [
        {"id": IDS["▁Oaks"], "text": " Oaks"},
        {"id": IDS["▁have"], "text": " have"},
    ]
    assert (explanation["matched_text"], explanation["cut_text"]) == ("av", "ave")
    assert 0 < explanation["first_token_s"] <= explanation["total_s"]


async def test_spent_reasoning_is_closed_with_the_models_own_token(api):
    body = {"messages": said("7"), "temperature": 0, "max_reasoning_tokens": 1}
    message = (await api.http.post("/v1/chat/completions", json=body)).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("hmm;", "Sure; done")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/v1/completions", {"prompt": "a", "guided_regex": "("}, "guided_regex"),
        (
            "/v1/chat/completions",
            {"messages": said("a"), "logprobs": True, "top_logprobs": 99},
            "top_logprobs",
        ),
        ("/v1/responses", {"input": "a" * CONTEXT}, "input"),
        ("/v1/messages", {"messages": said("a"), "stop_sequences": "a" * 2000}, "stop_sequences"),
    ],
)
async def test_a_later_stages_refusal_names_the_field_that_was_sent(api, path, fields, name, stream):
    reply = await api.http.post(path, json={**fields, "stream": stream})
    error = reply.json()["error"]
    assert (reply.status_code, error.get("param", name)) == (400, name)
    assert error["message"].startswith(name)
