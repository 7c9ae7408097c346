"""Text that arrives in parts, for readers written as generators: `yield` waits for the next part."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Pattern = Any  # of `regex`, which unlike `re` can tell that more text might complete a match
Match = Any
Emit = Callable[[str], None]

# Every repeat in a pattern is bounded, so that the text that waits to be matched again stays short.
SPACE = r"\s{0,64}+"


def compile_pattern(source: str) -> Pattern:
    """A match, once complete, must not depend on what follows: so end with a literal or a look-ahead."""
    return regex.compile(source, regex.DOTALL)


class Stream:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_closed = False

    def extend(self, text: str) -> None:
        self.text, self.position = self.text[self.position :] + text, 0

    def has_more(self) -> Reading[bool]:
        while self.position == len(self.text) and not self.is_closed:
            yield
        return self.position < len(self.text)

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        """Moves past the match."""
        while (found := pattern.match(self.text, self.position, partial=True)) and found.partial:
            if self.is_closed:
                return None
            yield
        if found:
            self.position = found.end()
        return found

    def drop_if_cut(self, pattern: Pattern) -> None:
        """After `match` has failed: skips the rest of a text that ended within the pattern."""
        if self.is_closed and pattern.match(self.text, self.position, partial=True):
            self.position = len(self.text)

    def copy_until(self, stop: Pattern, emit: Emit) -> Reading[bool]:
        """Emits text up to a character in the class `stop`. False if the text ends first."""
        while (yield from self.has_more()):
            found = stop.search(self.text, self.position)
            self.copy((found.start() if found else len(self.text)) - self.position, emit)
            if found:
                return True
        return False

    def copy(self, length: int, emit: Emit) -> None:
        if length:
            emit(self.text[self.position : self.position + length])
            self.position += length


def any_of(characters: str) -> Pattern:
    return compile_pattern(f"[{regex.escape(characters)}]" if characters else "(?!)")
