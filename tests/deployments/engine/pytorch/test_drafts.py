"""A draft model changes no answer, and drafts only while that pays."""

import math
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from stopline.deployments.engine.pytorch import launch
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.drafts.drafter import ModelDrafter
from stopline.deployments.engine.pytorch.loading import network
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages.errors import StartupError
from tests.support import tiny_models
from tests.support.paged_model import PagedModel, generate, make_backend, make_request, make_spec


class Clock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


class TimedModel(PagedModel):
    """Takes `floor_s` to read its weights, and as long for each 6 rows. Wrong in a share of its rows."""

    def __init__(self, clock, floor_s, wrong=0.0, **options):
        super().__init__(**options)
        self._clock, self._floor_s, self._wrong = clock, floor_s, wrong
        self._chance = random.Random(0)

    def forward(self, chunks):
        self._clock.now_s += self._floor_s * math.hypot(1, sum(len(each.token_ids) for each in chunks) / 6)
        logits = super().forward(chunks) * 4
        for row in logits:
            if self._chance.random() < self._wrong:
                row.neg_()
        return logits


async def run(requests, draft_s=None, wrong=0.0, max_length=1024, num_blocks=512, **engine):
    """The answers, the time that they took, and the two models."""
    clock = Clock()
    target, draft = TimedModel(clock, 1, num_blocks=num_blocks), None
    if draft_s is not None:
        draft = TimedModel(clock, draft_s, wrong, num_blocks=num_blocks)
        target.drafter = ModelDrafter(
            draft, vocab_size=6, max_length=max_length, max_tokens=4, max_batch_tokens=20, clock=clock
        )
    answers = await generate(make_backend(target, **engine), *requests)
    return [answer.token_ids for answer in answers], clock(), target, draft


@pytest.mark.parametrize("seed", range(8))
async def test_answers_stay_the_same(seed):
    chance = random.Random(seed)
    shared = chance.choices(range(6), k=9)
    requests = [
        make_request(
            shared[: chance.choice([1, 9])] + chance.choices(range(6), k=chance.randrange(20)),
            chance.randint(1, 30),
            temperature=chance.choice([0, 3]),
            seed=index,
            repetition_penalty=chance.choice([1, 1, 1.5]),
            ending_ids=chance.choice([(), (), (5,)]),
        )
        for index in range(6)
    ]
    engine = {
        "num_blocks": chance.choice([16, 99]),
        "max_batch_size": chance.choice([1, 3]),
        "max_batch_tokens": chance.choice([5, 64]),
        "prompt_lookup_tokens": chance.choice([0, 0, 3]),
    }
    plain, *_ = await run(requests, **engine)
    drafted, _, _, draft = await run(requests, 0.02, chance.choice([0, 0.3]), **engine)
    assert drafted == plain
    assert draft.steps


@pytest.mark.parametrize("sampling", [{}, {"temperature": 3, "seed": 1}, {"temperature": 3}])
async def test_a_copy_of_the_target_is_always_right_through_shared_prefixes_and_preemption(sampling):
    prefix = [1, 2, 3] * 7
    requests = [make_request([*prefix, index], 30, **sampling) for index in range(5)]
    answers, _, target, draft = await run(requests, 0.02, num_blocks=18, max_batch_size=2)
    texts = [request.prompt_ids + answer for request, answer in zip(requests, answers, strict=True)]
    checked = [chunk for step in target.steps for chunk in step if chunk.num_logits > 1]
    assert len(checked) > 15
    for chunk in checked:
        assert chunk.token_ids in [text[chunk.start :][: len(chunk.token_ids)] for text in texts]
    assert sum(chunk.start == 0 for step in draft.steps for chunk in step) <= 2


@pytest.mark.parametrize(
    ("num_clients", "cases"),
    [(1, [(0.05, 0.25, 1.8), (0.05, 1, 0.95), (1, 0.25, 0.93)]), (16, [(0.05, 0.25, 0.98)])],
)
async def test_drafting_backs_off_when_it_does_not_pay(num_clients, cases):
    requests = [make_request([index % 6, index // 6], 400 // num_clients) for index in range(num_clients)]
    _, plain_s, *_ = await run(requests)
    for draft_s, wrong, least_speedup in cases:
        _, drafted_s, *_ = await run(requests, draft_s, wrong)
        assert plain_s / drafted_s > least_speedup, (draft_s, wrong)


@pytest.mark.parametrize("penalty", [1, 1.5])
async def test_no_guess_is_made_that_the_sampler_could_not_accept(penalty):
    clock = Clock()
    target, draft = TimedModel(clock, 1), TimedModel(clock, 0.02)
    sizes = {"vocab_size": 6, "max_length": 1024, "max_tokens": 4, "max_batch_tokens": 20}
    target.drafter = ModelDrafter(draft, **sizes, guesses_under_rules=False, clock=clock)
    await generate(make_backend(target), make_request([1], 20, repetition_penalty=penalty))
    assert bool(draft.steps) == (penalty == 1)


async def test_the_draft_model_stays_within_its_own_context():
    *_, draft = await run([make_request([1], 60)], 0.02, max_length=30)
    assert 20 < max(chunk.start + len(chunk.token_ids) for step in draft.steps for chunk in step) <= 30


@pytest.mark.parametrize(("case", "vocab_size"), [("gemma3", tiny_models.VOCAB_SIZE + 9), ("gpt2", 50)])
async def test_any_two_architectures_share_the_memory_of_the_cache(tmp_path, monkeypatch, case, vocab_size):
    from transformers import AutoConfig, AutoModelForCausalLM

    tiny_models.save_checkpoint("llama", tmp_path / "target")
    tiny_models.save_checkpoint(case, tmp_path / "draft")
    config = AutoConfig.from_pretrained(tmp_path / "draft", vocab_size=vocab_size)
    AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(tmp_path / "draft")
    request = make_request(tiny_models.SEQUENCES[0][:20], 20, temperature=1, seed=1)
    answers, sizes = [], []
    monkeypatch.setattr(network, "open_tensors", opened := mock.Mock(wraps=network.open_tensors))
    for draft in ({}, {"draft_model": str(tmp_path / "draft")}):
        spec = tiny_models.make_spec(tmp_path / "target", kv_cache_memory="1MiB", **draft)
        model = load_model(spec)
        answers += await generate(PyTorchBackend(model, spec), request)
        sizes.append(model.capacity.num_blocks)
    assert answers[0].token_ids == answers[1].token_ids
    assert [call.args[0].name for call in opened.call_args_list] == ["target", "draft", "target"]  # once each
    assert model.drafter and sizes[1] < sizes[0]


def test_another_tokenizer_is_refused():
    spec = make_spec("HuggingFaceTB/SmolLM2-135M-Instruct", draft_model="openai-community/gpt2")
    with pytest.raises(StartupError, match="gpt2' must have the model's tokenizer"):
        launch.check(spec.model, spec.engine, SimpleNamespace(max_seq_len=99))
