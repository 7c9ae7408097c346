"""What a criterion is shown, and what it may answer."""

import copy
from typing import Literal

from msgspec import Struct


class Piece(Struct, frozen=True, gc=False):
    """One new token, and the whole characters that it adds to the answer.

    `text` is empty for reasoning, for dropped leading white space, for part of a character and for a
    hidden special token. The last has its spelling in `hidden`.
    """

    token_id: int
    text: str
    hidden: str = ""


class Stop(Struct, frozen=True, kw_only=True):
    """Ends the answer. By default it ends after the current piece, with all its text kept."""

    overshoot: int = 0  # characters at the end of the piece that lie past the stop; always cut
    match_length: int = 0  # characters before those; cut unless the request includes the match
    finish_reason: Literal["stop", "length"] = "stop"
    stop_reason: str | int | None = None  # unset, the name that the criterion was chosen by


class Criterion:
    """Watches one answer. The constructor's annotated parameters are a request's arguments."""

    num_held: int = 0
    """How many of the latest characters may yet be part of a match. A stream keeps them back."""

    timeout_s: float | None = None
    """Ends the answer this long after the request arrived, whether or not tokens are coming."""

    def feed(self, piece: Piece) -> Stop | None:
        """Takes in the whole piece and returns the first stop in it.

        A stop within `min_tokens` is ignored, so more pieces may follow one.
        """
        return None

    def fork(self) -> "Criterion":
        """An independent copy, for a beam that branches."""
        return copy.deepcopy(self)


class FlatCriterion(Criterion):
    """A criterion that replaces its attributes and never edits them, so that copies can share them."""

    def fork(self) -> Criterion:
        return copy.copy(self)
