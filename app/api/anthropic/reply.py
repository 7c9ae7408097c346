"""Deltas as an Anthropic message and its events."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from stopline.app.api.blocks import Block, BlockReply, Json
from stopline.app.api.fields import explanation_field
from stopline.app.api.http.errors import HttpError
from stopline.deployments.messages import Delta, Finish, Request

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_NAMES = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_json(error: HttpError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessagesReply(BlockReply):
    def __init__(self, request: Request, model_name: str, input_tokens: int = 0) -> None:
        """A stream's first event states `input_tokens`."""
        super().__init__()
        self._input_tokens = input_tokens
        self._head = {"id": f"msg_{request.id}", "type": "message", "role": "assistant", "model": model_name}

    def whole(self, answers: list[Delta]) -> Json:
        *_, ending, _ = self.feed(answers[0])
        content = [_content(block) for block in self.blocks]
        return {**self._head, "content": content, **ending["delta"], "usage": ending["usage"]}

    def error_event(self, error: HttpError) -> bytes:
        return self.encode(error_json(error))

    def started(self, first: Delta) -> Iterator[Json]:
        usage = {"input_tokens": self._input_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self._head, **empty, "usage": usage}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, part: str) -> Iterator[Json]:
        kind, key = _DELTA_NAMES[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: part}}

    def closed(self, block: Block, is_cut_short: bool) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self, finish: Finish) -> Iterator[Json]:
        matched = finish.matched_string and finish.reason == "stop"
        ending = {
            "stop_reason": "stop_sequence" if matched else _STOP_REASONS[finish.reason],
            "stop_sequence": finish.stop_reason if matched else None,
            **explanation_field(finish),
        }
        usage = {
            "input_tokens": finish.prompt_tokens - finish.cached_tokens,  # this API counts the two apart
            "cache_read_input_tokens": finish.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": finish.completion_tokens,
        }
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}


def _content(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": _arguments(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _arguments(text: str) -> Json:
    """Of a call that was cut short, the arguments that are complete, as a client makes of its stream."""
    with suppress(ValueError):
        if isinstance(arguments := from_json(text, allow_partial=True, allow_inf_nan=False), dict):
            return arguments
    return {}
