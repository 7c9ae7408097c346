"""The bodies of completions and chat, and the `Request` that each means."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from stopline.app.api.http.middleware import Arrival
from stopline.app.api.openai.conversation import Conversation
from stopline.app.api.schema.fields import Words
from stopline.app.api.schema.formats import ResponseFormat
from stopline.app.api.schema.options import GenerationBody
from stopline.app.api.schema.validation import Body, Count, Items, NeutralValues, PositiveCount, TokenId
from stopline.deployments.messages import Prompt, Request, TextPrompt, TokenPrompt
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError


def _false_to_none(value: Any) -> Any:
    return None if value is False else value


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, each chunk has the usage so far."""

    bookkeeping = frozenset({"include_obfuscation"})


class ChoicesRequest(GenerationBody):
    """What completions and chat have in common."""

    max_tokens: Count | None = None
    """Unset, all the room that the prompt leaves."""
    max_completion_tokens: PositiveCount | None = None
    """The newer name of `max_tokens`. If both are sent, this one counts."""
    n: PositiveCount = 1
    best_of: PositiveCount | None = None
    """Only 1, or the same as `n`."""
    stop: Words = Field(default_factory=list)
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    """Add the counted tokens' ids to each choice as `token_ids`, and the prompt's as `prompt_token_ids`."""
    return_tokens_as_token_ids: bool = False
    """In `logprobs`, spell each token like `token_id:7`."""
    prompt_logprobs: Annotated[Count | None, BeforeValidator(_false_to_none)] = None
    """Score each token of the prompt, with this many alternatives."""

    def choices_request(self, arrived: Arrival, limits: Limits, **more: Any) -> Request:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported unless it equals n", "best_of")
        return self.finish_request(
            arrived,
            limits,
            {"response_format": self.response_format},
            max_tokens=self.max_completion_tokens or self.max_tokens,
            n=self.n,
            stops=self.make_stops(self.stop),
            **more,
        )


class CompletionRequest(ChoicesRequest):
    prompt: str | Items[str] | Items[TokenId] | Items[Items[TokenId]]
    """A text or a list of token ids, or a list of either."""
    echo: bool = False
    """Put the prompt first. With `logprobs`, its tokens are scored too."""
    logprobs: Annotated[Count | None, BeforeValidator(_false_to_none)] = None
    """Score each token, with this many alternatives. False, as chat has it, is the same as unset."""
    add_special_tokens: bool = True
    """Let the tokenizer add its BOS to a text prompt."""
    suffix: str = ""
    """The text after the answer, for a model with fill-in-the-middle tokens."""

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        counts = [self.prompt_logprobs, self.logprobs if self.echo else None]
        for_prompt = max((count for count in counts if count is not None), default=None)
        sampling = self.make_sampling(logprobs=self.logprobs, prompt_logprobs=for_prompt)
        prompts = self._prompts(limits)
        return self.choices_request(arrived, limits, prompts=prompts, sampling=sampling, echo=self.echo)

    def _prompts(self, limits: Limits) -> list[Prompt]:
        if self.prompt == []:
            raise RequestError("prompt must not be an empty list", "prompt")
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts: Any = [self.prompt] if is_single else self.prompt
        if len(prompts) > limits.max_prompts:  # here too, so that millions are never built and sent on
            message = f"prompt has {len(prompts)} prompts; the limit is {limits.max_prompts} (max_prompts)"
            raise RequestError(message, "prompt")
        if self.suffix and (self.echo or self.truncate_prompt_tokens or not isinstance(prompts[0], str)):
            message = "suffix needs a text prompt, and neither echo nor truncate_prompt_tokens"
            raise RequestError(message, "suffix")
        return [
            TextPrompt(prompt, self.add_special_tokens, self.suffix)
            if isinstance(prompt, str)
            else TokenPrompt(prompt)
            for prompt in prompts
        ]


class ChatRequest(ChoicesRequest, Conversation):
    max_tokens: PositiveCount | None = None
    """Unset, all the room that the prompt leaves."""
    logprobs: bool = False
    top_logprobs: Count = 0
    """With `logprobs`, how many alternatives come with each token."""
    echo: bool = False
    """Put the last message first, if it is continued."""

    bookkeeping = ChoicesRequest.bookkeeping | {"prediction", "verbosity", "web_search_options"}
    unsupported: ClassVar[NeutralValues] = {
        **ChoicesRequest.unsupported,
        "add_special_tokens": (False, True),  # a chat has one BOS either way
        "audio": (),
        "chat_template": (),
        "documents": (),
        "function_call": ("none", "auto"),
        "functions": (),
        "modalities": (["text"],),
    }

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        if "web_search_options" in (self.model_extra or {}):  # even an empty one asks for a search
            raise RequestError("web_search_options is not supported; leave it out", "web_search_options")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        prompt = self.to_prompt(limits)
        sampling = self.make_sampling(
            logprobs=self.top_logprobs if self.logprobs else None, prompt_logprobs=self.prompt_logprobs
        )
        budget = self.reasoning_budget(self.max_reasoning_tokens)
        return self.choices_request(
            arrived, limits, prompts=[prompt], sampling=sampling, echo=self.echo, max_reasoning_tokens=budget
        )
