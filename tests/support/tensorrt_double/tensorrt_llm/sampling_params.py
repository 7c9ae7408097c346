from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    grammar: str


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    max_tokens: int = 32
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    logits_processor: Any = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    embedding_bias: Any = None
    guided_decoding: GuidedDecodingParams | None = None

    # Always accepted, and ignored until the sampler's era has them.
    prompt_ignore_length: int | None = None
    seed: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    bad_token_ids: list[int] | None = None

    def __post_init__(self):
        if self.embedding_bias is not None:
            self.embedding_bias = self.embedding_bias.numpy()  # a tensor would travel as shared memory
        if (
            not 0 <= (self.top_p or 0) <= 1
            or not 0 <= (self.top_k or 0) < 2**31
            or (self.temperature or 0) < 0
        ):
            raise ValueError("top_p, top_k or temperature is out of range")
        if max(self.logprobs or 0, self.prompt_logprobs or 0) > 20:
            raise ValueError("logprobs must be at most 20")

    @property
    def is_greedy(self):
        is_unset = self.temperature is None and self.top_k is None and self.top_p is None
        return is_unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0
