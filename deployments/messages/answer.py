"""The answer, as the postprocessor gives it to the APIs."""

from typing import Literal

from msgspec import Struct, field

from stopline.deployments.messages.engine import Admission, PromptSource


class Token(Struct, frozen=True, array_like=True):
    id: int
    piece: bytes  # special tokens spelled out; may be part of a character


class ScoredToken(Struct, frozen=True, array_like=True):
    token: Token
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[Token, float]]
    rank: int | None = None  # as in `Logprob`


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
    prompt_source: PromptSource = "local"
    fetched_tokens: int = 0


class Finish(Struct, frozen=True, kw_only=True):
    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None = None
    matched_string: bool = False  # `stop_reason` is one of the stop strings
    is_aborted: bool = False  # by an operator's pause; `reason` is then "length"
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    explanation: Explanation | None = None

    @property
    def vllm_reason(self) -> str:
        """For the APIs on which vLLM has a word for an abort."""
        return "abort" if self.is_aborted else self.reason


class Delta(Struct, omit_defaults=True):
    """The next part of a choice. Its last has `finish`; an unstreamed choice is one whole delta."""

    index: int
    text: str = ""  # begins with the echo, if one was asked for
    token_ids: list[int] = field(default_factory=list)  # counted tokens, whose text may still be held back
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    logprobs: list[ScoredToken] | None = None
    prompt_logprobs: list[ScoredToken] | None = None  # on the first delta; a prompt's choices share the list
    finish: Finish | None = None
    admission: Admission | None = None  # on the first delta
    vectors: list[bytes] | None = None  # for `pooling`: each prompt's, in little-endian float32
    is_padding: bool = False  # empty, in the place of a beam that the search did not find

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
    admission: Admission | None = None
    is_finished: bool = False

    def add(self, delta: Delta) -> None:
        self.token_ids += delta.token_ids
        self.num_characters += len(delta.text) + len(delta.reasoning)
        for call in delta.tool_calls:
            self.num_characters += len(call.arguments)
        self.admission = self.admission or delta.admission
        self.is_finished = delta.finish is not None
