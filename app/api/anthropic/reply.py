"""Deltas as an Anthropic message and its events."""

from collections import defaultdict
from collections.abc import Iterator

from stopline.app.api.anthropic.arguments import Arguments
from stopline.app.api.anthropic.request import MessagesRequest
from stopline.app.api.anthropic.signatures import write_signature
from stopline.app.api.generation.blocks import Block, BlockReply
from stopline.app.api.generation.reply import Json
from stopline.app.api.http.errors import HttpError
from stopline.app.api.schema.fields import explanation_field
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Delta, Finish, Request
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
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
    if error.code == CONTEXT_OVERFLOW:  # Claude Code compacts its history on these words
        details = {"message": f"{error.message} (prompt is too long)", "code": error.code}
        return {"type": "error", "error": {"type": kind, **details}}
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessagesReply(BlockReply[MessagesRequest]):
    def __init__(self, body: MessagesRequest, request: Request, service: Service) -> None:
        super().__init__(body, request, service)
        self._arguments: defaultdict[int, Arguments] = defaultdict(Arguments)  # by block
        self._head = {
            "id": f"msg_{request.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
        }

    @property
    def needs_prompt_ids(self) -> bool:
        return self.request.stream

    def name_weights(self, fields: Json) -> None:
        self._head |= fields

    def whole(self, answers: list[Delta]) -> Json:
        *_, ending, _ = self.feed(answers[0])
        content = [self._content(block) for block in self.blocks]
        return {**self._head, "content": content, **ending["delta"], "usage": ending["usage"]}

    def error_event(self, error: HttpError) -> bytes:
        return self.encode(error_json(error))

    def started(self) -> Iterator[Json]:
        usage = {"input_tokens": len(self.prompt_ids[0]), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self._head, **empty, "usage": usage}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def grown(self, block: Block, part: str) -> Iterator[Json]:
        if block.call:
            part = self._arguments[block.index].feed(part)
        yield _delta_event(block, part) if part and not self._is_omitted(block) else {"type": "ping"}

    def closed(self, block: Block, is_cut_short: bool) -> Iterator[Json]:
        if block.call and (rest := self._arguments[block.index].finish(is_cut_short)):
            yield _delta_event(block, rest)
        if self._is_omitted(block):
            delta = {"type": "signature_delta", "signature": write_signature(block.text)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self, finish: Finish) -> Iterator[Json]:
        matched = finish.matched_string and finish.reason == "stop"
        ending = {
            "stop_reason": "stop_sequence" if matched else self._stop_reason(finish),
            "stop_sequence": finish.stop_reason if matched else None,
            **explanation_field(finish),
        }
        usage = {
            "input_tokens": finish.prompt_tokens - finish.cached_tokens,  # this API counts the two separately
            "cache_read_input_tokens": finish.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": finish.completion_tokens,
        }
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _stop_reason(self, finish: Finish) -> str:
        is_full = finish.prompt_tokens + finish.completion_tokens >= self.service.model.max_seq_len
        if finish.reason == "length" and is_full and finish.completion_tokens != self.request.max_tokens:
            return "model_context_window_exceeded"
        return _STOP_REASONS[finish.reason]

    def _is_omitted(self, block: Block) -> bool:
        return block.kind == "reasoning" and not self.body.shows_reasoning

    def _content(self, block: Block) -> Json:
        if call := block.call:
            return {
                "type": "tool_use",
                "id": call.id,
                "name": call.name,
                "input": self._arguments[block.index].valid,
            }
        if self._is_omitted(block):
            return {"type": "thinking", "thinking": "", "signature": write_signature(block.text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}


def _delta_event(block: Block, part: str) -> Json:
    kind, key = _DELTA_NAMES[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: part}}
