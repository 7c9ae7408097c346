"""Follows an answer into and out of its reasoning. The engine and the postprocessor each run one."""

from enum import Enum, auto

from stopline.deployments.messages import Reasoning
from stopline.deployments.messages.dialect import MARKER


class Phase(Enum):
    START = auto()  # nothing yet but white space and part of an opening marker
    REASONING = auto()
    ANSWER = auto()


class SpanKind(Enum):
    REASONING = auto()
    REASONING_OPENER = auto()
    REASONING_CLOSER = auto()
    ANSWER = auto()
    ANSWER_MARKER = auto()


Span = tuple[SpanKind, str]


class ReasoningTracker:
    """Gives back every character that it is fed, in order, once it knows of what kind it is.

    No attribute is edited in place: `copy.copy` forks it.
    """

    def __init__(self, reasoning: Reasoning, strips_leading_space: bool) -> None:
        self._markers = markers = reasoning.markers
        self._call_tokens = reasoning.call_tokens
        self._holds_space = not strips_leading_space  # which is then the answer's, unless a marker follows
        self._watched = {
            Phase.START: (markers.reasoning_open, *markers.answer_opens),
            Phase.REASONING: (markers.reasoning_close,),
            Phase.ANSWER: markers.answer_closes,
        }
        self.phase = Phase.ANSWER if reasoning.is_past else Phase.START
        if reasoning.is_open:
            self.phase = Phase.REASONING
        self.pending = ""  # the end of the text, which may begin a marker

    @property
    def is_over(self) -> bool:
        """All further text is the answer's."""
        return not self._watched[self.phase]

    def reads(self, hidden_token: str) -> bool:
        """Whether a hidden special token is to be fed as text. If not, markers pass over it."""
        if self.phase is not Phase.REASONING and hidden_token in self._call_tokens:
            return True
        beginnings = (self.pending.lstrip() + hidden_token, hidden_token)
        return any(marker.startswith(beginnings) for marker in self._watched[self.phase])

    def feed(self, text: str) -> list[Span]:
        text, self.pending = self.pending + text, ""
        spans: list[Span] = []
        while text:
            text = self._open(text, spans) if self.phase is Phase.START else self._close(text, spans)
        return spans

    def finish(self) -> list[Span]:
        """Half a marker is ordinary text, unless a whole control token shows it for what it is."""
        text, self.pending = self.pending, ""
        if self.phase is Phase.REASONING:
            return [(SpanKind.REASONING_CLOSER if MARKER.search(text) else SpanKind.REASONING, text)]
        return [(SpanKind.ANSWER_MARKER if MARKER.search(text) else SpanKind.ANSWER, text)]

    def _open(self, text: str, spans: list[Span]) -> str:
        """Returns the text that is left for the next phase, like `_close`."""
        body = text.lstrip()
        for marker in self._watched[Phase.START]:
            if body.startswith(marker):
                is_reasoning = marker == self._markers.reasoning_open
                self.phase = Phase.REASONING if is_reasoning else Phase.ANSWER
                end = len(text) - len(body) + len(marker)
                spans.append(
                    (SpanKind.REASONING_OPENER if is_reasoning else SpanKind.ANSWER_MARKER, text[:end])
                )
                return text[end:]
        if not any(marker.startswith(body) for marker in self._watched[Phase.START]):
            self.phase = Phase.ANSWER
            return text
        if body or self._holds_space:
            self.pending = text
        else:
            spans.append((SpanKind.ANSWER, text))
        return ""

    def _close(self, text: str, spans: list[Span]) -> str:
        is_reasoning = self.phase is Phase.REASONING
        markers, kind = self._watched[self.phase], SpanKind.REASONING if is_reasoning else SpanKind.ANSWER
        if found := [(text.index(marker), marker) for marker in markers if marker in text]:
            start, marker = min(found)
            spans.append((kind, text[:start]))
            spans.append((SpanKind.REASONING_CLOSER if is_reasoning else SpanKind.ANSWER_MARKER, marker))
            self.phase = Phase.START if self._markers.answer_opens else Phase.ANSWER
            return text[start + len(marker) :]
        start = min((_find_beginning(text, marker) for marker in markers), default=len(text))
        spans.append((kind, text[:start]))
        self.pending = text[start:]
        return ""


def _find_beginning(text: str, marker: str) -> int:
    """Where the longest end of the text that begins the marker starts."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
