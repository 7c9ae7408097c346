"""Each field, on each era of the library: what it does to the answer, and whether it took the processor."""

import json
import shutil

import pytest

from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.engine.tensorrt.sampling.support import find_obstacle
from stopline.deployments.messages import LogitEdits, Reasoning, Sampling, SequenceRequest
from tests.support.reciter import END_OF_TURN, EOS, PIECES, RUNNER_UP, SCRIPTS
from tests.support.sequences import ids, recite, spell
from tests.support.tensorrt_host import NEWEST, OLDEST

OAKS = ids(*SCRIPTS["1"][:8])
TICK, TOCK, ELSE = ids("▁tick", "▁tock", RUNNER_UP)
HOT = {"temperature": 20}
MTP = {"decoding_type": "MTP", "max_draft_len": 3}
WORDS = "start: /( [A-Za-z]+){2}/"
THINKING = {"reasoning": Reasoning(is_open=False), "strips_leading_space": True}

# A request, its answer, and the first era in which it needs no processor.
NEVER = "never"
ERAS = [OLDEST, "1.3.0rc5", "1.3.0rc24", NEWEST, NEVER]
CASES = [
    (recite("1", sampling={"seed": 1234, "min_p": 0.1, "min_tokens": 1, "logprobs": 1}), OAKS, OLDEST),
    (recite("1", sampling={"bad_words": ("oak",), "min_tokens": 7}), OAKS, OLDEST),
    (recite("1", sampling={"logit_bias": {OAKS[2]: -100}}), [*OAKS[:2], ELSE, EOS], NEWEST),
    (recite("1", sampling={"allowed_token_ids": (OAKS[0], ELSE, EOS)}), [OAKS[0], ELSE, EOS], NEWEST),
    (recite("1", grammar=WORDS), [*OAKS[:2], EOS], OLDEST),
    (recite("4", grammar=r"start: /\S+/"), ids(*SCRIPTS["4"][:4]), OLDEST),
    (recite("7", grammar="start: /S[a-z]+;/", **THINKING), [*ids(*SCRIPTS["7"][:6]), EOS], OLDEST),
    (recite("1", sampling={"temperature": 0.1, "logprobs": 0}), OAKS, "1.3.0rc5"),
    (recite("6", sampling={"repetition_penalty": 3}), [TICK, TOCK, ELSE, EOS], "1.3.0rc24"),
    (recite("6", sampling={"frequency_penalty": 6}), [TICK, TOCK] * 2 + [ELSE, EOS], "1.3.0rc24"),
    (recite("6", output_ids=[TICK], sampling={"presence_penalty": 12}), [TOCK, ELSE, EOS], "1.3.0rc24"),
    (recite("1", sampling={"temperature": 3, "min_p": 0.5}), OAKS, "1.3.0rc24"),
    (recite("1", sampling={"bad_words": ("ranc",)}), [*OAKS[:3], ELSE, EOS], "1.3.0rc24"),
    (recite("1", sampling={"bad_token_sequences": ((OAKS[1],),)}), [OAKS[0], ELSE, EOS], "1.3.0rc24"),
    (recite("1", sampling={"temperature": 0.1, "seed": 5}), OAKS, NEVER),
    (recite("1", sampling={"bad_words": ("a bran",)}), [*OAKS[:3], ELSE, EOS], NEVER),
    (recite("x", sampling={"min_tokens": 2}), [ELSE, ELSE, EOS], NEVER),
    (recite("1", 1, sampling={"logprobs": 21}), OAKS[:1], NEVER),
    (recite("1", grammar=WORDS, sampling={"logprobs": 0}), [*OAKS[:2], EOS], NEVER),
    (recite("1", grammar=WORDS, output_ids=OAKS[:1]), [OAKS[1], EOS], NEVER),
    (recite("1", grammar="start: /.[A-Z]aks.[a-z]ave/", ending_ids=()), OAKS[:2], NEVER),
]


def test_every_field_is_accounted_for():
    """A new edit of logits goes to the processor by itself. Any other new field must be mapped or refused."""
    mapped = {"prompt_ids", "output_ids", "max_tokens", "ending_ids", "sampling", "cache_seed", "queue_key"}
    mapped |= {"pooling"}  # such models have a backend of their own
    mapped |= {"hold_s"}  # rank 0's loop sees to it, for every backend
    mapped |= {"loan", "is_lending"}  # as its disaggregated parameters
    mapped |= {"adapter", "images"}  # the second is refused
    mapped |= {"temperature", "top_k", "top_p", "min_p", "seed", "min_tokens"}
    mapped |= {"logprobs", "prompt_logprobs", "logprobs_after_rules", "logprobs_mode"}
    mapped |= {"grammar", "grammar_prefix", "reasoning", "skip_special_tokens", "strips_leading_space"}
    fields = {*SequenceRequest.__struct_fields__, *Sampling.__struct_fields__}
    assert fields - set(LogitEdits.__struct_fields__) == mapped


