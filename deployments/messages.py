"""Every message that crosses a process, in the order a request meets them.

    ingress -- Request --> preprocessor -- Job --> postprocessor -- EngineCall --> engine -- Submit --> rank 0
    ingress <------------- Delta ----------------- postprocessor <-- Output ------ engine <-- Step ---- rank 0

Where one message passes fields on to the next, both have them from one base, and `carry` copies them.
Requests travel as Serve calls. `Delta` and `Output` rows travel in frames over the `channel`.
"""

from typing import Any, Literal

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from stopline.deployments.dialect import CallSyntax, Dialect, Markers

FailureKind = Literal["invalid", "overloaded", "unavailable", "internal"]
Task = Literal["generate", "embed", "rerank"]


def carry(base: type[Struct], message: Struct, **changes: Any) -> dict[str, Any]:
    """The fields that `message` has from `base`, as arguments for another message with that base."""
    return {name: getattr(message, name) for name in base.__struct_fields__} | changes


class Failure(Struct, frozen=True):
    """Why a request failed.

    Another replica may do better after "overloaded" (it was turned away before any work began) and
    "unavailable" (what it ran on was lost).
    """

    kind: FailureKind
    message: str
    field: str | None = None
    code: str | None = None  # for programs, such as "context_length_exceeded"


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What every stage must agree on about the model, read once when the graph is built."""

    identity: str  # differs whenever the same token ids could mean something else
    revision: str | None  # a hub model's commit, so that late replicas load the same files
    max_seq_len: int
    vocab_size: int  # rows of the embedding, which may outnumber the tokenizer's tokens
    eos_token_ids: tuple[int, ...]
    dialect: Dialect = Dialect()
    sampling_defaults: dict[str, int | float] = field(default_factory=dict)  # by the names in `Sampling`
    task: Task = "generate"
    takes_images: bool = False


# What the user asked for.


class LogitEdits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sampling fields that edit logits before the draw. Each has its rule in `engine/logits`."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] = ()  # none allows all
    bad_words: tuple[str, ...] = ()
    bad_token_sequences: tuple[tuple[int, ...], ...] = ()


_NO_EDITS = carry(LogitEdits, LogitEdits())


class Sampling(LogitEdits, frozen=True, kw_only=True):
    """How tokens are chosen and scored. Every default is neutral."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # any integer that fits 64 bits, signed or not
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives come with each new token's logprob
    prompt_logprobs: int | None = None  # likewise for the prompt's tokens
    logprobs_after_rules: bool = False  # for beams: penalties count, and masked tokens are left out


class Stops(Struct, frozen=True, kw_only=True):
    """Where the answer ends."""

    strings: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    criteria: tuple[dict[str, Any], ...] = ()  # each has a "type" and that criterion's arguments
    token_ids: tuple[int, ...] = ()
    token_sequences: tuple[tuple[int, ...], ...] = ()  # end the answer after the whole sequence
    include_match: bool = False
    ignore_eos: bool = False


class Beams(Struct, frozen=True):
    width: int
    length_penalty: float = 0.0


class OutputFormat(Struct, frozen=True):
    """The shape that the answer must have."""

    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar"]
    value: Any = None  # nothing, a schema as a dict, a pattern, a list of strings, or Lark or GBNF text


class TextPrompt(Struct, frozen=True):
    text: str
    add_special_tokens: bool = True
    suffix: str = ""  # the answer is to go between `text` and this


class TokenPrompt(Struct, frozen=True):
    token_ids: list[int]


class ImagePart(Struct, frozen=True, kw_only=True):
    url: str  # a data URL, or one to fetch; empty if the part gave neither
    kind: str  # the part's `type`
    field: str  # where it stands in the request
    is_new: bool = False  # the user has only just sent it, so a model that cannot see it refuses it

    def __repr__(self) -> str:
        return f"ImagePart({self.url[:80]!r})"


class ChatPrompt(Struct, frozen=True, kw_only=True):
    """A conversation as chat templates take it: `content` is a string, a call's `arguments` a dict.

    Where a user or a tool sent images, `content` is a list of strings and `ImagePart`s.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)  # OpenAI's function tools
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # with "required", the one function that may be called
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[ImagePart]:
        lists = (each["content"] for each in self.messages if isinstance(each.get("content"), list))
        return [part for parts in lists for part in parts if isinstance(part, ImagePart)]

    @property
    def prefill(self) -> str:
        """The text that the answer continues."""
        return self.messages[-1].get("content") or "" if self.continue_final_message else ""


Prompt = TextPrompt | TokenPrompt | ChatPrompt


class Adapter(Struct, frozen=True, array_like=True):
    """A LoRA adapter, as it was on disk when a request came."""

    name: str
    source: str  # an absolute folder, or a hub id with its commit
    digest: str  # of its files
    num_bytes: int


class Claim(Struct, frozen=True, array_like=True):
    """A request's standing in every queue; `fairness` has the order."""

    tenant: str = ""
    priority: int = 0
    arrived_at: float = 0.0
    request_id: str = ""


