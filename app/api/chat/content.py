"""A message's content as the text that a chat template takes, with any images between.

Clients send their whole history every time, so whatever is refused in it is refused for good. A part that
cannot be shown therefore becomes a note, unless it is in the user's newest message.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from stopline.app.api.schema.validation import Items, Strict
from stopline.deployments.messages import ImagePart
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.parts import leave_out

_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")
_IMAGES = ("image_url", "input_image", "image", "computer_screenshot")
# Claude Code opens its system prompt with this line. It changes, and all that follows would miss the cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")


class Part(Strict, extra="allow"):
    type: str
    text: str | None = None

    @property
    def is_thought(self) -> bool:
        return self.type in _THOUGHTS

    def read(self) -> str | None:
        """None if it is not text."""
        return _read({"type": self.type, "text": self.text, **(self.model_extra or {})})

    def read_url(self) -> str:
        """Of an image. Empty if it has none, such as a stored file."""
        match self.model_extra:
            case {"source": {"type": "base64", "data": str(data)}}:
                return f"data:;base64,{data}"
            case {"image_url": str(url) | {"url": str(url)}} | {"source": {"url": str(url)}}:
                return url
            case {"url": str(url)} | {"image": str(url)}:  # as transformers' own chats have it
                return url
        return ""


def _read(part: Any) -> str | None:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "thinking", "thinking": inner}:  # Mistral's holds parts of its own
            return _read(inner)
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case {"type": "document", "source": {"type": "text", "data": inner} | {"content": inner}} | {
            "type": "search_result",
            "content": inner,
        }:
            return _read([part.get("title"), part.get("context"), inner])
        case list():
            texts = [_read(each) for each in part if each is not None]
            return None if None in texts else "\n".join(filter(None, texts))
    return None


def _wrap_text(part: Any) -> Any:
    return {"type": "text", "text": part} if isinstance(part, str) else part


Content = str | Items[Annotated[Part, BeforeValidator(_wrap_text)]]
Shown = str | list[str | ImagePart]


def show(part: Part, role: str, field: str, is_new: bool) -> str | ImagePart:
    """Only users and tools send images."""
    if part.type in _IMAGES and role in ("user", "tool"):
        return ImagePart(url=part.read_url(), kind=part.type, field=field, is_new=is_new)
    if (text := part.read()) is not None:
        return text
    if part.type in ("text", "input_text", "output_text"):
        raise RequestError(f"{field}.text is required", f"{field}.text")
    return leave_out(part.type[:40], field, is_new)


def join(pieces: Iterable[str | ImagePart]) -> Shown:
    shown = list(pieces)
    texts = [piece for piece in shown if isinstance(piece, str)]
    return "\n".join(texts) if len(texts) == len(shown) else shown


def new_messages(roles: Sequence[str], is_continued: bool = False) -> set[int]:
    """The places of the user's last message and of system messages, unless the model has answered them.

    An earlier message that got no answer is history: a client may go on from a refusal without removing it.
    """
    answered = roles[:-1] if is_continued else roles
    start = max((place + 1 for place, role in enumerate(answered) if role == "assistant"), default=0)
    users = [place for place in range(start, len(roles)) if roles[place] == "user"]
    systems = [place for place in range(start, len(roles)) if roles[place] in ("system", "developer")]
    return {*users[-1:], *systems}


def content_of(role: str, content: Content, field: str, is_new: bool = False) -> Shown:
    if isinstance(content, str):
        return content
    parts = ((place, part) for place, part in enumerate(content) if not part.is_thought)
    return join(show(part, role, f"{field}[{place}]", is_new) for place, part in parts)


def reasoning_of(content: Content) -> str:
    parts = () if isinstance(content, str) else content
    return "\n".join(filter(None, (part.read() for part in parts if part.is_thought)))


def template_message(role: str, text: Shown, **optional: Any) -> dict[str, Any]:
    """Chat templates know the developer as `system`, and take an empty field for a filled one."""
    if role in ("system", "developer") and isinstance(text, str):
        role, text = "system", _BILLING_LINE.sub("", text)
    return {"role": role, "content": text} | {name: value for name, value in optional.items() if value}
