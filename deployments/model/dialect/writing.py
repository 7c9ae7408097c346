"""Writes calls in a syntax, for a template that does not."""

import json
from collections.abc import Sequence
from typing import Any

from stopline.deployments.messages.dialect import SLOT, CallSyntax, Pairs
from stopline.deployments.model.dialect.reading.pairs import json_type


def write_calls(syntax: CallSyntax, calls: Sequence[tuple[str, dict[str, Any] | str]]) -> str:
    """Each call is a name and its arguments, which are text only if the syntax has them in JSON."""
    opening = (syntax.bare_openings or syntax.openings)[0]
    separator = syntax.closing + opening if syntax.separator is None else syntax.separator
    head, tail = (syntax.envelope.head, syntax.envelope.tail) if syntax.envelope else ("", "")
    parts = []
    for index, (name, arguments) in enumerate(calls):
        if not isinstance(arguments, str):
            arguments = _write_pairs(syntax.pairs, arguments) if syntax.pairs else _to_json(arguments)
        after = tail + (syntax.closing if index == len(calls) - 1 else "")
        parts += [
            _fill((separator if index else opening) + head, name, index),
            arguments,
            _fill(after, name, index),
        ]
    return "".join(parts)


def _fill(pattern: str, name: str, index: int) -> str:
    values = {"name": name, "id": f"call{index:05}", "index": str(index)}
    return SLOT.sub(lambda slot: values[slot[1]], pattern)


def _write_pairs(pairs: Pairs, arguments: dict[str, Any]) -> str:
    return pairs.separator.join(
        pairs.before_key
        + key
        + pairs.after_key(json_type(value))
        + write_value(pairs, value)
        + pairs.after_value
        for key, value in arguments.items()
    )


def write_value(pairs: Pairs, value: Any) -> str:
    if isinstance(value, str) and not pairs.has_escapes:
        return pairs.quote + value + pairs.quote
    if pairs.quote and not pairs.has_escapes and isinstance(value, list):
        return "[" + ",".join(write_value(pairs, each) for each in value) + "]"
    if pairs.quote and not pairs.has_escapes and isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_value(pairs, each)}" for key, each in value.items()) + "}"
    return _to_json(value)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
