"""The library's KV cache: its size, its reservations, and the requests that it pauses."""

import pytest

from stopline.deployments.messages.errors import CONTEXT_OVERFLOW
from tests.support.mixes import ELSE, HOT, TICK, TOCK
from tests.support.reciter import EOS
from tests.support.sequences import recite
from tests.support.tensorrt_host import NEWEST, OLDEST, RELEASES, Executor, LibraryRequest

TOKEN_BYTES = 512  # the reciter's


def cache_of(num_tokens, **arguments):
    return {"tensorrt_args": {"kv_cache_config": {"max_tokens": num_tokens}, **arguments}}


@pytest.mark.parametrize(("version", "host"), [(OLDEST, None), *((each, "1MiB") for each in RELEASES)])
async def test_an_answer_may_fill_a_cache_that_is_shorter_than_the_context(start, version, host):
    driver = start(version, kv_cache_host_memory=host, **cache_of(256))
    await driver.run_all(*[recite("6", 9)] * 3)  # a padded batch
    filling, long = await driver.run_all(recite("6", 360, padding=150), recite("6", padding=260))
    length = 152 + len(filling.token_ids)
    assert (filling.failure, filling.token_ids) == (None, [TICK, TOCK] * (length // 2 - 76))
    assert 256 - 3 * 32 <= length == driver.engine.backend.max_seq_len < 256
    assert long.failure.code == CONTEXT_OVERFLOW
    assert max(step.stats.kv_blocks_used for step in driver.steps) <= 8
    assert max(step.stats.kv_blocks_total for step in driver.steps) in (7, 8)


@pytest.mark.parametrize("version", RELEASES)
async def test_kv_cache_memory_is_a_cap(start, version):
    driver = start(version, kv_cache_memory=1000 * TOKEN_BYTES)
    await driver.run(recite("1"))
    assert 1000 - 64 <= 32 * driver.steps[-1].stats.kv_blocks_total <= 1000


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_64_chats_that_may_each_fill_the_context_run_together(start, version, batches):
    driver = start(version, max_seq_len=4096, max_batch_size=64, **cache_of(3 * 4096 + 64))
    kinds = [{}, {}, {"grammar": 'start: (" tick" | " tock")+ "!"'}, {}]
    answers = driver.submit(*(recite("6", 4094, **kind) for kind in kinds * 16))
    await driver.until(lambda: min(len(each.token_ids) for each in answers) >= 8 or answers[0].is_over)
    assert max(batches) == 64


async def test_answers_are_not_sliced_while_the_cache_is_idle(start):
    driver = start(max_batch_size=256, **cache_of(8192))
    answers = await driver.run_all(*[recite("6", 100)] * 4)
    assert [len(each.token_ids) for each in answers] == [100] * 4
    assert len(driver.engine.calls) == 4


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_an_answer_is_the_same_however_often_it_is_paused_or_taken_up_again(
    start, version, monkeypatch
):
    paused, pause = [], LibraryRequest.pause
    monkeypatch.setattr(LibraryRequest, "pause", lambda *call: paused.append(call) or pause(*call))
    kinds = [
        {},
        {"sampling": HOT | {"seed": 3}, "ending_ids": ()},
        {"sampling": {"frequency_penalty": 0.2, "logprobs": 1}},
        {"grammar": 'start: " tick" (" tock" | " tick")+ "!"'},
    ]
    requests = [recite("6", 45, padding=20 + index, **kind) for index, kind in enumerate(kinds)] * 2
    expected = await start(version).run_all(*requests[:4]) * 2
    answers = await start(version, **cache_of(320)).run_all(*requests)
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]
    assert bool(paused) == (version == NEWEST)


@pytest.mark.parametrize("overlap", [{}, {"disable_overlap_scheduler": True}], ids=str)
@pytest.mark.parametrize("position", [1, 2, 5])
async def test_a_pause_is_noticed_though_the_token_after_it_looks_right(
    start, monkeypatch, position, overlap
):
    driver, schedule = start(NEWEST, **cache_of(224, **overlap)), Executor._schedule

    def pause_once(executor):
        for request in executor.requests.values():
            if len(request.made) == position and len(request.prompt) == 62 and not request.is_context:
                request.pause(None)
        return schedule(executor)

    monkeypatch.setattr(Executor, "_schedule", pause_once)
    counted = recite("6", padding=60, grammar='start: (" tick" | " tock"){8} " else"')
    assert (await driver.run(counted)).token_ids == [TICK, TOCK] * 4 + [ELSE, EOS]
    restarted = recite(
        "6", 20, padding=60, grammar='start: (" tick" | " else") (" tick" | " tock" | " else")+'
    )
    assert (await driver.run(restarted)).token_ids == [TICK, TOCK] * 10
    penalized = recite("6", padding=60, sampling={"frequency_penalty": 3, "logprobs": 0})
    assert (await driver.run(penalized)).token_ids == [TICK, TOCK] * 4 + [ELSE, EOS]


async def test_logprobs_on_1_2_are_asked_for_in_bounded_slices(start):
    driver = start(OLDEST, max_seq_len=4096)
    answer = await driver.run(recite("6", 600, sampling={"logprobs": 0}))
    assert (answer.token_ids, len(answer.logprobs)) == ([TICK, TOCK] * 300, 600)
    assert max(parameters.max_tokens for _, parameters in driver.engine.calls) <= 512
