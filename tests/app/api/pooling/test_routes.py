import asyncio

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from stopline.app.api.registry import ModelRegistry
from stopline.deployments.observability import metrics
from tests.support.api import said, serving, with_clients
from tests.support.batches import line, results, submit
from tests.support.local_pooling import local_pooler
from tests.support.poolers import save_scorer
from tests.support.waiting import eventually

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sat on the mat.", "Rain"]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return save_scorer(tmp_path_factory.mktemp("scorer"), "bert")


@pytest.fixture(scope="module")
async def both(api, scorer):
    """A reranker, an embedder and a language model, on one server."""
    with (
        local_pooler(scorer, served_model_names="scorer") as reranker,
        local_pooler(MODEL, max_inputs=8, max_input_tokens=600) as embedder,
    ):
        fleet = ModelRegistry(embedder.settings, [reranker, embedder, api.service])
        async with serving(fleet) as server, with_clients(server):
            server.embedder = embedder
            yield server


async def vectors(api, **fields):
    response = await api.http.post("/v1/embeddings", json={"input": TEXTS, **fields})
    assert response.status_code == 200, response.text
    return np.array([each["embedding"] for each in response.json()["data"]])


async def test_openais_client(both):
    peer, expected = SentenceTransformer(MODEL), await vectors(both)
    np.testing.assert_allclose(expected, peer.encode(TEXTS), atol=1e-5)
    client = both.openai.with_options(_extra_kwargs={"_strict_response_validation": False})  # it fails base64
    reply = await client.embeddings.create(model=MODEL, input=TEXTS)
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    ids = peer.tokenizer(TEXTS)["input_ids"]
    assert (reply.model, reply.usage.prompt_tokens) == (MODEL, sum(map(len, ids)))
    reply = await both.openai.embeddings.create(model=MODEL, input=ids, encoding_format="float")
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    for single in (TEXTS[0], ids[0]):
        np.testing.assert_allclose(await vectors(both, input=single), expected[:1], atol=1e-6)
    tokens = await both.http.post("/tokenize", json={"model": MODEL, "prompt": TEXTS[0]})
    assert tokens.json()["tokens"] == ids[0]


async def test_a_batch_of_embeddings_beside_other_requests(both):
    expected = await vectors(both)
    data = b"".join(line(text, "/v1/embeddings", model=MODEL, input=text) for text in TEXTS)
    _, answers, _ = await results(both.openai, await submit(both.openai, data, "/v1/embeddings"))
    found = {each["custom_id"]: each["response"]["body"]["data"][0]["embedding"] for each in answers}
    np.testing.assert_allclose([found[text] for text in TEXTS], expected, atol=1e-5)


async def test_dimensions_and_normalize(both):
    raw = (await vectors(both, normalize=False))[:, :16]
    assert not np.allclose(raw, (await vectors(both))[:, :16], atol=1e-3)
    expected = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    np.testing.assert_allclose(await vectors(both, dimensions=16), expected, atol=1e-6)


async def test_a_cut_keeps_the_special_tokens(both):
    cut = await vectors(both, input="a cat sat " * 10**5, truncate_prompt_tokens=4)
    np.testing.assert_allclose(cut, await vectors(both, input="a cat"), atol=1e-6)


async def test_rerank(both):
    body = {"query": "cat", "documents": ["a dog", {"text": "the cat sat"}, "mat", "a dog"]}
    reply = (await both.http.post("/v1/rerank", json=body)).json()
    results = reply["results"]
    scores = [each["relevance_score"] for each in results]
    assert scores == sorted(scores, reverse=True) and len(set(scores)) == 3
    assert {each["index"]: each["document"]["text"] for each in results}[1] == "the cat sat"
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("scorer", 24)
    best = await both.http.post("/v2/rerank", json=body | {"top_n": 1, "return_documents": False})
    assert best.json()["results"] == [{"index": results[0]["index"], "relevance_score": scores[0]}]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"input_type": "passage", "truncate": "NONE", "modality": "text"}, {}),  # NIM
        ({"truncation": True, "output_dimension": 8, "output_dtype": None}, {"dimensions": 8}),  # Voyage
        ({"input": [{"text": text} for text in TEXTS], "encoding_type": "float", "late_chunking": False}, {}),
        ({"task": "retrieval.query", "normalized": False}, {"normalize": False}),  # Jina
        ({"use_activation": False}, {"normalize": False}),  # vLLM
        ({"input": "dog " * 9000 + "cat " * 254, "truncate": "START"}, {"input": "cat " * 254}),
        ({"input": "cat " * 254 + "dog " * 9000, "truncate": "END"}, {"input": "cat " * 254}),
        ({"input": [101, 4937, 3899, 102], "truncate_prompt_tokens": 3}, {"input": "cat"}),
        ({"input": [4937], "add_special_tokens": False}, {"input": "cat", "add_special_tokens": False}),
    ],
)
async def test_other_clients_fields_to_embed(both, theirs, ours):
    response = await both.http.post("/v1/embeddings", json={"input": TEXTS, **theirs})
    assert "warning" not in response.headers
    found = [each["embedding"] for each in response.json()["data"]]
    np.testing.assert_allclose(found, await vectors(both, **ours), atol=1e-5)
    assert response.json()["system_fingerprint"] == both.embedder.model.fingerprint != ""


