"""The backend against each of the library's quirks, with the double's engine as a thread."""

import asyncio
import json
import shutil
import time

import pytest

from stopline.deployments.engine.logits.rules import Rules
from stopline.deployments.messages import PromptImage, QueueKey
from stopline.deployments.messages.errors import StartupError
from tests.support.reciter import EOS, RUNNER_UP, SCRIPTS
from tests.support.sequences import ids, recite
from tests.support.tensorrt_host import NEWEST, OLDEST, Executor

OAKS = ids(*SCRIPTS["1"][:8])
TICK, TOCK, ELSE = ids("▁tick", "▁tock", RUNNER_UP)
PENALIZED = recite("6", sampling={"frequency_penalty": 6})
PENALIZED_IDS = [TICK, TOCK, TICK, TOCK, ELSE, EOS]
HOT = {"temperature": 20}
MTP = {"decoding_type": "MTP", "max_draft_len": 3}


async def test_extreme_values_harm_nobody(start):
    extremes = [
        {"temperature": 1e-300},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "top_k": 2**40, "seed": -1},
        {"temperature": 1e300, "logit_bias": {ELSE: 1}, "min_tokens": 2},
        {"temperature": 1e-5, "logit_bias": {TICK: 1e37}},
        {"temperature": 1e-5, "frequency_penalty": -1e39},
        {"temperature": 1e-5, "repetition_penalty": 1e-39},
    ]
    requests = [recite("6", 4, ending_ids=(), sampling=each) for each in extremes]
    neighbour, *answers = await start(NEWEST).run_all(recite("1"), *requests)
    assert [len(answer.token_ids) for answer in answers] == [4] * len(extremes)
    assert neighbour.token_ids == OAKS


async def test_every_path_is_compiled_before_the_first_request(start, monkeypatch):
    compiled = set()
    monkeypatch.setattr(Executor, "_compile", lambda _, kernel: compiled.add(kernel))
    driver = start()
    at_start = set(compiled)
    narrowings = [{}, {"top_k": 5}, {"top_p": 0.5}, {"top_k": 5, "top_p": 0.5}]
    sampled = [recite("6", 1, sampling=HOT | each) for each in narrowings]
    await driver.run_all(*sampled, recite("1", grammar='start: "a"'))
    assert compiled == at_start
    assert len(compiled) == 5


async def test_by_default_steps_overlap_and_every_batch_size_has_a_graph(start):
    arguments = start(max_batch_size=200).engine.library.args
    assert not arguments.disable_overlap_scheduler
    assert all(map(arguments.cuda_graph_config.has_graph, range(1, 201)))


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
async def test_a_hybrid_model_starts_with_default_settings(start, reciter, tmp_path, version):
    model = shutil.copytree(reciter, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"mamba_d_state": 16}))
    assert (await start(version, model).run(recite("1"))).token_ids == OAKS


async def test_the_library_gets_one_ending_id_and_learns_which(start):
    driver = start()
    for _ in range(2):
        assert (await driver.run(recite("1", 400, ending_ids=(EOS, OAKS[2])))).token_ids == OAKS[:3]
    assert [(each.end_id, each.stop_token_ids) for _, each in driver.engine.calls] == [
        (EOS, None),
        (OAKS[2], None),
    ]
    assert driver.engine.library.num_aborts == 1


async def test_a_cache_seed_separates_cached_prompts(start):
    driver = start()
    answers = [
        await driver.run(recite("1", 1, padding=80, cache_seed=seed)) for seed in (b"a", b"b", b"", b"a")
    ]
    assert [answer.admission.cached_tokens for answer in answers] == [0, 0, 0, 64]


async def test_another_tenant_and_a_better_priority_pass_a_flood(start):
    driver = start(max_batch_size=1)
    flood = driver.submit(*[recite("6", 30, queue_key=QueueKey("a"))] * 8)
    await driver.run_all(
        recite("1", queue_key=QueueKey("b")), recite("1", queue_key=QueueKey("a", priority=-1))
    )
    assert sum(answer.is_over for answer in flood) < 4


