"""Scores, failures and slow rules: what the backend adds around the scheduler."""

import math
import threading

import pytest
from llguidance import LLMatcher

from stopline.deployments.engine.logits import rules
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from tests.support.paged_model import Answer, PagedModel, advance, generate, make_backend, make_request

VOCABULARY = Vocabulary([b"</s>", b"a", b"b", b"c", b"d", b"e"], frozenset([0]), strips_first_space=False)


@pytest.fixture(autouse=True)
def vocabulary_may_load(monkeypatch):
    """Clear it to hold up every slow build."""
    gate = threading.Event()
    gate.set()
    monkeypatch.setattr(rules, "load_vocabulary", lambda *_, **__: gate.wait() and VOCABULARY)
    yield gate
    gate.set()


async def test_logprobs_are_the_models_own_whatever_the_rules_and_temperature():
    model = PagedModel()
    request = make_request([1], 1, temperature=0.5, logit_bias={3: 100}, bad_words=("a",), logprobs=40)
    [answer] = await generate(make_backend(model), request)
    expected = model.logits_after([1]).log_softmax(-1)
    assert answer.token_ids == [3]
    assert answer.logprobs[0].value == pytest.approx(expected[3].item())
    assert dict(answer.logprobs[0].top) == pytest.approx(dict(enumerate(expected.tolist())))
    assert [token_id for token_id, _ in answer.logprobs[0].top] == expected.argsort(descending=True).tolist()


async def test_beams_get_logprobs_with_the_rules_applied():
    model = PagedModel()
    fields = {"repetition_penalty": 2, "bad_words": ("b", "c", "d"), "logprobs_after_rules": True}
    [answer] = await generate(make_backend(model), make_request([1], 1, logprobs=4, **fields))
    raw = model.logits_after([1]).log_softmax(-1).tolist()
    assert dict(answer.logprobs[0].top) == pytest.approx({0: raw[0], 1: 2 * raw[1], 5: raw[5]})


@pytest.mark.parametrize(("ending_ids", "expected"), [((0,), [3, 1, 2, 0]), ((), [3, 1, 2])])
async def test_a_complete_grammar_ends_the_sequence(ending_ids, expected):
    request = make_request([1], grammar=LLMatcher.grammar_from_regex("cab"), ending_ids=ending_ids)
    [answer] = await generate(make_backend(), request)
    assert (answer.token_ids, answer.failure) == (expected, None)


async def test_drafts_obey_rules():
    request = make_request([1, 2] * 9, 30, grammar=LLMatcher.grammar_from_regex("(ab){5}c[ab]*"), logprobs=1)
    [plain] = await generate(make_backend(), request)
    [speculated] = await generate(make_backend(model := PagedModel(), prompt_lookup_tokens=8), request)
    assert (speculated.token_ids, speculated.logprobs) == (plain.token_ids, plain.logprobs)
    assert len(model.steps) < 25


class BrokenModel(PagedModel):
    """Gives NaN for a chunk that has the id 5."""

    def forward(self, chunks):
        logits = super().forward(chunks)
        for chunk, rows in zip(chunks, logits.split([each.num_logits for each in chunks]), strict=True):
            if chunk.start == 0 and 5 in chunk.token_ids:
                rows[:, 2] = math.nan
        return logits


@pytest.mark.parametrize(
    ("doomed", "kind", "words"),
    [
        (make_request([1], bad_words=tuple("abcde"), min_tokens=1, ending_ids=(0,)), "invalid", "No token"),
        (make_request([1], grammar="start: missing"), "invalid", "missing"),
        (make_request([5], temperature=1, top_p=0.5, logprobs=2), "internal", "not finite"),
        (make_request([5, 1], 0, prompt_logprobs=0), "internal", "not finite"),
    ],
)
async def test_a_request_fails_alone(doomed, kind, words):
    healthy = make_request([2, 3], temperature=1, seed=1)
    [alone] = await generate(make_backend(), healthy)
    failed, spared = await generate(make_backend(BrokenModel()), doomed, healthy)
    assert (failed.failure.kind, failed.token_ids) == (kind, [])
    assert words in failed.failure.message
    assert spared.token_ids == alone.token_ids


async def test_others_run_while_rules_are_built_and_an_aborted_build_never_does(vocabulary_may_load):
    vocabulary_may_load.clear()
    backend, answers = make_backend(), [Answer(), Answer(), Answer()]
    backend.submit(0, make_request([1], bad_words=("a",)))
    backend.submit(1, make_request([1], bad_words=("b",)))
    backend.submit(2, make_request([1], repetition_penalty=1.5))
    while not answers[2].has_ended:
        step = await advance(backend, answers)
    assert step.stats.waiting == 2

    backend.abort(0)
    assert (await advance(backend, answers)).stats.waiting == 1
    vocabulary_may_load.set()
    while not answers[1].has_ended:
        await advance(backend, answers)
    assert (answers[0], len(answers[1].token_ids)) == (Answer(), 8)


async def test_a_vocabulary_that_will_not_load_fails_only_those_who_need_it(monkeypatch):
    monkeypatch.setattr(rules, "load_vocabulary", lambda *_, **__: 1 / 0)
    failed, spared = await generate(make_backend(), make_request([1], bad_words=("a",)), make_request([1]))
    assert (failed.failure.kind, len(spared.token_ids)) == ("internal", 8)


async def test_a_grammar_seen_before_joins_the_very_next_step():
    backend, request = make_backend(), make_request([1], 3, grammar='start: "abc"')
    await generate(backend, request)
    backend.submit(0, request)
    assert backend.has_work
    assert [output.token_ids for output in (await backend.step()).outputs] == [[1]]