async def rank(api, path="/v1/rerank", **fields):
    response = await api.http.post(path, json={"query": "cat", **fields})
    assert response.status_code == 200 and "warning" not in response.headers, response.text
    return response.json()


async def scores(api, documents, **fields):
    results = (await rank(api, documents=documents, **fields))["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"max_tokens_per_doc": 4096}, "a dog sat on the mat"),
        ({"max_tokens_per_doc": 2}, "a dog"),
        ({"max_tokens_per_doc": 2, "truncation_side": "left"}, "the mat"),
        ({"query": "cat ran", "max_tokens_per_query": 1}, "a dog sat on the mat"),
        ({"truncate_prompt_tokens": 7, "truncation_side": "left"}, "on the mat"),
        ({"truncate_prompt_tokens": 7, "truncation_direction": "Left"}, "on the mat"),
    ],
)
async def test_what_a_cut_keeps_of_a_document(both, fields, kept):
    assert await scores(both, ["a dog sat on the mat"], **fields) == pytest.approx(await scores(both, [kept]))


async def test_a_cut_beyond_max_tokens_per_doc_is_told(both):
    body = {"query": "cat", "documents": ["a " * 20], "max_tokens_per_doc": 4096}
    assert "cut further" in (await both.http.post("/v2/rerank", json=body)).headers["warning"]


async def test_other_clients_replies(both):
    texts = ["a dog", "the cat sat", "mat"]
    logits = await scores(both, texts, use_activation=False)
    chances, order = 1 / (1 + np.exp(-np.array(logits))), np.argsort(logits)[::-1].tolist()
    assert await scores(both, texts, use_activation=True) == pytest.approx(chances)
    tei = await rank(both, "/rerank", texts=texts)
    assert tei == [{"index": i, "score": pytest.approx(chances[i])} for i in order]
    tei = await rank(both, "/rerank", texts=texts, raw_scores=True, return_text=True, top_n=1)
    assert tei == [{"index": order[0], "score": pytest.approx(max(logits)), "text": texts[order[0]]}]
    nim = await rank(both, "/v1/ranking", query={"text": "cat"}, passages=[{"text": each} for each in texts])
    assert nim["rankings"] == [{"index": i, "logit": pytest.approx(logits[i])} for i in order]
    voyage = await rank(both, documents=texts, top_k=1, truncation=True)
    assert [[each["index"] for each in voyage[name]] for name in ("data", "results")] == [order[:1]] * 2
    embedded = await both.http.post("/embed", json={"inputs": TEXTS, "truncate": True})
    np.testing.assert_allclose(embedded.json(), await vectors(both), atol=1e-6)


