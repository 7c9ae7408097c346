"""Leaves out a conversation's oldest turns until it fits the context."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from stopline.deployments.messages import ChatPrompt, PreparedPrompt
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError
from stopline.deployments.messages.notices import collecting, warn

_ANSWER_SHARE = 8  # an answer is left this fraction of the context, unless it asks for less


class Shortenings:
    """A conversation with ever more of its oldest turns left out.

    System messages and the user's last one always stay, and a call goes together with its results.
    """

    def __init__(self, prompt: ChatPrompt) -> None:
        self._prompt = prompt
        self._roles = roles = [each["role"] for each in prompt.messages]
        self._question = question = max((p for p, role in enumerate(roles) if role == "user"), default=-1)
        starts = [p for p, role in enumerate(roles) if role == ("user" if p <= question else "assistant")]
        self._starts = [0, *starts]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> ChatPrompt:
        start, messages = self._starts[number], enumerate(self._prompt.messages)
        kept = [
            each for p, each in messages if p >= start or p == self._question or self._roles[p] == "system"
        ]
        return replace(self._prompt, messages=kept)


def answer_room(max_tokens: int | None, context: int) -> int:
    share = context // _ANSWER_SHARE
    return share if max_tokens is None else min(share, max_tokens)


def prepare_truncated(
    prompt: ChatPrompt, prepare: Callable[[ChatPrompt], PreparedPrompt], max_tokens: int | None, context: int
) -> PreparedPrompt:
    room = answer_room(max_tokens, context)

    def fitted(shorter: ChatPrompt) -> PreparedPrompt | None:
        try:
            prepared = prepare(shorter)
        except RequestError as error:
            if error.failure.code != CONTEXT_OVERFLOW:
                raise
            return None
        return prepared if prepared.max_tokens >= room else None

    with collecting() as warnings:  # what is only tried warns no one
        whole = fitted(prompt)
    if whole:
        for each in warnings:
            warn(each)
        return whole
    choices, messages = Shortenings(prompt), prompt.messages
    with collecting():
        last = len(choices) - 1
        shorter = choices[bisect_left(choices, True, min(1, last), last, key=lambda each: bool(fitted(each)))]
    if num_dropped := len(messages) - len(shorter.messages):
        warn(f"truncation left out the oldest {num_dropped} of {len(messages)} messages")
    return prepare(shorter)
