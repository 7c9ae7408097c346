"""Proves a syntax: calls that the template has written must read back as themselves."""

import json
from collections.abc import Callable
from typing import Any

from stopline.deployments.messages import Calls, Delta, Reasoning
from stopline.deployments.messages.dialect import CallSyntax, Markers
from stopline.deployments.model.dialect.learning.calls import Unreadable
from stopline.deployments.model.dialect.learning.probe import NAMES
from stopline.deployments.model.dialect.reading.pairs import json_type
from stopline.deployments.model.dialect.reading.parser import CallParser
from stopline.deployments.model.dialect.reading.tracker import ReasoningTracker, SpanKind

_PLAIN = {"count": 31, "digits": "42", "flag": True, "items": [25, "a"], "nested": {"a": {"b": False}}}
_AWKWARD = "a \"b\" & 'c'\n  <d> {e}, \\n é"


def prove(syntaxes: tuple[CallSyntax, ...], markers: Markers, write: Callable[..., str]) -> None:
    """`write` gives the text of one call for each of its arguments. Raises `Unreadable`."""
    syntax = syntaxes[0]
    # Templates forget the escapes in Python's strings. Their models do not.
    arguments = _PLAIN | {"text": "a, b" if syntax.pairs and syntax.pairs.has_escapes else _AWKWARD}
    types: dict[str, tuple[str, ...]] = {key: (json_type(value),) for key, value in arguments.items()}
    turns: list[list[dict[str, Any]]] = [[arguments], [{}], [arguments, {}]]
    for turn in turns:
        text = write(*turn)
        if len(turn) > 1 and NAMES[1] not in text:  # one call a turn
            continue
        read = _read(text, markers, Calls(syntaxes=syntaxes, types=dict.fromkeys(NAMES, types)))
        try:
            calls = [(call.name, json.loads(call.arguments)) for call in read.tool_calls]
        except ValueError:
            calls = []
        if read.text.strip() or calls != list(zip(NAMES, turn, strict=False)):
            raise Unreadable(f"a call does not read back as it was written: {text[:200]!r}")


def _read(text: str, markers: Markers, calls: Calls) -> Delta:
    tracker = ReasoningTracker(Reasoning(is_open=False, markers=markers), strips_leading_space=True)
    answer = "".join(part for kind, part in tracker.feed(text) + tracker.finish() if kind is SpanKind.ANSWER)
    parser, whole = CallParser(calls), Delta(0)
    for content, deltas in (parser.feed(answer.lstrip()), parser.finish()):
        whole.extend(Delta(0, content, tool_calls=deltas))
    return whole
