"""Ends an answer just after its first complete JSON object or array.

The grammar is checked, not just the brackets, so prose such as "[see 1]" or "{name}" is passed by.
"""

import copy
import re
import string
from enum import Enum, auto

from stopline.deployments.stop.base import Criterion, Piece, Stop

_CLOSERS = {"{": "}", "[": "]"}
_SCALAR_CHARS = frozenset(string.ascii_letters + string.digits + "+-.")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_ESCAPE_BEGUN = re.compile(r"\\u[0-9a-fA-F]{0,3}")


class _Expect(Enum):
    VALUE = auto()
    KEY = auto()
    COLON = auto()
    COMMA = auto()


class _Candidate:
    """Text from an opening bracket on that is well-formed so far."""

    _expect: _Expect
    _is_empty: bool  # nothing has come since the innermost bracket opened

    def __init__(self, opener: str) -> None:
        self.closers: list[str] = []  # empty once the value is complete
        self.in_string = False
        self._escape = ""
        self._scalar: list[str] = []
        self._open(opener)

    def take(self, char: str) -> bool:
        """Whether the text is still well-formed."""
        if self.in_string:
            return self._take_in_string(char)
        if self._scalar:
            if char in _SCALAR_CHARS:
                self._scalar.append(char)
                return True
            if not _SCALAR.fullmatch("".join(self._scalar)):
                return False
            self._scalar = []
        return char in " \t\r\n" or self._take_token(char)

    def _take_in_string(self, char: str) -> bool:
        if self._escape:
            escape = self._escape + char
            self._escape = "" if _ESCAPE.fullmatch(escape) else escape
            return not self._escape or bool(_ESCAPE_BEGUN.fullmatch(escape))
        if char == "\\":
            self._escape = char
        self.in_string = char != '"'
        return char >= " "

    def _take_token(self, char: str) -> bool:
        expect, may_close = self._expect, self._is_empty or self._expect is _Expect.COMMA
        self._is_empty = False
        if char == self.closers[-1] and may_close:
            self.closers.pop()
            self._expect = _Expect.COMMA
        elif char == "," and expect is _Expect.COMMA:
            self._expect_member()
        elif char == ":" and expect is _Expect.COLON:
            self._expect = _Expect.VALUE
        elif char == '"' and expect in (_Expect.KEY, _Expect.VALUE):
            self.in_string = True
            self._expect = _Expect.COLON if expect is _Expect.KEY else _Expect.COMMA
        elif char in _CLOSERS and expect is _Expect.VALUE:
            self._open(char)
        elif char in _SCALAR_CHARS and expect is _Expect.VALUE:
            self._scalar = [char]
            self._expect = _Expect.COMMA
        else:
            return False
        return True

    def _open(self, opener: str) -> None:
        self.closers.append(_CLOSERS[opener])
        self._is_empty = True
        self._expect_member()

    def _expect_member(self) -> None:
        self._expect = _Expect.KEY if self.closers[-1] == "}" else _Expect.VALUE

    def fork(self) -> "_Candidate":
        twin = copy.copy(self)
        twin.closers, twin._scalar = self.closers.copy(), self._scalar.copy()
        return twin


class JsonValue(Criterion):
    def __init__(self) -> None:
        # A bracket inside a candidate's string starts another, in case the first turns out to be prose.
        # One of them is in a string whenever the other is not, so there are never more than two.
        self._candidates: list[_Candidate] = []

    def feed(self, piece: Piece) -> Stop | None:
        stop = None
        for taken, char in enumerate(piece.text, 1):
            if (self._candidates or char in _CLOSERS) and self._completes(char):
                stop = stop or Stop(overshoot=len(piece.text) - taken)
        return stop

    def _completes(self, char: str) -> bool:
        alive = [candidate for candidate in self._candidates if candidate.take(char)]
        if alive and not alive[0].closers:
            self._candidates = []
            return True
        self._candidates = [candidate for candidate in alive if candidate.closers]
        if char in _CLOSERS and all(candidate.in_string for candidate in self._candidates):
            self._candidates.append(_Candidate(char))
        return False

    def fork(self) -> Criterion:
        twin = JsonValue()
        twin._candidates = [candidate.fork() for candidate in self._candidates]
        return twin
