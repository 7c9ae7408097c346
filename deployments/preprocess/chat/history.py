"""Fits the calls in a conversation, and their results, to what the template can take."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from stopline.deployments.messages.dialect import Dialect
from stopline.deployments.model.dialect.learning.conventions import HERMES
from stopline.deployments.model.dialect.writing import write_calls

Message = dict[str, Any]


@dataclass
class _Exchange:
    call: Message
    result: Message | None = None


def fit_calls(messages: list[Message], dialect: Dialect) -> list[Message]:
    fitted: list[Message] = []
    num_calls = 0
    for message, exchanges in _pair_up(messages):
        if exchanges:
            for index, exchange in enumerate(exchanges):
                _label(exchange, dialect, index, num_calls + index)
            num_calls += len(exchanges)
            fitted += _fit_turn(message, exchanges, dialect)
        elif message["role"] == "tool" and not ("lone_results" in dialect.takes and _takes_results(dialect)):
            fitted.append(_as_user_turn([message]))
        else:
            fitted.append(message)
    return fitted


def _pair_up(messages: list[Message]) -> list[tuple[Message, list[_Exchange]]]:
    """Gives each result to its call: by id, or else in order. Templates know them by their order alone."""
    turns: list[tuple[Message, list[_Exchange]]] = []
    waiting: dict[str, list[_Exchange]] = {}  # by id, the next to be answered last
    for message in messages:
        if message["role"] == "tool":
            same_id = waiting.get(message.get("tool_call_id", ""))
            while same_id and same_id[-1].result:
                same_id.pop()
            candidates = same_id[-1:] if same_id else turns[-1][1] if turns else []
            if exchange := next((each for each in candidates if each.result is None), None):
                exchange.result = message
                continue
        exchanges = [_Exchange(call) for call in message.get("tool_calls") or ()]
        for exchange in reversed(exchanges):
            waiting.setdefault(exchange.call.get("id", ""), []).append(exchange)
        turns.append((message, exchanges))
    return turns


def _label(exchange: _Exchange, dialect: Dialect, index: int, number: int) -> None:
    """An id depends only on what comes before it, so that a longer history begins with the same prompt."""
    function, call_id = exchange.call["function"], exchange.call.get("id")
    if dialect.id_format:
        call_id = dialect.id_format.format(name=function["name"], index=index, number=number)
    elif not call_id or ("any_id" not in dialect.takes and not (len(call_id) == 9 and call_id.isalnum())):
        call_id = hashlib.sha256(f"{number} {call_id!a}".encode()).hexdigest()[:9]
    arguments = _fit_arguments(function["arguments"], dialect)
    exchange.call = exchange.call | {"id": call_id, "function": function | {"arguments": arguments}}
    if exchange.result:
        exchange.result = {"name": function["name"], **exchange.result, "tool_call_id": call_id}


def _fit_arguments(arguments: dict[str, Any] | str, dialect: Dialect) -> dict[str, Any] | str:
    """Text stands for arguments that are not a JSON object. The model is shown that they were not."""
    is_native = "calls" in dialect.takes
    if isinstance(arguments, str):
        is_json = not (dialect.syntaxes and dialect.syntaxes[0].pairs)
        if is_json and (not is_native or "text_arguments" in dialect.takes):
            return arguments
        arguments = {"malformed_arguments": arguments}
    wants_text = is_native and "object_arguments" not in dialect.takes
    return json.dumps(arguments, ensure_ascii=False) if wants_text else arguments


def _fit_turn(message: Message, exchanges: list[_Exchange], dialect: Dialect) -> list[Message]:
    takes = dialect.takes
    results = [each.result for each in exchanges if each.result]
    if "calls" not in takes:
        functions = [each.call["function"] for each in exchanges]
        syntax = dialect.syntaxes[0] if dialect.syntaxes else HERMES
        text = write_calls(syntax, [(each["name"], each["arguments"]) for each in functions])
        content = "\n".join(filter(None, (message.get("content"), text)))
        message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
    elif len(exchanges) > 1 and "parallel_calls" not in takes:
        turns = [message] + [{"role": "assistant", "content": ""}] * (len(exchanges) - 1)
        return [
            each
            for turn, one in zip(turns, exchanges, strict=True)
            for each in _fit_turn(turn, [one], dialect)
        ]
    else:
        message = message | {"tool_calls": [each.call for each in exchanges]}
    if results and "results_in_call_turn" in takes:
        return [
            message
            | {"tool_responses": [{"name": each["name"], "response": each["content"]} for each in results]}
        ]
    return [message, *(results if _takes_results(dialect) or not results else [_as_user_turn(results)])]


def _takes_results(dialect: Dialect) -> bool:
    """A template without tools may write out any role, but its model has seen no turn of that one."""
    return "results" in dialect.takes and dialect.syntax_source != "ours"


def _as_user_turn(results: list[Message]) -> Message:
    texts = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)
    return {"role": "user", "content": "\n".join(texts)}
