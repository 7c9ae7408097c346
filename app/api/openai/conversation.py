"""Messages and tools, and the prompt that they make."""

from typing import Any, Literal

from pydantic import Field

from stopline.app.api.http.body import parse_embedded
from stopline.app.api.validation import Body, Items, Strict
from stopline.deployments.config import Limits
from stopline.deployments.errors import RequestError
from stopline.deployments.messages import ChatPrompt

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]


class TextPart(Strict):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    def read(self) -> str:
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise RequestError(f"a content part of type {self.type!r} has no text", "content")
        return text


Content = str | Items[TextPart]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.read() for part in content)


def template_role(role: str) -> str:
    """Chat templates know the developer as `system`."""
    return "system" if role == "developer" else role


def template_call(call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_arguments(arguments: str | dict[str, Any], field: str, limits: Limits) -> dict[str, Any]:
    return parse_embedded(arguments or "{}", field, limits) if isinstance(arguments, str) else arguments


def effort_kwargs(effort: str | None) -> dict[str, Any]:
    """Both of the variables by which chat templates steer reasoning."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def for_template(self) -> dict[str, Any]:
        described = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {k: v for k, v in described.items() if v is not None}}


def tool_fields(
    functions: list[Function], mode: ToolMode, *, forced: str | None = None, allowed: list[str] | None = None
) -> dict[str, Any]:
    """The fields of a `ChatPrompt` that say which tools there are, and which may be called."""
    offered = {function.name for function in functions}
    for name in [forced] if forced is not None else allowed or ():
        if name not in offered:
            raise RequestError(f"tool_choice names {name[:64]!r}, which is not in tools", "tool_choice")
    kept = offered if allowed is None else set(allowed)
    tools = [function.for_template() for function in functions if function.name in kept]
    if mode == "required" and not tools:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    return {"tools": tools, "tool_choice": mode, "forced_tool": forced}


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str = ""
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    def for_template(self, field: str, limits: Limits) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"{field}.content is required", f"{field}.content")
        calls = []
        for place, call in enumerate(self.tool_calls):
            where = f"{field}.tool_calls[{place}].function.arguments"
            arguments = parse_arguments(call.function.arguments, where, limits)
            calls.append(template_call(call.id, call.function.name, arguments))
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": template_role(self.role), "content": text_of(self.content or self.refusal)}
        return message | {name: value for name, value in optional.items() if value}


class Conversation(Body):
    messages: Items[Message] = Field(min_length=1)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolMode | Tool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    """Given to the chat template, as `reasoning_effort` and `enable_thinking`."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the chat template."""
    continue_final_message: bool = False
    """Go on with the last message instead of starting a new one."""
    add_generation_prompt: bool | None = None
    """Open an assistant's turn. Unset, true unless `continue_final_message` is."""

    def to_prompt(self, limits: Limits) -> ChatPrompt:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise RequestError(message, "continue_final_message")
        return ChatPrompt(
            messages=[each.for_template(f"messages[{i}]", limits) for i, each in enumerate(self.messages)],
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_kwargs=effort_kwargs(self.reasoning_effort) | self.chat_template_kwargs,
            **self._tool_fields(),
        )

    def _tool_fields(self) -> dict[str, Any]:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, Tool):
            return tool_fields(functions, "required", forced=choice.function.name)
        if isinstance(choice, AllowedChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return tool_fields(functions, choice.allowed_tools.mode, allowed=names)
        return tool_fields(functions, choice)
