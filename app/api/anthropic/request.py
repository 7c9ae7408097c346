"""The body of `/v1/messages`, and the chat that it means."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from stopline.app.api.anthropic.turns import Tool, ToolChange, Turn
from stopline.app.api.fields import Words
from stopline.app.api.http.door import Arrival
from stopline.app.api.openai.content import Content, template_message, text_of
from stopline.app.api.openai.conversation import HostedTool, effort_kwargs
from stopline.app.api.openai.formats import ResponseFormat
from stopline.app.api.openai.options import Options
from stopline.app.api.openai.tools import Toolbox, ToolMode, leave_out_hosted
from stopline.app.api.validation import Body, Count, Items, NeutralValues, PositiveCount
from stopline.deployments.config import Limits
from stopline.deployments.dialect import Effort
from stopline.deployments.messages import ChatPrompt, Request

_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None

    bookkeeping = frozenset({"display"})


class OutputConfig(Body):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessagesRequest(Options):
    messages: Items[Turn] = Field(min_length=1)
    """A last message from the assistant is continued."""
    system: Content = ""
    max_tokens: PositiveCount | None = None
    stop_sequences: Words = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    echo: bool = False
    """Put the last message first, if it is continued."""

    bookkeeping = Options.bookkeeping | {
        "anthropic_version",
        "cache_control",
        "diagnostics",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    ignored: ClassVar[NeutralValues] = {
        "container": (),
        "context_management": ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},),
        "inference_geo": ("global",),
        "mcp_servers": (),
    }
    unsupported: ClassVar[NeutralValues] = {
        **Options.unsupported,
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
            echo=self.echo,
            sampling=self.make_sampling(),
            stops=self.make_stops(self.stop_sequences),
            max_reasoning_tokens=min((budget for budget in budgets if budget is not None), default=None),
        )

    def _prompt(self) -> ChatPrompt:
        system = template_message("system", text_of(self.system, "system"))
        messages = [system] if system["content"] else []
        for place, turn in enumerate(self.messages):
            # Clients join a new message to one that got no answer, so only the very first can be refused.
            messages += turn.for_template(f"messages[{place}].content", is_new=len(self.messages) == 1)
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefilled and not last["content"] and len(messages) > 1:
            messages.pop()
            is_prefilled = False
        template_kwargs = effort_kwargs(self.output_config.effort)
        if self.thinking:
            template_kwargs["enable_thinking"] = self.thinking.type != "disabled"
        choice = self.tool_choice
        return ChatPrompt(
            messages=messages,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_kwargs=template_kwargs | self.chat_template_kwargs,
            **self._toolbox().prompt_fields(
                _TOOL_MODES[choice.type], forced=choice.name if choice.type == "tool" else None
            ),
        )

    def _toolbox(self) -> Toolbox:
        """A tool with `defer_loading` is offered from the start, which keeps the prompt's prefix the same."""
        toolbox = Toolbox()
        changes = [block for turn in self.messages for block in turn.blocks if isinstance(block, ToolChange)]
        removed = {block.name: block.type == "tool_removal" for block in changes}
        for tool in (*self.tools, *(block.tool.definition for block in changes if block.tool.definition)):
            if isinstance(tool, HostedTool):
                leave_out_hosted(tool.type)
            elif not removed.get(tool.name):
                toolbox.add(tool.as_function())
        return toolbox
