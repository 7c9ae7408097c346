"""The inputs of the models that generate, under every name that they have had."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from stopline.app.api.schema.fields import LogitBias, SharedFields, Words
from stopline.app.api.schema.formats import ResponseFormat
from stopline.app.api.schema.validation import Count, Int, Items, PositiveCount, Seed, TopK, Whole
from stopline.app.api.triton.models.specs import ModelInputs, Wire, named
from stopline.deployments.messages.errors import RequestError

EndId = Annotated[int, Field(ge=-1, lt=2**31), Whole]
Bias = Annotated[float, Field(ge=-3.5e38, le=3.5e38)]  # any FP32, so that sums of them stay finite
WordList = Annotated[Items[Int] | Words, Wire("INT32", (2, -1))]

_UNSUPPORTED_SWITCHES = """
    return_kv_cache_reuse_stats return_perf_metrics sampling_param_return_perf_metrics use_draft_logits
    skip_cross_attn_blocks prompt_logprobs num_draft_tokens prompt_vocab_size prompt_table_extra_id
    beam_search_diversity_rate runtime_top_p_min
"""
_UNSUPPORTED_DATA = """
    decoder_text_input decoder_input_ids decoder_input_lengths encoder_input_features encoder_output_lengths
    image_input image_bytes_input image_url_input video_bytes_input cross_attention_mask
    mrope_rotary_cos_sin mrope_position_deltas prompt_embedding_table prompt_table_extra_ids
    lora_weights lora_config draft_input_ids draft_logits draft_acceptance_threshold context_phase_params
    runtime_top_p_reset_ids lookahead_window_size lookahead_ngram_size lookahead_verification_set_size
    retention_token_range_starts retention_token_range_ends retention_token_range_priorities
    retention_token_range_durations_ms retention_decode_priority retention_decode_duration_ms
    messages structured_outputs guided_json guided_regex guided_choice guided_grammar
    sampling_parameters image
"""


class GenerationInputs(ModelInputs, SharedFields):
    subjects = ("text_input", "input_ids")
    bookkeeping = ModelInputs.bookkeeping | {"model", "return_finish_reason", "return_stop_reason"}
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SharedFields.unsupported,
        **dict.fromkeys(_UNSUPPORTED_SWITCHES.split(), (0,)),
        **dict.fromkeys(_UNSUPPORTED_DATA.split(), ()),
        **dict.fromkeys(("sampling_param_best_of", "runtime_top_p_decay"), (1,)),
        "early_stopping": (0, 1),  # transformers' default and Triton's
    }

    text_input: str | None = None
    """The prompt. No chat template is applied."""
    add_special_tokens: bool = True
    """Let the tokenizer add its BOS to `text_input`."""
    input_ids: Items[Int] | None = None
    """The prompt as token ids."""
    input_lengths: Count | None = None
    """How many of `input_ids` are the prompt; the rest is padding."""
    max_tokens: Annotated[
        Count | None, named("max_tokens", "request_output_len", "sampling_param_max_tokens")
    ] = None
    """Most new tokens. Unset, all the room that the prompt leaves."""
    max_completion_tokens: Count | None = None
    """Overrides `max_tokens`, which LiteLLM sends beside it with a default."""
    min_tokens: Annotated[Count, named("min_tokens", "min_length")] = 0
    stream: Annotated[bool, named("stream", "streaming")] = False
    """Send the answer in pieces, on the transports that can."""

    stop_words: Annotated[Words, named("stop_words", "sampling_param_stop")] = Field(default_factory=list)
    """Text that ends the answer."""
    stop_words_list: WordList = Field(default_factory=list)
    """Token sequences that end the answer, in two rows; or more `stop_words`."""
    bad_words_list: WordList = Field(default_factory=list)
    """Token sequences that the answer must not contain, in two rows; or more `bad_words`."""
    stop: Annotated[Items[bool] | Words, Wire("BOOL")] = Field(default_factory=list)
    """True cancels the request with the same id on a gRPC stream. Text is more `stop_words`."""
    end_id: EndId | None = None
    """One more id that ends the answer. -1 turns off the model's own."""
    pad_id: Annotated[int | Any, Wire("INT32")] = None
    """Has no effect."""
    exclude_input_in_output: Annotated[
        bool | None, named("exclude_input_in_output", "sampling_param_exclude_input_from_output")
    ] = None
    """False puts the prompt before the answer."""
    echo: bool | None = None
    """True puts the prompt before the answer."""

    temperature: Annotated[
        Annotated[float, Field(ge=0)] | None, named("temperature", "sampling_param_temperature")
    ] = None
    top_k: Annotated[TopK, named("top_k", "runtime_top_k", "sampling_param_top_k")] = 0
    top_p: Annotated[float, named("top_p", "runtime_top_p", "sampling_param_top_p")] = Field(0.0, le=1)
    presence_penalty: Annotated[float, named("presence_penalty", "sampling_param_presence_penalty")] = 0.0
    frequency_penalty: Annotated[float, named("frequency_penalty", "sampling_param_frequency_penalty")] = 0.0
    seed: Annotated[Seed | None, named("seed", "random_seed", "sampling_param_seed"), Wire("UINT64")] = None
    num_return_sequences: Annotated[PositiveCount | None, named("num_return_sequences", "n")] = None
    """Answers for each prompt. Unset, `beam_width`."""
    beam_width: PositiveCount = 1
    length_penalty: Annotated[float, named("length_penalty", "len_penalty")] = 0.0
    """Beams are ranked by their log probability over their length to this power."""

    embedding_bias_words: Items[str] = Field(default_factory=list)
    embedding_bias_weights: Items[Bias] = Field(default_factory=list)
    """Each is added to the logit of every token of its word."""
    embedding_bias: Items[Bias] = Field(default_factory=list)
    """Added to the logits, by token id."""
    logit_bias: LogitBias = Field(default_factory=dict)
    """Added to the logits of the token ids that are its keys."""
    guided_decoding_guide_type: Literal["", "json", "json_schema", "regex", "ebnf_grammar"] = ""
    guided_decoding_guide: str | dict[str, Any] = ""
    """The schema, pattern or grammar."""
    response_format: ResponseFormat | None = None
    """As OpenAI has it."""

    return_log_probs: bool = False
    return_cumulative_logprob: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False

    @property
    def cancels(self) -> bool:
        return True in self.stop

    @property
    def prompt_ids(self) -> list[int]:
        """`input_ids` without their padding."""
        ids = self.input_ids or []
        if (self.input_lengths or 0) > len(ids):
            message = f"input_lengths is {self.input_lengths}, but there are {len(ids)} input_ids"
            raise RequestError(message, "input_lengths")
        return ids[: self.input_lengths]


def word_bias(words: list[str], weights: list[float]) -> dict[str, float]:
    """Empty words are padding, so `""` with no weights is none."""
    if len(words) != len(weights) and (any(words) or any(weights)):
        raise RequestError(
            f"there are {len(words)} embedding_bias_words, but {len(weights)} embedding_bias_weights",
            "embedding_bias_weights",
        )
    bias: dict[str, float] = {}
    for word, weight in zip(words, weights, strict=False):
        if word:
            bias[word] = bias.get(word, 0.0) + weight
    return bias
