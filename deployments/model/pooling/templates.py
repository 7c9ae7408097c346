"""Puts a text, or a query and a document, into the form on which an embedder or a reranker was trained."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, TypeVar

from tokenizers import normalizers

from stopline.deployments.messages.errors import RequestError, StartupError, one_line
from stopline.deployments.model.pooling.config import PoolerConfig
from stopline.deployments.model.tokenizer.loading import AnyTokenizer, encode_texts

Items = TypeVar("Items", str, list[int])

_SLICE = 64  # texts tokenized at a time, so that a refusal comes before most of the work
_CHARACTERS_PER_TOKEN = 8  # more than nearly any text has
_TOKENS_CHANGED_BY_CLIPPING = 64
_PROBES = ("0", "1 2 3 4")


class EncodedInput(NamedTuple):
    token_ids: list[int]  # truncated to the limit
    type_ids: list[int]  # empty if the model takes none
    length: int  # before truncation. A huge text is counted only until it is well past the limit
    is_counted: bool = True


class Truncation(NamedTuple):
    limit: int
    keeps_end: bool = False

    def apply(self, items: Items) -> Items:
        return items[max(0, len(items) - self.limit) :] if self.keeps_end else items[: self.limit]

    def to(self, limit: int) -> "Truncation":
        return self._replace(limit=limit)

    def beside(self, num_fixed: int) -> "Truncation":
        """For the text between the model's own tokens. Raises `RequestError`."""
        if self.limit <= num_fixed:
            raise RequestError(
                f"a limit of {self.limit} tokens leaves no room beside the model's own {num_fixed}",
                "truncate_prompt_tokens",
            )
        return self.to(self.limit - num_fixed)


class InputTemplate(Protocol):
    """Thread-safe."""

    def encode(
        self,
        texts: Sequence[str],
        query: str | None,
        prompt: str,
        truncation: Truncation,
        role: str | None = None,
    ) -> Iterator[EncodedInput]: ...

    def find_edges(self) -> tuple[list[int], list[int]]:
        """The ids before and after a single text."""

    def count_prompt(self, prompt: str) -> int:
        """How many of an input's first tokens are the prompt's."""