@pytest.mark.parametrize("version", ERAS[:-1])
async def test_a_field_is_native_wherever_the_library_honours_it(start, version):
    driver = start(version)
    for request, expected, since in CASES:
        driver.engine.calls.clear()
        answer = await driver.run(request)
        assert (answer.token_ids, answer.failure) == (expected, None), request
        assert any(driver.engine.had_processor) == (ERAS.index(version) < ERAS.index(since)), request
    assert ("logit_bias" in driver.engine.backend.description) == (version != NEWEST)


@pytest.mark.parametrize(("version", "settings"), [("1.3.0rc24", {}), (NEWEST, {"prompt_lookup_tokens": 2})])
async def test_a_seed_holds_in_any_row_of_a_batch(start, version, settings):
    driver, seeded = start(version, **settings), recite("6", 8, ending_ids=(), sampling={**HOT, "seed": 7})
    alone = await driver.run(seeded)
    _, crowded = await driver.run_all(recite("6", 12, ending_ids=(), sampling=HOT), seeded)
    assert (crowded.token_ids, alone.failure) == (alone.token_ids, None)


@pytest.mark.parametrize("settings", [{"prompt_lookup_tokens": 2}, {"speculative_config": MTP}], ids=str)
async def test_speculation_keeps_structured_output_and_refuses_by_name_what_needs_the_processor(
    start, settings
):
    driver = start(NEWEST, **settings)
    assert (await driver.run(recite("1", grammar=WORDS))).token_ids == [*OAKS[:2], EOS]
    for name, sampling in {
        "bad_words": {"bad_words": ("a",)},
        "bad_words_list": {"bad_token_sequences": ((1, 2),)},
        "min_tokens": {"min_tokens": 2},
        "logprobs": {"logprobs": 0},
        "prompt_logprobs": {"prompt_logprobs": 0},
    }.items():
        failure = (await driver.run(recite("1", sampling=sampling))).failure
        assert (failure.field, "speculative decoding" in failure.message) == (name, True)
    penalized = await driver.run(recite("6", sampling={"presence_penalty": 12}))
    assert penalized.token_ids == ([] if "speculative_config" in settings else [TICK, TOCK, ELSE, EOS])


@pytest.mark.parametrize("before", ["", '"a" '], ids=["at once", "later"])
async def test_a_grammar_beyond_the_librarys_limits_turns_to_the_processor(start, before):
    rules = "".join(f'r{number}: "b" "c"\n' for number in range(2100))
    grammar = f"start: {before}({' | '.join(f'r{number}' for number in range(2100))})\n{rules}"
    driver = start()
    answer = await driver.run(recite("x", grammar=grammar))
    assert spell(answer.token_ids) == ("abc</s>" if before else "bc</s>")
    assert driver.engine.had_processor[-1]


async def test_reasoning_tags_that_are_added_tokens_are_guided_by_id(start, reciter, tmp_path):
    model = shutil.copytree(reciter, tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for tag in ("<think>", "</think>"):
        added = {"id": PIECES.index(tag), "content": tag, "special": False}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    driver = start(model=model)
    request = recite("7", grammar="start: /S[a-z]+;/", ending_ids=(EOS, END_OF_TURN), **THINKING)
    assert (await driver.run(request)).token_ids == [*ids(*SCRIPTS["7"][:6]), EOS]
    assert driver.engine.had_processor == [False]


@pytest.mark.parametrize(
    ("settings", "is_blocked"),
    [
        ({"tensor_parallel_size": 4, "ranks_per_node": 2}, False),
        ({"pipeline_parallel_size": 2, "ranks_per_node": 2}, False),
        ({"pipeline_parallel_size": 2, "ranks_per_node": 1}, True),
        ({"pipeline_parallel_size": 2, "tensorrt_engine_dir": "engines"}, True),
        ({"tensor_parallel_size": 4, "ranks_per_node": 2, "attention_data_parallel": True}, True),
        ({"tensor_parallel_size": 4, "ranks_per_node": 2, "tensorrt_args": {"enable_attention_dp": 1}}, True),
    ],
)
def test_the_processor_must_run_on_rank_0s_node(settings, is_blocked):
    assert bool(find_obstacle(TensorRTConfig(**settings))) == is_blocked
