from pathlib import Path

import msgspec
import pytest

from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.engine.tensorrt.releases import V1_2, V1_3
from stopline.deployments.engine.tensorrt.support import (
    FIELDS,
    PUBLIC_NAMES,
    Setup,
    Way,
    find_way,
    needs_processor,
)
from stopline.deployments.errors import RequestError
from stopline.deployments.messages import Reasoning, Sampling, SequenceRequest

PAGE = Path(__file__).parents[4] / "docs" / "tensorrt.md"

# For each field, a value that has an effect.
EXAMPLES = {
    "prompt_ids": [1, 2],
    "output_ids": [3],
    "max_tokens": 5,
    "ending_ids": (2, 3),
    "skip_special_tokens": False,
    "strips_leading_space": True,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.5,
    "min_p": 0.1,
    "seed": 0,
    "min_tokens": 2,
    "repetition_penalty": 1.1,
    "presence_penalty": -1,
    "frequency_penalty": 1,
    "logit_bias": {1: 5},
    "allowed_token_ids": (1,),
    "bad_words": ("a",),
    "bad_token_sequences": ((1, 2),),
    "grammar": 'start: "a"',
    "grammar_prefix": "a",
    "reasoning": Reasoning(is_open=True, max_tokens=0),
    "logprobs": 0,
    "logprobs_after_rules": True,
    "prompt_logprobs": 0,
}
# Users do not choose these for the engine.
UNLISTED = {"prompt_ids", "output_ids", "skip_special_tokens", "strips_leading_space", "grammar_prefix"}
LABELS = {
    "ending_ids": "EOS, `stop_token_ids`",
    "logprobs_after_rules": "`beam_width` with any of the above",
}
SETUPS = {
    "1.2": Setup.of(TensorRTConfig(), V1_2),
    "1.3": Setup.of(TensorRTConfig(), V1_3),
    "1.2, prebuilt": Setup.of(TensorRTConfig(tensorrt_engine_dir="engines"), V1_2),
    "1.3, overlap": Setup.of(TensorRTConfig(tensorrt_args={"disable_overlap_scheduler": False}), V1_3),
    "Speculative": Setup.of(TensorRTConfig(prompt_lookup_tokens=3), V1_3),
}


def request_with(**fields):
    sampling = {name: fields.pop(name) for name in Sampling.__struct_fields__ if name in fields}
    plain = SequenceRequest(prompt_ids=[1], max_tokens=9, ending_ids=(2,), sampling=Sampling(**sampling))
    return msgspec.structs.replace(plain, **fields)


def test_every_field_is_honoured_or_refused():
    """A new field needs a row in `FIELDS`, an example here, and its effect shown in test_backends.py."""
    fields = {*SequenceRequest.__struct_fields__, *Sampling.__struct_fields__} - {"sampling"}
    assert fields == FIELDS.keys() == EXAMPLES.keys()


def test_the_docs_table_is_what_the_code_does():
    rows = [["Field", *SETUPS], ["---"] * (1 + len(SETUPS))]
    for field in FIELDS:
        if field not in UNLISTED:
            request = request_with(**{field: EXAMPLES[field]})
            ways = [find_way(field, request, setup).value for setup in SETUPS.values()]
            rows.append([LABELS.get(field, f"`{PUBLIC_NAMES.get(field, field)}`"), *ways])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    assert f"\n\n{table}\n\n" in PAGE.read_text(), f"docs/tensorrt.md should have:\n{table}"


@pytest.mark.parametrize("field", FIELDS)
def test_a_refusal_names_the_field_and_the_cause(field):
    request, setup = request_with(**{field: EXAMPLES[field]}), SETUPS["Speculative"]
    if find_way(field, request, setup) is Way.NATIVE:
        assert not needs_processor(request, setup)
        return
    name = PUBLIC_NAMES.get(field, field)
    with pytest.raises(RequestError, match=f"{name} .* speculative decoding") as caught:
        needs_processor(request, setup)
    assert caught.value.failure.field == name


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0, "seed": 1234, "min_p": 0.05},
        {"top_k": 1, "seed": 1234},
        {"min_tokens": 1},
        {"min_tokens": 5, "ending_ids": ()},
        {"min_tokens": 2, "output_ids": [4, 5]},
        {"logit_bias": {3: 0}},
        {"reasoning": Reasoning(is_open=True)},
    ],
    ids=str,
)
def test_values_without_effect_need_no_processor(fields, setup):
    assert not needs_processor(request_with(**fields), setup)


@pytest.mark.parametrize(
    ("settings", "is_blocked"),
    [
        ({"tensor_parallel_size": 4, "ranks_per_node": 2}, False),
        ({"pipeline_parallel_size": 2, "ranks_per_node": 2}, False),
        ({"pipeline_parallel_size": 2, "ranks_per_node": 1}, True),
        ({"pipeline_parallel_size": 2, "tensorrt_engine_dir": "engines"}, True),
        (
            {"tensor_parallel_size": 4, "ranks_per_node": 2, "tensorrt_args": {"enable_attention_dp": True}},
            True,
        ),
    ],
)
def test_the_processor_must_run_on_rank_0s_node(settings, is_blocked):
    assert bool(Setup.of(TensorRTConfig(**settings), V1_2).obstacle) == is_blocked
