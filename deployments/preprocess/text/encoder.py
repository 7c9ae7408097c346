"""Text to token ids, with exactly one BOS and at a cost that the context length bounds."""

from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.tokenizer.loading import AnyTokenizer, encode_texts
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.preprocess.workers.cancellation import raise_if_cancelled

_CHUNK_CHARS = 2**16
_LIKELY_CHARS_A_TOKEN = 6  # at most; English has 4 to 5
_MAX_TOKENS_ADDED_BY_A_SPLIT = 64


class TooManyTokens(Exception):
    """`size` says how many in words, since a huge text is not counted to its end."""

    def __init__(self, size: str) -> None:
        self.size = size


class PromptEncoder:
    """Thread-safe: it never changes the tokenizer."""

    def __init__(self, tokenizer: AnyTokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._start_ids = self._find_start_ids()
        self._start_text = b"".join(map(vocabulary.piece, self._start_ids)).decode()

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, with nothing added."""
        raise_if_cancelled()
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the text has a lone surrogate, which is not a character") from None
        return encode_texts(self._tokenizer, [text])[0]

    def encode_prompt(self, text: str, *, add_start: bool, limit: int) -> list[int]:
        """Raises `TooManyTokens` above `limit`. Never appends an EOS, which would end the text unasked."""
        self._refuse_if_huge(text, limit)
        ids = self._encode_with_start(text) if add_start and self._start_ids else self.encode(text)
        if len(ids) > limit:
            raise TooManyTokens(f"{len(ids)} tokens")
        return ids

    def encode_end(self, text: str, *, add_start: bool, count: int) -> list[int]:
        """The last `count` tokens of the prompt, or all that it has. A BOS stays first, and counts."""
        start = self._start_ids if add_start else []
        num_chars = max(_CHUNK_CHARS, 4 * count)
        while True:
            end = text[-num_chars:]
            ids = self._encode_with_start(end) if start else self.encode(end)
            if len(end) == len(text) or len(ids) > count + _MAX_TOKENS_ADDED_BY_A_SPLIT:
                break
            num_chars *= 2
        if len(ids) <= count:
            return ids
        start = start[: count - 1]  # the last token always stays
        return start + ids[len(start) - count :]

    def _encode_with_start(self, text: str) -> list[int]:
        start, size = self._start_ids, len(self._start_ids)
        is_spelled = bool(self._start_text) and text.lstrip().startswith(self._start_text)
        if is_spelled:
            text = text.lstrip()
        # Repeats are dropped as ids: cutting the text would make SentencePiece add a space to what follows.
        ids, skipped = self.encode(text), 0
        while ids[skipped : skipped + size] == start:
            skipped += size
        if is_spelled and not skipped:  # a Python tokenizer may read its own `<s>` or `[gMASK]sop` as text
            return start + self.encode(text.removeprefix(self._start_text))
        return start + ids[skipped:]

    def _refuse_if_huge(self, text: str, limit: int) -> None:
        """Counts a chunk at a time, since tokenizing takes about a hundred bytes a character.

        As much as a prompt that fits is likely to have goes uncounted, or it would be tokenized twice.
        """
        count = 0
        for offset in range(0, len(text) - max(_CHUNK_CHARS, _LIKELY_CHARS_A_TOKEN * limit), _CHUNK_CHARS):
            count += len(self.encode(text[offset : offset + _CHUNK_CHARS])) - _MAX_TOKENS_ADDED_BY_A_SPLIT
            if count > limit:
                raise TooManyTokens(f"more than {count} tokens ({len(text)} characters)")

    def _find_start_ids(self) -> list[int]:
        """What the tokenizer puts before every text: usually BOS or nothing."""
        bare = self.encode("a")
        if self._backend is None:
            wrapped = self._tokenizer.build_inputs_with_special_tokens(list(bare))
        else:
            wrapped = self._backend.encode("a").ids
        return wrapped[: wrapped.index(bare[0])]
