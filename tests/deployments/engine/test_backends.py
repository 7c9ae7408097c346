"""What every backend must do, through a real `mpirun` with two ranks, and on one GPU in this process."""

import math
import os
from functools import partial

import msgspec
import pytest
import torch

from stopline.deployments.engine.logits.draw import draw
from stopline.deployments.engine.tensorrt import launch
from stopline.deployments.messages import Reasoning
from stopline.deployments.messages.config import EngineConfig
from tests.support import tensorrt_double
from tests.support.mixes import assert_each_is_as_alone
from tests.support.reciter import END_OF_TURN, EOS, IDS, PIECES, RUNNER_UP, SCRIPTS, next_token
from tests.support.sequences import ids, recite, start_group, start_in_process

OAKS = ids(*SCRIPTS["1"][:8])
TICK, TOCK, ELSE = ids("▁tick", "▁tock", RUNNER_UP)
BATCH_SIZE = 8
HOT = {"temperature": 20}  # nearly uniform
TOLERANCE = 0.05  # half precision, on a GPU


ON_GPUS = [
    pytest.param(name, marks=pytest.mark.gpu) for name in ("pytorch-triton", "pytorch-nccl", "tensorrt")
]
WITH_WEIGHTS = ["pytorch", "tensorrt-double", *ON_GPUS]
# For the tests that need not know what the model says.
also_simulated = pytest.mark.parametrize("engine", [*WITH_WEIGHTS, "simulated"], indirect=True)


@pytest.fixture(scope="module", params=WITH_WEIGHTS)
async def engine(request, reciter, tmp_path_factory):
    settings, start = {"engine": "tensorrt", "device": "cuda"}, partial(start_group, tensor_parallel_size=2)
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "pytorch":
            settings = {"engine": "pytorch", "device": "cpu", "dtype": "float32", "kv_cache_memory": "16MiB"}
        elif request.param == "simulated":
            settings, start = {"engine": "simulated", "simulated_profile": {"base_ms": 1}}, start_group
        elif request.param == "pytorch-triton":
            if not torch.cuda.is_available() and not os.environ.get("STOPLINE_INTERPRET_SUITE"):
                pytest.skip("needs a GPU, or minutes under Triton's interpreter")
            device, start = "cuda" if torch.cuda.is_available() else "cpu", start_in_process
            settings = {"engine": "pytorch", "device": device, "dtype": "float16", "gpu_path": "triton"}
        elif request.param == "pytorch-nccl":
            if torch.cuda.device_count() < 2:
                pytest.skip("needs two NVIDIA GPUs")
            settings |= {"engine": "pytorch", "dtype": "float16", "gpu_path": "triton"}
        elif request.param == "tensorrt-double":
            for name, value in tensorrt_double.install(tmp_path_factory.mktemp("double"), "1.2.1").items():
                patch.setenv(name, value)
        elif not launch.is_available(EngineConfig()) or torch.cuda.device_count() < 2:
            pytest.skip("needs TensorRT-LLM and two NVIDIA GPUs")
        else:
            settings |= {"dtype": "float16", "kv_cache_fraction": 0.1}
        driver = await start(reciter, max_batch_size=BATCH_SIZE, max_batch_tokens=64, **settings)
    yield driver
    await driver.engine.close()
    assert driver.breakage is None


def true_logits(token_id):
    logits = torch.zeros(len(PIECES))
    logits[ELSE], logits[next_token(token_id)] = 0.5, 1
    return logits / math.sqrt(1 / len(PIECES) + 1e-6)


def assert_scores(logprobs, before, token_ids, num_top):
    assert len(logprobs) == len(token_ids)
    for logprob, previous, token_id in zip(logprobs, [before, *token_ids], token_ids, strict=False):
        expected = true_logits(previous).log_softmax(-1).tolist()
        assert logprob.value == pytest.approx(expected[token_id], abs=TOLERANCE)
        top = [next_token(previous), ELSE][:num_top]
        assert logprob.top == [(each, pytest.approx(expected[each], abs=TOLERANCE)) for each in top]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (recite("1"), OAKS),
        (recite("4"), ids("你", "好", "。", "<|end|>")),
        (recite("1", ending_ids=(END_OF_TURN, OAKS[3], EOS)), OAKS[:4]),
        (recite("1", 10, ending_ids=()), ids(*SCRIPTS["1"])),
        (recite("1", 3), OAKS[:3]),
        (recite("1", 8), OAKS),
        (recite("1", 0), []),
        (recite("1", padding=200), OAKS),
        (recite("1", 5, output_ids=OAKS[:3]), OAKS[3:5]),
    ],
    ids=["eos", "second-eos", "stop-id", "no-eos", "cut", "eos-last", "nothing", "chunked", "resumed"],
)
async def test_an_answer_ends_with_its_ending_id_or_at_max_tokens(engine, request_, expected):
    answer = await engine.run(request_)
    assert (answer.token_ids, answer.failure) == (expected, None)
    assert answer.admission is not None


