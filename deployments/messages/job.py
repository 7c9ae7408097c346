"""The request, made ready for an engine."""

from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from stopline.deployments.messages.dialect import CallSyntax, Markers
from stopline.deployments.messages.request import NO_EDITS, Adapter, Options, QueueKey, Sampling, carry


class Reasoning(Struct, frozen=True, kw_only=True):
    """Marks an answer that may begin with reasoning, which grammars and bad words leave alone."""

    is_open: bool  # the prompt already ends inside it
    is_past: bool = False  # the prompt already ends inside the answer
    markers: Markers = Markers()
    max_tokens: int | None = None
    closing_ids: tuple[int, ...] = ()  # forced once `max_tokens` are spent
    call_tokens: tuple[str, ...] = ()  # special tokens that are part of the answer's text, though others hide
    must_call: bool = False  # so none of `markers.answer_opens` may come


class Calls(Struct, frozen=True, kw_only=True):
    """How to read the tool calls in an answer."""

    syntaxes: tuple[CallSyntax, ...]
    types: dict[str, dict[str, tuple[str, ...]]]  # for each tool, the JSON types that its arguments may have
    is_parallel: bool = True  # if not, calls after the first are dropped


class PromptImage(Struct, frozen=True, array_like=True):
    """A picture, and the tokens from its first image token to its last."""

    offset: int
    length: int
    digest: bytes  # of `data`
    data: bytes  # the file as it came, which is far smaller than its pixels


class Pooling(Struct, frozen=True, array_like=True):
    """Asks for a prompt's vector instead of an answer. Only an embedder's or a reranker's engine takes it."""

    type_ids: list[int] = field(default_factory=list)  # which text of a pair each token is from
    num_unpooled: int = 0  # tokens at the start that the model sees and the pool leaves out
    dimensions: int | None = None
    normalize: bool | None = None  # None is as the model's files say


class Conditions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What holds for every sequence of one prompt, from the preprocessor to the engine."""

    grammar: str | None = None  # in llguidance's form, already validated
    grammar_prefix: str = ""  # the start of its sentence, which the prompt already holds
    reasoning: Reasoning | None = None
    strips_leading_space: bool = False  # of the answer; it is then no part of a bad word
    adapter: Adapter | None = None
    cache_seed: bytes = b""  # from all but the ids that changes the KV, or who may reuse it; see `mix_seed`
    images: tuple[PromptImage, ...] = ()  # in order
    pooling: Pooling | None = None


class Checks(Struct, frozen=True, kw_only=True):
    """The JSON schemas that a grammar enforces only in part. The finished answer is held to them."""

    answer: dict[str, Any] | None = None
    calls: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the tool's name


class PreparedPrompt(Conditions, frozen=True, kw_only=True):
    token_ids: list[int]
    max_tokens: int  # already lowered to the room left
    echo: str = ""
    checks: Checks | None = None
    calls: Calls | None = None


class Job(Options, frozen=True, kw_only=True):
    """A tokenized request. Its `sampling` and `stops` include word biases and the server's defaults."""

    model_identity: str
    prompts: list[PreparedPrompt]
    eos_token_ids: tuple[int, ...] = ()  # the model's; empty under `ignore_eos`
    warnings: tuple[str, ...] = ()

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def ending_ids(self) -> tuple[int, ...]:
        return tuple(sorted({*self.eos_token_ids, *self.stops.token_ids}))

    def sequence(
        self, prompt: PreparedPrompt, output_ids: list[int], max_tokens: int, **sampling: Any
    ) -> "SequenceRequest":
        """What an engine needs to go on from `output_ids`, with these changes to the job's sampling."""
        return SequenceRequest(
            prompt_ids=prompt.token_ids,
            output_ids=output_ids,
            max_tokens=max_tokens,
            ending_ids=self.ending_ids,
            sampling=replace(self.sampling, **sampling) if sampling else self.sampling,
            skip_special_tokens=self.skip_special_tokens,
            queue_key=self.queue_key,
            hold_s=0 if self.stops.need_watching else self.hold_s,
            **carry(Conditions, prompt),
        )


class Loan(Struct, frozen=True, array_like=True):
    """Where a sequence's first tokens can be fetched. If they cannot after all, they are computed."""

    terms: bytes  # which only the backend reads. They hold the lender's secrets.
    num_tokens: int
    patience_s: float = 0.0
    weights: str = ""  # the lender's


class SequenceRequest(Conditions, frozen=True, kw_only=True):
    """One run of token ids for an engine to extend.

    An engine goes on from `output_ids` exactly as if it had just made them itself: they count towards
    `max_tokens`, `min_tokens`, penalties, bad words and the grammar, and a seeded draw depends only on
    the seed and the token's place in the answer.
    """

    prompt_ids: list[int]
    output_ids: list[int] = field(default_factory=list)
    max_tokens: int  # may be 0, to score the prompt
    ending_ids: tuple[int, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    skip_special_tokens: bool = True  # a bad word passes over hidden tokens
    queue_key: QueueKey = QueueKey()
    loan: Loan | None = None
    is_lending: bool = False  # its prompt is read for another group: an early output has a `Loan` of it
    hold_s: float = 0  # for how long a token may wait to be sent with later ones

    @property
    def routing_ids(self) -> list[int]:
        """The prompt's ids, with a number from each picture's digest in place of its first token."""
        ids = self.prompt_ids.copy() if self.images else self.prompt_ids
        for image in self.images:
            ids[image.offset] = int.from_bytes(image.digest[:7], "big")
        return ids

    @property
    def logit_edits(self) -> list[str]:
        """The fields that change which token is likeliest, `min_tokens` aside."""
        names = [name for name, neutral in NO_EDITS.items() if getattr(self.sampling, name) != neutral]
        if self.grammar is not None:
            names.append("grammar")
        if self.reasoning is not None and self.reasoning.max_tokens is not None:
            names.append("max_reasoning_tokens")
        return names
