"""A conversation to the text that the model continues."""

import inspect
from typing import Literal

from stopline.deployments.errors import RequestError
from stopline.deployments.messages import THINK_CLOSE, THINK_OPEN, ChatPrompt, ToolFormat
from stopline.deployments.model.files import one_line
from stopline.deployments.model.template import find_tool_format, shows_tools
from stopline.deployments.model.tokenizer import AnyTokenizer

# Where a prompt leaves the model, relative to its reasoning.
Thinking = Literal["ahead", "open", "past"]


class ChatTemplate:
    def __init__(self, tokenizer: AnyTokenizer, tool_call_format: Literal["auto"] | ToolFormat) -> None:
        self._tokenizer = tokenizer
        self._shows_tools = shows_tools(tokenizer)
        self._tool_format = find_tool_format(tokenizer) if tool_call_format == "auto" else tool_call_format
        # A variable with one of these names would steer transformers, or even replace the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def render(self, prompt: ChatPrompt) -> str:
        self._check(prompt)
        try:
            return self._tokenizer.apply_chat_template(
                prompt.messages,
                tools=prompt.tools or None,
                add_generation_prompt=prompt.add_generation_prompt and not prompt.continue_final_message,
                continue_final_message=prompt.continue_final_message,
                tokenize=False,
                **prompt.template_kwargs,
            )
        except Exception as error:  # a template is a program, and the messages are its input
            raise RequestError(
                f"the chat template refused the messages: {one_line(error)}", "messages"
            ) from None

    def tool_format(self, prompt: ChatPrompt) -> ToolFormat | None:
        """How calls will be written in the answer, or None if the request allows none."""
        if prompt.tool_choice == "required" and not prompt.tools:
            raise RequestError("tool_choice asks for a call, but the request has no tools", "tool_choice")
        if not prompt.tools or prompt.tool_choice == "none":
            return None
        if not self._shows_tools:
            raise RequestError(
                "this model's chat template ignores tools: serve another model, or set chat_template",
                "tools",
            )
        if self._tool_format is None:
            raise RequestError(
                "this model writes tool calls in neither the Hermes nor the Llama 3 format, "
                "unless the tool_call_format setting says so",
                "tools",
            )
        return self._tool_format

    def _check(self, prompt: ChatPrompt) -> None:
        if not self._tokenizer.chat_template:
            raise RequestError(
                "this model has no chat template: send a plain prompt, or set chat_template on the server",
                "messages",
            )
        if not prompt.messages:
            raise RequestError("messages must not be empty", "messages")
        if prompt.continue_final_message and prompt.messages[-1].get("role") != "assistant":
            raise RequestError(
                "continue_final_message needs the last message to be the assistant's",
                "continue_final_message",
            )
        if reserved := self._reserved & prompt.template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)!r}", "chat_template_kwargs")


def find_thinking(prompt: ChatPrompt, rendered: str) -> Thinking:
    """Looks only at the turn that the answer belongs to: earlier ones may mention the tags freely."""
    if not prompt.continue_final_message:
        return "open" if rendered.rstrip().endswith(THINK_OPEN) else "ahead"
    begun = (prompt.messages[-1].get("content") or "").strip()
    header = rendered.rstrip().removesuffix(begun).rstrip()
    if THINK_CLOSE in begun:
        return "past"
    if begun.startswith(THINK_OPEN) or header.endswith(THINK_OPEN):
        return "open"
    return "past" if begun or header.endswith(THINK_CLOSE) else "ahead"
