"""The body of `/v1/responses`, and the chat that it means."""

from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field

from stopline.app.api.fields import Words
from stopline.app.api.http.door import Arrival
from stopline.app.api.openai.content import template_message
from stopline.app.api.openai.conversation import effort_kwargs
from stopline.app.api.openai.formats import ResponseFormat
from stopline.app.api.openai.options import Options
from stopline.app.api.openai.responses.items import History, Item, ToolsItem
from stopline.app.api.openai.responses.tools import Tool, ToolChoice, add_tools, choice_fields
from stopline.app.api.openai.tools import Toolbox
from stopline.app.api.validation import Body, Count, Items, NeutralValues, PositiveCount
from stopline.deployments.config import Limits
from stopline.deployments.dialect import Effort
from stopline.deployments.messages import ChatPrompt, Request


class TextOptions(Body):
    format: ResponseFormat | None = None

    bookkeeping = frozenset({"verbosity"})


class ReasoningOptions(Body):
    effort: Effort | None = None

    bookkeeping = frozenset({"summary", "generate_summary"})


class ResponsesRequest(Options):
    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    stop: Words = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] = Field(default_factory=list)
    top_logprobs: Count = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    metadata: Any = None

    bookkeeping = Options.bookkeeping | {
        "client_metadata",
        "max_tool_calls",
        "stream_options",
        "storage_routing",
    }
    unsupported: ClassVar[NeutralValues] = {
        **Options.unsupported,
        "background": (False,),
        "background_options": (),
        "context_management": (),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "response_format": (),
        "truncation": ("disabled",),
    }

    @cached_property
    def toolbox(self) -> Toolbox:
        toolbox = Toolbox()
        add_tools(toolbox, self.tools)
        for item in () if isinstance(self.input, str) else self.input:
            if isinstance(item, ToolsItem):
                add_tools(toolbox, item.tools)
        return toolbox

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        effort = self.reasoning.effort if self.reasoning else None
        prompt = ChatPrompt(
            messages=self._messages(limits),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_kwargs(effort) | self.chat_template_kwargs,
            **choice_fields(self.toolbox, self.tool_choice),
        )
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.finish_request(
            arrived,
            limits,
            self.text.format.formats("text.format") if self.text and self.text.format else {},
            prompts=[prompt],
            max_tokens=self.max_output_tokens,
            sampling=self.make_sampling(logprobs=self.top_logprobs if is_scored else None),
            stops=self.make_stops(self.stop),
        )

    def _messages(self, limits: Limits) -> list[dict[str, Any]]:
        opening = [template_message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*opening, template_message("user", self.input)]
        return opening + History(self.input, self.toolbox, limits).messages
