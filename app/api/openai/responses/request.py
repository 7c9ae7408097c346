"""The body of `/v1/responses`, and the chat that it means."""

from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, model_validator

from stopline.app.api.chat.content import template_message
from stopline.app.api.chat.reasoning import ReasoningFields
from stopline.app.api.chat.tools import Toolbox
from stopline.app.api.http.middleware import Arrival
from stopline.app.api.openai.responses.items import History, Item, MessageItem, ToolsItem, UpdateItem
from stopline.app.api.openai.responses.tools import Tool, ToolChoice, choice_fields
from stopline.app.api.schema.fields import Words
from stopline.app.api.schema.formats import TextOptions
from stopline.app.api.schema.options import GenerationBody
from stopline.app.api.schema.validation import Count, Items, NeutralValues, PositiveCount, Strict, Tools
from stopline.deployments.messages import ChatPrompt, Request
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError


class ConversationId(Strict):
    id: str


class Links(Strict):
    """The fields that name a stored history, which then comes before the input."""

    previous_response_id: str | None = None
    conversation: str | ConversationId | None = None
    """The response's input and output are added to it."""

    @model_validator(mode="after")
    def _check_one(self) -> "Links":
        if self.previous_response_id and self.conversation:
            raise RequestError("send previous_response_id or conversation, not both", "conversation")
        return self

    @property
    def link_field(self) -> str | None:
        return next((name for name in Links.model_fields if getattr(self, name)), None)

    @property
    def conversation_id(self) -> str | None:
        return (
            self.conversation.id
            if isinstance(self.conversation, ConversationId)
            else self.conversation or None
        )


class ResponsesRequest(GenerationBody, ReasoningFields, Links):
    input: str | Items[Item] = Field(default_factory=list)
    """It may be left out after a stored history."""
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
    store: bool = True
    background: bool = False
    """Reply at once, and go on whatever becomes of the connection or the server."""
    _inherited: list[Item] | None = PrivateAttr(None)

    bookkeeping = GenerationBody.bookkeeping | {
        "client_metadata",
        "max_tool_calls",
        "stream_options",
        "storage_routing",
    }
    unsupported: ClassVar[NeutralValues] = {
        **GenerationBody.unsupported,
        "background_options": (),
        "context_management": (),
        "generate": (True,),
    }

    @model_validator(mode="after")
    def _check_state(self) -> "ResponsesRequest":
        if self.input == [] and not self.link_field:
            raise RequestError("input is required, and must not be empty", "input")
        if self.background and not self.store:
            raise RequestError("background needs store: true", "background")
        return self

    def inherit(self, items: list[Item]) -> None:
        """Takes the history that its links name, before anything else is asked of it."""
        self._inherited = items

    @cached_property
    def history(self) -> list[Item]:
        if self.link_field and self._inherited is None:
            raise RequestError(f"{self.link_field} is not supported here", self.link_field)
        own = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        return [*(self._inherited or ()), *own]

    @cached_property
    def toolbox(self) -> Toolbox:
        found = [tool for item in self.history if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox([*self.tools, *found])

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        for item in self.history:
            if isinstance(item, UpdateItem):
                self.reasoning, self.text = item.reasoning or self.reasoning, item.text or self.text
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
        num_inherited = len(self._inherited or ())
        return opening + History(self.history, self.toolbox, limits, num_inherited=num_inherited).messages
