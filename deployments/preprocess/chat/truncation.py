"""Leaves out a conversation's oldest turns until it fits the context."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from stopline.deployments.messages import ChatPrompt, PreparedPrompt
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError
from stopline.deployments.messages.notices import collecting, warn

_ANSWER_SHARE = 8  # an answer is left this fraction of the context, unless it asks for less


def prepare_truncated(
    prompt: ChatPrompt, prepare: Callable[[ChatPrompt], PreparedPrompt], max_tokens: int | None, context: int
) -> PreparedPrompt:
    """System messages and the user's last one always stay, and a call goes together with its results."""
    messages = prompt.messages
    roles = [each["role"] for each in messages]
    question = max((place for place, role in enumerate(roles) if role == "user"), default=-1)
    starts = [p for p, role in enumerate(roles) if role == ("user" if p <= question else "assistant")]
    share = context // _ANSWER_SHARE
    room = share if max_tokens is None else min(share, max_tokens)

    def keep_from(start: int) -> ChatPrompt:
        kept = [
            each for p, each in enumerate(messages) if p >= start or p == question or roles[p] == "system"
        ]
        return replace(prompt, messages=kept)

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
    with collecting():
        first = bisect_left(starts[:-1], True, key=lambda start: fitted(keep_from(start)) is not None)
    shorter = keep_from(starts[first]) if starts else prompt
    if num_dropped := len(messages) - len(shorter.messages):
        warn(f"truncation left out the oldest {num_dropped} of {len(messages)} messages")
    return prepare(shorter)
