"""Stop patterns, matched in one pass by a deterministic automaton that is built as the text needs it.

Every place where a match may have begun is followed at once. Where two attempts meet in one node the
older is kept, which gives the leftmost start and bounds the work by the width of the program.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from stopline.deployments.stop.base import FlatCriterion, Piece, Stop
from stopline.deployments.stop.regex_program import MAX_WIDTH, Behind, Boundary, Char, Program, Split

_MAX_REMEMBERED = 100_000  # node numbers in remembered moves; a few megabytes

Attempt = tuple[int, int]  # its number, and the node that it has reached


class _Position(NamedTuple):
    nodes: tuple[int, ...]  # of the open attempts, oldest first
    behind: tuple[int, ...]  # of the look-behinds' attempts, whose age does not matter; sorted
    holding: frozenset[int]  # the accepting nodes of the look-behinds that hold here


class _State:
    __slots__ = ("moves", "position")

    def __init__(self, position: _Position) -> None:
        self.position = position
        self.moves: dict[str, _Move] = {}


class _Move(NamedTuple):
    """Attempts are numbered as before the move; the last number is for those that begin with it."""

    target: _State
    survivors: tuple[int, ...]
    match: tuple[int, str] | None  # the attempt, and its pattern


class PatternSet:
    """The automaton, which any number of answers on one thread may share."""

    def __init__(self, patterns: Sequence[str], max_width: int = MAX_WIDTH) -> None:
        self._program = Program(patterns, max_width)
        self._states: dict[_Position, _State] = {}
        self._num_remembered = 0
        self.start = _State(_Position((), (), self._look_behind(())))

    def learn_move(self, state: _State, char: str) -> _Move:
        before, program = state.position, self._program
        looking = enumerate([*before.behind, *(entry for entry, _ in program.look_behinds)])
        behind = tuple(sorted({index for _, index in self._take(char, looking, before.holding)}))
        holding = self._look_behind(behind)

        attempts = [*enumerate(before.nodes), *((len(before.nodes), entry) for entry in program.entries)]
        attempts = self._spread(self._take(char, attempts, before.holding), holding, None, set())
        patterns = program.patterns
        match = next(((number, patterns[index]) for number, index in attempts if index in patterns), None)
        attempts = [attempt for attempt in attempts if attempt[1] not in patterns]

        self._make_room(20 + 2 * len(attempts) + len(behind) + len(holding))
        position = _Position(tuple(index for _, index in attempts), behind, holding)
        target = self._states.setdefault(position, _State(position))
        state.moves[char] = move = _Move(target, tuple(number for number, _ in attempts), match)
        return move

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

    def _take(self, char: str, attempts: Iterable[Attempt], holding: Set[int]) -> list[Attempt]:
        nodes = self._program.nodes
        return [
            (number, node.then)
            for number, index in self._spread(attempts, holding, char, set())
            if type(node := nodes[index]) is Char and node.test(char)
        ]

    def _spread(
        self, attempts: Iterable[Attempt], holding: Set[int], next_char: str | None, seen: set[int]
    ) -> list[Attempt]:
        """Moves attempts on, in order, until each has matched or needs a character."""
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
            elif type(node) is Split:
                waiting += [(number, option) for option in node.options]
            elif type(node) is Behind:
                if (node.accept in holding) == node.wanted:
                    waiting.append((number, node.then))
            elif type(node) is Boundary and next_char is not None:
                if ((node.after_word in holding) != bool(node.is_word(next_char))) == node.wanted:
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
                    length = offset + 1 - starts[match[0]]
                    stop = Stop(overshoot=end - offset - 1, match_length=length, stop_reason=match[1])
                starts = [starts[number] for number in survivors]
        self._state, self._starts, self._num_chars = state, starts, end
        self.num_held = end - starts[0] if starts else 0
        return stop
