"""Stop words given as token ids."""

from collections.abc import Iterable

from stopline.deployments.stop.base import Piece, Stop
from stopline.deployments.stop.strings import StopStrings


def _spell(token_id: int) -> str:
    return f"[{token_id}]"


def spell_sequences(sequences: Iterable[Iterable[int]]) -> tuple[str, ...]:
    """Writes ids as text, so that the automaton for strings can find them."""
    return tuple("".join(map(_spell, sequence)) for sequence in sequences)


class StopSequences(StopStrings):
    """Stops after the last id of a sequence, which is the stop reason. The text is kept."""

    def feed(self, piece: Piece) -> Stop | None:
        found = super().feed(Piece(piece.token_id, _spell(piece.token_id)))
        self.num_held = 0
        return Stop(stop_reason=piece.token_id) if found else None
