"""Learns about a chat template by rendering small conversations with it."""

from typing import Any

from jinja2 import TemplateSyntaxError

from stopline.deployments.errors import StartupError
from stopline.deployments.messages import ToolFormat
from stopline.deployments.model.files import one_line
from stopline.deployments.model.tokenizer import AnyTokenizer
from stopline.deployments.model.vocabulary import Vocabulary

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"  # Hermes
PYTHON_TAG = "<|python_tag|>"  # Llama 3

_REPLY, _TOOL_NAME = "ProbeReply", "probe_tool"
_QUESTION = {"role": "user", "content": "Hello"}
_EXCHANGE = [_QUESTION, {"role": "assistant", "content": _REPLY}]
_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "Does nothing.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def check_template(tokenizer: AnyTokenizer) -> None:
    """Raises `StartupError` if there is a template and it is not valid Jinja."""
    if not tokenizer.chat_template:
        return
    try:
        tokenizer.apply_chat_template([_QUESTION], tokenize=False)
    except TemplateSyntaxError as error:
        raise StartupError(f"chat_template is broken at line {error.lineno}: {one_line(error)}") from None
    except Exception:  # it may rightly insist on another kind of conversation
        return


def find_turn_closers(tokenizer: AnyTokenizer, vocabulary: Vocabulary) -> set[int]:
    """The special token that follows an assistant's words: it closes the turn, or else opens the next."""
    specials = {vocabulary.piece(i): i for i in vocabulary.special_ids}
    closers = set()
    for messages in (_EXCHANGE, [*_EXCHANGE, _QUESTION]):
        after = _render(tokenizer, messages).partition(_REPLY)[2].lstrip().encode()
        if closer := max(filter(after.startswith, specials), key=len, default=b""):
            closers.add(specials[closer])
    return closers


def shows_tools(tokenizer: AnyTokenizer) -> bool:
    """Whether the model would get to see a request's tools."""
    return _TOOL_NAME in _render(tokenizer, [_QUESTION], tools=[_TOOL])


def find_tool_format(tokenizer: AnyTokenizer) -> ToolFormat | None:
    """How the template teaches the model to write a call, or writes one itself."""
    call = {"id": "call00001", "type": "function", "function": {"name": _TOOL_NAME, "arguments": {"x": 1}}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = _render(tokenizer, [_QUESTION, turn], tools=[_TOOL]) or _render(
        tokenizer, [_QUESTION], tools=[_TOOL]
    )
    # Other families put XML inside the same tags.
    if any(rest.lstrip().startswith("{") for rest in text.split(CALL_OPEN)[1:]):
        return "hermes"
    return "llama3" if f'{{"name": "{_TOOL_NAME}", "parameters":' in text else None


def _render(tokenizer: AnyTokenizer, messages: list[Any], **arguments: Any) -> str:
    """Empty if there is no template or it refuses the conversation."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    except Exception:
        return ""
