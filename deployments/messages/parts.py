"""Parts of a message that are not text, and the notes that stand for them before a model that cannot see."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from stopline.deployments.messages import ChatPrompt, ImagePart, Prompt
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import warn


def leave_out(kind: str, field: str, is_new: bool) -> str:
    """The note for a part that cannot be shown. One that the user has only just sent is refused instead."""
    if is_new:
        raise RequestError(f"{field}.type must be text for this model, not {kind!r}", f"{field}.type")
    warn(f"content of the type {kind!r} cannot be shown to the model, which gets a note in its place")
    return f"[{kind} omitted: it cannot be shown]"


def restore_images(prompt: Prompt) -> None:
    """For a prompt from another process: nothing gives a message's parts a type, so images come as dicts."""
    for message in prompt.messages if isinstance(prompt, ChatPrompt) else ():
        if isinstance(parts := message.get("content"), list):
            message["content"] = [ImagePart(**part) if isinstance(part, dict) else part for part in parts]


def without_images(prompt: ChatPrompt) -> ChatPrompt:
    return write_images(prompt, lambda part: leave_out(part.kind, part.field, part.is_new), gap="\n")


def write_images(prompt: ChatPrompt, write: Callable[[ImagePart], str], gap: str) -> ChatPrompt:
    """Makes every content a string. Texts are joined by a newline, and `gap` stands beside an image."""

    def flatten(parts: list[str | ImagePart]) -> str:
        pieces = []
        for before, part in zip([None, *parts], parts, strict=False):
            if before is not None:
                pieces.append("\n" if isinstance(before, str) and isinstance(part, str) else gap)
            pieces.append(part if isinstance(part, str) else write(part))
        return "".join(pieces)

    def has_image(content: Any) -> bool:
        return isinstance(content, list) and any(isinstance(part, ImagePart) for part in content)

    messages = [
        each | {"content": flatten(each["content"])} if has_image(each.get("content")) else each
        for each in prompt.messages
    ]
    return replace(prompt, messages=messages)