@pytest.mark.parametrize(
    "settings",
    [{"prompt_lookup_tokens": 2}, {"speculative_config": MTP}, {"tensorrt_args": {"stream_interval": 3}}],
    ids=["lookup", "mtp", "interval"],
)
async def test_a_step_may_bring_several_tokens(start, settings):
    whole, cut, hot = await start(**settings).run_all(recite("1"), recite("1", 5), recite("6", sampling=HOT))
    assert (whole.token_ids, cut.token_ids) == (OAKS, OAKS[:5])
    assert len(whole.outputs[0].token_ids) > 1
    assert hot.token_ids[:4] != [TICK, TOCK] * 2


async def test_the_processor_keeps_its_place_when_tokens_come_together(start):
    driver = start(tensorrt_args={"stream_interval": 4})
    answer = await driver.run(recite("6", sampling={"frequency_penalty": 6, "logprobs": 1}))
    assert (answer.token_ids, len(answer.logprobs)) == (PENALIZED_IDS, 6)


async def test_without_the_processor_min_tokens_1_is_refused_only_when_it_matters(start):
    driver = start(prompt_lookup_tokens=2)
    fine, mute = await driver.run_all(*(recite(cue, sampling={"min_tokens": 1}) for cue in "1x"))
    assert fine.token_ids == OAKS
    assert (mute.token_ids, mute.failure.field) == ([], "min_tokens")


async def test_a_prebuilt_engine_drops_eos_pads_its_logits_and_repeats_its_seed(start, prebuilt):
    driver = start(tensorrt_engine_dir=prebuilt)
    plain, scored, penalized = await driver.run_all(
        recite("1"), recite("1", sampling={"logprobs": 1}), PENALIZED
    )
    assert plain.token_ids == scored.token_ids == OAKS
    assert [logprob.top[0][0] for logprob in scored.logprobs] == OAKS
    assert penalized.token_ids == PENALIZED_IDS
    assert (await driver.run(recite("x"))).token_ids == [EOS]
    first, second = await driver.run_all(*[recite("6", 8, sampling=HOT)] * 2)
    assert first.token_ids != second.token_ids


async def test_a_small_cache_shortens_answers_and_refuses_what_cannot_fit(start):
    driver = start(tensorrt_args={"kv_cache_config": {"max_tokens": 128}})
    assert "up to 64 tokens" in driver.engine.backend.description
    short, formatted, long = await driver.run_all(
        recite("6", 400, padding=50),
        recite("6", 400, padding=50, grammar='start: (" tick" | " tock")+ "!"'),
        recite("6", padding=70),
    )
    assert (len(short.token_ids), short.failure) == (64 - 52, None)
    assert formatted.failure.field == "max_tokens"
    assert "72 tokens" in long.failure.message
    assert "64" in long.failure.message


async def test_without_chunked_prefill_a_long_prompt_is_refused_by_name(start):
    answer = await start(chunked_prefill=False, max_batch_tokens=40).run(recite("1", padding=50))
    assert "max_batch_tokens" in answer.failure.message


async def test_images_are_refused_by_name(start):
    answer = await start().run(recite("1", images=(PromptImage(0, 1, b"digest", b"file"),)))
    assert answer.failure.kind == "invalid" and "images are not available" in answer.failure.message


async def test_an_unknown_argument_stops_the_start_in_one_line(start):
    with pytest.raises(StartupError, match=r"^TensorRT-LLM did not start: .*invalid argument: turbo$"):
        start(tensorrt_args={"turbo": True})


async def test_a_ranks_own_error_is_the_one_reported(start, monkeypatch):
    def run_out(*_):
        raise MemoryError("CUDA out of\nmemory")

    monkeypatch.setattr(Executor, "__init__", run_out)
    with pytest.raises(StartupError, match="CUDA out of memory"):
        start()


async def test_a_bug_in_the_processor_fails_its_own_sequence_only(start, monkeypatch):
    driver = start()
    monkeypatch.setattr(Rules, "advance", lambda *_: 1 / 0)
    failed, neighbour = await driver.run_all(PENALIZED, recite("1"))
    assert (failed.token_ids, failed.failure.kind) == ([TICK], "internal")
    assert neighbour.token_ids == OAKS


