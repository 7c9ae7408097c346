"""Token scores in OpenAI's two forms."""

from collections.abc import Callable, Iterator
from typing import Any

from stopline.app.api.schema.fields import token_text
from stopline.deployments.messages import Delta, ScoredToken, Token

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in, as JSON has no minus infinity

_Columns = dict[str, list[Any]]
Spell = Callable[[Token], str]


def token_id_text(token: Token) -> str:
    return f"token_id:{token.id}"


def chat_logprobs(scores: list[ScoredToken], spell: Spell) -> list[dict[str, Any]]:
    def entry(token: Token, logprob: float | None) -> dict[str, Any]:
        return {"token": spell(token), "logprob": _finite(logprob), "bytes": list(token.piece)}

    return [
        {**entry(score.token, score.logprob), "top_logprobs": [entry(*pair) for pair in score.top]}
        for score in scores
    ]


def prompt_logprobs(scores: list[ScoredToken], num_alternatives: int) -> list[dict[str, Any] | None]:
    """vLLM's form: for each token but the first, it and its alternatives by id."""

    def entries(score: ScoredToken) -> dict[str, Any]:
        ranks = {score.token.id: score.rank} | {token.id: at for at, (token, _) in enumerate(score.top, 1)}
        return {
            str(token.id): {
                "logprob": _finite(logprob),
                "rank": ranks[token.id],
                "decoded_token": token_text(token),
            }
            for token, logprob in [(score.token, score.logprob), *score.top[:num_alternatives]]
        }

    return [None if score.logprob is None else entries(score) for score in scores]


class CompletionLogprobs:
    """A request's scores as parallel lists. A choice's `text_offset` runs on from one delta to the next."""

    def __init__(self, num_alternatives: int, echoes: bool, n: int, spell: Spell) -> None:
        self._num_alternatives = num_alternatives
        self._echoes = echoes
        self._n = n
        self._spell = spell
        self._offsets: dict[int, int] = {}  # by choice
        self._echoed: dict[int, tuple[_Columns, int]] = {}  # by prompt, so that its choices share the work

    def feed(self, delta: Delta) -> _Columns:
        echo: _Columns = {}
        if self._echoes and (prompt := delta.prompt_logprobs):
            if (number := delta.index // self._n) not in self._echoed:
                self._echoed[number] = self._write(prompt, _echoed_pieces(prompt, delta.text), 0)
            echo, self._offsets[delta.index] = self._echoed[number]
        answer = delta.logprobs or []
        columns, self._offsets[delta.index] = self._write(
            answer, (score.token.piece for score in answer), self._offsets.get(delta.index, 0)
        )
        return {name: echo.get(name, []) + column for name, column in columns.items()}

    def _write(self, scores: list[ScoredToken], pieces: Iterator[bytes], offset: int) -> tuple[_Columns, int]:
        offsets = []
        for piece in pieces:
            offsets.append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # characters that begin in it
        return {
            "tokens": [self._spell(score.token) for score in scores],
            "token_logprobs": [_finite(score.logprob) for score in scores],
            "top_logprobs": [_alternatives(score, self._num_alternatives, self._spell) for score in scores],
            "text_offset": offsets,
        }, offset


def _echoed_pieces(prompt: list[ScoredToken], text: str) -> Iterator[bytes]:
    """Each prompt token's share of the echo, which lacks the BOS and the space that a tokenizer adds."""
    echo, position = text.encode(), 0
    for score in prompt:
        forms = (score.token.piece, score.token.piece.removeprefix(b" "), b"")
        piece = next(form for form in forms if echo.startswith(form, position))
        position += len(piece)
        yield piece


def _alternatives(score: ScoredToken, count: int, spell: Spell) -> dict[str, float | None] | None:
    """The likeliest tokens and the chosen one. Of two that read the same, the likelier stays."""
    if score.logprob is None:
        return None
    by_text: dict[str, float | None] = {}
    for token, logprob in [*score.top[:count], (score.token, score.logprob)]:
        by_text.setdefault(spell(token), _finite(logprob))
    return by_text


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(LOWEST_LOGPROB, logprob)
