"""Keeps constraints off the model's reasoning, and closes the reasoning when its budget is spent."""

import math
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto

from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.engine.logits.pieces import PieceIndex
from stopline.deployments.engine.logits.rule import Constraint
from stopline.deployments.messages import THINK_CLOSE, THINK_OPEN, Reasoning
from stopline.deployments.model.vocabulary import Vocabulary

_OPEN, _CLOSE = THINK_OPEN.encode(), THINK_CLOSE.encode()
# Models leave a blank line after reasoning. Where the answer drops it, a grammar need not allow it.
_MAX_GAP_BYTES = 2


class ThinkTags:
    """The tokens of one vocabulary that play a part in opening or closing the reasoning."""

    def __init__(self, vocabulary: Vocabulary, index: PieceIndex, vocab_size: int) -> None:
        self.vocabulary = vocabulary
        pieces = vocabulary.pieces
        # These tables are indexed by how many bytes of the tag have been written.
        self.opening_ids = [
            [
                each
                for each in index.containing(_OPEN[size:])
                if (_OPEN[:size] + pieces[each]).lstrip().startswith(_OPEN)
            ]
            for size in range(len(_OPEN))
        ]
        overshoots = [
            {
                each: (_CLOSE[:size] + pieces[each]).partition(_CLOSE)[2]
                for each in index.containing(_CLOSE[size:])
            }
            for size in range(len(_CLOSE))
        ]
        self.overshooting_ids = [[each for each in rests if rests[each]] for rests in overshoots]
        self.overshooting_ids_when_stripped = [
            [each for each in rests if rests[each].strip()] for rests in overshoots
        ]
        self.gap_ids = [
            each
            for each, piece in enumerate(pieces[:vocab_size])
            if piece.isspace() and len(piece) <= _MAX_GAP_BYTES
        ]


class _Stage(Enum):
    START = auto()  # nothing yet but white space and part of `<think>`
    REASONING = auto()
    GAP = auto()  # nothing but white space since `</think>`, in an answer that drops it
    ANSWER = auto()


class ReasoningGate:
    """Follows the tags in the answer's bytes, so it does not matter how they are split into tokens."""

    def __init__(
        self,
        reasoning: Reasoning,
        tags: ThinkTags,
        constraints: Sequence[Constraint],
        premature_ids: Sequence[int],
        skip_special_tokens: bool,
        strips_leading_space: bool,
    ) -> None:
        """`premature_ids` are banned during the reasoning."""
        self._tags = tags
        self._constraints = constraints
        self._premature_ids = premature_ids
        self._hidden_ids = tags.vocabulary.special_ids if skip_special_tokens else frozenset()
        if strips_leading_space:
            self._after_reasoning, self._overshooting_ids = _Stage.GAP, tags.overshooting_ids_when_stripped
        else:
            self._after_reasoning, self._overshooting_ids = _Stage.ANSWER, tags.overshooting_ids
        self._closing_ids = reasoning.closing_ids
        self._num_tokens_left = math.inf if reasoning.max_tokens is None else reasoning.max_tokens
        self._forced_ids: deque[int] = deque()
        self._stage = _Stage.REASONING if reasoning.is_open else _Stage.START
        self._pending = b""  # the part of the stage's tag that is written, or the gap so far
        self._enforce_budget()

    @property
    def is_answering(self) -> bool:
        return self._stage is not _Stage.REASONING and not self._forced_ids

    def apply(self, edits: Edits) -> None:
        if self._forced_ids:
            edits.allow_only([self._forced_ids[0]])
        elif self._stage is _Stage.START:
            # Only a token that completes the tag is exempt: a mere "<" may be the start of an answer.
            self._constrain(edits, self._tags.opening_ids[len(self._pending)])
        elif self._stage is _Stage.REASONING:
            edits.ban(self._premature_ids)
            if self._constraints:
                # The answer must start with a token of its own, which the constraints can judge.
                edits.ban(self._overshooting_ids[len(self._pending)])
        elif self._stage is _Stage.GAP:
            self._constrain(edits, self._tags.gap_ids)
        else:
            self._constrain(edits, [])

    def advance(self, token_id: int) -> None:
        piece = self._tags.vocabulary.piece(token_id)
        if token_id in self._hidden_ids and piece not in (_OPEN, _CLOSE):
            piece = b""
        if self._forced_ids:
            self._forced_ids.popleft()
            self._stage, self._pending = self._after_reasoning, b""
        elif self._stage is _Stage.START:
            self._advance_start(token_id, (self._pending + piece).lstrip())
        elif self._stage is _Stage.REASONING:
            self._num_tokens_left -= 1
            self._advance_reasoning(self._pending + piece)
        elif self._stage is _Stage.GAP and piece.isspace():
            self._pending += piece
            if len(self._pending) >= _MAX_GAP_BYTES:
                self._stage = _Stage.ANSWER
        else:
            self._stage = _Stage.ANSWER
            self._advance_constraints(token_id)

    def _advance_start(self, token_id: int, text: bytes) -> None:
        if text.startswith(_OPEN):
            for constraint in self._constraints:
                constraint.restart()
            self._stage = _Stage.REASONING
            self._advance_reasoning(text[len(_OPEN) :])
            return
        self._pending = text
        if not _OPEN.startswith(text):
            self._stage = _Stage.ANSWER
        self._advance_constraints(token_id)

    def _advance_reasoning(self, text: bytes) -> None:
        if _CLOSE in text:
            self._stage, self._pending = self._after_reasoning, b""
            return
        last_tag = text[text.rfind(b"<") :]
        self._pending = last_tag if _CLOSE.startswith(last_tag) else b""
        self._enforce_budget()

    def _enforce_budget(self) -> None:
        if self._stage is _Stage.REASONING and self._num_tokens_left <= 0:
            self._forced_ids.extend(self._closing_ids)

    def _advance_constraints(self, token_id: int) -> None:
        for constraint in self._constraints:
            constraint.advance(token_id)

    def _constrain(self, edits: Edits, exempt_ids: Sequence[int]) -> None:
        with edits.exempting(exempt_ids):
            for constraint in self._constraints:
                constraint.apply(edits)