class Options(Struct, frozen=True, kw_only=True):
    """What holds for all of a request, from its API to the postprocessor."""

    id: str
    arrived_at: float  # Unix time
    n: int = 1  # with `beams`, how many of the best beams come back, best first
    beams: Beams | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stops: Stops = field(default_factory=Stops)
    skip_special_tokens: bool = True
    stream: bool = False
    explain: bool = False
    adapter: Adapter | None = None
    tenant: str = ""  # the name of its API key
    priority: int = 0  # lower is sooner
    cache_salt: str = ""
    trace: dict[str, str] = field(default_factory=dict)  # W3C headers that name the stages' parent span

    @property
    def claim(self) -> Claim:
        return Claim(self.tenant, self.priority, self.arrived_at, self.id)


class Request(Options, frozen=True, kw_only=True):
    """What every API translates to. Choice `i` of prompt `p` has the index `p * n + i`."""

    prompts: list[Prompt]
    max_tokens: int | None = None
    word_bias: dict[str, float] = field(default_factory=dict)  # biases each token of each word
    output_format: OutputFormat | None = None
    max_reasoning_tokens: int | None = None
    unsent_sampling: tuple[str, ...] = ()  # fields of `sampling` in which the model's own default may stand
    echo: bool = False
    truncate_prompt_tokens: int | None = None  # keep only the last so many; -1 is as many as fit


# The request, made ready for an engine.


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


class Conditions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What holds for every sequence of one prompt, from the preprocessor to the engine."""

    grammar: str | None = None  # in llguidance's form, already validated
    grammar_prefix: str = ""  # the start of its sentence, which the prompt already holds
    reasoning: Reasoning | None = None
    strips_leading_space: bool = False  # of the answer; it is then no part of a bad word
    adapter: Adapter | None = None
    cache_seed: bytes = b""  # from all but the ids that changes the KV, or who may reuse it; see `mix_seed`
    images: tuple[PromptImage, ...] = ()  # in order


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
            sampling=replace(self.sampling, **sampling),
            skip_special_tokens=self.skip_special_tokens,
            claim=self.claim,
            **carry(Conditions, prompt),
        )


# Between the postprocessor and an engine.


class Route(Struct, frozen=True):
    """Where a call's rows go."""

    endpoint: str
    key: bytes  # the inbox's secret; never log it
    subscription: int


class Pooling(Struct, frozen=True, array_like=True):
    """Asks for a prompt's vector instead of an answer. Only an embedder's or a reranker's engine takes it."""

    type_ids: list[int] = field(default_factory=list)  # which text of a pair each token is from
    num_unpooled: int = 0  # tokens at the start that the model sees and the pool leaves out
    dimensions: int | None = None
    normalize: bool | None = None  # None is as the model's files say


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
    claim: Claim = Claim()
    pooling: Pooling | None = None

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
        names = [name for name, neutral in _NO_EDITS.items() if getattr(self.sampling, name) != neutral]
        if self.grammar is not None:
            names.append("grammar")
        if self.reasoning is not None and self.reasoning.max_tokens is not None:
            names.append("max_reasoning_tokens")
        return names


class Packed(Struct, frozen=True, array_like=True):
    """Sequences as `packing` writes them."""

    values: dict[int, tuple[str, Raw]]  # a field's name and its value, by number
    sequences: dict[int, list[int]]  # the numbers of each one's values


class EngineCall(Struct, frozen=True, kw_only=True):
    request_id: str
    model_identity: str
    weights: str | None  # once some tokens are made, the weights that made them
    sequences: dict[int, SequenceRequest]  # the keys come back as `Output.sequence`
    is_retry: bool = False  # the group that the prompt's prefix leads to may be the one that just failed it
    has_rounds: bool = False  # the call stays open for a `Round` once its sequences have ended
    trace: dict[str, str] = field(default_factory=dict)

    @property
    def claim(self) -> Claim:
        return next(iter(self.sequences.values())).claim


class Logprob(Struct, frozen=True, array_like=True):
    """A token's score under the model's own distribution, with the likeliest `(id, logprob)` pairs."""

    value: float
    top: list[tuple[int, float]]


class Admission(Struct, frozen=True, kw_only=True):
    """How a sequence began."""

    cached_tokens: int = 0
    queued_s: float = 0.0
    prompt_logprobs: list[Logprob] | None = None  # for each prompt token but the first


