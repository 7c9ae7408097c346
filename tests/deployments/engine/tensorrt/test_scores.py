"""Scoring a prompt asks for a row of logits per token, which moves the rows of a batch's other requests."""

import pytest
from msgspec.structs import replace

from tests.support.reciter import EOS, PIECES, SCRIPTS
from tests.support.sequences import ids, recite
from tests.support.tensorrt_host import NEWEST, OLDEST, Executor, gpu

OAKS = ids(*SCRIPTS["1"][:8])
SCORED = recite("1", 3, padding=40, sampling={"prompt_logprobs": 1})
PLACED = {
    "grammar": recite("6", 500, grammar="start: /( tick| else)+ end/"),
    "processor": recite("6", 500, ending_ids=(), sampling={"temperature": 20, "seed": 1}),
}


def assert_scored(answer):
    scores = answer.admission.prompt_logprobs
    assert [logprob.top[0][0] for logprob in scores] == [EOS] * 41
    assert all(logprob.value == pytest.approx(-(len(PIECES) ** 0.5), abs=0.1) for logprob in scores)
    assert all(3 <= logprob.rank <= len(PIECES) for logprob in scores)  # tied with all but two
    assert answer.token_ids == OAKS[:3]


@pytest.mark.parametrize("version", [OLDEST, "1.3.0rc5", NEWEST])
async def test_a_prompt_is_scored_in_one_pass_though_it_is_cached(start, version):
    driver = start(version)
    await driver.run(recite("1", 1, padding=40))
    assert_scored(await driver.run(SCORED))
    assert not any(driver.engine.had_processor)
    assert any(each.return_context_logits for _, each in driver.engine.calls) == (version != NEWEST)


@pytest.mark.parametrize("neighbour", PLACED.values(), ids=PLACED)
async def test_scoring_neither_disturbs_nor_waits_for_a_neighbour(start, neighbour):
    driver = start()
    short = replace(neighbour, max_tokens=40)
    alone = await driver.run(short)
    [beside] = driver.submit(neighbour)
    await driver.until(lambda: beside.token_ids)
    assert_scored(await driver.run(SCORED))
    assert not beside.is_over
    driver.abort(beside)
    scored, later = await driver.run_all(SCORED, short)
    assert_scored(scored)
    assert beside.token_ids[:40] == later.token_ids == alone.token_ids


async def test_an_aborted_request_has_left_before_the_other_kind_comes(start, monkeypatch):
    driver, run, is_mixed = start(max_batch_tokens=32), Executor._run, []

    def watch(executor, batch):
        placed = any(each.params.guided_decoding for each in batch)
        is_mixed.append(placed and any(each.wants_context for each in batch))
        return run(executor, batch)

    monkeypatch.setattr(Executor, "_run", watch)
    long = recite("1", 0, padding=400, sampling={"prompt_logprobs": 0})
    for first, second in ((PLACED["grammar"], SCORED), (long, PLACED["grammar"])):
        driver.engine.calls.clear()
        [answer] = driver.submit(first)
        await driver.until(lambda first=first: first.prompt_ids in [each for each, _ in driver.engine.calls])
        driver.abort(answer)
        assert not (await driver.run(replace(second, max_tokens=3))).failure
    assert is_mixed
    assert not any(is_mixed)


async def test_a_prompt_with_too_many_logits_is_scored_by_the_processor(start, monkeypatch):
    monkeypatch.setattr("stopline.deployments.engine.tensorrt.requests.gate._MAX_PROMPT_LOGITS", 10_000)
    driver = start()
    assert_scored(await driver.run(SCORED))
    assert driver.engine.had_processor == [True, False]


async def test_a_prompt_whose_logits_would_not_fit_the_gpu_is_scored_by_the_processor(start, monkeypatch):
    monkeypatch.setattr(gpu, "GPU_BYTES", 2**20)
    driver = start()
    assert_scored(await driver.run(SCORED))
    assert driver.engine.had_processor[0]


async def test_a_prebuilt_engine_scores_prompts_too(start, prebuilt):
    assert_scored(await start(tensorrt_engine_dir=prebuilt).run(SCORED))


async def test_prompts_are_scored_one_at_a_time(start):
    driver = start()
    answers = await driver.run_all(*[recite("1", 0, sampling={"prompt_logprobs": 0})] * 3)
    assert [len(answer.admission.prompt_logprobs) for answer in answers] == [1] * 3
    assert max(len(step.outputs) for step in driver.steps) == 1
