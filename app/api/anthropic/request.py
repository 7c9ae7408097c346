"""The body of `/v1/messages`, and the chat that it means."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from stopline.app.api.anthropic.turns import Tool, ToolChange, Turn
from stopline.app.api.chat.content import Content, content_of, new_messages, template_message
from stopline.app.api.chat.reasoning import ReasoningFields
from stopline.app.api.chat.tools import Toolbox, ToolMode
from stopline.app.api.http.middleware import Arrival
from stopline.app.api.schema.fields import Words
from stopline.app.api.schema.formats import ResponseFormat
from stopline.app.api.schema.options import GenerationBody
from stopline.app.api.schema.validation import Body, Count, Items, NeutralValues, Tools
from stopline.deployments.messages import ChatPrompt, Request
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.dialect import Effort
from stopline.deployments.messages.errors import RequestError

_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessagesRequest(GenerationBody, ReasoningFields):
    messages: Items[Turn] = Field(min_length=1)
    """A last message from the assistant is continued."""
    system: Content = ""
    max_tokens: Count | None = None
    """0 only puts the prompt in the prefix cache."""
    stop_sequences: Words = Field(default_factory=list)
    tools: Tools[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None
    """The beta's name for `output_config.format`, which LiteLLM sends."""
    echo: bool = False
    """Put the last message first, if it is continued."""

    bookkeeping = GenerationBody.bookkeeping | {
        "anthropic_version",
        "billing_policy",
        "cache_control",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "server_timeout_minutes",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    ignored: ClassVar[NeutralValues] = {
        "context_management": ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},),
        "inference_geo": ("global",),
    }
    unsupported: ClassVar[NeutralValues] = {
        **GenerationBody.unsupported,
        **dict.fromkeys(("compaction", "container", "mcp_servers", "thread"), ()),
        "parallel_tool_calls": (True,),
        "resumption": ({"type": "disabled"},),
    }

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        return self.finish_request(
            arrived,
            limits,
            {"output_config.format": self.output_config.format, "output_format": self.output_format},
            prompts=[self._prompt()],
            max_tokens=self.max_tokens,
            echo=self.echo,
            sampling=self.make_sampling(),
            stops=self.make_stops(self.stop_sequences),
            max_reasoning_tokens=self.reasoning_budget(self.max_reasoning_tokens),
        )

    def _prompt(self) -> ChatPrompt:
        messages = self._messages()
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefilled and not last["content"] and len(messages) > 1:
            messages.pop()
            is_prefilled = False
        configs = (self.output_config, *(turn.output_config for turn in self.messages))
        effort = next((each.effort for each in reversed(configs) if each and each.effort), None)
        choice = self.tool_choice
        return ChatPrompt(
            messages=messages,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_kwargs=self.template_kwargs(messages, effort),
            **self._toolbox().prompt_fields(
                _TOOL_MODES[choice.type], forced=choice.name if choice.type == "tool" else None
            ),
        )

    def _messages(self) -> list[dict[str, Any]]:
        roles = [turn.role for turn in self.messages]
        new = new_messages(roles, is_continued=True)
        question = max((place for place, role in enumerate(roles) if role == "user"), default=0)
        is_opening = "assistant" not in roles[:-1]
        system = template_message("system", content_of("system", self.system, "system", is_opening))
        messages = [system] if system["content"] else []
        for place, turn in enumerate(self.messages):
            if turn.clear_at == "never" or turn.role != "system" or place > question:
                messages += turn.for_template(f"messages[{place}].content", is_new=place in new)
        if not messages:
            raise RequestError("messages holds nothing to answer", "messages")
        return messages

    def _toolbox(self) -> Toolbox:
        """A tool with `defer_loading` is offered from the start, which keeps the prompt's prefix the same."""
        changes = [block for turn in self.messages for block in turn.blocks if isinstance(block, ToolChange)]
        removed = {block.name: block.type == "tool_removal" for block in changes}
        added = [block.tool.definition for block in changes if block.tool.definition]
        return Toolbox(tool for tool in (*self.tools, *added) if not removed.get(tool.name))


class CountRequest(MessagesRequest):
    compaction: Any = None
    """Has no effect on the count."""
