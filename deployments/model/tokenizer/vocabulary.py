"""Each token's bytes, which make detokenizing a table look-up and a UTF-8 decoder."""

import codecs
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.tokenizer.loading import (
    AnyTokenizer,
    encode_texts,
    load_tokenizer,
    unlisted_special_tokens,
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE writes printable Latin-1 bytes as themselves, and the rest as U+0100 onwards.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


@dataclass(frozen=True, repr=False)
class Vocabulary:
    pieces: list[bytes]  # what each token adds in mid-text; special tokens spelled out
    special_ids: frozenset[int]
    strips_first_space: bool  # the first visible token of a text loses its leading space
    encode: Callable[[str], list[int]] | None = None  # only on request: it holds the whole tokenizer

    def piece(self, token_id: int) -> bytes:
        """Empty beyond the table: an embedding often has more rows than there are tokens."""
        return self.pieces[token_id] if 0 <= token_id < len(self.pieces) else b""

    def spell(self, token_id: int) -> str:
        return self.piece(token_id).decode(errors="replace")

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """A whole text. A character cut short by the end is dropped; an invalid byte becomes U+FFFD."""
        data = b"".join(self.piece(i) for i in ids if not (skip_special_tokens and i in self.special_ids))
        if self.strips_first_space:
            data = data.removeprefix(b" ")
        return codecs.getincrementaldecoder("utf-8")("replace").decode(data)

    @classmethod
    def from_tokenizer(cls, tokenizer: AnyTokenizer) -> "Vocabulary":
        tokens: dict[int, str | bytes] = {i: token for token, i in tokenizer.get_vocab().items()}
        added = dict(tokenizer.added_tokens_decoder)
        special = {i: token.content for i, token in added.items() if token.special}
        special |= {i: name for name, i in unlisted_special_tokens(tokenizer).items()}
        special |= {i: tokens[i] for i in tokenizer.all_special_ids if i in tokens and i not in special}

        spell = _find_spelling(tokenizer)
        # Added tokens are stored as plain text, except that SentencePiece's still write spaces its way.
        plain = (
            special if spell is _spell_sentencepiece else {i: t.content for i, t in added.items()} | special
        )
        pieces = [b""] * (max(tokens.keys() | plain.keys()) + 1)
        for i, token in (tokens | plain).items():
            if isinstance(token, bytes):
                pieces[i] = token
            else:
                pieces[i] = token.encode() if i in plain else spell(token)

        word = next((i for i, piece in enumerate(pieces) if piece[:1] == b" " and piece[1:].isalpha()), None)
        word = pieces.index(b" ") if word is None else word
        decoded = tokenizer.decode([word], clean_up_tokenization_spaces=False)
        return cls(pieces, frozenset(special), strips_first_space=not decoded.startswith(" "))


def load_vocabulary(config: ModelConfig, with_encoder: bool = False) -> Vocabulary:
    tokenizer = load_tokenizer(config)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    if not with_encoder:
        return vocabulary
    return replace(vocabulary, encode=lambda text: encode_texts(tokenizer, [text])[0])


def _find_spelling(tokenizer: AnyTokenizer) -> Callable[[str], bytes]:
    """Tells the tokenizer's family by how it writes a space."""
    written = "".join(token for token in tokenizer.tokenize("a a") if isinstance(token, str))
    if "▁" in written:
        return _spell_sentencepiece
    if "Ġ" in written:
        return _spell_byte_level
    if " " in written or not written:  # tiktoken's tokens are bytes already
        return str.encode
    raise StartupError(f"{type(tokenizer).__name__} is neither byte-level BPE, SentencePiece nor tiktoken")


def _spell_sentencepiece(token: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").encode()


def _spell_byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # a marker that was written into the vocabulary as plain text
        return token.encode()
