"""The body of `/v1/responses`, and the chat that it means."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from stopline.app.api.fields import Words
from stopline.app.api.http.door import Arrival
from stopline.app.api.openai.conversation import (
    Content,
    Effort,
    Function,
    ToolMode,
    effort_kwargs,
    parse_arguments,
    template_call,
    template_role,
    text_of,
    tool_fields,
)
from stopline.app.api.openai.formats import ResponseFormat
from stopline.app.api.openai.options import Options
from stopline.app.api.validation import Body, Count, Items, NeutralValues, PositiveCount, Strict
from stopline.deployments.config import Limits
from stopline.deployments.messages import ChatPrompt, Request


class MessageItem(Strict):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Strict):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Strict):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningText(Strict):
    text: str


class ReasoningItem(Strict):
    type: Literal["reasoning"]
    content: Items[ReasoningText] = Field(default_factory=list)


def _default_to_message(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(_default_to_message),
]


class _Typed(Strict):
    """The last base is checked first, so a hosted tool is refused for its type, not for having no name."""

    type: Literal["function"]


class FunctionTool(Function, _Typed):
    strict: bool | None = None


class AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class TextOptions(Body):
    format: ResponseFormat | None = None

    unsupported: ClassVar[NeutralValues] = {"verbosity": ("medium",)}


class ReasoningOptions(Body):
    effort: Effort | None = None

    unsupported: ClassVar[NeutralValues] = {"summary": ("auto",), "generate_summary": ("auto",)}


class ResponsesRequest(Options):
    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    stop: Words = Field(default_factory=list)
    tools: Items[FunctionTool] = Field(default_factory=list)
    tool_choice: ToolMode | FunctionTool | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default_factory=list
    )
    top_logprobs: Count = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    metadata: Any = None

    bookkeeping = Options.bookkeeping | {"stream_options", "storage_routing"}
    unsupported: ClassVar[NeutralValues] = {
        **Options.unsupported,
        "background": (False,),
        "background_options": (),
        "context_management": (),
        "conversation": (),
        "max_tool_calls": (),
        "previous_response_id": (),
        "prompt": (),
        "response_format": (),
        "truncation": ("disabled",),
    }

    def to_request(self, arrived: Arrival, limits: Limits) -> Request:
        effort = self.reasoning.effort if self.reasoning else None
        prompt = ChatPrompt(
            messages=self._messages(limits),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_kwargs(effort) | self.chat_template_kwargs,
            **self._tool_fields(),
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
        """An assistant's reasoning, text and calls are items in a row here, and one message in a chat."""
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def assistant_turn(unless_it_has: str | None = None) -> dict[str, Any]:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless_it_has or ""):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for place, item in enumerate(self.input):
            if isinstance(item, ReasoningItem):
                if reasoning := "\n".join(part.text for part in item.content):
                    assistant_turn("reasoning_content")["reasoning_content"] = reasoning
            elif isinstance(item, CallItem):
                arguments = parse_arguments(item.arguments, f"input[{place}].arguments", limits)
                call = template_call(item.call_id, item.name, arguments)
                assistant_turn().setdefault("tool_calls", []).append(call)
            elif isinstance(item, CallOutputItem):
                output = text_of(item.output)
                messages.append({"role": "tool", "content": output, "tool_call_id": item.call_id})
            elif item.role == "assistant":
                assistant_turn("content")["content"] = text_of(item.content)
            else:
                messages.append({"role": template_role(item.role), "content": text_of(item.content)})
        return messages

    def _tool_fields(self) -> dict[str, Any]:
        functions: list[Function] = list(self.tools)
        choice = self.tool_choice
        if isinstance(choice, FunctionTool):
            return tool_fields(functions, "required", forced=choice.name)
        if isinstance(choice, AllowedFunctions):
            return tool_fields(functions, choice.mode, allowed=[tool.name for tool in choice.tools])
        return tool_fields(functions, choice)
