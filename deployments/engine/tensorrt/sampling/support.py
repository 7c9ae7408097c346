"""Which sequences the library's own features can serve, and which need our logits processor."""

from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.messages import Sampling, SequenceRequest
from stopline.deployments.messages.errors import RequestError

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")

_MAX_NATIVE_LOGPROBS = 20
# Beyond these, a value could overflow the library's single precision, and that fails a whole batch.
_MIN_TEMPERATURE, _MIN_TOP_P, _MAX_EDIT = 1e-5, 1e-6, 100
_PUBLIC_NAMES = {
    "bad_token_sequences": "bad_words_list",
    "grammar": "response_format",
    "logprobs_after_rules": "beam_width",
}


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1 or sampling.top_p < _MIN_TOP_P


def find_obstacle(engine: TensorRTConfig) -> str | None:
    """What rules out the processor."""
    has_stages = engine.pipeline_parallel_size > 1
    if engine.is_speculative:  # drafts get rows of logits that the processor is not shown
        return "speculative decoding"
    if has_stages and engine.prebuilt_folder:  # the processor never reaches the last stage
        return "pipeline stages on a prebuilt engine"
    if (has_stages or engine.has_attention_dp) and engine.ranks_per_node not in (None, engine.num_ranks):
        return "sampling on another node"  # whose reports cannot reach us
    return None


def list_fields(request: SequenceRequest) -> list[str]:
    """Those with an effect, beyond the basics that every release has."""
    sampling = request.sampling
    others = {
        "seed": sampling.seed is not None and not is_greedy(sampling),
        "min_p": sampling.min_p and not is_greedy(sampling),
        "min_tokens": request.ending_ids and sampling.min_tokens > max(1, len(request.output_ids)),
        "logprobs": sampling.logprobs is not None,
        "logprobs_after_rules": sampling.logprobs_after_rules,
        "logprobs_mode": sampling.has_processed_logprobs,
    }
    return request.logit_edits + [name for name, is_used in others.items() if is_used]


def find_unsupported(request: SequenceRequest, native: frozenset[str]) -> str | None:
    """The first field that the library cannot serve. `native` is those that it honours in general."""
    sampling, fields = request.sampling, list_fields(request)
    if is_greedy(sampling) and "greedy logprobs" in native:
        native |= {"logprobs"}
    unfit = {
        "seed": request.output_ids,  # its draws would start again
        "min_p": sampling.top_p < 1,  # it takes the two in the other order
        "logprobs": request.logit_edits or (sampling.logprobs or 0) > _MAX_NATIVE_LOGPROBS,  # after edits
        "allowed_token_ids": request.grammar is not None,  # together they may leave no token
        "logit_bias": max(map(abs, sampling.logit_bias.values()), default=0) > _MAX_EDIT,
        "repetition_penalty": not 1 / _MAX_EDIT <= sampling.repetition_penalty <= _MAX_EDIT,
        **{name: abs(getattr(sampling, name)) > _MAX_EDIT for name in PENALTIES[1:]},
    }
    return next((name for name in fields if name not in native or unfit.get(name)), None)


def refusal(field: str, cause: str) -> RequestError:
    name = _PUBLIC_NAMES.get(field, field)
    return RequestError(f"{name} is not available here: this server runs TensorRT-LLM with {cause}", name)


def describe(native: frozenset[str], obstacle: str | None) -> str:
    """For the log: the common fields that this release lacks, and what becomes of them."""
    fields = ("grammar", "seed", "min_p", *PENALTIES, "logit_bias", "logprobs")
    lacking = ", ".join(_PUBLIC_NAMES.get(name, name) for name in fields if name not in native) or "none"
    return f"fields {f'refused with {obstacle}' if obstacle else 'left to the slower processor'}: {lacking}"
