"""The body of `/v1/responses`, and the chat that it means."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from stopline.app.api.chat.content import template_message
from stopline.app.api.chat.reasoning import ReasoningFields
from stopline.app.api.chat.tools import Toolbox
from stopline.app.api.http.middleware import Arrival
from stopline.app.api.openai.responses.items import History, Item, ToolsItem, UpdateItem
from stopline.app.api.openai.responses.tools import Tool, ToolChoice, choice_fields
from stopline.app.api.schema.fields import Words
from stopline.app.api.schema.formats import TextOptions
from stopline.app.api.schema.options import GenerationBody
from stopline.app.api.schema.validation import Count, Items, NeutralValues, PositiveCount, Tools
from stopline.deployments.messages import ChatPrompt, Request
from stopline.deployments.messages.config import Limits


class ResponsesRequest(GenerationBody, ReasoningFields):
    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    stop: Words = Field(default_factory=list)
    tools: Tools[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` leaves out the oldest turns of an input that does not fit the context."""
    include: Items[str] = Field(default_factory=list)
    top_logprobs: Count = 0
    metadata: Any = None

    bookkeeping = GenerationBody.bookkeeping | {
        "client_metadata",
        "max_tool_calls",
        "stream_options",
        "storage_routing",
    }
    unsupported: ClassVar[NeutralValues] = {
        **GenerationBody.unsupported,
        "background": (False,),
        "background_options": (),
        "context_management": (),
        "conversation": (),
        "previous_response_id": (),
        "generate": (True,),
    }

    @model_validator(mode="after")
    def _apply_updates(self) -> "ResponsesRequest":
        for item in () if isinstance(self.input, str) else self.input:
            if isinstance(item, UpdateItem):
                self.reasoning, self.text = item.reasoning or self.reasoning, item.text or self.text
        return self

    @cached_property
    def toolbox(self) -> Toolbox:
        items = () if isinstance(self.input, str) else self.input
        found = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox([*self.tools, *found])

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        messages = self._messages(limits)
        prompt = ChatPrompt(
            messages=messages,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.template_kwargs(messages),
            **choice_fields(self.toolbox, self.tool_choice),
        )
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.finish_request(
            arrived,
            limits,
            {"text.format": self.text.format if self.text else None},
            prompts=[prompt],
            max_tokens=self.max_output_tokens,
            sampling=self.make_sampling(logprobs=self.top_logprobs if is_scored else None),
            stops=self.make_stops(self.stop),
            max_reasoning_tokens=self.reasoning_budget(self.max_reasoning_tokens),
            truncate_history=self.truncation == "auto",
        )

    def _messages(self, limits: Limits) -> list[dict[str, Any]]:
        opening = [template_message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*opening, template_message("user", self.input)]
        return opening + History(self.input, self.toolbox, limits).messages