async def test_more_sequences_than_a_batch_share_steps(engine):
    start = len(engine.steps)
    answers = await engine.run_all(*(recite("6", 10 + extra) for extra in range(2 * BATCH_SIZE)))
    for extra, answer in enumerate(answers):
        assert answer.token_ids == ([TICK, TOCK] * 20)[: 10 + extra]
    assert max(len(step.outputs) for step in engine.steps[start:]) > 1


@also_simulated
async def test_aborting_running_and_queued_sequences_frees_their_places(engine):
    before = await engine.run(recite("1"))
    answers = engine.submit(*[recite("6", 500)] * (BATCH_SIZE + 3))
    await engine.until(lambda: answers[0].token_ids)
    engine.abort(*answers)
    await engine.until(lambda: engine.steps[-1].stats.running + engine.steps[-1].stats.waiting == 0)
    assert engine.steps[-1].stats.kv_blocks_used == 0 < engine.steps[-1].stats.kv_blocks_total
    counts = [len(answer.outputs) for answer in answers]
    assert (await engine.run(recite("1"))).token_ids == before.token_ids
    assert [len(answer.outputs) for answer in answers] == counts
    assert not any(answer.is_over for answer in answers)


@also_simulated
async def test_a_repeated_prompt_comes_from_the_cache(engine):
    request = recite("2", padding=100)
    first, second = await engine.run(request), await engine.run(request)
    assert second.token_ids == first.token_ids
    assert 64 <= second.admission.cached_tokens <= len(request.prompt_ids)


@also_simulated
async def test_sampling_without_a_seed_is_fresh_each_time(engine):
    plain, ruled = recite("6", 8, sampling=HOT), recite("6", 8, sampling={**HOT, "min_p": 0.01})
    answers = [await engine.run(request) for request in (plain, plain, ruled, ruled)]
    assert len({tuple(answer.token_ids) for answer in answers}) == 4


@pytest.mark.parametrize("narrowing", [{"top_k": 2}, {"top_p": 0.008}, {"min_p": 0.5}])
async def test_truncation_leaves_only_the_likeliest_tokens(engine, narrowing):
    answers = await engine.run_all(*[recite("6", 1, sampling={**HOT, **narrowing})] * 40)
    assert {answer.token_ids[0] for answer in answers} == {TICK, ELSE}


async def test_a_seed_gives_the_same_answer_on_any_backend_in_any_batch_and_when_resumed(engine):
    if "TensorRT" in engine.engine.description and "seed" not in engine.engine.description:
        pytest.skip("this release draws with its own seeds")
    request = recite("6", 12, ending_ids=(), padding=100, sampling={"temperature": 4, "seed": -7})
    expected = [request.prompt_ids[-1]]
    for position in range(12):
        expected += draw(true_logits(expected[-1])[None], [request.sampling], [position]).tolist()
    expected = expected[1:]
    resumed = msgspec.structs.replace(request, output_ids=expected[:5])

    assert (await engine.run(request)).token_ids == expected
    _, crowded, rest = await engine.run_all(recite("6", sampling=HOT), request, resumed)
    assert (crowded.token_ids, rest.token_ids) == (expected, expected[5:])


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (recite("x", sampling={"min_tokens": 1}), [ELSE, EOS]),
        (recite("1", sampling={"min_tokens": 1, "seed": 3}), OAKS),
        (recite("x", padding=100, sampling={"min_tokens": 3}), [ELSE] * 3 + [EOS]),
        (recite("x", output_ids=[ELSE] * 2, sampling={"min_tokens": 3}), [ELSE, EOS]),
        (recite("6", sampling={"repetition_penalty": 3}), [TICK, TOCK, ELSE, EOS]),
        (recite("6", sampling={"presence_penalty": 12}), [TICK, TOCK, ELSE, EOS]),
        (recite("6", sampling={"frequency_penalty": 6}), [TICK, TOCK, TICK, TOCK, ELSE, EOS]),
        (recite("6", output_ids=[TICK, TOCK], sampling={"frequency_penalty": 6}), [TICK, TOCK, ELSE, EOS]),
        (recite("1", sampling={"logit_bias": {OAKS[2]: -100}}), [*OAKS[:2], ELSE, EOS]),
        (recite("1", sampling={"bad_words": ("a bran",)}), [*OAKS[:3], ELSE, EOS]),
        (recite("1", output_ids=OAKS[:3], sampling={"bad_words": ("a bran",)}), [ELSE, EOS]),
        (recite("6", sampling={"bad_token_sequences": ((TOCK, TICK),)}), [TICK, TOCK, ELSE, EOS]),
        (recite("1", grammar="start: /( [A-Za-z]+){2} [e-f][a-z]{3}/"), [*OAKS[:2], ELSE, EOS]),
        (recite("1", ending_ids=(), grammar='start: " Oaks have"'), OAKS[:2]),
        (
            recite("7", reasoning=Reasoning(is_open=False, max_tokens=1, closing_ids=(IDS["</think>"],))),
            ids("<think>", "▁hmm;", "</think>", "\n\n", "Sure;", "▁done", "</s>"),
        ),
    ],
)
async def test_rules_shape_the_answer(engine, request_, expected):
    answer = await engine.run(request_)
    assert (answer.token_ids, answer.failure) == (expected, None)


