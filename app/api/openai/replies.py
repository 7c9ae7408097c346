"""Deltas as OpenAI's completions and chat completions, whole or in chunks."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import event
from stopline.app.api.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from stopline.app.api.openai.requests import ChatRequest, ChoicesRequest
from stopline.app.api.openai.tools import CallWriter
from stopline.app.api.schema.fields import explanation_field
from stopline.deployments.messages import Delta, Request, ToolCallDelta

Json = dict[str, Any]


def error_json(error: HttpError) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}}


class Usage:
    """Adds up a request's choices. A prompt counts once, however many choices it has."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._prompt = self._cached = self._completion = self._reasoning = 0

    def add(self, delta: Delta) -> None:
        if finish := delta.finish:
            self._completion += finish.completion_tokens
            self._reasoning += finish.reasoning_tokens
            if delta.index % self._n == 0:
                self._prompt += finish.prompt_tokens
                self._cached += finish.cached_tokens

    def json(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._completion,
            "total_tokens": self._prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning},
        }


class ChoicesReply:
    """One request's reply. A subclass says what a choice holds."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: ChoicesRequest, request: Request, model_name: str, fingerprint: str = ""
    ) -> None:
        self.usage = Usage(request.n)
        self.prompt_sizes: list[int] = []  # given these, each chunk states its choice's usage so far
        self._request = request
        self._has_logprobs = request.sampling.logprobs is not None
        self._num_prompt_alternatives = body.prompt_logprobs
        self._prompts: dict[int, list[Json | None]] = {}  # each one's scores, written once for its choices
        self._has_token_ids = body.return_token_ids
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{self.id_prefix}-{request.id}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(request.arrived_at),
            "model": model_name,
            "system_fingerprint": fingerprint or None,
        }

    def content(self, delta: Delta) -> Json:
        raise NotImplementedError

    def logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError

    def choice(self, delta: Delta) -> Json | None:
        """None when the delta has nothing to show, as while text is held back."""
        finish = delta.finish
        is_scored = self._has_logprobs or self._has_token_ids or delta.prompt_logprobs
        if not (delta.text or finish or delta.reasoning or delta.tool_calls or is_scored):
            return None
        choice = {
            "index": delta.index,
            **self.content(delta),
            "logprobs": self.logprobs(delta) if self._has_logprobs else None,
            "finish_reason": None,
        }
        if self._has_token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.prompt_logprobs and self._num_prompt_alternatives is not None:
            if (number := delta.index // self._request.n) not in self._prompts:
                self._prompts[number] = prompt_logprobs(delta.prompt_logprobs, self._num_prompt_alternatives)
            choice["prompt_logprobs"] = self._prompts[number]
        if finish:
            self.usage.add(delta)
            choice |= {"finish_reason": finish.reason, "stop_reason": finish.stop_reason}
            choice |= explanation_field(finish)
        return choice

    def whole(self, answers: list[Delta]) -> Json:
        choices = [self.choice(answer) for answer in answers]
        return {**self._head, "choices": choices, "usage": self.usage.json()}

    async def events(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[bytes, None]:
        chunk: Json = {**self._head, "usage": None} if self._streams_usage else dict(self._head)
        counts = self.prompt_sizes
        num_tokens: Counter[int] = Counter()  # by choice

        def write(delta: Delta) -> bytes:
            choice = self.choice(delta)
            if counts:
                num_tokens[delta.index] += len(delta.token_ids)
                prompt, answer = counts[delta.index // self._request.n], num_tokens[delta.index]
                chunk["usage"] = {
                    "prompt_tokens": prompt,
                    "completion_tokens": answer,
                    "total_tokens": prompt + answer,
                }
            chunk["choices"] = (choice,)
            return event(chunk) if choice else b""

        async with aclosing(deltas):
            async for delta in deltas:
                # A prompt's scores come all at once, and would hold up the other streams.
                yield await asyncio.to_thread(write, delta) if delta.prompt_logprobs else write(delta)
        usage = event({**chunk, "choices": [], "usage": self.usage.json()}) if self._streams_usage else b""
        yield usage + b"data: [DONE]\n\n"

    def error_event(self, error: HttpError) -> bytes:
        return event(error_json(error))


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: ChoicesRequest, request: Request, model_name: str, fingerprint: str = ""
    ) -> None:
        super().__init__(body, request, model_name, fingerprint)
        self._scores = CompletionLogprobs(request.sampling.logprobs or 0, request.echo, request.n)

    def content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def logprobs(self, delta: Delta) -> Json:
        return self._scores.feed(delta)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, body: ChoicesRequest, request: Request, model_name: str, fingerprint: str = ""
    ) -> None:
        super().__init__(body, request, model_name, fingerprint)
        assert isinstance(body, ChatRequest)
        self._shows_reasoning = body.shows_reasoning
        self._begun: set[int] = set()
        self._calls: defaultdict[int, CallWriter] = defaultdict(lambda: CallWriter(body.toolbox))

    def content(self, delta: Delta) -> Json:
        message = self.reasoning_and_calls(delta)
        if not self._request.stream:
            text = delta.text or (None if delta.tool_calls else "")
            return {"message": {"role": "assistant", "content": text, "refusal": None, **message}}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            message |= {"role": "assistant", "content": delta.text}
        elif delta.text:
            message["content"] = delta.text
        return {"delta": message}

    def whole(self, answers: list[Delta]) -> Json:
        """vLLM's clients look for a chat's `prompt_logprobs` beside the choices."""
        reply = super().whole(answers)
        scores = [choice.pop("prompt_logprobs", None) for choice in reply["choices"]]
        return reply | {"prompt_logprobs": scores[0]} if scores[0] else reply

    def reasoning_and_calls(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.reasoning and self._shows_reasoning:
            fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            writer = self._calls[delta.index]
            calls = writer.unwrap(delta.tool_calls)
            fields["tool_calls"] = [self._call(call, writer.is_free_form(call)) for call in calls]
        return fields

    def logprobs(self, delta: Delta) -> Json:
        return {"content": chat_logprobs(delta.logprobs or []), "refusal": None}

    def _call(self, call: ToolCallDelta, is_free_form: bool) -> Json:
        kind, key = ("custom", "input") if is_free_form else ("function", "arguments")
        place = {"index": call.index} if self._request.stream else {}
        if call.id is None:
            return {**place, kind: {key: call.arguments}}
        return {**place, "id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}
