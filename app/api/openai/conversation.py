"""Chat's messages and tools, and the prompt that they make."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from stopline.app.api.chat.content import Content, content_of, new_messages, reasoning_of, template_message
from stopline.app.api.chat.free_form import KEY
from stopline.app.api.chat.reasoning import ReasoningFields
from stopline.app.api.chat.tools import (
    ClientTool,
    FreeForm,
    Function,
    HostedTool,
    Toolbox,
    ToolMode,
    parse_arguments,
    template_call,
)
from stopline.app.api.schema.validation import ByType, Items, Strict, Tools
from stopline.deployments.messages import ChatPrompt
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError


class ChatFunctionTool(Strict):
    type: Literal["function"] = "function"
    function: Function

    def offered(self) -> list[ClientTool]:
        return self.function.offered()


class ChatCustomTool(Strict):
    type: Literal["custom"]
    custom: FreeForm

    def offered(self) -> list[ClientTool]:
        return self.custom.offered()


class ChatAllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Tools[Annotated[ChatFunctionTool | ChatCustomTool, ByType(default="function")]]


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: ChatAllowedTools


Tool = Annotated[ChatFunctionTool | ChatCustomTool | HostedTool, ByType(default="function")]
ToolChoice = Annotated[ChatFunctionTool | ChatCustomTool | AllowedChoice, ByType(default="function")]


class CalledFunction(Strict):
    name: str = ""
    arguments: str | dict[str, Any] = ""


class CalledFreeForm(Strict):
    name: str = ""
    input: str = ""


class ToolCall(Strict):
    id: str = ""
    function: CalledFunction = Field(default_factory=CalledFunction)
    custom: CalledFreeForm | None = None

    def for_template(self, limits: Limits) -> dict[str, Any]:
        if self.custom:
            return template_call(self.id, self.custom.name, {KEY: self.custom.input})
        return template_call(self.id, self.function.name, parse_arguments(self.function.arguments, limits))


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str = ""
    reasoning_content: str | None = None
    reasoning: Any = None
    """Another name of `reasoning_content`."""
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    prefix: bool = False
    """On an assistant's last message, the same as `continue_final_message`. So is `partial`."""
    partial: bool = False
    images: Any = None
    """Refused from a user, whose images go in `content`."""

    def for_template(self, field: str, limits: Limits, *, is_new: bool) -> dict[str, Any]:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise RequestError(f"{field}.content is required", f"{field}.content")
        if self.images and self.role == "user":
            message = f"{field}.images is not supported; send each as an image_url part of content"
            raise RequestError(message, f"{field}.images")
        content = self.content or self.refusal
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        reasoning = self.reasoning if isinstance(self.reasoning, str) else None
        role = "tool" if self.role == "function" else self.role
        return template_message(
            role,
            content_of(role, content, f"{field}.content", is_new),
            name=self.name,
            reasoning_content=self.reasoning_content or reasoning or reasoning_of(content),
            tool_calls=[call.for_template(limits) for call in calls],
            tool_call_id=self.tool_call_id,
        )


class Conversation(ReasoningFields):
    messages: Items[Message] = Field(min_length=1)
    tools: Tools[Tool] = Field(default_factory=list)
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    """Go on with the last message instead of starting a new one."""
    add_generation_prompt: bool | None = None
    """Open an assistant's turn. Unset, true unless the last message is continued."""

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def to_prompt(self, limits: Limits) -> ChatPrompt:
        last = self.messages[-1]
        continues = self.continue_final_message or last.prefix or last.partial
        if continues and self.add_generation_prompt:
            message = "add_generation_prompt cannot be true when the last message is continued"
            raise RequestError(message, "continue_final_message")
        new = new_messages([each.role for each in self.messages], continues)
        messages = [
            each.for_template(f"messages[{place}]", limits, is_new=place in new)
            for place, each in enumerate(self.messages)
        ]
        return ChatPrompt(
            messages=messages,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt is not False and not continues,
            continue_final_message=continues,
            template_kwargs=self.template_kwargs(messages),
            **self._tool_fields(),
        )

    def _tool_fields(self) -> dict[str, Any]:
        choice = self.tool_choice
        if isinstance(choice, str):
            return self.toolbox.prompt_fields(choice)
        if isinstance(choice, AllowedChoice):
            names = [tool.name for each in choice.allowed_tools.tools for tool in each.offered()]
            return self.toolbox.prompt_fields(choice.allowed_tools.mode, allowed=names)
        return self.toolbox.prompt_fields("required", forced=choice.offered()[0].name)
