"""The generation options of every API that descends from OpenAI's."""

from typing import Any, ClassVar

from pydantic import Field

from stopline.app.api.http.middleware import Arrival
from stopline.app.api.schema.fields import LogitBias, SharedFields
from stopline.app.api.schema.formats import ResponseFormat, StructuredOutputs, only_format, read_formats
from stopline.app.api.schema.validation import Body, Items, NeutralValues, Seed, TopK
from stopline.deployments.messages import Request, Sampling
from stopline.deployments.messages.config import Limits


class CacheOptions(Body):
    prewarm: bool = False
    """Put the prompt in the prefix cache, and generate nothing."""

    bookkeeping = frozenset({"mode", "ttl", "comparison_response_id"})


class GenerationBody(SharedFields):
    model: str | None = None
    """Any of the model's names."""
    stream: bool = False
    temperature: float = Field(1.0, ge=0, le=2)
    """0 is greedy."""
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: TopK = 0
    """0 and -1 keep every token."""
    seed: Seed | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: LogitBias = Field(default_factory=dict)
    """From token ids to what is added to their logits, between -100 and 100."""
    structured_outputs: StructuredOutputs | None = None
    """One of `json`, `json_object`, `regex`, `choice` and `grammar`."""
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str = ""
    guided_choice: Items[str] = Field(default_factory=list)
    guided_grammar: str = ""
    prompt_cache_options: CacheOptions | None = None

    bookkeeping = SharedFields.bookkeeping | {
        "store",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "request_id",
        "guided_decoding_backend",
        "session_id",
    }
    unsupported: ClassVar[NeutralValues] = {
        **SharedFields.unsupported,
        "moderation": (),
        # vLLM's
        "guided_whitespace_pattern": (),
        "length_penalty": (0, 1),
        "return_tokens_as_token_ids": (False,),
        # OpenRouter's
        "models": (),
    }

    @property
    def sent_names(self) -> dict[str, str]:
        return {field: field for field in self.model_fields_set & type(self).model_fields.keys()}

    @property
    def _is_greedy(self) -> bool:
        """Whatever the temperature. A `top_p` of 0 keeps only the likeliest token."""
        return self.do_sample is False or not self.top_p

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        raise NotImplementedError

    def make_sampling(self, **more: Any) -> Sampling:
        return super().make_sampling(
            temperature=0.0 if self._is_greedy else self.temperature,
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0),
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token_id): float(bias) for token_id, bias in self.logit_bias.items()},
            **more,
        )

    def finish_request(
        self, arrived: Arrival, limits: Limits, own_formats: dict[str, ResponseFormat | None], **more: Any
    ) -> Request:
        """`own_formats` are the API's own fields for a format, by name."""
        formats = read_formats(own_formats)
        if self.guided_json is not None or self.guided_regex or self.guided_choice or self.guided_grammar:
            formats |= StructuredOutputs.model_construct(
                json_=self.guided_json,
                regex=self.guided_regex,
                choice=self.guided_choice,
                grammar=self.guided_grammar,
            ).formats("guided_", limits)
        if self.structured_outputs:
            formats |= self.structured_outputs.formats("structured_outputs.", limits)
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            more["max_tokens"] = 0
        if self._is_greedy:
            more["unsent_sampling"] = tuple(each for each in self.unsent_sampling if each != "temperature")
        return self.make_request(arrived, stream=self.stream, output_format=only_format(formats), **more)
