"""Writes output formats and tool calls in llguidance's Lark, and refuses what it cannot compile."""

import functools
import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from stopline.deployments.errors import RequestError
from stopline.deployments.messages import ChatPrompt, OutputFormat, ToolFormat
from stopline.deployments.model.template import CALL_CLOSE, CALL_OPEN, PYTHON_TAG
from stopline.deployments.model.vocabulary import Vocabulary
from stopline.deployments.preprocess.apart import run_apart
from stopline.deployments.preprocess.trial import to_lark

# SentencePiece models begin with a space, and reasoning models leave a blank line after thinking.
_LEAD = r"/[ \n]{1,2}/?"


class GrammarWriter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # Text in a grammar never matches a special token, which goes by its id.
        self._tokens = {vocabulary.piece(i).decode(): f"<[{i}]>" for i in vocabulary.special_ids}

    def for_format(self, output_format: OutputFormat) -> str:
        if output_format.kind == "grammar":
            text = output_format.value.removeprefix("\ufeff").replace("\r\n", "\n")
            return _validated(text, "response_format")
        return _validated(f"start: answer\n{_answer_rules(output_format)}", "response_format")

    def for_tools(self, chat: ChatPrompt, tool_format: ToolFormat, answer: OutputFormat | None) -> str | None:
        """The grammar of a request that may call tools. None if the model is free."""
        if chat.tool_choice == "required":
            return _validated(f"start: {_LEAD} calls\n{self._call_rules(chat, tool_format)}", "tools")
        if answer is None:
            return None
        # The first token must tell a call from an answer.
        if answer.kind == "grammar" or (tool_format == "llama3" and PYTHON_TAG not in self._tokens):
            raise RequestError(
                "this response_format cannot be combined with tools: set tool_choice to none or required",
                "response_format",
            )
        calls = self._call_rules(chat, tool_format, needs_tag=True)
        return _validated(f"start: answer | {_LEAD} calls\n{_answer_rules(answer)}\n{calls}", "tools")

    def _call_rules(self, chat: ChatPrompt, tool_format: ToolFormat, needs_tag: bool = False) -> str:
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in chat.tools}
        if chat.forced_tool is not None:
            if chat.forced_tool not in schemas:
                raise RequestError(
                    f"tool_choice names {chat.forced_tool!r}, which is not in tools", "tool_choice"
                )
            schemas = {chat.forced_tool: schemas[chat.forced_tool]}

        if tool_format == "hermes":
            key, opening, separator = "arguments", "", "\n"
            start, end = (self._tokens.get(marker, _literal(marker)) for marker in (CALL_OPEN, CALL_CLOSE))
            call = rf'{start} "\n" body "\n" {end}'
        else:
            key, opening, separator = "parameters", self._tokens.get(PYTHON_TAG, ""), "; "
            opening += "?" if opening and not needs_tag else ""
            call = "body"
        may_repeat = chat.parallel_tool_calls and chat.forced_tool is None
        rules = [
            f"calls: {opening} call" + (f" ({_literal(separator)} call)*" if may_repeat else ""),
            f"call: {call}",
            "body: " + " | ".join(f"tool_{i}" for i in range(len(schemas))),
        ]
        for i, (name, schema) in enumerate(schemas.items()):
            head = f'{{"name": {_literal(name)}, "{key}": '
            rules.append(f'tool_{i}: {_literal(head)} arguments_{i} "}}"')
            rules.append(f"arguments_{i}: {_json_rule(_arguments_schema(schema))}")
        return "\n".join(rules)


def _answer_rules(output_format: OutputFormat) -> str:
    kind, value = output_format.kind, output_format.value
    if kind == "regex":
        return f"answer: /{regex_to_lark(value, 'd')}/" if value else 'answer: ""'
    if kind == "choice":
        if not value:
            raise RequestError("response_format needs at least one choice", "response_format")
        return "answer: CHOICE\nCHOICE: " + " | ".join(map(_literal, value))
    schema = {"type": "object"} if kind == "json_object" else value
    if not isinstance(schema, dict):
        raise RequestError("the JSON schema in response_format must be an object", "response_format")
    return f"answer: {_LEAD} value\nvalue: {_json_rule(schema)}"


def _arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """Arguments are always an object. A function that declares no parameters takes none."""
    return {"type": "object"} | (parameters or {"additionalProperties": False})


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": json_spacing()})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


@functools.cache
def json_spacing() -> dict[str, Any]:
    """Given free white space a small model pads until `max_tokens`, so allow one space or one indented line.

    The llguidance that TensorRT-LLM pins lets that pattern repeat. There the spacing is fixed instead.
    """
    bounded = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
    probe = LLMatcher(
        LLTokenizer("byte"), LLMatcher.grammar_from_json_schema({"x-guidance": bounded}), log_level=0
    )
    if probe.validate_tokens(list(b"[  ")) < 3:
        return bounded
    return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@functools.lru_cache(maxsize=256)
def _validated(grammar: str, field: str) -> str:
    try:
        return run_apart(to_lark, grammar)
    except ValueError as error:
        raise RequestError(f"{field} cannot be enforced: {error}", field) from None
