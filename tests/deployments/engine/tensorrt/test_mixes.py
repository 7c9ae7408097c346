"""Requests that share a batch, on each release: none may change another's answer."""

import pytest

from tests.support.mixes import ELSE, HOT, TICK, TOCK, assert_each_is_as_alone
from tests.support.reciter import EOS, SCRIPTS
from tests.support.sequences import ids, recite
from tests.support.tensorrt_host import NEWEST, OLDEST, RELEASES

OAKS = ids(*SCRIPTS["1"][:8])
TIGHT = {"max_batch_tokens": 64, "tensorrt_args": {"kv_cache_config": {"max_tokens": 384}}}


@pytest.mark.parametrize(("version", "is_tight"), [(NEWEST, False), *((each, True) for each in RELEASES)])
async def test_every_answer_in_a_random_mix_is_that_of_its_lone_run(start, version, is_tight):
    await assert_each_is_as_alone(start(version, **TIGHT if is_tight else {}), seed=f"{version} {is_tight}")


@pytest.mark.parametrize("version", RELEASES)
async def test_a_bias_before_a_plain_request_harms_neither(start, version):
    biased = recite("6", 30, sampling={"allowed_token_ids": (ELSE,)})
    first, plain = await start(version).run_all(biased, recite("6", 30))
    assert (first.token_ids, plain.token_ids) == ([ELSE] * 30, [TICK, TOCK] * 15)


@pytest.mark.parametrize("version", RELEASES)
async def test_scoring_beside_another_prompt_leaves_every_answer_right(start, fault, version):
    driver = start(version, max_batch_tokens=100)
    scored = recite("2", 0, padding=300, sampling={"prompt_logprobs": 1})
    alone = await driver.run(scored)
    driver.engine.calls.clear()
    fault("slow")
    running, answer = driver.submit(recite("6", 40), scored)
    await driver.until(lambda: scored.prompt_ids in [each for each, _ in driver.engine.calls])
    [newcomer] = driver.submit(recite("1", padding=1))
    await driver.until(lambda: answer.is_over)
    fault("")
    await driver.until(lambda: running.is_over and newcomer.is_over)
    assert (running.token_ids, newcomer.token_ids) == ([TICK, TOCK] * 20, OAKS)
    assert answer.admission.prompt_logprobs == alone.admission.prompt_logprobs


async def test_scoring_neither_starves_nor_is_starved(start):
    driver, scored = start(), recite("1", 0, sampling={"prompt_logprobs": 0})
    flood = driver.submit(*[scored] * 30)
    assert (await driver.run(recite("x"))).token_ids == [EOS]
    assert sum(answer.is_over for answer in flood) < 30
    answers = driver.submit(recite("6", 400), scored, recite("6", 400))
    await driver.until(lambda: answers[1].is_over)
    assert not answers[0].is_over
    assert not any(driver.engine.had_processor)


@pytest.mark.parametrize("version", RELEASES)
async def test_unseeded_answers_differ_beside_a_seeded_one(start, version):
    driver = start(version)
    [seeded] = driver.submit(recite("6", 500, ending_ids=(), sampling=HOT | {"seed": 1}))
    await driver.until(lambda: seeded.token_ids)
    answers = await driver.run_all(*[recite("6", 8, ending_ids=(), sampling=HOT)] * 4)
    assert len({tuple(answer.token_ids) for answer in answers}) == 4


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_fresh_groups_give_different_first_answers(start, version, monkeypatch):
    counts = iter([3, 5])  # of the draws that a warm-up discards, which two groups might share by chance
    monkeypatch.setattr("secrets.randbelow", lambda _: next(counts))
    request = recite("6", 8, ending_ids=(), sampling=HOT)
    first, second = [await start(version).run(request) for _ in range(2)]
    assert first.token_ids != second.token_ids
