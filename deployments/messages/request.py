"""What the user asked for, and what every stage knows of the model."""

from typing import Any, Literal

from msgspec import Struct, field

from stopline.deployments.messages.dialect import Dialect

FailureKind = Literal["invalid", "missing", "overloaded", "unavailable", "internal"]
Task = Literal["generate", "embed", "rerank"]
Side = Literal["left", "right"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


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
    max_seq_len: int
    vocab_size: int  # rows of the embedding, which may outnumber the tokenizer's tokens
    eos_token_ids: tuple[int, ...]
    dialect: Dialect = Dialect()
    sampling_defaults: dict[str, int | float] = field(default_factory=dict)  # by the names in `Sampling`
    task: Task = "generate"
    takes_images: bool = False
    tokenizer_info: dict[str, str | None] = field(default_factory=dict)  # special tokens and chat template
    fingerprint: str = ""  # names the pinned files and the precision; replies show it as `system_fingerprint`
    # The pinned files of local folders, by path; "" for one that must be absent. Only engines read weights.
    file_digests: dict[str, str] = field(default_factory=dict)
    weight_digests: dict[str, str] = field(default_factory=dict)


class LogitEdits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sampling fields that edit logits before the draw. Each has its rule in `engine/logits`."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] = ()  # none allows all
    bad_words: tuple[str, ...] = ()
    bad_token_sequences: tuple[tuple[int, ...], ...] = ()


NO_EDITS = carry(LogitEdits, LogitEdits())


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
    logprobs_mode: LogprobsMode | None = None  # the ingress puts the setting in the place of None

    @property
    def has_processed_logprobs(self) -> bool:
        """Whether new tokens are scored by the distribution that they are drawn from."""
        is_asked = self.logprobs is not None and self.logprobs_mode == "processed_logprobs"
        return is_asked and not self.logprobs_after_rules


class Stops(Struct, frozen=True, kw_only=True):
    """Where the answer ends."""

    strings: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    criteria: tuple[dict[str, Any], ...] = ()  # each has a "type" and that criterion's arguments
    token_ids: tuple[int, ...] = ()
    token_sequences: tuple[tuple[int, ...], ...] = ()  # end the answer after the whole sequence
    include_match: bool = False
    ignore_eos: bool = False

    @property
    def need_watching(self) -> bool:
        """Whether any is the postprocessor's to find, so that the engine goes on until it hears of it."""
        return any((*self.strings, *self.patterns, *self.criteria, *self.token_sequences))


class Beams(Struct, frozen=True):
    width: int
    length_penalty: float = 0.0


class OutputFormat(Struct, frozen=True):
    """The shape that the answer must have."""

    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar"]
    value: Any = None  # nothing, a schema as a dict, a pattern, a list of strings, or Lark or GBNF text


class TextPrompt(Struct, frozen=True, tag=True):
    text: str
    add_special_tokens: bool = True
    suffix: str = ""  # the answer is to go between `text` and this


class TokenPrompt(Struct, frozen=True, tag=True):
    token_ids: list[int]


class ImagePart(Struct, frozen=True, kw_only=True):
    url: str  # a data URL, or one to fetch; empty if the part gave neither
    kind: str  # the part's `type`
    field: str  # where it stands in the request
    is_new: bool = False  # the user has only just sent it, so a model that cannot see it refuses it

    def __repr__(self) -> str:
        return f"ImagePart({self.url[:80]!r})"


class ChatPrompt(Struct, frozen=True, kw_only=True, tag=True):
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


class QueueKey(Struct, frozen=True, array_like=True):
    """A request's standing in every queue; `fairness` has the order."""

    tenant: str = ""
    priority: int = 0
    arrived_at: float = 0.0
    request_id: str = ""
    is_flex: bool = False


class PoolingParams(Struct, frozen=True, kw_only=True):
    """Asks for each prompt's vector instead of an answer. A reranker's score is a vector of one."""

    query: str | None = None  # for reranking: each prompt is scored as a document for it
    prompt_name: str | None = None  # one of the checkpoint's prompts
    role: str | None = None  # such as "query": asks for the prompt for that, if there is one
    add_special_tokens: bool = True
    truncate: bool | None = None  # None is as the server's `auto_truncate` says
    truncate_to: int | None = None  # tokens; -1 is the model's limit
    truncation_side: Side | None = None  # None is as the tokenizer's files say
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    dimensions: int | None = None
    normalize: bool | None = None  # an embedding to length 1, or a score by a sigmoid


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
    is_flex: bool = False  # it runs only on capacity that no other request wants, as a batch's lines do
    cache_salt: str = ""
    hold_s: float = 0  # set by the ingress: for how long a token may wait to be sent with later ones
    trace: dict[str, str] = field(default_factory=dict)  # W3C headers that name the stages' parent span

    @property
    def queue_key(self) -> QueueKey:
        return QueueKey(self.tenant, self.priority, self.arrived_at, self.id, self.is_flex)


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
    truncate_history: bool = False  # leave out a chat's oldest turns until it fits
    max_seq_len: int | None = None  # set by the ingress: an engine's cache may be shorter than the context
    pooling: PoolingParams | None = None

    @property
    def task(self) -> Task:
        if self.pooling is None:
            return "generate"
        return "embed" if self.pooling.query is None else "rerank"
