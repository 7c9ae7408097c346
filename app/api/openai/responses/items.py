"""The items of a Responses history, and the messages that they make."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from stopline.app.api.chat.content import (
    Content,
    Part,
    Shown,
    content_of,
    new_messages,
    reasoning_of,
    template_message,
)
from stopline.app.api.chat.free_form import KEY
from stopline.app.api.chat.reasoning import ReasoningOptions
from stopline.app.api.chat.tools import Toolbox, parse_arguments, template_call
from stopline.app.api.openai.responses.tools import Tool
from stopline.app.api.schema.formats import TextOptions
from stopline.app.api.schema.validation import ByType, Items, Strict, Tools
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import warn
from stopline.deployments.messages.parts import leave_out

Json = dict[str, Any]


class MessageItem(Strict):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Strict):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""


class OutputItem(Strict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = ""


class ReasoningText(Strict):
    text: str = ""


class ReasoningItem(Strict):
    type: Literal["reasoning"]
    content: Items[ReasoningText] = Field(default_factory=list)
    summary: Items[ReasoningText] = Field(default_factory=list)


class ToolsItem(Strict):
    """Tools that are offered from here on."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Tools[Tool] = Field(default_factory=list)


class UpdateItem(Strict, extra="forbid"):
    """Options that replace the request's own, until the next such item."""

    type: Literal["configuration_update"]
    id: str = ""
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None


class OtherItem(Strict):
    """Made by a tool or a feature that another server has."""

    type: str
    call_id: Any = None
    arguments: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None


Item = Annotated[
    MessageItem | CallItem | OutputItem | ReasoningItem | ToolsItem | UpdateItem | OtherItem,
    ByType(default="message"),
]


class History:
    """An assistant's reasoning, text and calls are items in a row here, and one message in a chat."""

    def __init__(
        self,
        items: Sequence[Item],
        toolbox: Toolbox,
        limits: Limits,
        key: str = "input",
        num_inherited: int = 0,
    ) -> None:
        self.messages: list[Json] = []
        self._toolbox = toolbox
        self._limits = limits
        new = new_messages([_speaker(item) for item in items])
        for place, item in enumerate(items):
            field = f"history[{place}]" if place < num_inherited else f"{key}[{place - num_inherited}]"
            self._add(item, field, is_new=place in new)

    def _add(self, item: Item, field: str, is_new: bool) -> None:
        match item:
            case MessageItem(role="assistant"):
                self._say("reasoning_content", reasoning_of(item.content))
                self._say("content", content_of(item.role, item.content, f"{field}.content"))
            case MessageItem():
                text = content_of(item.role, item.content, f"{field}.content", is_new)
                self.messages.append(template_message(item.role, text))
            case ReasoningItem():
                self._say("reasoning_content", "\n".join(part.text for part in item.content or item.summary))
            case CallItem():
                arguments = {KEY: item.input} if item.type == "custom_tool_call" else item.arguments
                self._call(item.call_id, self._toolbox.name_of(item.name, item.namespace), arguments)
            case OutputItem():
                self._answer(item.call_id, content_of("tool", item.output, f"{field}.output"))
            case ToolsItem(call_id=str(call_id)):
                found = (tool for each in item.tools for tool in each.offered())
                names = ", ".join(self._toolbox.name_of(tool.name, tool.namespace) for tool in found)
                self._answer(call_id, f"Now available: {names or 'nothing new'}")
            case OtherItem():
                self._add_other(item, field)

    def _add_other(self, item: OtherItem, field: str) -> None:
        if item.type == "item_reference":
            raise RequestError(f"{field} must be the item itself, or have the id of a stored one", field)
        if item.type == "compaction_trigger":
            raise RequestError(f"{field} is a compaction_trigger, which is not supported", field)
        if item.type == "compaction":  # it stands for all the turns before it
            self.messages.append(template_message("user", leave_out(item.type, field, is_new=False)))
        elif isinstance(item.call_id, str) and item.type.endswith("_call"):
            arguments = item.arguments or item.action or item.operation or {}
            self._call(item.call_id, item.type.removesuffix("_call"), _as_text(arguments))
        elif isinstance(item.call_id, str) and item.type.endswith("_output"):
            is_part = isinstance(item.output, dict) and isinstance(item.output.get("type"), str)
            output = (
                [Part.model_validate(item.output | {"text": None})]
                if is_part
                else _as_text(item.output or "")
            )
            self._answer(item.call_id, content_of("tool", output, f"{field}.output"))
        else:
            warn(f"input items of the type {item.type[:40]!r} cannot be shown to the model, and are left out")

    def _say(self, key: str, text: Shown) -> None:
        if text:
            turn = self._assistant_turn(unless_it_has=key)
            turn[key] = f"{turn[key]}\n{text}" if turn.get(key) else text

    def _call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = template_call(call_id, name, parse_arguments(arguments, self._limits))
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    def _answer(self, call_id: str, text: Shown) -> None:
        self.messages.append(template_message("tool", text, tool_call_id=call_id))

    def _assistant_turn(self, unless_it_has: str = "") -> Json:
        """Nothing may come between calls and their results, so a turn with calls takes all that follows."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or (last.get(unless_it_has) and "tool_calls" not in last):
            self.messages.append(template_message("assistant", ""))
        return self.messages[-1]


def _speaker(item: Item) -> str:
    if isinstance(item, MessageItem):
        return item.role
    return "system" if isinstance(item, ToolsItem | UpdateItem) else "assistant"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
