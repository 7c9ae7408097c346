from tests.support.api import said
from tests.support.reciter import BOS, CONTEXT, IDS


async def test_text_goes_to_tokens_and_back(api):
    reply = (await api.http.post("/tokenize", json={"prompt": "ab", "return_token_strs": True})).json()
    assert reply == {
        "count": 4,
        "max_model_len": CONTEXT,
        "tokens": [BOS, IDS["▁"], IDS["a"], IDS["b"]],
        "token_strs": ["<s>", " ", "a", "b"],
    }
    text = await api.http.post("/detokenize", json={"tokens": reply["tokens"], "skip_special_tokens": True})
    assert text.json() == {"prompt": "ab"}


async def test_a_chat_has_the_tokens_that_usage_counts(api):
    tokens = await api.http.post("/tokenize", json={"messages": said("hi")})
    answer = await api.http.post("/v1/chat/completions", json={"messages": said("hi"), "max_tokens": 1})
    assert tokens.json()["count"] == answer.json()["usage"]["prompt_tokens"]


async def test_wrong_requests_get_a_400(api):
    for path, body in [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": said("a")}),
        ("/detokenize", {"tokens": [10**6]}),
    ]:
        assert (await api.http.post(path, json=body)).status_code == 400
