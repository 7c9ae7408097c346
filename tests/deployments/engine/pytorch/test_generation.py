"""The whole backend on real weights, against transformers in float32."""

import asyncio
import json

import jsonschema
import pytest
import torch
from llguidance import LLMatcher
from transformers import AutoModelForCausalLM, AutoTokenizer

from stopline.deployments.engine.mpi.group import EngineGroup
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.runner import load_model
from tests.support.paged_model import Answer, generate, make_request, make_spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Machine learning is",
    "The three largest cities of Japan, which lie along the southern coast of its main island, are",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Copy this: red fox, blue owl, green frog, grey wolf.\nCopy: red fox, blue",
]
NUM_TOKENS = 16
# Eight blocks are enough to start the four prompts together, but not to finish them.
SETTINGS = {"max_seq_len": 96, "max_batch_size": 4, "max_batch_tokens": 24}
BLOCK_BYTES_PER_KV_HEAD = 30 * 2 * 16 * 64 * 4


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def references(tokenizer):
    """For each prompt: its ids, its greedy continuation, and the logprobs at every position."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer.padding_side = "left"
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    made = model.generate(**batch, max_new_tokens=NUM_TOKENS, do_sample=False, eos_token_id=[])
    prompts, answers = tokenizer(PROMPTS).input_ids, made[:, -NUM_TOKENS:].tolist()
    with torch.no_grad():
        return [
            (prompt, answer, model(torch.tensor([prompt + answer])).logits[0].log_softmax(-1))
            for prompt, answer in zip(prompts, answers, strict=True)
        ]


@pytest.fixture(scope="module")
def model():
    return load_model(make_spec(MODEL, max_seq_len=256, max_batch_size=4))


@pytest.mark.parametrize("num_ranks", [1, 2])
async def test_greedy_output_is_that_of_transformers(references, num_ranks):
    most_kv_heads = -(-3 // num_ranks)
    spec = make_spec(
        MODEL,
        tensor_parallel_size=num_ranks,
        kv_cache_memory=8 * most_kv_heads * BLOCK_BYTES_PER_KV_HEAD,
        **SETTINGS,
    )
    steps = asyncio.Queue()
    group = await EngineGroup.start(
        spec.model, spec.engine, spec.max_seq_len, steps.put_nowait, steps.put_nowait
    )

    async def check(*chosen):
        answers, stats = {index: Answer() for index in chosen}, []
        group.submit({index: make_request(references[index][0], NUM_TOKENS) for index in chosen})
        while not all(answer.has_ended for answer in answers.values()):
            step = await steps.get()
            stats.append(step.stats)
            for output in step.outputs:
                answers[output.sequence].add(output)
        assert [answers[index].token_ids for index in chosen] == [references[index][1] for index in chosen]
        return answers[chosen[0]].admission.cached_tokens, stats

    try:
        assert (await check(1))[0] == 0
        assert (await check(1))[0] == 16
        _, stats = await check(0, 1, 2, 3)
        assert max(each.running for each in stats) == 4
        assert stats[-1].preemptions > 0
    finally:
        await group.close()


async def test_logprobs_are_those_of_transformers(model, references):
    backend = PyTorchBackend(model, make_spec(MODEL, max_batch_tokens=12))
    requests = [make_request(prompt, 4, logprobs=3, prompt_logprobs=3) for prompt, _, _ in references]
    for answer, (prompt, greedy, expected) in zip(
        await generate(backend, *requests), references, strict=True
    ):
        scores = answer.admission.prompt_logprobs + answer.logprobs
        for score, token_id, row in zip(
            scores, prompt[1:] + greedy[:4], expected[: len(scores)], strict=True
        ):
            assert score.value == pytest.approx(row[token_id].item(), abs=2e-3)
            top = row.topk(3)
            assert [each for each, _ in score.top] == top.indices.tolist()
            assert [value for _, value in score.top] == pytest.approx(top.values.tolist(), abs=2e-3)


async def test_neither_a_batch_nor_prompt_lookup_changes_greedy_or_seeded_output(model, references):
    prompt, greedy, _ = references[3]
    seeded = make_request(prompt, NUM_TOKENS, temperature=0.8, top_p=0.95, seed=3)
    [alone] = await generate(PyTorchBackend(model, make_spec(MODEL)), seeded)
    backend = PyTorchBackend(model, make_spec(MODEL, prompt_lookup_tokens=8))
    answers = await generate(backend, make_request(prompt, NUM_TOKENS), seeded)
    assert [answer.token_ids for answer in answers] == [greedy, alone.token_ids]


async def test_a_schema_and_bad_words_hold_on_a_real_vocabulary(model, tokenizer, references):
    properties = {"city": {"type": "string", "maxLength": 12}, "millions": {"enum": [2, 9, 14]}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    prompt, greedy, _ = references[1]
    *formatted, censored = await generate(
        PyTorchBackend(model, make_spec(MODEL)),
        make_request(prompt, 60, grammar=grammar, ending_ids=(tokenizer.eos_token_id,)),
        make_request(prompt, 60, grammar=grammar, temperature=1.5, seed=0),
        make_request(prompt, NUM_TOKENS, bad_words=("oky",)),
    )
    for answer in formatted:
        jsonschema.validate(json.loads(tokenizer.decode(answer.token_ids, skip_special_tokens=True)), schema)
    assert "oky" in tokenizer.decode(greedy)
    assert "oky" not in tokenizer.decode(censored.token_ids)
