"""The body of `/v1/messages`, and the chat that it means."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from stopline.app.api.fields import Words
from stopline.app.api.http.door import Arrival
from stopline.app.api.openai.conversation import (
    Content,
    Effort,
    Function,
    ToolMode,
    effort_kwargs,
    template_call,
    text_of,
    tool_fields,
)
from stopline.app.api.openai.formats import ResponseFormat
from stopline.app.api.openai.options import Options
from stopline.app.api.validation import Body, Count, Items, NeutralValues, PositiveCount, Strict
from stopline.deployments.config import Limits
from stopline.deployments.messages import ChatPrompt, Request

_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class TextBlock(Strict):
    type: Literal["text"]
    text: str


class ThinkingBlock(Strict):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def for_template(self) -> Iterator[dict[str, Any]]:
        """Templates take each tool's result as a message of its own, before what the user adds."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        texts, thoughts, calls, has_results = [], [], [], False
        for block in self.content:
            if isinstance(block, TextBlock):
                texts.append(block.text)
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUseBlock):
                calls.append(template_call(block.id, block.name, block.input))
            else:
                has_results = True
                result = ("Error: " if block.is_error else "") + text_of(block.content)
                yield {"role": "tool", "content": result, "tool_call_id": block.tool_use_id}
        optional = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        if texts or calls or not has_results:
            message = {"role": self.role, "content": "\n".join(texts)}
            yield message | {name: value for name, value in optional.items() if value}


class CustomTool(Strict):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any]


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None

    unsupported: ClassVar[NeutralValues] = {"display": ("summarized",)}


class OutputConfig(Body):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessagesRequest(Options):
    messages: Items[Turn] = Field(min_length=1)
    """A last message from the assistant is continued."""
    system: Content = ""
    max_tokens: PositiveCount | None = None
    stop_sequences: Words = Field(default_factory=list)
    tools: Items[CustomTool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    bookkeeping = Options.bookkeeping | {
        "anthropic_version",
        "cache_control",
        "diagnostics",
        "inference_geo",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    unsupported: ClassVar[NeutralValues] = {
        **Options.unsupported,
        "container": (),
        "mcp_servers": (),
        "output_format": (),
        "response_format": (),
    }

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        output_format = self.output_config.format
        budgets = (self.max_reasoning_tokens, self.thinking.budget_tokens if self.thinking else None)
        return self.finish_request(
            arrived,
            limits,
            output_format.formats("output_config.format") if output_format else {},
            prompts=[self._prompt()],
            max_tokens=self.max_tokens,
            sampling=self.make_sampling(),
            stops=self.make_stops(self.stop_sequences),
            max_reasoning_tokens=min((budget for budget in budgets if budget is not None), default=None),
        )

    def _prompt(self) -> ChatPrompt:
        messages = [{"role": "system", "content": text_of(self.system)}] if self.system else []
        messages += [message for turn in self.messages for message in turn.for_template()]
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefilled and not last["content"] and len(messages) > 1:
            messages.pop()
            is_prefilled = False
        template_kwargs = effort_kwargs(self.output_config.effort)
        if self.thinking:
            template_kwargs["enable_thinking"] = self.thinking.type != "disabled"
        choice = self.tool_choice
        functions = [
            Function(name=tool.name, description=tool.description, parameters=tool.input_schema)
            for tool in self.tools
        ]
        return ChatPrompt(
            messages=messages,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_kwargs=template_kwargs | self.chat_template_kwargs,
            **tool_fields(
                functions, _TOOL_MODES[choice.type], forced=choice.name if choice.type == "tool" else None
            ),
        )
