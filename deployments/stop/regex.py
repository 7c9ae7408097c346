"""Stop patterns, matched in one pass by a deterministic automaton that is built as the text needs it.

Every place where a match may have begun is followed at once. Where two attempts meet in one node the
older is kept, which gives the leftmost start and bounds the work by the width of the program. A match
that ends in `\\b` or `$` is known one character late, or at the answer's end.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from stopline.deployments.stop.base import FlatCriterion, Piece, Stop
from stopline.deployments.stop.regex_program import MAX_WIDTH, Behind, Boundary, Char, End, Fork, Program

_MAX_REMEMBERED = 100_000  # node numbers in remembered moves; a few megabytes

Attempt = tuple[int, int]  # its number, and the node that it has reached


class _Position(NamedTuple):
    nodes: tuple[int, ...]  # of the open attempts, oldest first
    behind: tuple[int, ...]  # of the look-behinds' attempts, whose age does not matter; sorted
    holding: frozenset[int]  # the accepting nodes of the look-behinds that hold here


class _DfaState:
    __slots__ = ("moves", "position")

    def __init__(self, position: _Position) -> None:
        self.position = position
        self.moves: dict[str, _Move] = {}


class _Match(NamedTuple):
    attempt: int
    pattern: str
    is_late: bool  # it ended before the character that showed it


class _Move(NamedTuple):
    """Attempts are numbered as before the move; the last number is for those that begin with it."""

    target: _DfaState
    survivors: tuple[int, ...]
    match: _Match | None


class PatternSet:
    """The automaton, which any number of answers on one thread may share."""

    def __init__(self, patterns: Sequence[str], max_width: int = MAX_WIDTH) -> None:
        self._program = Program(patterns, max_width)
        self._states: dict[_Position, _DfaState] = {}
        self._num_remembered = 0
        self.start = _DfaState(_Position((), (), self._look_behind(())))

    def learn_move(self, state: _DfaState, char: str) -> _Move:
        before, program = state.position, self._program
        looking = enumerate([*before.behind, *(entry for entry, _ in program.look_behinds)])
        ready = self._spread(looking, before.holding, char, set())
        behind = tuple(sorted({index for _, index in self._take(char, ready)}))
        holding = self._look_behind(behind)

        attempts = [*enumerate(before.nodes), *((len(before.nodes), entry) for entry in program.entries)]
        ready = self._spread(attempts, before.holding, char, set())
        attempts = self._spread(self._take(char, ready), holding, None, set())
        match = self._oldest_match(ready, is_late=True) or self._oldest_match(attempts, is_late=False)
        attempts = [attempt for attempt in attempts if attempt[1] not in program.patterns]

        self._make_room(20 + 2 * len(attempts) + len(behind) + len(holding))
        position = _Position(tuple(index for _, index in attempts), behind, holding)
        target = self._states.setdefault(position, _DfaState(position))
        state.moves[char] = move = _Move(target, tuple(number for number, _ in attempts), match)
        return move

    def match_at_end(self, state: _DfaState) -> _Match | None:
        nodes, _, holding = state.position
        return self._oldest_match(self._spread(enumerate(nodes), holding, "", set()), is_late=True)

    def _oldest_match(self, attempts: Iterable[Attempt], is_late: bool) -> _Match | None:
        patterns = self._program.patterns
        return next(
            (_Match(number, patterns[at], is_late) for number, at in attempts if at in patterns), None
        )

    def _make_room(self, size: int) -> None:
        self._num_remembered += size
        if self._num_remembered > _MAX_REMEMBERED:
            for state in (self.start, *self._states.values()):
                state.moves.clear()
            self._states.clear()
            self._num_remembered = size

    def _look_behind(self, behind: tuple[int, ...]) -> frozenset[int]:
        holding: set[int] = set()
        seen: set[int] = set()
        for entry, accept in self._program.look_behinds:
            # Its nodes are numbered from `accept` to `entry`. So are those of inner ones, by now seen.
            own = behind[bisect_left(behind, accept) : bisect_right(behind, entry)]
            self._spread(enumerate([*own, entry]), holding, None, seen)
            if accept in seen:
                holding.add(accept)
        return frozenset(holding)

    def _take(self, char: str, attempts: Iterable[Attempt]) -> list[Attempt]:
        nodes = self._program.nodes
        return [
            (number, node.then)
            for number, index in attempts
            if type(node := nodes[index]) is Char and node.test(char)
        ]

    def _spread(
        self, attempts: Iterable[Attempt], holding: Set[int], next_char: str | None, seen: set[int]
    ) -> list[Attempt]:
        """Moves attempts on, in order, until each has matched or needs a character (empty at the end)."""
        nodes, settled = self._program.nodes, []
        waiting = list(attempts)[::-1]
        while waiting:
            number, index = attempt = waiting.pop()
            if index in seen:
                continue
            seen.add(index)
            node = nodes[index]
            if type(node) is Char:
                settled.append(attempt)
            elif type(node) is Fork:
                waiting += [(number, option) for option in node.options]
            elif type(node) is Behind:
                if (node.accept in holding) == node.wanted:
                    waiting.append((number, node.then))
            elif type(node) is Boundary and next_char is not None:
                if ((node.after_word in holding) != bool(node.is_word(next_char))) == node.wanted:
                    waiting.append((number, node.then))
            elif type(node) is End and next_char is not None:
                if next_char in node.before:
                    waiting.append((number, node.then))
            else:
                settled.append(attempt)
        return settled


class StopPatterns(FlatCriterion):
    """Stops at the match that ends first, from its leftmost start."""

    def __init__(self, patterns: PatternSet) -> None:
        self._patterns = patterns
        self._state = patterns.start
        self._num_chars = 0
        self._starts: list[int] = []  # where each open attempt began

    def feed(self, piece: Piece) -> Stop | None:
        state, starts, stop = self._state, self._starts, None
        end = self._num_chars + len(piece.text)
        for offset, char in enumerate(piece.text, self._num_chars):
            state, survivors, match = state.moves.get(char) or self._patterns.learn_move(state, char)
            if starts or survivors or match:
                starts = [*starts, offset]
                if match and not stop:
                    match_end = offset + (not match.is_late)
                    length = match_end - starts[match.attempt]
                    stop = Stop(overshoot=end - match_end, match_length=length, stop_reason=match.pattern)
                starts = [starts[number] for number in survivors]
        self._state, self._starts, self._num_chars = state, starts, end
        self.num_held = end - starts[0] if starts else 0
        return stop

    def finish(self) -> Stop | None:
        """The model has ended the answer, which is a word's end and a line's."""
        match = self._patterns.match_at_end(self._state)
        if match is None:
            return None
        return Stop(match_length=self._num_chars - self._starts[match.attempt], stop_reason=match.pattern)
