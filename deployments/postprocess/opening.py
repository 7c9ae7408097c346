"""What comes before a chat answer proper: white space, and reasoning between think tags."""

from enum import Enum, auto

from stopline.deployments.messages import THINK_CLOSE, THINK_OPEN, PreparedPrompt
from stopline.deployments.stop import Piece


class _Phase(Enum):
    UNDECIDED = auto()  # the text so far may begin the opening tag
    REASONING = auto()
    SPACE = auto()
    ANSWER = auto()


class Opening:
    """Passes on every piece, in order, with only the answer's text left in it.

    Pieces that may begin the opening tag wait until that is known, so that a stop in them still
    ends the answer on the right token. No attribute is edited in place: `copy.copy` forks it.
    """

    def __init__(self, prompt: PreparedPrompt) -> None:
        self._strips_space = prompt.strips_leading_space
        self._phase = self._answer_phase()
        self._cutting_ids: tuple[int, ...] = ()
        if reasoning := prompt.reasoning:
            self._phase = _Phase.REASONING if reasoning.is_open else _Phase.UNDECIDED
            if len(reasoning.closing_ids) == 1 or reasoning.max_tokens is not None:
                self._cutting_ids = reasoning.closing_ids[:1]
        self._waiting: tuple[Piece, ...] = ()
        self._tag = ""  # the end of the text, which may begin the tag that is due
        self._space: str | None = None  # what ends the reasoning so far; None until it has begun

    @property
    def is_over(self) -> bool:
        return self._phase is _Phase.ANSWER

    @property
    def is_reasoning(self) -> bool:
        return self._phase is _Phase.REASONING

    def is_cut_by(self, token_id: int) -> bool:
        """Whether the token is the closing tag, or begins one that a budget may have forced."""
        return self.is_reasoning and token_id in self._cutting_ids

    def feed(self, piece: Piece) -> tuple[str, list[tuple[Piece, bool]]]:
        """New reasoning text, and the pieces now settled, each with whether it is a reasoning token."""
        if self._phase is _Phase.UNDECIDED:
            return self._decide(piece)
        if self._phase is _Phase.REASONING:
            return self._reason(piece.token_id, THINK_CLOSE if piece.hidden == THINK_CLOSE else piece.text)
        return "", [(self._strip(piece), False)]

    def finish(self) -> tuple[str, list[tuple[Piece, bool]]]:
        """Gives up waiting: half a tag is ordinary text."""
        if self._phase is _Phase.UNDECIDED:
            return "", self._release()
        tag, self._tag = self._tag, ""
        return self._trim(tag), []

    def _answer_phase(self) -> _Phase:
        return _Phase.SPACE if self._strips_space else _Phase.ANSWER

    def _decide(self, piece: Piece) -> tuple[str, list[tuple[Piece, bool]]]:
        text = (self._tag + (THINK_OPEN if piece.hidden == THINK_OPEN else piece.text)).lstrip()
        if text.startswith(THINK_OPEN):
            tag_pieces = [(Piece(each.token_id, ""), True) for each in self._waiting]
            self._phase, self._waiting, self._tag = _Phase.REASONING, (), ""
            reasoning, pieces = self._reason(piece.token_id, text.removeprefix(THINK_OPEN))
            return reasoning, tag_pieces + pieces
        if not text and not self._waiting and (self._strips_space or not piece.text):
            return "", [(Piece(piece.token_id, "", piece.hidden), False)]
        self._waiting += (piece,)
        self._tag = text
        return "", [] if THINK_OPEN.startswith(text) else self._release()

    def _release(self) -> list[tuple[Piece, bool]]:
        waiting = self._waiting
        self._phase, self._waiting, self._tag = self._answer_phase(), (), ""
        return [(self._strip(piece), False) for piece in waiting]

    def _reason(self, token_id: int, text: str) -> tuple[str, list[tuple[Piece, bool]]]:
        thought, closed, answer = (self._tag + text).partition(THINK_CLOSE)
        self._tag = ""
        if closed:
            self._phase = self._answer_phase()
            return self._trim(thought), [(self._strip(Piece(token_id, answer)), True)]
        start = thought.rfind(THINK_CLOSE[0])
        if start >= 0 and THINK_CLOSE.startswith(thought[start:]):
            thought, self._tag = thought[:start], thought[start:]
        return self._trim(thought), [(Piece(token_id, ""), True)]

    def _trim(self, thought: str) -> str:
        """Drops the reasoning's leading white space, and keeps back what may be its trailing."""
        if not (kept := thought.rstrip()):
            if self._space is not None:
                self._space += thought
            return ""
        released = kept.lstrip() if self._space is None else self._space + kept
        self._space = thought[len(kept) :]
        return released

    def _strip(self, piece: Piece) -> Piece:
        if self._phase is not _Phase.SPACE:
            return piece
        if text := piece.text.lstrip():
            self._phase = _Phase.ANSWER
        return Piece(piece.token_id, text, piece.hidden)
