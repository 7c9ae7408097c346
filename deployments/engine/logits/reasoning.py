"""Keeps constraints off the reasoning and its markers, and closes the reasoning when its budget is spent."""

import math
from codecs import utf_8_decode
from collections import defaultdict, deque
from collections.abc import Sequence

from stopline.deployments.engine.logits.edits import Constraint, Edits
from stopline.deployments.engine.logits.grammar import Grammar
from stopline.deployments.engine.logits.pieces import PieceIndex
from stopline.deployments.messages import SequenceRequest
from stopline.deployments.messages.dialect import MARKER, Markers
from stopline.deployments.model.dialect.reading.tracker import Phase, ReasoningTracker, SpanKind
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary

# Models leave a blank line after a marker. Where the answer drops it, a grammar need not allow it.
_MAX_GAP_BYTES = 2

_Table = dict[bytes, list[int]]  # token ids, by the part of a marker that has been written


class MarkerTokens:
    """The tokens of one vocabulary that play a part in a dialect's markers."""

    def __init__(self, markers: Markers, vocabulary: Vocabulary, index: PieceIndex, vocab_size: int) -> None:
        self.vocabulary = vocabulary
        self._index = index
        self._has_answer_markers = bool(markers.answer_opens)
        self.reasoning_openers = self._openers([markers.reasoning_open], may_overshoot=True)
        self.answer_openers = self._openers(markers.answer_opens, may_overshoot=False)
        closer = markers.reasoning_close.encode()
        rests = {closer[:size]: self._completing(closer, size) for size in range(len(closer))}
        # Tokens that close the reasoning and go on into the answer; and those that bring more than space.
        self.overshooters = {written: [i for i in ids if ids[i][1]] for written, ids in rests.items()}
        self.wordy_overshooters = {
            written: [i for i in ids if ids[i][1].strip()] for written, ids in rests.items()
        }
        self.gap_ids = [
            each
            for each, piece in enumerate(vocabulary.pieces[:vocab_size])
            if piece.isspace() and len(piece) <= _MAX_GAP_BYTES
        ]

    def _completing(self, marker: bytes, size: int) -> dict[int, tuple[bytes, bytes]]:
        """Tokens that complete the marker after `size` bytes of it, with the text before and after it."""
        found = {}
        for each in self._index.containing(marker[size:]):
            before, whole, after = (marker[:size] + self.vocabulary.pieces[each]).partition(marker)
            if whole:
                found[each] = before, after
        return found

    def _openers(self, markers: Sequence[str], may_overshoot: bool) -> _Table:
        """Tokens that are surely part of a marker. A mere "<" may be the start of an answer."""
        table: _Table = defaultdict(list)
        for marker in map(str.encode, markers):
            for size in range(len(marker)):
                ids = table[marker[:size]]
                for each, (before, after) in self._completing(marker, size).items():
                    ids += [each] * (not before.strip() and (may_overshoot or not after.strip()))
                for end in range(size + 1, len(marker)):
                    if self._has_answer_markers or MARKER.search(marker[:end].decode(errors="ignore")):
                        ids += self._index.spelling(marker[size:end])
                        ids += [] if size else self._index.spelling(b" " + marker[:end])
        return dict(table)


class ReasoningGate:
    """Follows the answer with the tracker that the postprocessor has, so the two agree on where it begins."""

    def __init__(
        self,
        request: SequenceRequest,
        tokens: MarkerTokens,
        constraints: Sequence[Constraint],
        grammar: Grammar | None,
    ) -> None:
        """`grammar` is one of the constraints."""
        assert request.reasoning is not None
        self._reasoning = reasoning = request.reasoning
        self._tokens = tokens
        self._constraints = constraints
        self._grammar = grammar
        self._tracker = ReasoningTracker(reasoning, request.strips_leading_space)
        self._hidden_ids = tokens.vocabulary.special_ids if request.skip_special_tokens else frozenset()
        # An answer that has to fit a grammar may not end before it has begun.
        self._premature_ids = () if grammar is None else request.ending_ids
        self._overshooters = (
            tokens.wordy_overshooters if request.strips_leading_space else tokens.overshooters
        )
        self._max_gap = _MAX_GAP_BYTES if request.strips_leading_space else 0
        # How many more bytes of white space the constraints are spared.
        self._gap = (
            min(len(reasoning.markers.lead), self._max_gap) if self._tracker.phase is Phase.START else 0
        )
        self._unfinished = b""  # the start of a character
        self._num_tokens_left = math.inf if reasoning.max_tokens is None else reasoning.max_tokens
        self._is_spent = False
        self._forced_ids: deque[int] = deque()
        self._enforce_budget()

    @property
    def is_answering(self) -> bool:
        return self._tracker.phase is not Phase.REASONING and not self._forced_ids

    def apply(self, edits: Edits) -> None:
        written = self._tracker.pending.lstrip().encode() + self._unfinished
        if self._forced_ids:
            edits.allow_only([self._forced_ids[0]])
        elif self._tracker.phase is Phase.REASONING:
            edits.ban(self._premature_ids)
            if self._constraints:  # the answer must start with a token of its own, which they can judge
                edits.ban(self._overshooters.get(written, self._overshooters[b""]))
        elif self._tracker.phase is Phase.START:
            self._apply_at_start(edits, written)
        else:
            self._constrain(edits, [])

    def advance(self, token_id: int) -> None:
        was, piece = self._tracker.phase, self._tokens.vocabulary.piece(token_id)
        kinds = (
            set() if self._tracker.is_over else {kind for kind, _ in self._tracker.feed(self._text(token_id))}
        )
        if self._forced_ids:
            self._forced_ids.popleft()
        elif was is Phase.REASONING:
            self._num_tokens_left -= 1
        elif self._gap > 0 and piece.isspace():
            self._gap -= len(piece)
        else:
            self._gap = 0
            for constraint in self._constraints:
                constraint.advance(token_id)
        if was is not Phase.ANSWER and kinds - {SpanKind.REASONING, SpanKind.ANSWER}:
            self._gap = self._max_gap
            for constraint in self._constraints:
                constraint.restart()
        self._enforce_budget()

    def _text(self, token_id: int) -> str:
        vocabulary = self._tokens.vocabulary
        if token_id in self._hidden_ids:
            spelled = vocabulary.spell(token_id)
            return spelled if self._tracker.reads(spelled) else ""
        data = self._unfinished + vocabulary.piece(token_id)
        text, num_used = utf_8_decode(data, "replace", False)
        self._unfinished = data[num_used:]
        return text

    def _apply_at_start(self, edits: Edits, written: bytes) -> None:
        to_reasoning = self._tokens.reasoning_openers.get(written, [])
        to_answer = self._tokens.answer_openers.get(written, [])
        if self._is_spent:  # or the model could open its reasoning again and again
            edits.ban([each for each in to_reasoning if each not in to_answer])
            to_reasoning = []
        openers = to_reasoning + ([] if self._reasoning.must_call else to_answer)
        if self._grammar and self._grammar.has_failed and openers:  # on a marker, which must now be finished
            edits.allow_only(openers)
        else:
            self._constrain(edits, openers)

    def _enforce_budget(self) -> None:
        if self._tracker.phase is Phase.REASONING and self._num_tokens_left <= 0 and not self._forced_ids:
            self._forced_ids.extend(self._reasoning.closing_ids)
            self._is_spent, self._unfinished = True, b""

    def _constrain(self, edits: Edits, exempt_ids: list[int]) -> None:
        with edits.exempting(exempt_ids + self._tokens.gap_ids if self._gap > 0 else exempt_ids):
            for constraint in self._constraints:
                constraint.apply(edits)
