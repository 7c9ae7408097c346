"""The generation options of every API that descends from OpenAI's."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from msgspec.structs import replace
from pydantic import Field
from starlette.requests import Request as HttpRequest

from stopline.app.api.http.body import parse_json, read_body, run_sized
from stopline.app.api.http.middleware import Arrival, arrival
from stopline.app.api.openai.formats import Formats, StructuredOutputs, only_format
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.early_checks import check_early
from stopline.app.api.schema.fields import LogitBias, SharedFields, in_senders_words, senders_words
from stopline.app.api.schema.validation import Body, Items, NeutralValues, Seed, TopK, parse, warn_unknown
from stopline.app.ingress.service import Service
from stopline.deployments.messages import ChatPrompt, Delta, Prompt, Request, Sampling
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.parts import without_images

OptionsType = TypeVar("OptionsType", bound="Options")


class CacheOptions(Body):
    prewarm: bool = False
    """Put the prompt in the prefix cache, and generate nothing."""

    bookkeeping = frozenset({"mode", "ttl", "comparison_response_id"})


class Options(SharedFields):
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
        "service_tier",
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

    def generate(self, service: Service, request: Request) -> AsyncGenerator[Delta, None]:
        """The deltas of the `request` that this body made."""
        return in_senders_words(service.generate(request), self.sent_names)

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

    def finish_request(self, arrived: Arrival, limits: Limits, formats: Formats, **more: Any) -> Request:
        """`formats` are those that the API's own fields ask for."""
        guided = StructuredOutputs.model_construct(
            json_=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        formats = formats | guided.formats("guided_", limits)
        if self.structured_outputs:
            formats |= self.structured_outputs.formats("structured_outputs.", limits)
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            more["max_tokens"] = 0
        if self._is_greedy:
            more["unsent_sampling"] = tuple(each for each in self.unsent_sampling if each != "temperature")
        return self.make_request(arrived, stream=self.stream, output_format=only_format(formats), **more)


def translate(
    kind: type[OptionsType], fields: dict[str, Any], arrived: Arrival, fleet: ModelRegistry
) -> tuple[OptionsType, Request, Service]:
    body = parse(kind, fields)
    service = fleet.find(body.model)
    warn_unknown(body.unknown_fields)
    request = body.to_request(arrived, service.settings)
    if not service.model.takes_images:
        prompts = [without_images(each) if isinstance(each, ChatPrompt) else each for each in request.prompts]
        request = replace(request, prompts=prompts)
    with senders_words(body.sent_names):
        check_early(request, service)
    return body, request, service


async def count_prompt(service: Service, request: Request, prompt: Prompt) -> int:
    """For a stream that states the size of a prompt before its answer has ended."""
    with suppress(RequestError):  # generating refuses it too, and in the words of an unstreamed reply
        count = len(await service.tokenize(prompt))
        if (kept := request.truncate_prompt_tokens) == -1:
            kept = max(1, service.model.max_seq_len - (request.max_tokens or 1))
        return min(count, kept or count)
    return 0


async def read_generation(
    http: HttpRequest, kind: type[OptionsType], fleet: ModelRegistry
) -> tuple[OptionsType, Request, Service]:
    data = await read_body(http, fleet.settings)
    return await run_sized(
        len(data), lambda: translate(kind, parse_json(data, fleet.settings), arrival(http), fleet)
    )
