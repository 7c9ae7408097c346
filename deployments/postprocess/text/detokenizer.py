"""Token ids to whole characters, in constant time a token.

The tokenizers library's `DecodeStream` is not used. It tells an unfinished character by a final U+FFFD,
so it keeps back the good text before one (and loses it if the answer ends there), and it re-decodes all
that it keeps back on every step. Python-only tokenizers have no such stream at all.
"""

from codecs import utf_8_decode
from collections.abc import Sequence
from itertools import islice

from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.stop import Piece

_MAX_UNFINISHED_BYTES = 3


class PieceTable:
    """How a vocabulary's tokens read, given which of them are hidden. Answers share it."""

    def __init__(self, vocabulary: Vocabulary, hidden_ids: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.hidden_ids = hidden_ids
        self.whole: dict[int, Piece] = {}  # tokens met so far that begin and end between characters


class Detokenizer:
    """Gives the text that each new token adds to the prompt. A character never finished is never given."""

    __slots__ = ("_drops_space", "_table", "_unfinished")

    def __init__(self, table: PieceTable, prompt_ids: Sequence[int]) -> None:
        self._table = table
        visible = (token_id for token_id in reversed(prompt_ids) if token_id not in table.hidden_ids)
        last_pieces = list(islice(filter(None, map(table.vocabulary.piece, visible)), _MAX_UNFINISHED_BYTES))
        tail = b"".join(reversed(last_pieces))
        self._unfinished = tail[utf_8_decode(tail, "replace", False)[1] :]
        self._drops_space = table.vocabulary.strips_first_space and not tail

    def feed(self, token_id: int) -> Piece:
        table = self._table
        is_plain = not (self._unfinished or self._drops_space)
        if is_plain and (piece := table.whole.get(token_id)) is not None:
            return piece
        if token_id in table.hidden_ids:
            return Piece(token_id, "", table.vocabulary.spell(token_id))
        data = self._unfinished + table.vocabulary.piece(token_id)
        if self._drops_space and data:
            data, self._drops_space = data.removeprefix(b" "), False
        text, num_used = utf_8_decode(data, "replace", False)
        self._unfinished = data[num_used:]
        piece = Piece(token_id, text)
        if is_plain and not self._unfinished:
            table.whole[token_id] = piece
        return piece

    def drop_unfinished(self) -> None:
        self._unfinished = b""
