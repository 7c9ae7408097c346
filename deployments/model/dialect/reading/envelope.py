"""Reads a call that is one JSON object, a character at a time."""

import json
from collections.abc import Container
from typing import Any

from stopline.deployments.messages.dialect import Envelope

_SPACE = " \t\r\n"


class EnvelopeReader:
    """Feed it `{"name": ..., "arguments": {...}}` with the keys in any order.

    The object counts as a call once it has a name and its arguments have begun. Until then anything
    unexpected shows that it was not one.
    """

    def __init__(self, envelope: Envelope, names: Container[str] | None) -> None:
        """With `names`, the object may be ordinary JSON: it needs one of them, and arguments."""
        self.name: str | None = None
        self.is_call = False
        self.is_complete = False  # the call's arguments have ended
        self.is_closed = False  # and so has the object
        self._names = names
        self._name_keys = (envelope.name_key, "name")
        self._argument_keys = (envelope.arguments_key, "arguments", "parameters")
        self._text_keys = (*self._name_keys, *envelope.other_keys, "type", "id")
        self._expected = "{"  # the punctuation that may come next
        self._key: str | None = None  # whose value is next, or being read
        self._value: ValueScanner | None = None
        self._is_streaming = False
        self._arguments: list[str] | None = None  # not yet taken

    def feed(self, char: str) -> bool:
        """False if the character cannot come here. The reader is then spent."""
        if self._value is not None:
            return self._feed_value(self._value, char)
        if char in _SPACE:
            return True
        if char not in self._expected:
            return False
        if char == "}":
            return self._close()
        if char == ":":
            self._expected = '"{' if self._key in self._argument_keys else '"'
        elif char == '"' or self._key is not None:
            self._begin_value(char)
        else:
            self._expected = '"}'
        return True

    def take_arguments(self) -> str:
        """The arguments' text since the last time."""
        text, self._arguments = "".join(self._arguments or ()), []
        return text

    def _begin_value(self, char: str) -> None:
        self._value = ValueScanner(char)
        if char == "{" and self.name is not None:
            self.is_call = self._is_streaming = True
            self._arguments = [char]

    def _feed_value(self, value: "ValueScanner", char: str) -> bool:
        if not value.feed(char):
            return False
        if self._is_streaming and self._arguments is not None:
            self._arguments.append(char)
        if not value.is_done:
            return True
        key, self._key, self._value, self._expected = self._key, None, None, ",}"
        text = "".join(value.chars)
        if self._is_streaming:
            self._is_streaming, self.is_complete = False, True
            return True
        return self._record_key(text) if key is None else self._record_value(key, text)

    def _record_key(self, text: str) -> bool:
        self._key, self._expected = _parse(text), ":"
        if self._key in self._argument_keys:
            return self._arguments is None
        return self._key in self._text_keys and not (self._key in self._name_keys and self.name)

    def _record_value(self, key: str, text: str) -> bool:
        value = _parse(text)
        if key in self._name_keys:
            if self._names is not None and value not in self._names:
                return False
            self.name = value or None
        elif key in self._argument_keys:
            if isinstance(value, str):  # some models quote their arguments, as the API does
                text, value = value, _parse(value)
            if not isinstance(value, dict):
                return False
            self._arguments = [text]
        if self.name is not None and self._arguments is not None:
            self.is_call = self.is_complete = True
        return value is not None

    def _close(self) -> bool:
        if not self.is_call:
            if self.name is None or self._names is not None:
                return False
            self.is_call = self.is_complete = True
            self._arguments = ["{}"]
        self.is_closed = True
        return True


class ValueScanner:
    """Finds where a JSON string or object ends."""

    def __init__(self, first: str) -> None:
        self.chars = [first]
        self._depth = int(first == "{")
        self._in_string = first == '"'
        self._is_escaped = False

    @property
    def is_done(self) -> bool:
        return self._depth == 0 and not self._in_string

    def feed(self, char: str) -> bool:
        if self._is_escaped:
            self._is_escaped = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = char == "\\"
        elif char == "<":  # a marker: the model left the object unclosed
            return False
        else:
            self._depth += (char == "{") - (char == "}")
        self.chars.append(char)
        return True


def _parse(text: str) -> Any:
    """None unless it is JSON whose strings can be sent as UTF-8."""
    try:
        value = json.loads(text)
        if isinstance(value, str):
            value.encode()
    except (ValueError, RecursionError):
        return None
    return value
