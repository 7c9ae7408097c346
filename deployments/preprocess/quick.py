"""Which requests are prepared on the event loop, since a hop to a thread would add much to their cost."""

import math

from stopline.deployments.messages import Prompt, Request, TextPrompt, TokenPrompt

MAX_CHARACTERS = 2048  # about a millisecond of tokenizing
_CHARACTERS_A_PART = 128  # what a prompt, a message or a template's variable costs beside its text


def is_quick(request: Request) -> bool:
    """Only a little plain text is: nothing to compile, fetch or render more than once."""
    if request.output_format or request.word_bias or request.truncate_history:
        return False
    query = (request.pooling and request.pooling.query) or ""
    room = MAX_CHARACTERS - len(request.prompts) * (_CHARACTERS_A_PART + len(query))
    return room >= 0 and sum(map(_measure, request.prompts)) <= room


def _measure(prompt: Prompt) -> float:
    if isinstance(prompt, TextPrompt):
        return len(prompt.text) + len(prompt.suffix)
    if isinstance(prompt, TokenPrompt):
        return len(prompt.token_ids)
    size: float = _CHARACTERS_A_PART * (len(prompt.messages) + len(prompt.template_kwargs))
    if prompt.tools or size > MAX_CHARACTERS:
        return math.inf
    for fields in (prompt.template_kwargs, *prompt.messages):
        for value in fields.values():
            size += len(value) if isinstance(value, str) else 0 if isinstance(value, bool) else math.inf
    return size
