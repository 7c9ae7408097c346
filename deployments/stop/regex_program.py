"""Compiles patterns in Python's syntax to a nondeterministic automaton of bounded size.

`re` and `regex` backtrack, and RE2's bindings cannot resume or say where a partial match began, so
only the parser and the tests of single characters come from the standard library.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from stopline.deployments.messages.errors import RequestError

if sys.version_info >= (3, 11):
    from re import _compiler as sre_compile  # type: ignore[attr-defined]
    from re import _parser as sre_parse  # type: ignore[attr-defined]
else:
    import sre_compile
    import sre_parse

# For all of a request's patterns together. The nodes bound the time to compile them. The width, which is
# how many nodes one character can make the matcher visit, bounds the time taken from other requests.
MAX_NODES = 2500
MAX_WIDTH = 512
_MAX_WIDTH_OF_ALL_ANSWERS = 1024
_ALWAYS_ALLOWED_WIDTH = 48
_CODE_POINTS_PER_NODE = 1024  # a class takes time to compile in proportion to its ranges

_LOOKS_AHEAD = "it looks ahead, but an answer must end without the text that follows"
_AS_LOOK_BEHIND = {"line": sre_parse.parse(r"(?<![^\n])"), "text": sre_parse.parse(r"(?<![\s\S])")}
_WORD = sre_parse.parse(r"\w")

CharTest = Callable[[str], object]


@dataclass(frozen=True, slots=True)
class Char:
    test: CharTest
    then: int


@dataclass(frozen=True, slots=True)
class Fork:
    options: list[int]


@dataclass(frozen=True, slots=True)
class Behind:
    """Passes if the look-behind that ends in the node `accept` holds here, or else if it does not."""

    accept: int
    wanted: bool
    then: int


@dataclass(frozen=True, slots=True)
class Boundary:
    """Passes if being a word character differs between the last character and the next, or else if not."""

    after_word: int  # the accepting node of a look-behind
    is_word: CharTest
    wanted: bool
    then: int


@dataclass(frozen=True, slots=True)
class End:
    """Passes at the answer's end, and before any of the characters `before`."""

    before: str
    then: int


@dataclass(frozen=True, slots=True)
class Accept:
    """Ends a pattern or a look-behind."""


Node = Char | Fork | Behind | Boundary | End | Accept


