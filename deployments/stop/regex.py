"""Stop patterns, matched in one pass by a deterministic automaton that is built as the text needs it.

Every place where a match may have begun is followed at once. Where two attempts meet in one node the
older is kept, which gives the leftmost start and bounds the work by the size of the program.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from deployments.stop.base import FlatCriterion, Piece, Stop
from deployments.stop.regex_program import Accept, Behind, Boundary, Char, Program, Split

_MAX_REMEMBERED = 50_000  # node numbers in remembered moves; a few megabytes

Nodes = tuple[int, ...]


class _Position(NamedTuple):
    attempts: tuple[Nodes, ...]  # the nodes that each open attempt has reached, oldest first
    behind: Nodes  # likewise for all the look-behinds, whose starts do not matter
    holding: frozenset[int]  # the accepting nodes of the look-behinds that hold here


class _State:
    __slots__ = ("moves", "position")

    def __init__(self, position: _Position) -> None:
        self.position = position
        self.moves: dict[str, _Move] = {}


class _Move(NamedTuple):
    """Attempts are numbered as before the move; the last number is the one that begins with it."""

    target: _State
    survivors: Nodes
    match: tuple[int, str] | None  # the attempt, and its pattern


class PatternSet:
    """The automaton, which any number of answers on one thread may share."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._program = Program(patterns)
        self._states: dict[_Position, _State] = {}
        self._num_remembered = 0
        self.start = _State(_Position((), (), self._look_behind(())))

    def learn_move(self, state: _State, char: str) -> _Move:
        before, program = state.position, self._program
        entries = [entry for entry, _ in program.look_behinds]
        behind = self._step([*before.behind, *entries], before.holding, char, set())
        holding = self._look_behind(behind)

        attempts, survivors, match = [], [], None
        left: set[int] = set()
        reached: set[int] = set()
        for number, nodes in enumerate([*before.attempts, program.entries]):
            nodes = self._step(nodes, before.holding, char, left)
            open_nodes, accepted = self._spread(nodes, holding, None, reached)
            if accepted and not match:
                match = number, self._pattern_of(min(accepted))
            if open_nodes:
                attempts.append(nodes)
                survivors.append(number)

        self._make_room(10 + len(behind) + len(holding) + sum(len(nodes) + 2 for nodes in attempts))
        position = _Position(tuple(attempts), behind, holding)
        target = self._states.setdefault(position, _State(position))
        self._states.setdefault(before, state)
        state.moves[char] = move = _Move(target, tuple(survivors), match)
        return move

    def _pattern_of(self, accept: int) -> str:
        node = self._program.nodes[accept]
        assert isinstance(node, Accept) and node.pattern is not None
        return node.pattern

    def _make_room(self, size: int) -> None:
        self._num_remembered += size
        if self._num_remembered > _MAX_REMEMBERED:
            for state in self._states.values():
                state.moves.clear()
            self._states.clear()
            self._num_remembered = size

    def _look_behind(self, behind: Nodes) -> frozenset[int]:
        holding: set[int] = set()
        seen: set[int] = set()
        for entry, accept in self._program.look_behinds:
            # Its nodes are numbered from `accept` to `entry`. So are those of inner ones, by now seen.
            own = behind[bisect_left(behind, accept) : bisect_right(behind, entry)]
            holding.update(self._spread([*own, entry], holding, None, seen)[1])
        return frozenset(holding)

    def _step(self, nodes: Iterable[int], holding: frozenset[int], char: str, seen: set[int]) -> Nodes:
        open_nodes, _ = self._spread(nodes, holding, char, seen)
        return tuple(sorted({node.then for node in open_nodes if node.test(char)}))

    def _spread(
        self, nodes: Iterable[int], holding: set[int] | frozenset[int], next_char: str | None, seen: set[int]
    ) -> tuple[list[Char], list[int]]:
        """The character tests and accepting nodes that `nodes` lead to without taking a character."""
        open_nodes, accepted = [], []
        waiting = list(nodes)
        while waiting:
            if (index := waiting.pop()) in seen:
                continue
            seen.add(index)
            node = self._program.nodes[index]
            if isinstance(node, Char):
                open_nodes.append(node)
            elif isinstance(node, Split):
                waiting += node.options
            elif isinstance(node, Behind):
                if (node.accept in holding) == node.wanted:
                    waiting.append(node.then)
            elif isinstance(node, Boundary):
                after_word = node.after_word in holding
                if next_char is None or (after_word != bool(node.is_word(next_char))) == node.wanted:
                    waiting.append(node.then)
            else:
                accepted.append(index)
        return open_nodes, accepted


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
