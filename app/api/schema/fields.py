"""The fields that are ours, and have the same name on every API."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from msgspec.structs import asdict
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from stopline.app.api.http.middleware import Arrival
from stopline.app.api.schema.validation import (
    Body,
    Count,
    Int,
    Items,
    NeutralValues,
    TokenId,
    Whole,
    neutral_at,
)
from stopline.deployments.messages import Finish, LogprobsMode, Request, Sampling, Stops, Token

MAX_BIAS = 100
MAX_SALT_LENGTH = 1024

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def flatten_words(value: Any) -> list[str]:
    """A string, a list or a nested list as distinct words. Empty strings and nulls are none."""
    words: dict[str, None] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending.extend(reversed(item))
        elif isinstance(item, str):
            words[item] = None
        elif item is not None:
            raise ValueError("must be a string or a list of strings")
    return [word for word in words if word]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("must be positive, or -1")
    return count


def _check_biases(biases: Any) -> dict[str, float]:
    """Stops at the first wrong entry, where pydantic would report each of a million."""
    if not isinstance(biases, dict):
        raise ValueError("must be an object")
    for key, bias in biases.items():
        if not (key.isascii() and key.isdecimal() and len(key) <= 9):
            raise ValueError(f"must have token ids as keys, not {key[:40]!r}")
        if type(bias) not in (int, float) or abs(bias) > MAX_BIAS:
            raise ValueError(f"must have numbers from -{MAX_BIAS} to {MAX_BIAS} as values")
    return biases


LogitBias = Annotated[
    dict[str, float], PlainValidator(_check_biases, json_schema_input_type=dict[str, float])
]
Words = Annotated[
    list[str], BeforeValidator(flatten_words, json_schema_input_type=str | list[str] | list[list[str]])
]


class SharedFields(Body):
    """The base of every API's generation request."""

    stop_regex: Words = Field(default_factory=list)
    """Patterns that end the answer."""
    stop_criteria: Annotated[Items[dict[str, Any]], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Further criteria, each with a `type` and its arguments."""
    stop_token_ids: Annotated[Items[TokenId], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Token ids that end the answer, besides the model's own."""
    include_stop_str_in_output: bool = False
    """End just after a match, not just before it."""
    ignore_eos: bool = False
    """Go on past the model's own end."""
    min_tokens: Count = 0
    """The first this many tokens end nothing."""
    bad_words: Words = Field(default_factory=list)
    """Text that the answer must not contain."""
    allowed_token_ids: Items[TokenId] = Field(default_factory=list)
    """The only tokens that the answer may have. The model's EOS is not added to them."""
    truncate_prompt_tokens: (
        Annotated[int, Field(ge=-1, lt=2**31), Whole, AfterValidator(_not_zero)] | None
    ) = None
    """Keep only this many tokens, from the prompt's end. -1 keeps as many as leave room for `max_tokens`."""
    skip_special_tokens: bool = True
    """Hide special tokens."""
    do_sample: bool | None = None
    """False is greedy, whatever the temperature."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above 1, tokens of the prompt and the answer become less likely."""
    max_reasoning_tokens: Count | None = None
    """Close the model's reasoning after this many tokens, and go on to the answer."""
    logprobs_mode: LogprobsMode | None = None
    """Score by the model's own distribution, or by the one drawn from. Unset, the server's setting."""
    explain: bool = False
    """Add an `explanation` of why the answer stopped where it did."""
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)
    """Only requests with the same salt share cached prefixes."""
    priority: Int = 0
    """Among the requests of one API key, lower ones start sooner and are preempted later."""
    service_tier: str = "auto"
    """`flex` runs only on spare capacity, as a batch does. Any other tier is the ordinary one."""

    # What one API takes or refuses, no other may ignore. An API that declares one of these honours it.
    unsupported: ClassVar[NeutralValues] = {
        # OpenAI's and vLLM's
        "add_special_tokens": (True,),
        "best_of": (1,),
        "continue_final_message": (False,),
        "echo": (False,),
        "logits_processors": (),
        "logprobs": (False,),
        "n": (1,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "suffix": (),
        "tool_choice": ("none", "auto"),
        "tools": (),
        "top_logprobs": (0,),
        "truncation_side": ("left",),
        "use_beam_search": (False,),
        **neutral_at(False, "return_prompt_text return_routed_experts watermarking"),
        **neutral_at(None, "logprob_token_ids lora_request repetition_detection structural_tag vllm_xargs"),
        **neutral_at(None, "kv_transfer_params media_io_kwargs mm_processor_kwargs"),
        # Those of transformers, TGI, SGLang and llama.cpp
        **neutral_at(1, "num_beams num_beam_groups typical_p tfs_z guidance_scale"),
        **neutral_at(0, "penalty_alpha diversity_penalty epsilon_cutoff eta_cutoff top_a n_probs"),
        **neutral_at(0, "mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range"),
        **neutral_at(None, "adapter_id lora lora_path custom_logit_processor sampling_params max_length"),
        **neutral_at(None, "force_words_ids bad_words_ids suppress_tokens sequence_bias images image_data"),
        **neutral_at(None, "json_schema regex grammar ebnf"),
        # Where an API has these under other names, they would hold a part of the prompt or the answer's form
        **neutral_at(None, "messages input prompt system instructions response_format output_config text"),
        # Triton's
        "beam_width": (1,),
        "embedding_bias": (),
        "embedding_bias_weights": (),
        "embedding_bias_words": (),
        "exclude_input_in_output": (True,),
        "guided_decoding_guide": (),
        "guided_decoding_guide_type": (),
        "lora_task_id": (0,),
        "min_length": (0,),
        "no_repeat_ngram_size": (0,),
        "num_return_sequences": (1,),
        "return_context_logits": (False,),
        "return_generation_logits": (False,),
        "return_log_probs": (False,),
    }

    @property
    def unsent_sampling(self) -> tuple[str, ...]:
        return tuple(each for each in _MODEL_DEFAULTS if each not in self.model_fields_set)

    # In the three methods below, keywords are further fields of the result, and override ours.

    def make_stops(self, strings: Iterable[str], **more: Any) -> Stops:
        ours: dict[str, Any] = {
            "patterns": tuple(self.stop_regex),
            "criteria": tuple(self.stop_criteria),
            "token_ids": tuple(self.stop_token_ids),
            "include_match": self.include_stop_str_in_output,
            "ignore_eos": self.ignore_eos,
        }
        return Stops(strings=tuple(strings), **ours | more)

    def make_sampling(self, **more: Any) -> Sampling:
        ours: dict[str, Any] = {
            "min_tokens": self.min_tokens,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "allowed_token_ids": tuple(self.allowed_token_ids),
            "bad_words": tuple(self.bad_words),
            "logprobs_mode": self.logprobs_mode,
        }
        return Sampling(**ours | more)

    def make_request(self, arrival: Arrival, **more: Any) -> Request:
        ours: dict[str, Any] = {
            "max_reasoning_tokens": self.max_reasoning_tokens,
            "skip_special_tokens": self.skip_special_tokens,
            "explain": self.explain,
            "unsent_sampling": self.unsent_sampling,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "cache_salt": self.cache_salt,
            "priority": self.priority,
            "is_flex": self.service_tier == "flex",
        }
        return Request(id=arrival.id, arrived_at=arrival.at, **ours | more)


def token_text(token: Token) -> str:
    """A token's own text. Bytes that are only part of a character are spelled `\\xf0`."""
    return token.piece.decode(errors="backslashreplace")


def explanation_field(finish: Finish) -> dict[str, Any]:
    """To merge into the object that carries a choice's finish. Empty unless it was asked for."""

    def spell(tokens: list[Token]) -> list[dict[str, Any]]:
        return [{"id": token.id, "text": token_text(token)} for token in tokens]

    if not (told := finish.explanation):
        return {}
    spelled = {"prompt_tokens": spell(told.prompt_tokens), "tokens": spell(told.tokens)}
    return {"explanation": asdict(told) | spelled}
