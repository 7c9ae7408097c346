"""Turns arguments that are written one by one, as in XML or Python, into a JSON object."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from stopline.deployments.messages.dialect import JSON_TYPES, Pairs
from stopline.deployments.model.dialect.reading.literal import escaped, parse_literal, read_literal
from stopline.deployments.model.dialect.reading.patterns import PairPatterns
from stopline.deployments.model.dialect.reading.stream import Emit, Reading, Stream

ANY_KEY = "*"  # stands for the arguments that a schema does not name

_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}


def json_type(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def read_pairs(
    stream: Stream, pairs: Pairs, patterns: PairPatterns, types: Mapping[str, Collection[str]], emit: Emit
) -> Reading[bool]:
    """`types` has the JSON types that each key may have. If False, the JSON is left unfinished."""
    emit("{")
    comma = ""
    while found := (yield from stream.match(patterns.key)):
        key = found["key"].strip()
        emit(f'{comma}"{escaped(key)}": ')
        comma = ", "
        if pairs.quote:
            is_whole = yield from read_literal(stream, pairs.quote, emit)
            if pairs.after_value:
                yield from stream.match(patterns.after_value)
        else:
            named = next(each for i, each in enumerate(patterns.types) if found[f"type{i}"] is not None)
            allowed = types.get(key) or types.get(ANY_KEY) or JSON_TYPES
            likely = [each for each in allowed if each in named] or allowed
            is_whole = yield from _read_bare_value(stream, pairs, patterns, likely, emit)
        if not is_whole:
            return False
    if not (yield from stream.match(patterns.end)):
        stream.drop_if_cut(patterns.key)
        return False
    emit("}")
    return True


def _read_bare_value(
    stream: Stream, pairs: Pairs, patterns: PairPatterns, types: Collection[str], emit: Emit
) -> Reading[bool]:
    """A string is passed on as it comes. What may be something else has to be seen whole."""
    if set(types) == {"string"}:
        emit('"')
        is_whole = yield from _copy_value(stream, patterns, lambda text: emit(escaped(text)))
        emit('"' * is_whole)
        return is_whole
    parts: list[str] = []
    if is_whole := (yield from _copy_value(stream, patterns, parts.append)):
        emit(_convert("".join(parts), types, pairs.constants))
    return is_whole


def _copy_value(stream: Stream, patterns: PairPatterns, emit: Emit) -> Reading[bool]:
    while (yield from stream.copy_until(patterns.after_value_start, emit)):
        if (yield from stream.match(patterns.after_value)):
            return True
        stream.drop_if_cut(patterns.after_value)
        stream.copy(stream.position < len(stream.text), emit)
    return False


def _convert(text: str, types: Collection[str], constants: Collection[str]) -> str:
    """Text that is not of a type that the schema allows stays a string, for the caller to judge."""
    is_foreign = text.strip() in ("True", "False", "None") and text.strip() not in constants
    if not ((is_foreign or text.lstrip().startswith("(")) and "string" in types):
        try:
            value = parse_literal(text)
            if json_type(value) in types and not (isinstance(value, str) and "string" in types):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        except ValueError:  # also for a lone surrogate, or a number beyond a float
            pass
    return f'"{escaped(text)}"'
