"""Writes output formats and tool calls in llguidance's Lark, and refuses what it cannot compile."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
from llguidance import regex_to_lark

from stopline.deployments.messages import ChatPrompt, OutputFormat
from stopline.deployments.messages.dialect import MARKER, Dialect
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.preprocess.calls.lark import Lark, json_rule, literal
from stopline.deployments.preprocess.calls.rules import CallRules
from stopline.deployments.preprocess.grammar.trial import to_lark
from stopline.deployments.preprocess.workers.processes import run_in_worker

# SentencePiece models begin with a space, and reasoning models leave a blank line after thinking.
_LEAD = r"/[ \n]{1,2}/?"
_OBJECT = {"type": "object"}


class GrammarWriter:
    def __init__(
        self, vocabulary: Vocabulary, dialect: Dialect, added_tokens: Mapping[str, int] | None = None
    ) -> None:
        self._dialect = dialect
        spelled = " ".join((*dialect.call_tokens, *dialect.markers.answer_closes))
        tokens = {vocabulary.spell(each): each for each in vocabulary.special_ids}
        self._tokens = {text: each for text, each in tokens.items() if text.strip() and text in spelled}
        # To TensorRT-LLM's guided decoding an added marker is special too, whatever the tokenizer says.
        written = set(MARKER.findall(msgspec.json.encode(dialect.syntaxes).decode().replace('\\"', '"')))
        self._tokens |= {text: each for text, each in (added_tokens or {}).items() if text in written}

    def for_format(self, output_format: OutputFormat, tenant: str = "") -> str:
        if output_format.kind == "grammar":
            text = output_format.value.removeprefix("\ufeff").replace("\r\n", "\n")
            return _validated(text, "response_format", tenant)
        return _validated(f"start: answer\n{_answer_rules(output_format)}", "response_format", tenant)

    def for_tools(
        self, chat: ChatPrompt, constrained: Collection[str], answer: OutputFormat | None, tenant: str = ""
    ) -> str | None:
        """The grammar of a request that may call tools. None if the model is free.

        Tools that are not `constrained` may have any arguments.
        """
        if not constrained:
            return None
        schemas = {
            each["name"]: _arguments_schema(each.get("parameters"))
            if each["name"] in constrained
            else _OBJECT
            for each in (tool["function"] for tool in chat.tools)
            if chat.forced_tool in (None, each["name"])
        }
        if not schemas:
            raise RequestError(
                f"tool_choice names {chat.forced_tool!r}, which is not in tools", "tool_choice"
            )
        lark, may_repeat = Lark(self._tokens), chat.parallel_tool_calls and chat.forced_tool is None
        rules = CallRules(lark, self._dialect, schemas, may_repeat)
        if chat.tool_choice == "required":
            start = f"{_LEAD} {rules.calls()}"
        elif answer is None:
            start = rules.content_or_calls()
        elif answer.kind != "grammar" and (calls := rules.calls(needs_marker=True)):
            start = f"answer | {_LEAD} {calls}\n{_answer_rules(answer)}"
        else:  # nothing would tell a call from an answer
            raise RequestError(
                "this response_format cannot be combined with tools: set tool_choice to none or required",
                "response_format",
            )
        return _validated(f"start: {start}\n{lark}", "tools", tenant)


def _answer_rules(output_format: OutputFormat) -> str:
    kind, value = output_format.kind, output_format.value
    if kind == "regex":
        return f"answer: /{regex_to_lark(value, 'd')}/" if value else 'answer: ""'
    if kind == "choice":
        if not value:
            raise RequestError("response_format needs at least one choice", "response_format")
        return "answer: CHOICE\nCHOICE: " + " | ".join(map(literal, value))
    schema = _OBJECT if kind == "json_object" else value
    if not isinstance(schema, dict):
        raise RequestError("the JSON schema in response_format must be an object", "response_format")
    return f"answer: {_LEAD} value\nvalue: {json_rule(schema)}"


def _arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """Arguments are always an object. A function that declares no parameters takes none."""
    return _OBJECT | (parameters or {"additionalProperties": False})


@functools.lru_cache(maxsize=256)
def _validated(grammar: str, field: str, tenant: str) -> str:
    """Tenants share no entry, since a hit shows in the time taken."""
    return run_trial(field, to_lark, grammar)


def run_trial(field: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """In a worker process. What the function refuses is a `RequestError` for the field."""
    try:
        return run_in_worker(function, *arguments)
    except ValueError as error:
        raise RequestError(f"{field} cannot be enforced: {error}", field) from None
