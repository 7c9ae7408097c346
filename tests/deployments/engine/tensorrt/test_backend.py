"""The backend against each of the library's quirks, with the double's engine as a thread."""

import asyncio
import json
import shutil
import tempfile
import time

import pytest

from stopline.deployments.config import ModelConfig
from stopline.deployments.engine.logits.rules import Rules
from stopline.deployments.engine.tensorrt.config import TensorRTConfig, TensorRTSpec
from stopline.deployments.errors import ServingError, StartupError
from stopline.deployments.messages import EngineStats, Output, Step
from tests.support import tensorrt_double
from tests.support.reciter import EOS, PIECES, RUNNER_UP, SCRIPTS
from tests.support.sequences import Driver, ids, recite

library = tensorrt_double.load()

from tensorrt_llm.llmapi.executor import Executor  # noqa: E402

from stopline.deployments.engine.tensorrt import scores  # noqa: E402
from stopline.deployments.engine.tensorrt.backend import TensorRtBackend  # noqa: E402

OAKS = ids(*SCRIPTS["1"][:8])
TICK, TOCK, ELSE = ids("▁tick", "▁tock", RUNNER_UP)
PENALIZED = recite("6", sampling={"frequency_penalty": 6})
PENALIZED_IDS = [TICK, TOCK, TICK, TOCK, ELSE, EOS]
HOT = {"temperature": 20}
MTP = {"decoding_type": "MTP", "max_draft_len": 3}


class Host:
    """Drives a backend as a group's rank 0 does."""

    def __init__(self, backend, driver):
        self.backend, self._driver = backend, driver
        self.library = backend._engine._llm
        self.calls = self.library.calls
        self.calls.clear()
        self._stepping = asyncio.create_task(self._step_forever())

    async def _step_forever(self):
        try:
            while True:
                self._driver.on_step(await self.backend.step())
        except Exception as error:
            self._driver.on_broken(str(error))

    def submit(self, sequences):
        for sequence_id, request in sequences.items():
            try:
                self.backend.submit(sequence_id, request)
            except ServingError as error:
                self._driver.on_step(Step([Output(sequence_id, [], failure=error.failure)], EngineStats()))

    def abort(self, sequence_ids):
        for sequence_id in sequence_ids:
            self.backend.abort(sequence_id)

    def close(self):
        self._stepping.cancel()
        self.backend.close()


@pytest.fixture
def fault(tmp_path, monkeypatch):
    monkeypatch.setenv(tensorrt_double.FAULT_VARIABLE, str(tmp_path / "fault"))
    return (tmp_path / "fault").write_text


@pytest.fixture
def prebuilt(tmp_path, reciter):
    config = {
        "pretrained_config": {},
        "build_config": {"max_seq_len": 512},
        "double_checkpoint": str(reciter),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.fixture
async def start(reciter, monkeypatch):
    drivers = []

    def start(version="1.2.1", model=reciter, **settings):
        monkeypatch.setattr(library, "__version__", version)
        spec = TensorRTSpec(
            model=ModelConfig(model=str(model)),
            engine=TensorRTConfig(**{"shutdown_timeout_s": 0.2, **settings}),
            max_seq_len=512,
            link_path=f"{folder}/link",
        )
        driver = Driver()
        driver.engine = Host(TensorRtBackend(spec), driver)
        drivers.append(driver)
        return driver

    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        yield start
        for driver in drivers:
            driver.engine.close()


async def test_a_config_may_leave_out_the_vocabularys_size_as_gemma_3s_does(
    start, reciter, prebuilt, tmp_path
):
    model = shutil.copytree(reciter, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    del config["vocab_size"]
    (model / "config.json").write_text(json.dumps(config))
    driver = start(model=model, tensorrt_engine_dir=prebuilt)
    assert (await driver.run(PENALIZED)).token_ids == PENALIZED_IDS


async def test_what_common_clients_send_runs_once_and_without_the_processor(start):
    driver = start()
    await driver.run(recite("1", sampling={"seed": 1234, "min_tokens": 1, "logprobs": 1}))
    await driver.run(recite("1", sampling={"temperature": 1}))
    greedy, sampled = (parameters for _, parameters in driver.engine.calls)
    assert greedy.logits_processor is sampled.logits_processor is None
    assert greedy.is_greedy
    assert (sampled.temperature, sampled.top_k, sampled.top_p) == (1, 0, 1)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1e-300},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "top_k": 2**40},
        {"temperature": 1e300, "logit_bias": {ELSE: 1}, "min_tokens": 2},
        {"temperature": 1e-5, "logit_bias": {TICK: 1e37}},
    ],
    ids=str,
)
async def test_extreme_values_harm_nobody(start, sampling):
    extreme, neighbour = await start().run_all(recite("6", 2, sampling=sampling), recite("1"))
    assert (len(extreme.token_ids), neighbour.token_ids) == (2, OAKS)