@pytest.mark.parametrize("sampling", [{}, HOT])
async def test_masks_that_leave_no_token_fail_that_sequence_alone(engine, sampling):
    impossible = recite("1", grammar='start: " Oaks have"', sampling={**sampling, "bad_words": ("h",)})
    neighbour, failed = await engine.run_all(recite("6", 30), impossible)
    assert failed.failure.kind == "invalid"
    assert neighbour.token_ids == [TICK, TOCK] * 15


@also_simulated
async def test_a_prompt_beyond_the_context_is_refused(engine):
    answer = await engine.run(recite("1", padding=600))
    assert answer.failure.kind == "invalid"
    assert "512" in answer.failure.message


@pytest.mark.parametrize("num_top", [0, 2])
@pytest.mark.parametrize(
    "sampling", [{}, HOT, {"logit_bias": {OAKS[2]: -100}}], ids=["greedy", "hot", "biased"]
)
async def test_logprobs_are_the_models_own(engine, sampling, num_top):
    answer = await engine.run(recite("1", 8, sampling={**sampling, "logprobs": num_top}))
    assert_scores(answer.logprobs, IDS["1"], answer.token_ids, num_top)


@pytest.mark.parametrize("temperature", [0, 8])
async def test_processed_logprobs_are_of_the_distribution_drawn_from(engine, temperature):
    edits = {"logit_bias": {ELSE: 2}, "temperature": temperature, "top_k": 2}
    sampling = {**edits, "seed": 1, "logprobs": 3, "logprobs_mode": "processed_logprobs"}
    answer = await engine.run(recite("1", 1, sampling=sampling))
    logits = true_logits(IDS["1"]).clone()
    logits[ELSE] += 2
    kept = logits.topk(2)
    expected = (
        (kept.values / temperature).log_softmax(-1) if temperature else logits.log_softmax(-1)[kept.indices]
    )
    [logprob] = answer.logprobs
    assert len(logprob.top) == (2 if temperature else 3)
    assert dict(logprob.top[:2]) == pytest.approx(
        dict(zip(kept.indices.tolist(), expected.tolist(), strict=True)), abs=TOLERANCE
    )
    assert logprob.value == pytest.approx(dict(logprob.top)[answer.token_ids[0]])


async def test_a_beams_logprobs_count_the_rules(engine):
    sampling = {"logprobs": 30, "logprobs_after_rules": True, "bad_words": ("tick",), "logit_bias": {ELSE: 2}}
    [logprob] = (await engine.run(recite("6", 1, sampling=sampling))).logprobs
    expected = float(true_logits(IDS["6"]).log_softmax(-1)[ELSE]) + 2
    assert logprob.top[0] == (ELSE, pytest.approx(expected, abs=TOLERANCE))
    assert len(logprob.top) == 30
    assert TICK not in dict(logprob.top)


@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_a_prompt_is_scored_whole_though_cached_and_beside_a_penalized_neighbour(engine, max_tokens):
    await engine.run(recite("1", 1, padding=80))
    scored = recite("1", max_tokens, padding=80, sampling={"prompt_logprobs": 2})
    penalized = recite("6", sampling={"frequency_penalty": 6})
    before, answer, after = await engine.run_all(penalized, scored, penalized)
    assert_scores(answer.admission.prompt_logprobs, scored.prompt_ids[0], scored.prompt_ids[1:], 2)
    assert answer.token_ids == OAKS[:max_tokens]
    assert before.token_ids == after.token_ids == [TICK, TOCK, TICK, TOCK, ELSE, EOS]


@also_simulated
async def test_every_answer_in_a_random_mix_is_that_of_its_lone_run(engine):
    await assert_each_is_as_alone(engine, seed=0, tolerance=TOLERANCE)
