"""Turns a value into JSON as it is read. It may be JSON, Python, or have bare keys and a quote of its own."""

import functools
import json
from typing import Any

from regex import escape

from stopline.deployments.model.dialect.reading.stream import (
    SPACE,
    Emit,
    Pattern,
    Reading,
    Stream,
    any_of,
    compile_pattern,
)

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_AS_JSON = {"(": "[", ")": "]"}
_PUNCTUATION = compile_pattern(SPACE + r"([\[\]{}(,:])")  # `)` is left to end a call
_TUPLE_PUNCTUATION = compile_pattern(SPACE + r"([\[\]{}(),:])")
_WORD = compile_pattern(
    SPACE
    + r"(true|false|null|True|False|None|-?+\d{1,512}+(?:\.\d{1,512}+)?+(?:[eE][-+]?+\d{1,4}+)?+)(?=[^\w.])"
)
_BARE_KEY = compile_pattern(SPACE + r"([^:{}\n]{1,256}+)(?=:)")
_ESCAPE = compile_pattern(
    r"\\(?:(u[0-9a-fA-F]{4}|[bfnrt])|x([0-9a-fA-F]{2})|U(00[01][0-9a-fA-F]{5})|([^uxU]))"
)


def escaped(text: str) -> str:
    """As it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_literal(stream: Stream, quote: str, emit: Emit) -> Reading[bool]:
    """False if the value is malformed or cut short."""
    closers: list[str] = []  # of the arrays and objects that are open
    have_commas: list[bool] = []
    last, comma = "", ""  # a comma waits, since Python allows one before a closer
    while True:
        punctuation = _TUPLE_PUNCTUATION if closers[-1:] == [")"] else _PUNCTUATION
        if found := (yield from stream.match(_opening_quotes(quote))):
            emit(comma)
            if not (yield from _read_string(stream, found[1], emit)):
                return False
            last = comma = ""
        elif found := (yield from stream.match(punctuation)):
            is_empty, last = last == "(", found[1]
            if last in _CLOSERS:
                closers.append(_CLOSERS[last])
                have_commas.append(False)
                emit(comma + _AS_JSON.get(last, last))
            elif not closers:
                return False
            elif last == ",":
                have_commas[-1] = True
            elif last == ":":
                emit(": ")
            else:
                is_sequence = have_commas.pop() or is_empty or last != ")"  # `(1)` is a number
                if closers.pop() != last or not is_sequence:
                    return False
                emit(_AS_JSON.get(last, last))
            comma = ", " if last == "," else ""
        else:
            is_key = closers[-1:] == ["}"] and last in ("{", ",")
            if closers and not last:  # two values in a row, whose digits would run together
                return False
            if not (found := (yield from stream.match(_BARE_KEY if is_key else _WORD))):
                return False
            emit(comma + (f'"{escaped(found[1].strip())}"' if is_key else _CONSTANTS.get(found[1], found[1])))
            last = comma = ""
        if not closers:
            return True


def parse_literal(text: str) -> Any:
    """The value that is the whole text. Raises `ValueError`."""
    stream, parts = Stream(), list[str]()
    stream.extend(text.strip() + " ")
    stream.is_closed = True
    next(read_literal(stream, '"', parts.append), None)
    if stream.text[stream.position :] != " ":
        raise ValueError("it is not one value")
    try:
        return json.loads("".join(parts))
    except RecursionError:
        raise ValueError("it is too deeply nested") from None


@functools.cache
def _opening_quotes(quote: str) -> Pattern:
    """It looks ahead, so that the first of three quotes is not taken for a whole one."""
    own = "" if quote in "\"'" else f"{escape(quote)}|"
    return compile_pattern(rf"""{SPACE}({own}(["'])(?:\2\2|(?=\2?+(?!\2).)))""")


@functools.cache
def _string_ends(quote: str) -> tuple[Pattern, Pattern]:
    return any_of(quote[0] + ("\\" if quote[0] in "\"'" else "")), compile_pattern(escape(quote))


def _read_string(stream: Stream, quote: str, emit: Emit) -> Reading[bool]:
    def emit_text(text: str) -> None:
        emit(escaped(text))

    stop, closing = _string_ends(quote)
    emit('"')
    while (yield from stream.copy_until(stop, emit_text)):
        if (yield from stream.match(closing)):
            emit('"')
            return True
        if not (found := (yield from stream.match(_ESCAPE))):
            stream.copy(1, emit_text)
        elif found[1]:  # JSON has the same
            emit(found[0])
        elif found[4]:
            emit_text(found[4] if found[4] in "\"'\\/" else found[0])
        elif (code := int(found[2] or found[3], 16)) <= 0x10FFFF:
            emit(json.dumps(chr(code))[1:-1])
    return False
