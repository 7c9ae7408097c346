"""Literal stop strings, matched by an Aho-Corasick automaton that is built as the text needs it.

Set-up is one sort, and a character costs one dictionary look-up however many strings there are.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from stopline.deployments.stop.base import FlatCriterion, Piece, Stop

_MAX_MOVES = 20_000


class _State:
    """The longest end of the text that begins a stop string."""

    __slots__ = ("fallback", "match", "moves", "num_held", "prefix")

    def __init__(self, prefix: str, fallback: "_State | None", match: str | None, num_held: int) -> None:
        self.prefix = prefix
        self.fallback = fallback  # the next longest such end
        self.match = match  # the longest stop string that the text ends with
        self.num_held = num_held
        self.moves: dict[str, _State] = {}

    def with_fallbacks(self) -> Iterator["_State"]:
        state: _State | None = self
        while state is not None:
            yield state
            state = state.fallback


class StringSet:
    """The automaton, which any number of answers on one thread may share."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = frozenset(filter(None, strings))
        self._sorted = [*sorted(self.strings), ""]  # the last is for a prefix that sorts after them all
        self.start = _State("", None, None, 0)
        self._num_moves = 0

    @property
    def is_large(self) -> bool:
        """Whether it has learnt so much that new answers should start a fresh one."""
        return self._num_moves > _MAX_MOVES

    def begins_with(self, prefix: str) -> bool:
        return self._sorted[bisect_left(self._sorted, prefix, 0, len(self.strings))].startswith(prefix)

    def goes_on_from(self, prefix: str) -> bool:
        return self._sorted[bisect_right(self._sorted, prefix, 0, len(self.strings))].startswith(prefix)

    def learn_move(self, origin: _State, char: str) -> _State:
        """Works out where `char` leads from `origin`, and from its fallbacks, on which that depends."""
        unknown, known = [origin], origin.fallback
        while known and char not in known.moves:
            unknown.append(known)
            known = known.fallback
        target = known.moves[char] if known else self.start
        for state in reversed(unknown):
            if self.begins_with(prefix := state.prefix + char):
                match = prefix if prefix in self.strings else target.match
                num_held = len(prefix) if self.goes_on_from(prefix) else target.num_held
                target = _State(prefix, target, match, num_held)
            state.moves[char] = target
        self._num_moves += len(unknown)
        return target


class StopStrings(FlatCriterion):
    """Stops at the string that completes first and, of several on one character, the longest."""

    def __init__(self, strings: StringSet) -> None:
        self._strings = strings
        self._state = strings.start
        # A hidden token is both passed over and tried as its spelling. The automaton does the first; the
        # second is rare, and followed here: each partial match, with how many of its characters are visible.
        self._spelled: frozenset[tuple[str, int]] = frozenset()

    def feed(self, piece: Piece) -> Stop | None:
        if piece.hidden or self._spelled:
            return self._feed_with_spellings(piece)
        state, stop = self._state, None
        overshoot = len(piece.text)
        for char in piece.text:
            overshoot -= 1
            state = state.moves.get(char) or self._strings.learn_move(state, char)
            if state.match and not stop:
                stop = Stop(overshoot=overshoot, match_length=len(state.match), stop_reason=state.match)
        self._state, self.num_held = state, state.num_held
        return stop

    def _feed_with_spellings(self, piece: Piece) -> Stop | None:
        stop = None
        if piece.hidden:
            partial = {(state.prefix, len(state.prefix)) for state in self._state.with_fallbacks()}
            extended = self._extend(partial | self._spelled, piece.hidden, 0)
            self._spelled |= extended
            stop = self._longest(extended, overshoot=0)
        for taken, char in enumerate(piece.text, 1):
            self._state = self._state.moves.get(char) or self._strings.learn_move(self._state, char)
            self._spelled = self._extend(self._spelled, char, 1)
            match = self._state.match or ""
            stop = stop or self._longest({*self._spelled, (match, len(match))}, len(piece.text) - taken)
        self._spelled = frozenset(each for each in self._spelled if self._strings.goes_on_from(each[0]))
        self.num_held = max([self._state.num_held, *(visible for _, visible in self._spelled)])
        return stop

    def _extend(
        self, partial: Iterable[tuple[str, int]], spelling: str, num_visible: int
    ) -> frozenset[tuple[str, int]]:
        return frozenset(
            (prefix + spelling, visible + num_visible)
            for prefix, visible in partial
            if self._strings.begins_with(prefix + spelling)
        )

    def _longest(self, partial: Iterable[tuple[str, int]], overshoot: int) -> Stop | None:
        whole = [(len(text), visible, text) for text, visible in partial if text in self._strings.strings]
        if not whole:
            return None
        _, visible, text = max(whole)
        return Stop(overshoot=overshoot, match_length=visible, stop_reason=text)