async def test_1_3_gives_logprobs_itself_and_they_are_the_same(start):
    driver = start("1.3.0rc29")
    await driver.run(recite("1", 1, padding=80))
    answer = await driver.run(
        recite("6", 4, padding=80, sampling={**HOT, "logprobs": 0, "prompt_logprobs": 1})
    )
    assert not any(each.logits_processor or each.return_context_logits for _, each in driver.engine.calls)
    assert [logprob.top for logprob in answer.logprobs] == [[]] * len(answer.token_ids)
    assert min(logprob.value for logprob in answer.logprobs) < -9
    scored = answer.admission.prompt_logprobs
    assert [logprob.top[0][0] for logprob in scored] == [EOS] * 81
    assert all(logprob.value == pytest.approx(-(len(PIECES) ** 0.5), abs=0.1) for logprob in scored)


async def test_1_3_ends_at_every_ending_id(start):
    answer = await start("1.3.0rc29").run(recite("1", ending_ids=(EOS, OAKS[2])))
    assert answer.token_ids == OAKS[:3]


async def test_a_prompt_with_too_many_logits_is_not_scored(start, monkeypatch):
    monkeypatch.setattr(scores, "_MAX_PROMPT_LOGITS", 10_000)
    answer = await start().run(recite("1", padding=80, sampling={"prompt_logprobs": 0}))
    assert (answer.failure.kind, answer.failure.field) == ("invalid", "prompt_logprobs")


async def test_prompts_are_scored_one_at_a_time(start, fault):
    driver = start()
    fault("slow")
    answers = await driver.run_all(*[recite("1", 0, sampling={"prompt_logprobs": 0})] * 3)
    assert [len(answer.admission.prompt_logprobs) for answer in answers] == [1] * 3
    assert max(len(step.outputs) for step in driver.steps) == 1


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
    driver = start(tensorrt_args={"disable_overlap_scheduler": False})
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
    driver = start(tensorrt_args={"kv_cache_config": {"max_tokens": 64}})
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


async def test_an_engine_that_fails_everything_breaks_the_group_and_blames_no_request(start, fault):
    driver = start()
    fault("fail")
    [answer] = driver.submit(recite("1"))
    await driver.until(lambda: driver.breakage)
    assert "CUDA error" in driver.breakage
    assert not answer.outputs


async def test_an_abort_reaches_the_library_and_frees_a_queued_sequences_turn(start):
    driver = start(max_batch_size=1)
    running, queued = driver.submit(recite("6", 500), PENALIZED)
    await driver.until(lambda: running.token_ids)
    assert (driver.steps[-1].stats.running, driver.steps[-1].stats.waiting) == (1, 1)
    driver.abort(queued, running)
    scored = await driver.run(recite("1", 0, sampling={"prompt_logprobs": 0}))
    assert len(scored.admission.prompt_logprobs) == 1
    assert driver.engine.library.num_aborts == 2
    assert not queued.outputs


async def test_a_long_prompt_shows_progress_before_its_first_token(start, fault):
    driver = start(max_batch_tokens=32, stall_timeout_s=0.2)
    fault("slow")
    await driver.run(recite("1", 1, padding=400))
    assert len([step for step in driver.steps if step.stats.waiting]) >= 2


async def test_a_hung_engine_shows_no_progress_however_many_clients_give_up(start, fault):
    driver = start(stall_timeout_s=0.04)
    await asyncio.sleep(0.05)
    driver.engine.backend._engine.refresh_stats()  # the warm-up's
    fault("hang")
    for _ in range(5):
        answers = driver.submit(recite("1"), PENALIZED)
        await asyncio.sleep(0.05)
        driver.abort(*answers)
    await asyncio.sleep(0.05)
    assert not driver.steps


async def test_closing_gives_up_on_a_shutdown_that_hangs(start, fault):
    engine = start().engine.backend._engine
    fault("hang")
    began = time.monotonic()
    engine.shut_down(0.1)
    assert 0.1 <= time.monotonic() - began < 10
