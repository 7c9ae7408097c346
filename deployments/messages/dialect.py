"""How a model writes its answers, and what its chat template can take. Plain data, learnt at start.

    [reasoning_open REASONING reasoning_close] [answer_open] CONTENT [answer_close] [calls]

A *pattern* is text in which `{name}`, `{id}` and `{index}` stand for those parts of a call.
"""

import re
from typing import Literal, get_args

from msgspec import Struct

SLOT = re.compile(r"\{(name|id|index)\}")
# What reads as one control token, whether or not the tokenizer has it as one.
MARKER = re.compile(r"<(?:[^<>{}=\n]{1,48})>|\[/?[A-Z_]{2,32}\]")
_UNIT = re.compile(rf"{MARKER.pattern}|{SLOT.pattern}|\s|\w+|.")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")


def split_units(text: str) -> list[str]:
    """Markers, slots, words and single characters: the places where a spelling may be cut."""
    return [unit[0] for unit in _UNIT.finditer(text)]


class Markers(Struct, frozen=True, omit_defaults=True):
    reasoning_open: str = "<think>"
    reasoning_close: str = "</think>"
    answer_opens: tuple[str, ...] = ()  # for models that frame their content too
    answer_closes: tuple[str, ...] = ()  # after which any opening marker may come again
    lead: str = ""  # white space that the model writes before `reasoning_open`


class Envelope(Struct, frozen=True):
    """A call that is one JSON object, with the name and the arguments among its members."""

    head: str  # the pattern before the arguments
    tail: str = "}"
    name_key: str = "name"
    arguments_key: str = "arguments"
    other_keys: tuple[str, ...] = ()


class Pairs(Struct, frozen=True, kw_only=True):
    """Arguments written one by one: before_key KEY after_key VALUE after_value."""

    before_key: str = ""
    after_keys: tuple[str, ...]  # for each of `JSON_TYPES`, since some dialects name the type there
    after_value: str = ""
    separator: str = ""
    nothing: str = ""  # the white space that stands for no arguments
    quote: str = ""  # around strings. Without one they stand bare, and only the schema tells 1 from "1"
    constants: tuple[str, str, str] = ("true", "false", "null")
    sorts_keys: bool = False

    @property
    def has_escapes(self) -> bool:
        return self.quote in ("'", '"')

    def after_key(self, json_type: str) -> str:
        return self.after_keys[JSON_TYPES.index("number" if json_type == "integer" else json_type)]


class CallSyntax(Struct, frozen=True, kw_only=True):
    """One way to write calls: opening BODY (separator BODY)* closing.

    The body is the `envelope`, or else the `pairs`, or else the arguments as a JSON object.
    """

    openings: tuple[str, ...] = ()  # patterns that begin calls anywhere in the content
    bare_openings: tuple[str, ...] = ()  # so like ordinary text that they count only at the answer's start
    separator: str | None = None  # None: a turn is not known to hold more than one call
    closing: str = ""
    envelope: Envelope | None = None
    pairs: Pairs | None = None
    num_newlines: int = 0  # between the content and an opening, which belong to neither
    is_tolerated: bool = False  # read, but never asked of the model


Feature = Literal[
    "system",  # a system turn at the start
    "system_without_question",  # ... also when the last turn is not the user's
    "system_alone",
    "later_system",
    "neighbours",  # two turns of one role in a row
    "assistant_first",
    "call_first",  # before any user's turn
    "empty_reply",
    "reply_without_reasoning",
    "tools",
    "no_tools",  # as None, which also selects a tokenizer's default template. If not, they are an empty list
    "calls_with_no_tools",
    "calls",
    "parallel_calls",
    "object_arguments",
    "text_arguments",  # shown as they are, so they need not be valid JSON
    "any_id",
    "content_and_calls",  # in one turn, with the content before the results
    "reasoning_content_and_calls",  # all in one turn
    "results",  # as turns with the role `tool`
    "results_in_call_turn",  # as that turn's `tool_responses`
    "lone_results",  # that answer no call
    "question_after_results",
]


class Dialect(Struct, frozen=True, kw_only=True):
    markers: Markers = Markers()
    ending_tokens: tuple[str, ...] = ()  # the special tokens that really end a turn
    syntaxes: tuple[CallSyntax, ...] = ()  # the first is the model's own; none if tools are refused
    syntax_source: Literal["template", "response_template", "prompt", "ours"] = "template"
    refusal: str = "the model has no chat template"  # why there is no syntax
    call_tokens: tuple[str, ...] = ()  # the special tokens that calls are written with
    takes: frozenset[Feature] = frozenset()
    reasoning_field: str | None = None  # where a past turn's reasoning goes: a key, or "content" for a part
    thinking_switch: str = "enable_thinking"  # the template's variable that turns reasoning on
    refused_efforts: tuple[Effort, ...] = ()  # the values of `reasoning_effort` on which the template fails
    id_format: str | None = None  # with {name}, and {index} in the turn or {number} in the conversation
