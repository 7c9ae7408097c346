"""For any text, stops, tokenization and step sizes, the answer is that of a naive whole-text reference."""

import random

import pytest

from stopline.deployments.messages import Reasoning
from tests.support.answers import EOS, NOTE, Script, calls_in
from tests.support.naive_stops import expect

WORDS = [*"aaabbc  \n.1<", "é", "好", "🦊", "ab", "<think>", "</think>", "<|note|>", '{"a": "]"}', "[x]"]
PATTERNS = [r"a+b", r"\d\s", r"(?i)B{2}", r"^.b", r"(?m)^c", r"\bab", r"(?<=a)\W", r"a.*c", r"[^\x00-\x7f]a?"]


@pytest.fixture(autouse=True)
def no_installed_criteria(monkeypatch):
    """Each case has its own planner, and looking for entry points would take most of its time."""
    monkeypatch.setattr("stopline.deployments.stop.registry.entry_points", lambda group: [])


def tokenize(rng, text):
    """Cuts the bytes anywhere, and scatters special tokens and invalid bytes among the cuts."""
    data, tokens = text.encode(), []
    while data:
        size = rng.choice([1, 1, 2, 3, 5, 9])
        tokens.append(data[:size])
        data = data[size:]
        if rng.random() < 0.12:
            tokens.append(rng.choice(["<|note|>", "<|note|>", "<s>", "</s>", b"\xff"]))
    return tokens


def make_case(rng):
    opening = rng.choice(["", "", " \n", "<think>", "\n<think> a\n", "<think>b.\n</think>\n\n", "<thin"])
    tokens = tokenize(rng, opening + "".join(rng.choices(WORDS, k=rng.randint(1, 12))))
    script = Script([*tokens, *rng.choice([[], ["</s>"]])])
    ids = script.token_ids

    def some(make):
        return tuple(make() for _ in range(rng.choice([0, 0, 1, 2])))

    def stop_string():
        spelled = b"".join(map(script.vocabulary.piece, ids[rng.randrange(len(ids)) :][:3]))
        near_miss = "".join(rng.choices(WORDS, k=rng.randint(1, 2)))
        return rng.choice([spelled.decode(errors="ignore")[rng.randint(0, 1) :], near_miss]) or "a"

    stops = {
        "strings": some(stop_string) + some(stop_string),
        "patterns": some(lambda: rng.choice(PATTERNS)),
        "criteria": some(lambda: rng.choice([{"type": "json"}, {"type": "repetition", "repeats": 2}])),
        "token_ids": rng.choice([(), (), (), (NOTE,), (EOS,), (rng.choice(ids),)]),
        "token_sequences": rng.choice([(), (), (), (tuple(ids[rng.randrange(len(ids)) :][:2]),)]),
        "include_match": rng.random() < 0.3,
    }
    eos_token_ids = rng.choice([(EOS,), (EOS,), ()])
    # An engine masks the ending ids in the first `min_tokens`.
    first_end = next((at for at, each in enumerate(ids) if each in eos_token_ids + stops["token_ids"]), 99)
    min_tokens = 0 if {"type": "json"} in stops["criteria"] else min(rng.choice([0, 0, 2, 5]), first_end)
    job = script.job(
        prompt={
            "max_tokens": rng.choice([len(ids), len(ids), rng.randint(1, len(ids))]),
            "strips_leading_space": rng.random() < 0.5,
            "reasoning": rng.choice([None, Reasoning(is_open=False), Reasoning(is_open=rng.random() < 0.5)]),
        },
        sampling={"min_tokens": min_tokens, "logprobs": 0},
        stops=stops,
        eos_token_ids=eos_token_ids,
        skip_special_tokens=rng.random() < 0.8,
        stream=rng.random() < 0.8,
    )
    return script, job


@pytest.mark.parametrize("seed", range(4))
def test_answers_equal_the_reference(seed):
    rng = random.Random(seed)
    for _ in range(800):
        script, job = make_case(rng)
        expected = expect(script.vocabulary, job, script.token_ids)
        for step_sizes in ([1], [rng.randint(1, 5) for _ in range(3)], [1000]):
            whole = script.answer(job, step_sizes=step_sizes, resumes_after=rng.sample(range(1, 12), 2))
            finish = whole.finish
            actual = whole.text, whole.reasoning, finish.reason, finish.stop_reason, finish.completion_tokens
            assert actual == expected, ([script.vocabulary.piece(each) for each in script.token_ids], job)
            assert whole.token_ids == script.token_ids[: expected.num_tokens]
            assert [each.token.id for each in whole.logprobs] == whole.token_ids
            assert [-each.logprob for each in whole.logprobs] == list(range(expected.num_tokens))


def test_tool_calls_do_not_depend_on_the_split():
    text = 'Well.\n<tool_call>\n{"name": "f", "arguments": {"city": "北京"}}\n</tool_call>'
    rng = random.Random(0)
    for _ in range(100):
        script = Script([*(token for token in tokenize(rng, text) if token not in ("</s>", b"\xff")), "</s>"])
        job = script.job(prompt={"calls": calls_in("hermes")}, stops={"strings": ("city!",)})
        whole = script.answer(job, step_sizes=[rng.randint(1, 4)], resumes_after=[rng.randint(1, 9)])
        calls = [(call.name, call.arguments) for call in whole.tool_calls]
        assert (whole.text.strip(), calls) == ("Well.", [("f", '{"city": "北京"}')])
        assert whole.finish.reason == "tool_calls"
