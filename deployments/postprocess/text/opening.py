"""Sets aside what is no part of a chat answer's text: leading white space, reasoning and markers."""

import copy
from typing import NamedTuple

from stopline.deployments.messages import PreparedPrompt, Reasoning
from stopline.deployments.messages.dialect import MARKER
from stopline.deployments.model.dialect.reading.tracker import Phase, ReasoningTracker, Span, SpanKind
from stopline.deployments.stop import Piece

_NO_REASONING = Reasoning(is_open=False, is_past=True)


class Settled(NamedTuple):
    piece: Piece  # with only the answer's text left in it
    is_reasoning: bool
    reasoning: str
    half_marker: str = ""  # which is reasoning too, should the answer end on this piece


class Opening:
    """Passes on every piece, in order.

    Pieces that may begin a marker wait until that is known, so that a stop in them still ends the answer
    on the right token. Only the tracker is edited in place.
    """

    def __init__(self, prompt: PreparedPrompt) -> None:
        reasoning = prompt.reasoning or _NO_REASONING
        self._tracker = ReasoningTracker(reasoning, prompt.strips_leading_space)
        self._closer = reasoning.markers.reasoning_close
        self._half_closer = ""
        self._call_tokens = reasoning.call_tokens
        self._strips_space = prompt.strips_leading_space  # until the answer has begun
        self._is_continued = not prompt.strips_leading_space
        self._cutting_ids: tuple[int, ...] = ()
        if len(reasoning.closing_ids) == 1 or reasoning.max_tokens is not None:
            self._cutting_ids = reasoning.closing_ids[:1]
        self._waiting: tuple[tuple[Piece, int], ...] = ()  # each with the length of what the tracker was fed
        self._spans: tuple[Span, ...] = ()  # of those pieces, as far as the tracker has told
        self._space: str | None = None  # what ends the reasoning so far; None until it has begun

    @property
    def is_over(self) -> bool:
        return self._tracker.is_over and not (self._strips_space or self._call_tokens)

    @property
    def is_reasoning(self) -> bool:
        return self._tracker.phase is Phase.REASONING

    def is_cut_by(self, token_id: int) -> bool:
        """Whether the token is the closing marker, or begins one that a budget may have forced."""
        return self.is_reasoning and token_id in self._cutting_ids

    def feed(self, piece: Piece) -> list[Settled]:
        tracker = self._tracker
        text = piece.hidden if piece.hidden and tracker.reads(piece.hidden) else piece.text
        if tracker.is_over and not (self._strips_space or piece.hidden):
            return [Settled(piece, False, "")]
        self._waiting += ((piece, len(text)),)
        return self._settle(tracker.feed(text))

    def finish(self) -> list[Settled]:
        """Gives up waiting."""
        return self._settle(self._tracker.finish())

    def fork(self) -> "Opening":
        twin = copy.copy(self)
        twin._tracker = copy.copy(self._tracker)
        return twin

    def _settle(self, new_spans: list[Span]) -> list[Settled]:
        spans = [*self._spans, *(span for span in new_spans if span[1])]
        num_known = sum(len(text) for _, text in spans)
        settled = []
        for piece, length in self._waiting:
            if length > num_known:
                break
            num_known -= length
            settled.append(self._label(piece, _take(spans, length) or self._context(spans)))
        self._waiting, self._spans = self._waiting[len(settled) :], tuple(spans)
        return settled

    def _context(self, following: list[Span]) -> list[Span]:
        """A piece without text is of the kind around it."""
        return [
            (
                following[0][0]
                if following
                else SpanKind.REASONING
                if self.is_reasoning
                else SpanKind.ANSWER,
                "",
            )
        ]

    def _label(self, piece: Piece, spans: list[Span]) -> Settled:
        kinds = {kind for kind, _ in spans}
        answer = "".join(text for kind, text in spans if kind is SpanKind.ANSWER)
        thought = "".join(text for kind, text in spans if kind is SpanKind.REASONING)
        hidden = ""
        if piece.hidden and not (answer and piece.hidden in self._call_tokens):
            answer, thought, hidden = "", "", piece.hidden if kinds == {SpanKind.ANSWER} else ""
        if self._strips_space:
            answer = answer.lstrip()
            self._strips_space = not answer
        if spans[-1][0] is SpanKind.ANSWER_MARKER and not self._is_continued:
            self._strips_space = True  # for the turn's next message
        is_reasoning = not kinds <= {SpanKind.ANSWER, SpanKind.ANSWER_MARKER}
        settled = Settled(Piece(piece.token_id, answer, hidden), is_reasoning, self._trim(thought))
        closer = self._half_closer + "".join(
            text for kind, text in spans if kind is SpanKind.REASONING_CLOSER
        )
        self._half_closer = half = closer.removeprefix(self._closer)
        if half and not MARKER.search(half):
            return settled._replace(half_marker=(self._space or "") + half)
        return settled

    def _trim(self, thought: str) -> str:
        """Drops the reasoning's leading white space, and keeps back what may be its trailing."""
        if not (kept := thought.rstrip()):
            if self._space is not None:
                self._space += thought
            return ""
        released = kept.lstrip() if self._space is None else self._space + kept
        self._space = thought[len(kept) :]
        return released


def _take(spans: list[Span], length: int) -> list[Span]:
    """Removes that many characters from the start."""
    taken = []
    while length:
        kind, text = spans.pop(0)
        if len(text) > length:
            spans.insert(0, (kind, text[length:]))
        taken.append((kind, text[:length]))
        length -= len(taken[-1][1])
    return taken
