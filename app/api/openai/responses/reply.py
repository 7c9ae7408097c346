"""Deltas as a response object and its events."""

import time
from collections.abc import Iterator

import msgspec

from stopline.app.api.chat.tools import CallUnwrapper, ClientTool
from stopline.app.api.generation.blocks import Block, BlockReply
from stopline.app.api.generation.reply import Json
from stopline.app.api.http.errors import HttpError
from stopline.app.api.openai.logprobs import chat_logprobs
from stopline.app.api.openai.replies import error_json
from stopline.app.api.openai.responses.request import ResponsesRequest
from stopline.app.api.schema.fields import explanation_field, token_text
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Delta, Finish, Request

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
    "tool_search": None,
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"}
_ECHOED |= {"top_logprobs", "top_p", "truncation"}


class ResponsesReply(BlockReply[ResponsesRequest]):
    def __init__(
        self,
        body: ResponsesRequest,
        request: Request,
        service: Service,
        key: str = "",
        is_stored: bool = False,
    ) -> None:
        """`key` is what the ids of the response and its items are made from."""
        super().__init__(body, request, service)
        defaults = service.model.sampling_defaults
        self._calls = CallUnwrapper(body.toolbox)
        self._key = key or request.id
        self.num_events = 0
        self._output: list[Json] = []
        self._unsent_scores: list[Json] = []  # they wait for the next text, since tokens come before theirs
        self._block_scores: list[Json] = []
        self.response = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(request.arrived_at),
            "model": self.model_name,
            "system_fingerprint": self.fingerprint,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": is_stored,
            "background": body.background,
            "previous_response_id": body.previous_response_id or None,
            "conversation": body.conversation_id and {"id": body.conversation_id},
            "tools": [],
            "tool_choice": "auto",
            **{name: getattr(body, name) for name in _ECHOED},
            **{name: defaults[name] for name in _ECHOED & defaults.keys() if name in request.unsent_sampling},
            **body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True),
        }

    def name_weights(self, fields: Json) -> None:
        self.response |= fields

    def whole(self, answers: list[Delta]) -> Json:
        *_, last = self.feed(answers[0])
        return last["response"]

    def error_event(self, error: HttpError) -> bytes:
        """Some clients read only the first of these two events, and OpenAI's own raises on the second."""
        response = self.response | {"output": self._output}
        return self.encode(failed(response, error)) + self.encode(error_event(error))

    def encode(self, data: Json) -> bytes:
        self.num_events += 1
        return super().encode({**data, "sequence_number": self.num_events - 1})

    def feed(self, delta: Delta) -> Iterator[Json]:
        if delta.logprobs:
            self._unsent_scores += chat_logprobs(delta.logprobs, token_text)
        if not self.body.shows_reasoning:
            delta.reasoning = ""
        delta.tool_calls = self._calls.unwrap(delta.tool_calls)
        return super().feed(delta)

    def started(self) -> Iterator[Json]:
        if not self.body.background:  # which was created when it was queued
            yield {"type": "response.created", "response": self.response}
        yield {"type": "response.in_progress", "response": self.response}

    def opened(self, block: Block) -> Iterator[Json]:
        self._block_scores = []
        item = self._item(block, "in_progress", [])
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._event("content_part.added", block, part=self._part(block))

    def grown(self, block: Block, part: str) -> Iterator[Json]:
        scores = {"logprobs": self._take_scores()} if block.kind == "text" else {}
        if name := _EVENT_NAMES[self._kind(block)]:
            yield self._event(f"{name}.delta", block, delta=part, **scores)

    def closed(self, block: Block, is_cut_short: bool) -> Iterator[Json]:
        kind = self._kind(block)
        name = f"{_EVENT_NAMES[kind]}.done"
        if block.kind == "text":
            self._take_scores()
        part = self._part(block)
        if kind == "function":
            yield self._event(name, block, name=self._tool(block).name, arguments=block.text)
        elif kind == "custom":
            yield self._event(name, block, input=block.text)
        elif not block.call:
            scores = {"logprobs": self._block_scores} if block.kind == "text" else {}
            yield self._event(name, block, text=block.text, **scores)
            yield self._event("content_part.done", block, part=part)
        self._output.append(self._item(block, "incomplete" if is_cut_short else "completed", [part]))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._output[-1]}

    def finished(self, finish: Finish) -> Iterator[Json]:
        is_cut_short = finish.reason == "length" and not self.is_prewarming
        status = "incomplete" if is_cut_short else "completed"
        response = self.response | explanation_field(finish)
        response |= {
            "status": status,
            "completed_at": None if is_cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "stop_reason": finish.stop_reason,
            "output": self._output,
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": finish.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + finish.completion_tokens,
            },
        }
        yield {"type": f"response.{status}", "response": response}

    def _take_scores(self) -> list[Json]:
        scores, self._unsent_scores = self._unsent_scores, []
        self._block_scores += scores
        return scores

    def _tool(self, block: Block) -> ClientTool:
        assert block.call and block.call.name is not None
        return self.body.toolbox.find(block.call.name)

    def _kind(self, block: Block) -> str:
        return self._tool(block).kind if block.call else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{self._key}_{block.index}"

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if not block.call:
            place["content_index"] = 0
        return {"type": f"response.{kind}", **place, **fields}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._block_scores}

    def _item(self, block: Block, status: str, content: list[Json]) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if call := block.call:
            return {**item, "call_id": call.id, **_called(self._tool(block), block.text)}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}


def failed(response: Json, error: HttpError) -> Json:
    """A response's last event."""
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
    failure = {"status": "failed", "error": {"code": code, "message": error.message}}
    return {"type": "response.failed", "response": response | failure}


def error_event(error: HttpError) -> Json:
    nested = error_json(error)  # OpenAI's client looks for the key `error`; the published event is flat
    return {**nested["error"], **nested, "type": "error"}


def _called(tool: ClientTool, text: str) -> Json:
    if tool.kind == "tool_search":
        try:
            arguments = msgspec.json.decode(text or "{}")
        except msgspec.DecodeError:
            arguments = text
        return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": text}
    return {"type": "function_call", **named, "arguments": text}
