"""The conversations that a template is shown, and ways to compare what it makes of them."""

import json
from collections.abc import Callable
from typing import Any

from stopline.deployments.messages.dialect import split_units
from stopline.deployments.messages.errors import one_line

QUESTION, REPLY, THOUGHT, RESULT = "ProbeQuestion", "ProbeReply", "ProbeThought", "ProbeResult"
NAMES, IDS = ("probe_first", "probe_second"), ("probeIdAa", "probeIdBb")  # some templates need 9 characters
KEY, VALUE = "probe_key", "ProbeValue"
ARGUMENTS = {KEY: VALUE}

Message = dict[str, Any]
ASKING = {"role": "user", "content": QUESTION}
_PARAMETERS = {
    "type": "object",
    "properties": {KEY: {"type": "string", "description": "Any text."}},
    "required": [KEY],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does nothing.", "parameters": _PARAMETERS},
    }
    for name in NAMES
]


class Prober:
    """Its attributes are what has been learnt so far about the messages that the template accepts."""

    def __init__(self, apply_template: Callable[..., str]) -> None:
        self._apply_template = apply_template
        self.error = ""  # of the last conversation that was refused
        self.variables: dict[str, Any] = {}
        self.reply_fields: Message = {}
        self.has_text_arguments = False
        self.ids: tuple[str, ...] = IDS

    def render(self, messages: list[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._apply_template(messages, tokenize=False, **self.variables | variables)
        except Exception as error:  # a template is a program
            self.error = one_line(error)
            return ""

    def after_question(self, *messages: Message, **variables: Any) -> str:
        """What follows the user's words."""
        return self.render([ASKING, *messages], **variables).partition(QUESTION)[2]

    def shows(self, messages: list[Message], *texts: str, **variables: Any) -> bool:
        """Whether a prompt for these messages has the texts, in this order."""
        rest = self.render(messages, add_generation_prompt=True, **variables)
        for text in texts:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True

    def reply(self, content: Any = REPLY, **fields: Any) -> Message:
        return {"role": "assistant", "content": content} | self.reply_fields | fields

    def calling(self, *all_arguments: Any, content: Any = "", **fields: Any) -> Message:
        calls = []
        for call_id, name, arguments in zip(self.ids, NAMES, all_arguments or [ARGUMENTS], strict=False):
            if self.has_text_arguments and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": name, "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
        return self.reply(content, tool_calls=calls, **fields)

    def result(self, index: int = 0, content: str = RESULT) -> Message:
        return {"role": "tool", "tool_call_id": self.ids[index], "name": NAMES[index], "content": content}


def with_reasoning(message: Message, field: str, thought: str) -> Message:
    """`field` is a key of the message, or "content" for a part of that."""
    if field != "content":
        return message | {field: thought}
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *text]}


def common_prefix(first: str, second: str) -> str:
    """Never ends within a marker or a word."""
    return "".join(_shared(split_units(first), split_units(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared(split_units(first)[::-1], split_units(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))]
