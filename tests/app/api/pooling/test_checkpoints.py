"""Every kind of checkpoint gives what sentence-transformers gives, or is refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from stopline.app.api import handle
from stopline.app.api.registry import ModelRegistry
from stopline.app.graph.preflight import preflight
from stopline.app.graph.settings import Settings
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate_tokenizer
from stopline.deployments.model.tokenizer.loading import load_tokenizer
from tests.support.local_pooling import local_pooler
from tests.support.poolers import TURNS, save_base, save_embedder, save_judge, save_scorer

TEXTS = ["the Cat sat", "dog", "the dog ran on the mat " * 400, "a cat sat on a dog on a mat"]
PROMPTS = {"prompts": {"query": "find the : ", "document": "no : "}, "default_prompt_name": "query"}
EVERY_MODE = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

EMBEDDERS = {
    "every mode": lambda at: save_embedder(at, "bert", Pooling(16, EVERY_MODE)),
    "unpooled prompt": lambda at: save_embedder(at, "bert", Pooling(16, EVERY_MODE, False), **PROMPTS),
    "decoder": lambda at: save_embedder(at, "qwen3", Pooling(16, "lasttoken"), Normalize(), **PROMPTS),
    "template": lambda at: save_embedder(at, "qwen3", Pooling(16, "lasttoken"), template=TURNS, **PROMPTS),
    "layers": lambda at: save_embedder(
        at, "t5", Pooling(16), Dense(16, 8, use_residual=True), LayerNorm(8), Normalize(), truncate_dim=5
    ),
    "bare encoder": lambda at: save_base(at, "roberta", AutoModelForMaskedLM),
}
RERANKERS = {
    "token types": lambda at: save_scorer(at, "bert"),
    "decoder": lambda at: save_scorer(at, "qwen3"),
    "yes or no": save_judge,
}


async def embed(service, texts=TEXTS, **fields):
    reply = await handle.embed(ModelRegistry.of(service), {"input": texts, "truncate": True, **fields})
    return np.array([each["embedding"] for each in reply["data"]])


async def score(service, query, texts=TEXTS):
    reply = await handle.rerank(
        ModelRegistry.of(service), {"query": query, "documents": texts, "truncate": True}
    )
    return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]


def edit(folder, name, **changes):
    path = Path(folder, name)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("case", EMBEDDERS)
async def test_embedders(case, tmp_path):
    peer = SentenceTransformer(folder := EMBEDDERS[case](tmp_path))
    with local_pooler(folder) as service:
        np.testing.assert_allclose(await embed(service), peer.encode(TEXTS), atol=1e-5)
        found = await embed(service, input_type="document")
        np.testing.assert_allclose(found, peer.encode_document(TEXTS), atol=1e-5)


@pytest.mark.parametrize("case", RERANKERS)
async def test_rerankers(case, tmp_path):
    peer = CrossEncoder(folder := RERANKERS[case](tmp_path))
    with local_pooler(folder) as service:
        for query in ("find the cat", "find a b " * 4):
            expected = peer.predict([(query, text) for text in TEXTS])
            np.testing.assert_allclose(await score(service, query), expected, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
async def test_older_files(tmp_path, family):
    folder = save_embedder(tmp_path, "bert", Pooling(16))
    Path(folder, "sentence_bert_config.json").write_text("{}")
    Path(folder, f"sentence_{family}_config.json").write_text('{"max_seq_length": 6, "do_lower_case": true}')
    flags = {"word_embedding_dimension": 16, "pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(flags))
    with local_pooler(folder) as service:
        np.testing.assert_allclose(await embed(service), SentenceTransformer(folder).encode(TEXTS), atol=1e-5)


async def test_a_tokenizer_that_cuts_on_the_left(tmp_path):
    edit(folder := save_scorer(tmp_path, "bert"), "tokenizer_config.json", truncation_side="left")
    query, texts = "find a b the cat " * 2, [*TEXTS, "a " * 2000 + "the cat sat on the mat"]
    with local_pooler(folder) as service:
        expected = CrossEncoder(folder).predict([(query, text) for text in texts])
        np.testing.assert_allclose(await score(service, query, texts), expected, atol=1e-5)


async def test_a_left_cut_keeps_the_template_and_the_query(tmp_path):
    with local_pooler(save_judge(tmp_path), auto_truncate=True) as service:
        for document, side in (("a " * 900 + "b " * 9, "left"), ("b " * 9, "right")):
            body = {"query": "the cat", "documents": [document], "truncation_side": side}
            await handle.rerank(ModelRegistry.of(service), body)
        cut, whole = (request.prompt_ids for request in service.group.submitted)
    assert cut == whole and len(cut) == 16


async def test_a_template_that_asks_for_the_task(tmp_path):
    template = "{% if task == 'query' %}find {% endif %}" + TURNS
    folder = save_embedder(tmp_path, "qwen3", Pooling(16, "lasttoken"), template=template)
    with local_pooler(folder) as service:
        found = await embed(service, input_type="query")
        np.testing.assert_allclose(found, SentenceTransformer(folder).encode_query(TEXTS), atol=1e-5)
        assert not np.allclose(found, await embed(service), atol=1e-3)


def test_the_tokenizers_settings_decide_on_case(tmp_path):
    source = locate_tokenizer(ModelConfig(model="sentence-transformers/all-MiniLM-L6-v2"))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, tmp_path / name)
    edit(tmp_path, "tokenizer_config.json", do_lower_case=False)
    ours, theirs = load_tokenizer(ModelConfig(model=str(tmp_path))), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.tokenize("Café cat") == theirs.tokenize("Café cat") == ["[UNK]", "cat"]


async def test_overwritten_weights_do_not_reach_a_running_group(tmp_path):
    with local_pooler(save_embedder(tmp_path, "bert", Pooling(16))) as service:
        before = await embed(service)
        with (tmp_path / "model.safetensors").open("r+b") as file:
            file.write(bytes(len(Path(file.name).read_bytes())))
        np.testing.assert_allclose(await embed(service), before, atol=1e-6)


async def test_a_language_model_embeds_when_told_to(tmp_path):
    folder = save_base(tmp_path, "qwen3", AutoModelForCausalLM)
    with local_pooler(folder, task="embed") as service:
        np.testing.assert_allclose(await embed(service), SentenceTransformer(folder).encode(TEXTS), atol=1e-5)


async def test_a_model_that_cannot_pad_runs_inputs_alone(tmp_path):
    folder = save_scorer(tmp_path, "qwen3", pad_token_id=None)
    expected = CrossEncoder(folder).predict([("cat", text) for text in TEXTS], batch_size=1)
    with local_pooler(folder) as service:
        np.testing.assert_allclose(await score(service, "cat"), expected, atol=1e-5)


async def test_robertas_positions_are_not_overrun(tmp_path):
    with local_pooler(save_base(tmp_path, "roberta"), max_seq_len=32) as service:
        assert len(await embed(service, [[5] * 30], add_special_tokens=False)) == 1
        with pytest.raises(ValueError, match="has 30 positions"):
            await embed(service, [[5] * 31], add_special_tokens=False)


@pytest.mark.parametrize("model", ["intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
async def test_real_models(model):
    texts = ["Berlin has 3.5 million people.", " Ünïcode, 中文 and [SEP]\r\n", ""]
    with local_pooler(model) as service:
        if service.model.task == "embed":
            found, expected = await embed(service, texts), SentenceTransformer(model).encode(texts)
        else:
            found = await score(service, "How many live in Berlin?", texts)
            expected = CrossEncoder(model).predict([("How many live in Berlin?", text) for text in texts])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("plain"), "bert", Pooling(16))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "tensorrt"}, "engine=tensorrt cannot serve a model with task=embed"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size=1"),
        ({"quantization": "int8"}, "quantization is not a setting"),
        ({"max_seq_len": 33}, "context length of 32"),
        ({"task": "rerank"}, "is for task=embed"),
    ],
)
def test_settings_that_are_refused(plain, settings, message):
    with pytest.raises(StartupError, match=message):
        preflight(Settings.parse({"model": plain, **settings}))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "config_args.is_causal"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "gone"}, "no such prompt"),
        ("2_Dense/config.json", {"module_output_name": "spare"}, "gives spare"),
        ("config.json", {"num_hidden_layers": 2}, "lacks 16 of the model's weights"),
    ],
)
async def test_files_that_are_refused(tmp_path, file, changes, message):
    edit(folder := save_embedder(tmp_path, "bert", Pooling(16), Dense(16, 8)), file, **changes)
    with pytest.raises(StartupError, match=message):
        local_pooler(folder)


def test_other_modules_and_heads_are_refused(tmp_path):
    with pytest.raises(StartupError, match="classifier with 3 labels"):
        local_pooler(save_scorer(tmp_path, "bert", num_labels=3))
    steps = [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "my.Pooling", "path": "1"},
    ]
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    with pytest.raises(StartupError, match=r"my\.Pooling is not supported"):
        local_pooler(tmp_path)