@pytest.mark.parametrize(
    "settings",
    [{}, {"prefix_caching": False}, {"tensorrt_args": {"disable_overlap_scheduler": True}}],
    ids=str,
)
async def test_the_processor_keeps_its_place_after_a_prompt_in_chunks(start, settings):
    driver = start(max_batch_tokens=32, **settings)
    paddings = (0, 40, 100, 200)
    answers = await driver.run_all(
        *(recite("6", padding=each, sampling={"frequency_penalty": 6}) for each in paddings)
    )
    assert [answer.token_ids for answer in answers] == [PENALIZED_IDS] * len(paddings)
    driver.engine.calls.clear()
    await driver.run(recite("6", padding=300, sampling={"frequency_penalty": 6}))
    assert len(driver.engine.calls) <= 3


async def test_a_token_that_missed_the_processor_is_made_again(start, monkeypatch):
    driver, process = start(), Executor._process
    monkeypatch.setattr(Executor, "_process", lambda *call: len(call[1].made) == 4 or process(*call))
    assert (await driver.run(PENALIZED)).token_ids == PENALIZED_IDS
    assert len(driver.engine.calls) == 2


async def test_a_library_that_ignores_the_processor_is_an_error(start, monkeypatch):
    driver = start()
    monkeypatch.setattr(Executor, "_process", lambda *_: None)
    answer = await driver.run(PENALIZED)
    assert (answer.token_ids, answer.failure.kind) == ([], "internal")


async def test_an_error_of_one_request_leaves_the_engine_serving(start):
    driver = start()
    failed, neighbour = await driver.run_all(recite("1", output_ids=[10**6]), recite("1"))
    assert "Token ID out of range" in failed.failure.message
    assert neighbour.token_ids == OAKS


@pytest.mark.parametrize("grammar", [None, "start: /.+/"])
async def test_an_engine_that_fails_everything_breaks_the_group_and_blames_no_request(start, fault, grammar):
    driver = start(prompt_lookup_tokens=2)  # where a grammar's own failure is a refusal
    fault("fail")
    [answer] = driver.submit(recite("1", grammar=grammar))
    await driver.until(lambda: driver.breakage or answer.is_over)
    assert not answer.outputs
    assert "CUDA error" in driver.breakage


async def test_an_abort_reaches_the_library_and_frees_a_queued_sequences_turn(start):
    driver = start(max_batch_size=1)
    running, queued = driver.submit(recite("6", 500), PENALIZED)
    await driver.until(lambda: running.token_ids)
    assert (driver.steps[-1].stats.running, driver.steps[-1].stats.waiting) == (1, 1)
    driver.abort(queued, running)
    scored = await driver.run(recite("1", 0, sampling={"prompt_logprobs": 0}))
    assert len(scored.admission.prompt_logprobs) == 1
    assert driver.engine.library.num_aborts == 1
    assert not queued.outputs


async def test_a_long_prompt_shows_progress_before_its_first_token(start, fault):
    driver = start(max_batch_tokens=32, stall_timeout_s=0.2)
    fault("slow")
    await driver.run(recite("1", 1, padding=400))
    assert len([step for step in driver.steps if step.stats.waiting]) >= 2


async def test_a_hung_engine_shows_no_progress_however_many_clients_give_up(start, fault):
    driver = start(stall_timeout_s=0.04)
    await asyncio.sleep(0.05)
    driver.engine.client.read_stats()  # the warm-up's
    fault("hang")
    for _ in range(5):
        answers = driver.submit(recite("1"), PENALIZED)
        await asyncio.sleep(0.05)
        driver.abort(*answers)
    await asyncio.sleep(0.05)
    assert not driver.steps


async def test_closing_gives_up_on_a_shutdown_that_hangs(start, fault):
    client = start().engine.client
    fault("hang")
    began = time.monotonic()
    client.shut_down()
    assert 0.1 <= time.monotonic() - began < 10