class Output(Struct, array_like=True, omit_defaults=True):
    """A sequence's new tokens, the ending id included. Nothing follows `finished` or a `failure`."""

    sequence: int
    token_ids: list[int]
    finished: bool = False
    logprobs: list[Logprob] | None = None
    admission: Admission | None = None  # on the sequence's first output
    failure: Failure | None = None
    weights: str | None = None  # the replica adds this to the first output
    vector: bytes | None = None  # what `Pooling` asked for, in little-endian float32


class Cancel(Struct, frozen=True, array_like=True, tag=True):
    """Sent back against the flow of outputs: the answer has ended, and the engine does not know it."""

    sequence: int
    num_tokens: int  # how many of its tokens counted


class Round(Struct, frozen=True, array_like=True, tag=True):
    """Sent back likewise: the call's next sequences. With none, the call ends."""

    packed: Packed


Feedback = Cancel | Round


# Between an engine replica and its rank 0.


class Submit(Struct, frozen=True, tag=True):
    packed: Packed


class Abort(Struct, frozen=True, tag=True):
    sequences: list[int]


class Ready(Struct, frozen=True, tag=True):
    description: str  # for the log: device, precision, cache size


class Fatal(Struct, frozen=True, tag=True):
    reason: str


class EngineStats(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0  # held by live sequences, not merely cached
    kv_blocks_total: int = 0
    preemptions: int = 0  # since the start


class Step(Struct, frozen=True, tag=True):
    """One engine step. Even without outputs it shows that the group is making progress."""

    outputs: list[Output]
    stats: EngineStats


# The answer.


class Token(Struct, frozen=True, array_like=True):
    id: int
    piece: bytes  # special tokens spelled out; may be part of a character


class ScoredToken(Struct, frozen=True, array_like=True):
    token: Token
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[Token, float]]


class ToolCallDelta(Struct, frozen=True):
    """Part of a tool call. The first part of each has its `id` and `name`."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class Explanation(Struct, frozen=True, kw_only=True):
    """Why an answer stopped where it did."""

    summary: str  # one sentence
    prompt_tokens: list[Token]
    tokens: list[Token]  # the counted ones
    matched_text: str | None
    cut_text: str  # what the counted tokens spell beyond the answer's end
    queued_s: float
    first_token_s: float | None  # since arrival, like `total_s`
    total_s: float


class Finish(Struct, frozen=True, kw_only=True):
    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None = None
    matched_string: bool = False  # `stop_reason` is one of the stop strings
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    explanation: Explanation | None = None


class Start(Struct, frozen=True):
    """What a choice's tokens cannot tell of how it began."""

    weights: str | None
    admission: Admission


class Delta(Struct, omit_defaults=True):
    """The next part of a choice. Its last has `finish`; an unstreamed choice is one whole delta."""

    index: int
    text: str = ""  # begins with the echo, if one was asked for
    token_ids: list[int] = field(default_factory=list)  # counted tokens, whose text may still be held back
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    logprobs: list[ScoredToken] | None = None
    prompt_logprobs: list[ScoredToken] | None = None  # on the first delta
    finish: Finish | None = None
    start: Start | None = None  # for the ingress alone

    def extend(self, later: "Delta") -> None:
        """Appends the same choice's next delta, in place."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.token_ids += later.token_ids
        for call in later.tool_calls:
            if self.tool_calls and (last := self.tool_calls[-1]).index == call.index:
                self.tool_calls[-1] = ToolCallDelta(
                    last.index, last.arguments + call.arguments, last.id, last.name
                )
            else:
                self.tool_calls.append(call)
        if self.logprobs is None:
            self.logprobs = later.logprobs
        elif later.logprobs:
            self.logprobs += later.logprobs
        self.prompt_logprobs = self.prompt_logprobs or later.prompt_logprobs
        self.finish = later.finish

    def merge_into(self, by_index: dict[int, "Delta"]) -> None:
        """Keeps one delta for each choice."""
        if (earlier := by_index.setdefault(self.index, self)) is not self:
            earlier.extend(self)


class Progress(Struct):
    """What a client has had of a streamed choice."""

    token_ids: list[int] = field(default_factory=list)
    num_characters: int = 0
    start: Start | None = None
    is_finished: bool = False

    def add(self, delta: Delta) -> None:
        self.token_ids += delta.token_ids
        self.num_characters += len(delta.text) + len(delta.reasoning)
        for call in delta.tool_calls:
            self.num_characters += len(call.arguments)
        self.start = self.start or delta.start
        self.is_finished = delta.finish is not None

    def copy(self) -> "Progress":
        return replace(self, token_ids=self.token_ids.copy())


class Done(Struct, frozen=True):
    """The result of a call that went well."""

    num_rows: int  # sent in frames, which may still be on their way
    answers: list[Delta] = field(default_factory=list)  # of an unstreamed job