class TextEncoder:
    def __init__(self, tokenizer: AnyTokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return encode_texts(self._tokenizer, texts)

    def clip(self, text: str, truncation: Truncation) -> str:
        """The text, or a part of it that has all the tokens that truncation keeps, and more."""
        enough = truncation.limit + _TOKENS_CHANGED_BY_CLIPPING
        size = enough * _CHARACTERS_PER_TOKEN
        while size < len(text) and len(self.encode([truncation.to(size).apply(text)])[0]) <= enough:
            size *= 4
        return truncation.to(size).apply(text)

    def shorten(self, text: str, truncation: Truncation) -> str:
        """The text of the tokens that truncation keeps."""
        text = self.clip(text, truncation)
        if self._backend is None:
            (ids,) = self.encode([text])
            return text if len(ids) <= truncation.limit else self._tokenizer.decode(truncation.apply(ids))
        spans = self._backend.encode_batch([text], add_special_tokens=False)[0].offsets
        if len(spans) <= truncation.limit:
            return text
        return (
            text[spans[-truncation.limit][0] :]
            if truncation.keeps_end
            else text[: spans[truncation.limit - 1][1]]
        )


class _SpecialTokens:
    """The special tokens and token types that a tokenizer puts around one text or two."""

    def __init__(self, tokenizer: AnyTokenizer, num_texts: int, add_special_tokens: bool) -> None:
        probes = ["a", "b"][:num_texts]
        whole = tokenizer(*probes, add_special_tokens=add_special_tokens)
        ids, types = whole["input_ids"], whole.get("token_type_ids")
        self._has_types = types is not None and any(types)
        types = types or [0] * len(ids)
        self.gaps: list[tuple[list[int], list[int]]] = []
        self._text_types: list[int] = []
        end = 0
        for bare in TextEncoder(tokenizer).encode(probes):
            start = ids.index(bare[0], end)
            self.gaps.append((ids[end:start], types[end:start]))
            self._text_types.append(types[start])
            end = start + len(bare)
        self.gaps.append((ids[end:], types[end:]))
        self.size = sum(len(gap) for gap, _ in self.gaps)

    def fill(self, texts: list[list[int]]) -> tuple[list[int], list[int]]:
        ids, types = map(list, self.gaps[0])
        for text, kind, (gap, gap_types) in zip(texts, self._text_types, self.gaps[1:], strict=True):
            ids += text + gap
            types += [kind] * len(text) + gap_types
        return ids, types if self._has_types else []


class PlainInputTemplate:
    """The tokenizer's own special tokens, which truncation leaves in place."""

    def __init__(self, tokenizer: AnyTokenizer, add_special_tokens: bool = True) -> None:
        self._encoder = TextEncoder(tokenizer)
        self._special_ids = frozenset(tokenizer.all_special_ids)
        self._single, self._pair = (_SpecialTokens(tokenizer, count, add_special_tokens) for count in (1, 2))

    def encode(
        self,
        texts: Sequence[str],
        query: str | None,
        prompt: str,
        truncation: Truncation,
        role: str | None = None,
    ) -> Iterator[EncodedInput]:
        special, encoder = self._single if query is None else self._pair, self._encoder
        room = truncation.beside(special.size)
        first, is_first_whole = [], True
        if query is not None:
            clipped = encoder.clip(prompt + query, truncation)
            first, is_first_whole, prompt = encoder.encode([clipped]), clipped == prompt + query, ""
        for start in range(0, len(texts), _SLICE):
            wholes = [prompt + text for text in texts[start : start + _SLICE]]
            starts = [encoder.clip(text, truncation) for text in wholes]
            for whole, clipped, ids in zip(wholes, starts, encoder.encode(starts), strict=True):
                parts = [*first, ids]
                length = special.size + sum(map(len, parts))
                yield EncodedInput(
                    *special.fill(_truncate_pair(parts, room)), length, is_first_whole and clipped == whole
                )

    def find_edges(self) -> tuple[list[int], list[int]]:
        (opening, _), (ending, _) = self._single.gaps
        return opening, ending

    def count_prompt(self, prompt: str) -> int:
        ids, _ = self._single.fill(self._encoder.encode([prompt]))
        return len(ids) - bool(ids and ids[-1] in self._special_ids)


class ChatInputTemplate:
    """The model's chat template. Truncation keeps the template's end, since that is what gets pooled."""

    def __init__(self, tokenizer: AnyTokenizer, pooler: PoolerConfig) -> None:
        self._tokenizer = tokenizer
        self._encoder = TextEncoder(tokenizer)
        self._has_parts = pooler.messages == "structured"
        self._options = pooler.template_options

    def encode(
        self,
        texts: Sequence[str],
        query: str | None,
        prompt: str,
        truncation: Truncation,
        role: str | None = None,
    ) -> Iterator[EncodedInput]:
        encoder = self._encoder
        first = query and encoder.clip(query, truncation)
        opening, ending = self._compare([(text, query and text) for text in _PROBES], prompt, role)
        if truncation.keeps_end and first:  # the document gives way before the query does
            with_query, _ = self._compare([(text, first) for text in _PROBES], prompt, role)
            opening = with_query if len(with_query) + len(ending) < truncation.limit else opening
        opening = opening if truncation.keeps_end else []
        room = truncation.beside(len(opening) + len(ending))
        for start in range(0, len(texts), _SLICE):
            wholes = texts[start : start + _SLICE]
            parts = [encoder.clip(text, truncation) for text in wholes]
            encoded = encoder.encode([self.render(text, first, prompt, role) for text in parts])
            for whole, clipped, ids in zip(wholes, parts, encoded, strict=True):
                inner = ids[len(opening) : len(ids) - len(ending)]
                kept = ids if len(ids) <= truncation.limit else opening + room.apply(inner) + ending
                yield EncodedInput(kept, [], len(ids), first == query and clipped == whole)

    def find_edges(self) -> tuple[list[int], list[int]]:
        return self._compare([(text, None) for text in _PROBES], "", None)

    def _compare(
        self, inputs: list[tuple[str, str | None]], prompt: str, role: str | None
    ) -> tuple[list[int], list[int]]:
        """The ids that two inputs begin with alike, and those that they end with."""
        one, other = self._encoder.encode([self.render(*each, prompt, role) for each in inputs])
        return _shared_start(one, other), _shared_start(one[::-1], other[::-1])[::-1]

    def count_prompt(self, prompt: str) -> int:
        return 0

    def render(self, text: str, query: str | None, prompt: str, role: str | None = None) -> str:
        turns = [("user", text)] if query is None else [("query", query), ("document", text)]
        messages: list[dict[str, Any]] = [
            {"role": speaker, "content": [{"type": "text", "text": said}] if self._has_parts else said}
            for speaker, said in ([("system", prompt)] if prompt else []) + turns
        ]
        task = {"task": role} if role in ("query", "document") else {}
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **task | self._options)


def choose_input_template(tokenizer: AnyTokenizer, pooler: PoolerConfig, takes_pairs: bool) -> InputTemplate:
    """Also gives the tokenizer the checkpoint's lower-casing. Raises `StartupError`."""
    if pooler.lower_case:
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            raise StartupError("do_lower_case is not supported with a tokenizer that is Python code")
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    is_optional = pooler.messages == "if templated" and pooler.output != "text-generation"
    if pooler.messages == "never" or (is_optional and not tokenizer.chat_template):
        return PlainInputTemplate(tokenizer)
    template, probes = ChatInputTemplate(tokenizer, pooler), ["ProbeText", *["ProbeQuery"] * takes_pairs]
    try:
        shown = template.render(probes[0], probes[1] if takes_pairs else None, pooler.default_prompt)
    except Exception as error:  # a template can raise anything
        problem = one_line(error)
    else:
        if all(probe in shown for probe in probes):
            return template
        problem = "it leaves one out"
    if is_optional:  # the template is left over from the model that this one was made from
        return PlainInputTemplate(tokenizer)
    roles = "the roles query and document" if takes_pairs else "the role user"
    raise StartupError(f"the model needs a chat template that shows {roles} ({problem}): set chat_template")


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _truncate_pair(parts: list[list[int]], room: Truncation) -> list[list[int]]:
    """Takes from the longer part first, as transformers' `longest_first` does."""
    if len(parts) == 1:
        return [room.apply(parts[0])]
    first, second = parts
    if len(first) > len(second):
        return _truncate_pair([second, first], room)[::-1]
    first = room.to(max(room.limit // 2, room.limit - len(second))).apply(first)
    return [first, room.to(room.limit - len(first)).apply(second)]
