"""A call's arguments as an object, which is all that this API can carry, whatever the model wrote."""

import re
from typing import Any

import msgspec

INVALID_KEY = "INVALID_JSON"  # the name that Anthropic's own guide gives to such a wrapper
_MARK = re.compile(r'\\.?|["{}\[\],]', re.DOTALL)


class Arguments:
    """Passes each argument on once it is whole and valid.

    What is sent cannot be taken back, so the text of a malformed call follows as one more argument. The
    client's tool then refuses the call, where it would have run on `{}` or on half of the arguments.
    """

    def __init__(self) -> None:
        self.valid: dict[str, Any] = {}
        self._written: list[str] = []
        self._member: list[str] = []
        self._depth = 0
        self._in_string = self._is_escaped = False
        self._state = "before"

    def feed(self, text: str) -> str:
        self._written.append(text)
        sent = []
        if self._state == "before" and (text := text.lstrip()):
            self._state = "inside" if text[0] == "{" else "malformed"
            text = text[1:]
            sent += ["{"]
        if self._state != "inside" or not text:
            return "".join(sent)
        start = 0
        marks = _MARK.finditer(text, int(self._is_escaped))
        self._is_escaped = False
        for mark in marks:
            if self._ends_member(mark[0]):
                self._member.append(text[start : mark.start()])
                start = mark.end()
                sent.append(self._take_member(mark[0]))
                if self._state != "inside":
                    break
        self._member.append(text[start:])
        return "".join(sent)

    def finish(self, is_cut_short: bool) -> str:
        """A call that was cut short stays unfinished, and the stop reason says so."""
        if self._state in ("before", "closed") or (is_cut_short and self._state == "inside"):
            return ""
        separator = "," if self.valid else ""
        self.valid[INVALID_KEY] = written = "".join(self._written)
        return separator + msgspec.json.encode({INVALID_KEY: written}).decode()[1:]

    def _ends_member(self, mark: str) -> bool:
        if mark[0] == "\\":
            self._is_escaped = len(mark) == 1
        elif mark == '"':
            self._in_string = not self._in_string
        elif not self._in_string:
            if self._depth == 0 and mark in ",}]":
                return True
            self._depth += (mark in "{[") - (mark in "}]")
        return False

    def _take_member(self, mark: str) -> str:
        text, self._member = "".join(self._member), []
        try:
            member = msgspec.json.decode(f"{{{text}}}")
        except (msgspec.DecodeError, RecursionError):
            member = None
        if member is None or mark == "]":
            self._state = "malformed"
            return ""
        sent = ("," if self.valid else "") + text if member else ""
        self.valid |= member
        if mark == "}":
            self._state = "closed"
            return sent + "}"
        return sent
