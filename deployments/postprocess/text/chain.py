"""One answer's way from token ids to its end: detokenize, set the opening aside, ask the criteria."""

import copy
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, msgpack

from stopline.deployments.messages import Job, PreparedPrompt
from stopline.deployments.postprocess.text.detokenizer import Detokenizer, PieceTable
from stopline.deployments.postprocess.text.opening import Opening, Settled
from stopline.deployments.stop import Criterion, Piece, Stop
from stopline.deployments.stop.registry import report_fault

Cause = Literal[
    "eos",
    "token_id",
    "token_sequence",
    "string",
    "pattern",
    "criterion",
    "format",
    "max_tokens",
    "timeout",
    "abort",
]


class Watcher(Struct, frozen=True):
    """A criterion, with what to report when it ends an answer."""

    criterion: Criterion
    cause: Cause
    name: str


class Ending(Struct, frozen=True):
    cause: Cause
    finish_reason: Literal["stop", "length"]
    stop_reason: str | int | None = None
    matched_text: str | None = None
    cut_text: str = ""


class Chain:
    """Feed it until it has an `ending`. Take its text at any time; how often changes nothing."""

    def __init__(
        self, job: Job, prompt: PreparedPrompt, table: PieceTable, watchers: Sequence[Watcher]
    ) -> None:
        self._table = table
        self._watchers = watchers
        self._detokenizer = Detokenizer(table, prompt.token_ids)
        self._opening = Opening(prompt) if prompt.reasoning or prompt.strips_leading_space else None
        self._eos_ids = job.eos_token_ids
        self.ending_ids = frozenset(job.ending_ids)
        self._min_tokens = job.sampling.min_tokens
        self._prompt_length = len(prompt.token_ids)
        self._includes_match = job.stops.include_match
        self._num_fed = 0
        self._text: list[str] = []  # not yet taken
        self._num_chars = 0  # in `_text`
        self._num_held = 0
        self._taken: list[str] = []  # kept only to explain a match that began in it
        self._keeps_taken = job.explain and self._includes_match
        self._reasoning: list[str] = []
        self.max_tokens = prompt.max_tokens
        self.num_tokens = 0  # those that count; the opening may still have a few more
        self.num_reasoning_tokens = 0
        self.ending: Ending | None = None

    def feed(self, token_id: int) -> None:
        if token_id in self.ending_ids:
            self._end_on(token_id)
            return
        if self._opening and self._opening.is_cut_by(token_id):
            self._detokenizer.drop_unfinished()
        piece = self._detokenizer.feed(token_id)
        if self._opening is None:
            self._check(piece)
        else:
            self._settle(self._opening.feed(piece))
            if self._opening.is_over:
                self._opening = None
        self._num_fed += 1
        if self._num_fed >= self.max_tokens:
            self.close("max_tokens")

    def limit_to(self, max_seq_len: int | None) -> None:
        """Ends the answer no later than where its engine's cache does."""
        if max_seq_len is not None:
            self.max_tokens = min(self.max_tokens, max_seq_len - self._prompt_length)

    def close(self, cause: Cause, stop_reason: str | None = None) -> None:
        """Ends the answer with its text so far, unless that text has ended it."""
        if self._opening and not self.ending:
            self._settle(self._opening.finish())
        self.ending = self.ending or Ending(cause, "stop" if cause == "format" else "length", stop_reason)

    def take_text(self) -> str:
        """The text since the last call that can no longer be cut."""
        num_held = 0 if self.ending else self._num_held
        num_free = self._num_chars - num_held
        if num_free <= 0:
            return ""
        text = "".join(self._text)
        self._text, self._num_chars = [text[num_free:]], num_held
        if self._keeps_taken:
            self._taken.append(text[:num_free])
        return text[:num_free]

    def take_reasoning(self) -> str:
        if not self._reasoning:
            return ""
        reasoning, self._reasoning = "".join(self._reasoning), []
        return reasoning

    def fork(self) -> "Chain":
        twin = copy.copy(self)
        twin._detokenizer = copy.copy(self._detokenizer)
        twin._opening = self._opening and self._opening.fork()
        twin._text, twin._taken = self._text.copy(), self._taken.copy()
        twin._reasoning = self._reasoning.copy()
        twin._watchers = watchers = []
        for watcher in self._watchers:
            try:
                watchers.append(Watcher(watcher.criterion.fork(), watcher.cause, watcher.name))
            except Exception as error:
                raise report_fault(watcher.name, error) from error
        return twin

    def _settle(self, settled: list[Settled]) -> None:
        for piece, is_reasoning, reasoning, half_marker in settled:
            if self.ending:
                return
            self.num_reasoning_tokens += is_reasoning
            self._check(piece)
            if reasoning := reasoning + half_marker if self.ending else reasoning:
                self._reasoning.append(reasoning)

    def _check(self, piece: Piece) -> None:
        self.num_tokens += 1
        self._text.append(piece.text)
        self._num_chars += len(piece.text)
        first, num_held = None, 0
        for watcher in self._watchers:
            try:
                stop = watcher.criterion.feed(piece)
                if stop is not None:
                    # Answers share frames, so a value that cannot be sent must fail here, and alone.
                    stop = msgpack.decode(msgpack.encode(stop), type=Stop)
                    rank = self._rank(stop, piece)
                    if first is None or rank > first[0]:
                        first = rank, stop, watcher
                if watcher.criterion.num_held > num_held:
                    num_held = watcher.criterion.num_held
            except Exception as error:
                raise report_fault(watcher.name, error) from error
        if not self._includes_match:  # an included match is sent whether or not it completes
            self._num_held = num_held
        if first and self.num_tokens > self._min_tokens:
            self._end_at(first[1], first[2], piece)

    def _rank(self, stop: Stop, piece: Piece) -> tuple[int, int, bool]:
        """Of several stops in one piece the earliest wins, then the longest, then a match over a cut."""
        num_cut = stop.overshoot + (0 if self._includes_match else stop.match_length)
        if not (0 <= stop.overshoot <= len(piece.text) and 0 <= num_cut <= self._num_held + len(piece.text)):
            raise ValueError(
                f"{stop} cuts text that is not in this piece and that num_held did not keep back"
            )
        return stop.overshoot, stop.match_length, stop.finish_reason == "stop"

    def _end_at(self, stop: Stop, watcher: Watcher, piece: Piece) -> None:
        text = "".join(self._text)
        match_end = len(text) - stop.overshoot
        end = match_end if self._includes_match else max(0, match_end - stop.match_length)
        self._text, self._num_chars = [text[:end]], end
        stop_reason = watcher.name if stop.stop_reason is None else stop.stop_reason
        matched = None
        if watcher.cause == "string":
            matched = str(stop_reason)
        elif stop.match_length:
            matched = "".join([*self._taken, text[:match_end]])[-stop.match_length :]
        self.ending = Ending(
            watcher.cause, stop.finish_reason, stop_reason, matched, text[end:] + piece.hidden
        )

    def _end_on(self, token_id: int) -> None:
        """An ending id adds no text, but a special one may complete a stop string begun before it."""
        is_reasoning = self._opening is not None and self._opening.is_reasoning
        if self._opening:
            self._settle(self._opening.finish())
            if self.ending:
                return
        self.num_tokens += 1
        piece = Piece(token_id, "", self._table.vocabulary.spell(token_id))
        if token_id in self._table.vocabulary.special_ids and not is_reasoning:
            for watcher in self._watchers:
                stop = watcher.criterion.feed(piece) if watcher.cause == "string" else None
                if stop and stop.stop_reason != piece.hidden:
                    self._end_at(stop, watcher, piece)
                    return
        if token_id in self._eos_ids:
            self.ending = Ending("eos", "stop", cut_text=piece.hidden)
        else:
            self.ending = Ending("token_id", "stop", token_id, cut_text=piece.hidden)
