"""A conversation to the text that the model continues."""

import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any, Literal

from stopline.deployments.messages import Calls, ChatPrompt
from stopline.deployments.messages.dialect import EFFORTS, CallSyntax, Dialect, Markers
from stopline.deployments.messages.errors import RequestError, one_line
from stopline.deployments.messages.notices import warn
from stopline.deployments.model.dialect.writing import write_calls
from stopline.deployments.model.tokenizer.loading import AnyTokenizer
from stopline.deployments.preprocess.calls.schema import ToolSchema
from stopline.deployments.preprocess.chat.conversation import fit_conversation
from stopline.deployments.preprocess.chat.history import Message
from stopline.deployments.preprocess.schemas.tidy import Tidy

# Where a prompt leaves the model, relative to its reasoning.
Thinking = Literal["ahead", "open", "past"]
Tool = dict[str, Any]

_BLANK_FUNCTION: Tool = {"description": "", "parameters": {}}
_BLANK_PARAMETERS = {"type": "object", "properties": {}, "required": []}


class ChatTemplate:
    def __init__(self, tokenizer: AnyTokenizer, dialect: Dialect) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        # A variable with one of these names would steer transformers, or even replace the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def render(self, prompt: ChatPrompt, adapt: Callable[[list[Message]], list[Message]] = list) -> str:
        """`adapt` has the last word on the messages, once they are fitted to the template."""
        self._check(prompt)
        variables = _fit_effort(prompt.template_kwargs, self._dialect)
        if "enable_thinking" in variables:
            variables = {self._dialect.thinking_switch: variables["enable_thinking"]} | variables
        errors = []
        for tools, instructions in self._ways_to_offer(prompt):
            messages = fit_conversation(
                prompt.messages, self._dialect, instructions, prompt.continue_final_message
            )
            has_calls = any("tool_calls" in each for each in messages)
            may_omit = ("calls_with_no_tools" if has_calls else "no_tools") in self._dialect.takes
            try:
                return self._tokenizer.apply_chat_template(
                    adapt(messages),
                    tools=None if may_omit and not tools else tools,
                    add_generation_prompt=prompt.add_generation_prompt and not prompt.continue_final_message,
                    continue_final_message=prompt.continue_final_message,
                    tokenize=False,
                    **variables,
                )
            except Exception as error:  # a template is a program, and the messages are its input
                errors.append(one_line(error))
        raise RequestError(f"the chat template refused the messages: {errors[0]}", "messages")

    def calls(self, prompt: ChatPrompt) -> Calls | None:
        """How to read the calls in the answer, or None if the request allows none."""
        if prompt.tool_choice == "required" and not prompt.tools:
            raise RequestError("tool_choice asks for a call, but the request has no tools", "tool_choice")
        if not prompt.tools or prompt.tool_choice == "none":
            return None
        if not (syntaxes := self._dialect.syntaxes):
            raise RequestError(
                f"this model's tool calls cannot be read: {self._dialect.refusal}. "
                "The server's chat_template setting may help",
                "tools",
            )
        needs_types = any(each.pairs and not each.pairs.quote for each in syntaxes)
        types = {
            each["name"]: _read_argument_types(each) if needs_types else {}
            for each in (tool["function"] for tool in prompt.tools)
        }
        return Calls(syntaxes=syntaxes, types=types, is_parallel=prompt.parallel_tool_calls)

    def _ways_to_offer(self, prompt: ChatPrompt) -> Iterator[tuple[list[Tool], str]]:
        """Tools for the template, and instructions for the system turn. Each way serves if the last fails.

        Templates that walk through a schema break on many a valid one.
        """
        dialect = self._dialect
        functions = [{k: v for k, v in tool["function"].items() if k != "strict"} for tool in prompt.tools]
        if not functions or ("tools" in dialect.takes and dialect.syntax_source != "ours"):
            yield [{"type": "function", "function": each} for each in functions], ""
            if not functions:
                return
            yield [{"type": "function", "function": _filled_in(each)} for each in functions], ""
        may_call = dialect.syntaxes and prompt.tool_choice != "none"
        yield [], _describe(functions, dialect.syntaxes[0]) if may_call else ""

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


def find_thinking(prompt: ChatPrompt, rendered: str, markers: Markers) -> Thinking:
    """Looks only at the turn that the answer belongs to: earlier ones may mention the markers freely."""
    opener, closer = markers.reasoning_open, markers.reasoning_close
    if not prompt.continue_final_message:
        return "open" if rendered.rstrip().endswith(opener) else "ahead"
    begun = prompt.prefill.strip()
    header = rendered.rstrip().removesuffix(begun).rstrip()
    if closer in begun:
        return "past"
    if begun.startswith(opener) or header.endswith(opener):
        return "open"
    return "past" if begun or header.endswith((closer, *map(str.rstrip, markers.answer_opens))) else "ahead"


def _fit_effort(variables: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Agents send an effort of their own choosing with every request, and a template may know only some."""
    asked = variables.get("reasoning_effort")
    if asked not in dialect.refused_efforts:
        return variables
    levels = [each for each in EFFORTS[1:] if each not in dialect.refused_efforts]
    if asked == "none" or not levels:
        warn(f"this model has no reasoning effort {asked!r}, so its default is used")
        return {name: value for name, value in variables.items() if name != "reasoning_effort"}
    nearest = min(reversed(levels), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(asked)))
    warn(f"this model has no reasoning effort {asked!r}, so {nearest!r} is used")
    return variables | {"reasoning_effort": nearest}


def _read_argument_types(function: Tool) -> dict[str, tuple[str, ...]]:
    return ToolSchema(Tidy(function.get("parameters") or {}).schema).argument_types()


def _filled_in(function: Tool) -> Tool:
    filled = function | {key: value for key, value in _BLANK_FUNCTION.items() if key not in function}
    return filled | {"parameters": _BLANK_PARAMETERS | filled["parameters"]}


def _describe(functions: list[Tool], syntax: CallSyntax) -> str:
    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
    example = write_calls(syntax, [("function_name", {"argument_name": "value"})])
    return (
        f"You have access to these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"When one of them can help, call it by replying in exactly this format:\n{example}\n"
        "Once you have its result, or if no function is needed, answer in plain words."
    )
