"""A message's content as the text that a chat template takes.

Clients send their whole history every time, so whatever is refused in it is refused for good. A part that
cannot be shown therefore becomes a note, unless the user has only just sent it.
"""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from stopline.app.api.validation import Items, Strict
from stopline.deployments.errors import RequestError
from stopline.deployments.notices import warn

_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")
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


def _read(part: Any) -> str | None:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "thinking", "thinking": inner}:  # Mistral's holds parts of its own
            return _read(inner)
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


def show(part: Part, field: str, *, is_new: bool = False) -> str:
    if (text := part.read()) is not None:
        return text
    kind = part.type[:40]
    if kind in ("text", "input_text", "output_text"):
        raise RequestError(f"{field}.text is required", f"{field}.text")
    if is_new:
        raise RequestError(f"{field}.type must be text for this model, not {kind!r}", f"{field}.type")
    warn(f"content of the type {kind!r} cannot be shown to the model, which gets a note in its place")
    return f"[{kind} omitted: it cannot be shown]"


def text_of(content: Content, field: str, *, is_new: bool = False) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(
        show(part, f"{field}[{place}]", is_new=is_new)
        for place, part in enumerate(content)
        if not part.is_thought
    )


def reasoning_of(content: Content) -> str:
    parts = () if isinstance(content, str) else content
    return "\n".join(filter(None, (part.read() for part in parts if part.is_thought)))


def template_message(role: str, text: str, **optional: Any) -> dict[str, Any]:
    """Chat templates know the developer as `system`, and take an empty field for a filled one."""
    if role in ("system", "developer"):
        role, text = "system", _BILLING_LINE.sub("", text)
    return {"role": role, "content": text} | {name: value for name, value in optional.items() if value}
