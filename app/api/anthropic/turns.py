"""Anthropic's tools and content blocks, and the messages that they make."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from stopline.app.api.anthropic.signatures import read_signature
from stopline.app.api.chat.content import Content, Part, content_of, join, show, template_message
from stopline.app.api.chat.tools import ClientTool, HostedTool, template_call
from stopline.app.api.schema.validation import ByType, Items, Strict
from stopline.deployments.messages import ImagePart
from stopline.deployments.messages.dialect import Effort


class MessagesTool(Strict):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False

    def offered(self) -> list[ClientTool]:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        text = "\n".join([self.description or "", *examples]).lstrip() if examples else self.description
        return [ClientTool(self.name, text, self.input_schema, self.strict)]


Tool = Annotated[MessagesTool | HostedTool, ByType(default="custom")]


class ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] | str = Field(default_factory=dict)


class ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"


class ChangedTool(Strict):
    name: str = ""
    definition: Tool | None = None


class ToolChange(Strict):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def name(self) -> str:
        return (self.tool.definition or self.tool).name


Block = Annotated[ToolUse | ToolResult | ToolChange | Part, ByType()]


class TurnConfig(Strict):
    effort: Effort | None = None


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]
    clear_at: Literal["next_user_message", "never"] = "never"
    """When the model stops seeing a system message."""
    output_config: TurnConfig | None = None
    """On a system message, the effort from there on."""

    @model_validator(mode="before")
    @classmethod
    def _allow_config_alone(cls, data: Any) -> Any:
        return {"content": [], **data} if isinstance(data, dict) and data.get("output_config") else data

    @property
    def blocks(self) -> list[Block]:
        return [Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content

    def for_template(self, field: str, *, is_new: bool) -> Iterator[dict[str, Any]]:
        """Templates take each tool's result as a message of its own, before what the user adds."""
        texts: list[str | ImagePart] = []
        thoughts, calls = [], []
        has_results = any(isinstance(block, ToolResult) for block in self.blocks)
        is_new = is_new and not has_results  # Claude Code puts a PDF that its tool read beside the result
        for place, block in enumerate(self.blocks):
            if isinstance(block, ToolUse):
                calls.append(template_call(block.id, block.name, block.input))
            elif isinstance(block, ToolResult):
                result = content_of("tool", block.content, f"{field}[{place}].content")
                if block.is_error or block.status == "failed":
                    result = f"Error: {result}" if isinstance(result, str) else ["Error:", *result]
                yield template_message("tool", result, tool_call_id=block.tool_use_id)
            elif isinstance(block, ToolChange):
                state = "now" if block.type == "tool_addition" else "no longer"
                texts.append(f"The tool {block.name} is {state} available.")
            elif block.is_thought:
                thoughts.append(block.read() or read_signature((block.model_extra or {}).get("signature")))
            else:
                texts.append(show(block, self.role, f"{field}[{place}]", is_new))
        if texts or calls or not (has_results or self.role == "system"):
            reasoning = "\n".join(filter(None, thoughts))
            yield template_message(self.role, join(texts), reasoning_content=reasoning, tool_calls=calls)