async def test_auto_truncate_and_scores_of_a_model_that_gives_logits(tmp_path):
    identity = {"sbert_ce_default_activation_function": "torch.nn.Identity"}
    with local_pooler(save_scorer(tmp_path, "bert", **identity), auto_truncate=True) as service:
        async with serving(service) as api:
            (logit,) = await scores(api, ["a " * 99])
            assert await scores(api, ["a " * 12], use_activation=True) == pytest.approx(
                [1 / (1 + np.e**-logit)]
            )
            body = {"query": "cat", "documents": ["a " * 99], "truncate": False}
            assert (await api.http.post("/v1/rerank", json=body)).status_code == 400


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {"input": ["a", "cat " * 255]}, "input[1] has 257 tokens, but the model takes 256"),
        ("embeddings", {"input": "cat " * 10**6}, "input[0] has more than 256 tokens"),
        ("embeddings", {"input": [5] * 257}, "input[0] has 257 tokens"),
        ("embeddings", {"input": []}, "input is empty"),
        ("embeddings", {"input": [[5], []]}, "input[1] has no tokens"),
        ("embeddings", {"input": ["a", 5]}, "input[1] must be a string"),
        ("embeddings", {"input": [30522]}, "token id 30522"),
        ("embeddings", {"input": [[15339, 1917]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[101, 102], [99999]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": "a", "late_chunking": True}, "late_chunking is not supported"),
        ("embeddings", {"input": "a", "encoding_type": "ubinary"}, "encoding_type is not supported"),
        ("embeddings", {"input": [{"text": "a", "image": "x"}]}, "takes only text"),
        ("rerank", {"query": "a", "documents": ["a"], "instruction": "b"}, "instruction is not supported"),
        ("rerank", {"query": "a", "documents": ["a"], "top_n": 1, "top_k": 2}, "top_n and top_k disagree"),
        ("rerank", {"query": "a"}, "documents is required"),
        ("embeddings", {"input": ["a"] * 9}, "max_inputs is 8"),
        ("embeddings", {"input": [[5] * 256] * 3}, "max_input_tokens"),
        ("embeddings", {"input": "a", "dimensions": 385}, "embeddings have 384"),
        ("embeddings", {"input": "a", "dimension": 3}, "did you mean 'dimensions'"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "no prompt 'query'"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leaves no room"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "the model takes 256"),
        ("embeddings", {"input": "a", "model": "scorer"}, "use /v1/rerank"),
        ("rerank", {"query": "a " * 9, "documents": ["a " * 9]}, "the query and documents[0] come to 21"),
        ("rerank", {"query": "a", "documents": ["a"], "model": MODEL}, "use /v1/embeddings"),
        ("embeddings", {"input": "a", "model": "reciter"}, "model 'reciter' only generates text"),
        ("chat/completions", {"messages": said("a"), "model": "scorer"}, "use /v1/rerank"),
        ("responses", {"input": "a", "model": MODEL}, "use /v1/embeddings"),
        ("completions", {"prompt": "a", "model": MODEL, "stream": True}, "use /v1/embeddings"),
        ("messages", {"messages": said("a"), "model": MODEL, "max_tokens": 1}, "use /v1/embeddings"),
    ],
)
async def test_refusals(both, path, body, message):
    response = await both.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


async def test_each_model_is_listed_with_its_task_and_gets_the_requests_that_name_none(both):
    tasks = {each["id"]: each["task"] for each in (await both.http.get("/v1/models")).json()["data"]}
    assert [tasks[name] for name in ("scorer", MODEL, "reciter")] == ["rerank", "embed", "generate"]
    reply = await both.http.post("/v1/completions", json={"prompt": "1", "max_tokens": 1})
    assert reply.json()["model"] == "reciter"
    for name, status in (("ensemble", 200), ("scorer", 400)):
        reply = await both.http.post(f"/v2/models/{name}/generate", json={"text_input": "1", "max_tokens": 1})
        assert reply.status_code == status


async def test_a_key_is_charged_for_the_inputs(scorer, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(
        "search: {key: search-0123456789abcdef, tokens_per_minute: 5}"
    )
    body, headers = {"query": "cat", "documents": ["a dog"]}, {"x-api-key": "search-0123456789abcdef"}
    with local_pooler(scorer, api_keys_file=str(keys)) as service:
        async with serving(service, keys_file=str(keys)) as server:
            replies = [
                await server.http.post("/v1/rerank", json=body, headers=h) for h in ({}, headers, headers)
            ]
    assert [reply.status_code for reply in replies] == [401, 200, 429]
    assert service.meter.values[metrics.TENANT_TOKENS, "search", "prompt"] == [6]
    assert {request.queue_key.tenant for request in service.group.submitted} == {"search"}


async def test_a_language_model_does_not_embed(api):
    response = await api.http.post("/v1/embeddings", json={"input": "a"})
    assert response.status_code == 400 and "generates text" in response.json()["error"]["message"]


async def test_requests_share_a_pass_and_are_counted(both):
    meter, both.embedder.group.step_s = both.embedder.meter, 0.3
    await vectors(both)
    meter.values.clear()
    both.embedder.group.step_s = 0.001  # the step that has just ended sleeps on
    await asyncio.gather(*(vectors(both, input="Rain") for _ in range(4)))
    assert max(meter.values[metrics.POOLING_BATCH]) > 1
    assert (sum(meter.values[metrics.POOLED_INPUTS]), sum(meter.values[metrics.PROMPT_TOKENS])) == (4, 12)


async def test_a_request_outlives_its_group_and_repeats_no_finished_input(scorer):
    texts = ["a dog", "the cat sat"]
    with local_pooler(scorer, max_batch_size=1) as service:
        async with serving(service) as api:
            expected = await scores(api, texts)
            service.group.step_s = 60  # after the first input
            asking = asyncio.create_task(scores(api, texts))
            await eventually(lambda: len(service.meter.values[metrics.QUEUE_TIME]) == 2)
            service.break_engine()
            assert await asking == pytest.approx(expected)
    assert (len(service.group.submitted), service.meter.values[metrics.RESUMES]) == (1, [1])
    assert not service.meter.values[metrics.FIRST_TOKEN]