def limit_width(num_answers: int) -> int:
    """An engine step brings a token for every answer at once, so many answers get narrower programs."""
    return max(_ALWAYS_ALLOWED_WIDTH, min(MAX_WIDTH, _MAX_WIDTH_OF_ALL_ANSWERS // num_answers))


class _Unsupported(Exception):
    pass


class Program:
    def __init__(self, patterns: Sequence[str], max_width: int) -> None:
        self.nodes: list[Node] = []
        self.entries: list[int] = []
        self.patterns: dict[int, str] = {}  # by accepting node
        self.look_behinds: list[tuple[int, int]] = []  # entry and accepting node; inner ones come first
        self._size = 0
        self._max_width = max_width
        self._literals: Counter[str] = Counter()
        self._tests: dict[tuple[str, int], CharTest] = {}
        self._look_behind_ends: dict[tuple[int, int], tuple[int, Any]] = {}
        for pattern in patterns:
            try:
                self.entries.append(self._add_pattern(pattern))
            except (re.error, _Unsupported, OverflowError, ValueError, RecursionError) as error:
                reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
                raise RequestError(f"stop_regex cannot use '{pattern}': {reason}", "stop_regex") from None

    def _add_pattern(self, pattern: str) -> int:
        tree = sre_parse.parse(pattern)
        accept = self._add(Accept())
        self.patterns[accept] = pattern
        entry = self._sequence(tree, tree.state.flags, accept)
        if tree.getwidth()[0] == 0:
            raise _Unsupported("it matches the empty string")
        if self._looks_behind_and_ahead():
            raise _Unsupported(rf"in a look-behind that ends in \b, \B or $, {_LOOKS_AHEAD}")
        if (width := self._measure_width()) > self._max_width:
            raise _Unsupported(
                f"this request's patterns could take {width} steps for one character, and the limit is "
                f"{self._max_width}; use smaller counted repeats, fewer alternatives or fewer choices"
            )
        return entry

    def _measure_width(self) -> int:
        """A character can pass any node but another character's literal, and then tries every option."""
        num_forks = sum(max(0, len(node.options) - 2) for node in self.nodes if isinstance(node, Fork))
        num_passed = len(self.nodes) - self._literals.total() + max(self._literals.values(), default=0)
        return num_forks + num_passed

    def _looks_behind_and_ahead(self) -> bool:
        waiting = [node.then for node in self.nodes if isinstance(node, Boundary | End)]
        seen = set()
        while waiting:
            if (index := waiting.pop()) in seen:
                continue
            seen.add(index)
            match self.nodes[index]:
                case Accept() if index not in self.patterns:
                    return True
                case Fork(options):
                    waiting += options
                case Behind(then=then):
                    waiting.append(then)
        return False

    def _spend(self, size: int) -> None:
        self._size += size
        if self._size > MAX_NODES:
            raise _Unsupported(f"written out in full, this request's patterns exceed {MAX_NODES} parts")

    def _add(self, node: Node) -> int:
        self._spend(1)
        self.nodes.append(node)
        return len(self.nodes) - 1

    # Each of these adds nodes that lead on to `then`, and returns the first.

    def _sequence(self, items: Iterable[tuple[Any, Any]], flags: int, then: int) -> int:
        for operator, argument in reversed(list(items)):
            then = self._item(operator, argument, flags, then)
        return then

    def _item(self, operator: Any, argument: Any, flags: int, then: int) -> int:
        match operator.name:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                if operator.name == "LITERAL":
                    self._literals[chr(argument).casefold()] += 1
                return self._add(Char(self._char_test(operator, argument, flags), then))
            case "BRANCH":
                self._spend(sum(not option for option in argument[1]))
                return self._add(Fork([self._sequence(option, flags, then) for option in argument[1]]))
            case "SUBPATTERN":
                _, added, removed, items = argument
                if added & sre_parse.TYPE_FLAGS:
                    flags &= ~sre_parse.TYPE_FLAGS
                return self._sequence(items, (flags | added) & ~removed, then)
            case "MAX_REPEAT" | "MIN_REPEAT":  # alike, when the match that ends first wins
                return self._repeat(argument[2], argument[0], argument[1], flags, then)
            case "AT":
                return self._anchor(argument.name, flags, then)
            case "ASSERT" | "ASSERT_NOT" if argument[0] < 0:
                return self._add(
                    Behind(self._look_behind(argument[1], flags), operator.name == "ASSERT", then)
                )
            case "ASSERT" | "ASSERT_NOT" | "FAILURE":
                raise _Unsupported(_LOOKS_AHEAD)
        raise _Unsupported(
            "back-references, conditions, atomic groups and possessive repeats need backtracking"
        )

    def _repeat(self, items: Any, least: int, most: int, flags: int, then: int) -> int:
        if most == sre_parse.MAXREPEAT:
            loop = Fork([then])
            entry = self._add(loop)
            loop.options.append(self._sequence(items, flags, entry))
        else:
            entry = then
            for _ in range(most - least):
                entry = self._add(Fork([self._sequence(items, flags, entry), then]))
        for _ in range(least):
            entry, following = self._sequence(items, flags, entry), entry
            if entry == following:  # an empty group, however often it is repeated
                break
        return entry

    def _anchor(self, name: str, flags: int, then: int) -> int:
        if name in ("AT_BEGINNING", "AT_BEGINNING_STRING"):
            scope = "line" if name == "AT_BEGINNING" and flags & re.MULTILINE else "text"
            return self._sequence(_AS_LOOK_BEHIND[scope], 0, then)
        if name in ("AT_BOUNDARY", "AT_NON_BOUNDARY"):
            is_word = self._char_test(_WORD[0][0], _WORD[0][1], flags)
            return self._add(Boundary(self._look_behind(_WORD, flags), is_word, name == "AT_BOUNDARY", then))
        # Were `$` the end of the whole text alone, it could never stop an answer.
        return self._add(End("\n" if name == "AT_END" else "", then))

    def _look_behind(self, items: Any, flags: int) -> int:
        key = (id(items), flags)
        if key not in self._look_behind_ends:
            accept = self._add(Accept())
            self.look_behinds.append((self._sequence(items, flags, accept), accept))
            self._look_behind_ends[key] = accept, items  # kept alive, so that its id is not reused
        return self._look_behind_ends[key][0]

    def _char_test(self, operator: Any, argument: Any, flags: int) -> CharTest:
        key = (f"{operator}{argument}", flags)
        if key not in self._tests:
            if operator.name == "IN":
                ranges = [bounds for kind, bounds in argument if kind.name == "RANGE"]
                width = sum(max(0, min(high, 0xFFFF) - low) for low, high in ranges)
                self._spend(width // _CODE_POINTS_PER_NODE)
            state = sre_parse.State()
            state.flags = flags
            self._tests[key] = sre_compile.compile(sre_parse.SubPattern(state, [(operator, argument)])).match
        return self._tests[key]
