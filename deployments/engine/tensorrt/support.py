"""How each field of a sequence is honoured on TensorRT-LLM, or why it is refused.

Its own sampler drops or miscounts many fields, and which ones changes with the version. So it is trusted
with the basics alone, and the rest go through our logits processor.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.engine.tensorrt.releases import Release
from stopline.deployments.errors import RequestError
from stopline.deployments.messages import Sampling, SequenceRequest

_MAX_NATIVE_LOGPROBS = 20
# Smaller values are greedy in effect, and in the library's single precision they could fail a whole batch.
_MIN_TEMPERATURE, _MIN_TOP_P = 1e-5, 1e-6


class Way(enum.Enum):
    NATIVE = "native"
    PROCESSOR = "processor"
    REFUSED = "refused"


@dataclass(frozen=True)
class Setup:
    """What the version and the settings allow."""

    release: Release
    is_prebuilt: bool
    is_speculative: bool
    obstacle: str | None  # what rules out the processor

    @classmethod
    def of(cls, engine: TensorRTConfig, release: Release) -> "Setup":
        is_prebuilt = engine.prebuilt_folder is not None
        is_speculative = bool(engine.prompt_lookup_tokens or engine.speculative_config)
        spans_nodes = (engine.ranks_per_node or engine.num_ranks) < engine.num_ranks
        has_stages = engine.pipeline_parallel_size > 1
        obstacle = None
        if is_speculative:  # drafts get rows of logits that the processor is not shown
            obstacle = "speculative decoding"
        elif not engine.tensorrt_args.get("disable_overlap_scheduler", True):
            obstacle = "the overlap scheduler"
        elif has_stages and is_prebuilt:  # the processor never reaches the last stage
            obstacle = "pipeline stages on a prebuilt engine"
        elif spans_nodes and (has_stages or engine.tensorrt_args.get("enable_attention_dp")):
            obstacle = "sampling on another node"  # whose reports cannot reach us
        return cls(release, is_prebuilt, is_speculative, obstacle)


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1 or sampling.top_p < _MIN_TOP_P


def _native(request: SequenceRequest, setup: Setup) -> Way:
    return Way.NATIVE


def _processor_if(applies: Callable[[SequenceRequest], object]) -> Callable[[SequenceRequest, Setup], Way]:
    return lambda request, setup: Way.PROCESSOR if applies(request) else Way.NATIVE


def _holds_off_the_end(request: SequenceRequest) -> bool:
    # Many clients always send 1, which seldom matters: a sequence turns to the processor once it does.
    return bool(request.ending_ids) and request.sampling.min_tokens > max(1, len(request.output_ids))


def _logprobs(request: SequenceRequest, setup: Setup) -> Way:
    count = request.sampling.logprobs
    if count is None:
        return Way.NATIVE
    finds_the_token = setup.release.scores_unlikely_tokens or is_greedy(request.sampling)
    is_native = finds_the_token and count <= _MAX_NATIVE_LOGPROBS
    return Way.NATIVE if is_native and not (setup.is_prebuilt or setup.is_speculative) else Way.PROCESSOR


def _prompt_logprobs(request: SequenceRequest, setup: Setup) -> Way:
    is_asked = request.sampling.prompt_logprobs is not None
    return Way.REFUSED if is_asked and (setup.is_prebuilt or setup.is_speculative) else Way.NATIVE


# Every field of `SequenceRequest` and `Sampling`. A neutral value is always native.
FIELDS: dict[str, Callable[[SequenceRequest, Setup], Way]] = {
    "prompt_ids": _native,
    "output_ids": _native,
    "max_tokens": _native,
    "ending_ids": _native,
    "temperature": _native,
    "top_k": _native,
    "top_p": _native,
    "min_p": _processor_if(lambda r: r.sampling.min_p and not is_greedy(r.sampling)),
    "seed": _processor_if(lambda r: r.sampling.seed is not None and not is_greedy(r.sampling)),
    "min_tokens": _processor_if(_holds_off_the_end),
    "repetition_penalty": _processor_if(lambda r: r.sampling.repetition_penalty != 1),
    "presence_penalty": _processor_if(lambda r: r.sampling.presence_penalty),
    "frequency_penalty": _processor_if(lambda r: r.sampling.frequency_penalty),
    "logit_bias": _processor_if(lambda r: any(r.sampling.logit_bias.values())),
    "allowed_token_ids": _processor_if(lambda r: r.sampling.allowed_token_ids),
    "bad_words": _processor_if(lambda r: r.sampling.bad_words),
    "bad_token_sequences": _processor_if(lambda r: r.sampling.bad_token_sequences),
    "grammar": _processor_if(lambda r: r.grammar is not None),
    "reasoning": _processor_if(lambda r: r.reasoning is not None and r.reasoning.max_tokens is not None),
    "skip_special_tokens": _native,  # it only qualifies bad words
    "strips_leading_space": _native,  # likewise
    "grammar_prefix": _native,  # it only qualifies a grammar
    "logprobs": _logprobs,
    "logprobs_after_rules": _processor_if(lambda r: r.sampling.logprobs_after_rules),
    "prompt_logprobs": _prompt_logprobs,
}

# Where users know a field by another name.
PUBLIC_NAMES = {
    "bad_token_sequences": "bad_words_list",
    "grammar": "response_format",
    "logprobs_after_rules": "beam_width",
    "reasoning": "max_reasoning_tokens",
}


def find_way(field: str, request: SequenceRequest, setup: Setup) -> Way:
    way = FIELDS[field](request, setup)
    return Way.REFUSED if way is Way.PROCESSOR and setup.obstacle else way


def needs_processor(request: SequenceRequest, setup: Setup) -> bool:
    """Raises `RequestError` for the first field that cannot be honoured."""
    ways = {field: find_way(field, request, setup) for field in FIELDS}
    for field, way in ways.items():
        if way is Way.REFUSED:
            raise refusal(field, setup)
    return Way.PROCESSOR in ways.values()


def refusal(field: str, setup: Setup) -> RequestError:
    name = PUBLIC_NAMES.get(field, field)
    cause = setup.obstacle or "a prebuilt engine"
    return RequestError(f"{name} is not available here: this server runs TensorRT-LLM with {cause}", name)
