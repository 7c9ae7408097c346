"""Random requests of every kind for the reciter, each with one right answer whatever runs beside it."""

import random

import pytest

from tests.support.reciter import EOS, RUNNER_UP
from tests.support.sequences import ids, recite

TICK, TOCK, ELSE = ids("▁tick", "▁tock", RUNNER_UP)
HOT = {"temperature": 20}
KINDS = [
    {},
    {"sampling": {"logprobs": 2}},
    {"sampling": {"prompt_logprobs": 1}},
    {"sampling": {"prompt_logprobs": 0, "logprobs": 0}},
    {"sampling": {"logit_bias": {TOCK: -100, EOS: -100}}},
    {"sampling": {"allowed_token_ids": (TICK, TOCK, ELSE)}},
    {"sampling": {"frequency_penalty": 0.7}},
    {"sampling": {"repetition_penalty": 3}},
    {"sampling": {"bad_words": ("a bran", "ck ti")}},
    {"sampling": {"min_tokens": 12}},
    {"sampling": HOT | {"seed": 1}, "ending_ids": ()},
    {"sampling": HOT | {"seed": 2, "top_k": 9, "logprobs": 1}, "ending_ids": ()},
    {"sampling": HOT | {"min_p": 0.999}},  # which leaves one token
    {"grammar": 'start: (" tick" | " tock"){20} (" else" | "!")'},  # no forced text, whose tokens may vary
    {"grammar": 'start: " tick" (" tock" | " tick")+ "!"'},  # from its start again, it allows less
    {"output_ids": [TICK, TOCK]},
]


def make_mix(seed):
    """Every kind once, in a random order and at random lengths."""
    rng = random.Random(seed)
    return [
        recite(
            "6" if "grammar" in kind else rng.choice("1266"),
            rng.choice([3, 10, 45]),
            padding=rng.choice([0, 5, 28, 70]),
            **kind,
        )
        for kind in rng.sample(KINDS, len(KINDS))
    ]


def _summarize(answer):
    scores = [each for output in answer.outputs for each in output.logprobs or ()]
    scores += (answer.admission and answer.admission.prompt_logprobs) or ()
    return answer.failure, answer.token_ids, [each.value for each in scores]


async def assert_each_is_as_alone(driver, seed, tolerance=1e-3):
    """The requests come in a few waves, so that prompts also meet answers that are under way."""
    rng, requests, answers = random.Random(seed), make_mix(seed), []
    while rest := requests[len(answers) :]:
        answers += (wave := driver.submit(*rest[: rng.randint(3, 10)]))
        await driver.until(lambda wave=wave: wave[0].outputs)
    await driver.until(lambda: all(answer.is_over for answer in answers))
    for request, answer in zip(requests, answers, strict=True):
        _, token_ids, scores = _summarize(await driver.run(request))
        assert _summarize(answer) == (None, token_ids, pytest.approx(scores, abs=tolerance)), request
