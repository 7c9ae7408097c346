"""Deltas as OpenAI's completions and chat completions, whole or in chunks."""

from collections import defaultdict
from typing import TypeVar

from stopline.app.api.chat.tools import CallUnwrapper
from stopline.app.api.generation.reply import BaseReply, Json
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import event
from stopline.app.api.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs, token_id_text
from stopline.app.api.openai.requests import ChatRequest, ChoicesRequest, CompletionRequest
from stopline.app.api.schema.fields import explanation_field, token_text
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Delta, Finish, Request, ToolCallDelta

ChoicesType = TypeVar("ChoicesType", bound=ChoicesRequest)


def error_json(error: HttpError) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}}


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChoicesReply(BaseReply[ChoicesType]):
    """A subclass says what a choice holds."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesType, request: Request, service: Service) -> None:
        super().__init__(body, request, service)
        self._spell = token_id_text if body.return_tokens_as_token_ids else token_text
        self._has_logprobs = request.sampling.logprobs is not None
        options = body.stream_options
        self._streams_usage = bool(request.stream and options and options.include_usage)
        self._has_running_usage = bool(self._streams_usage and options and options.continuous_usage_stats)
        self._prompt_scores: dict[int, list[Json | None]] = {}  # by prompt, written once for its choices
        self._num_tokens: dict[int, int] = {}  # of each choice that has been shown
        self._finishes: dict[int, Finish] = {}
        self._head: Json = {
            "id": f"{self.id_prefix}-{request.id}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(request.arrived_at),
            "model": self.model_name,
            "system_fingerprint": self.fingerprint,
        } | ({"usage": None} if self._streams_usage else {})

    @property
    def needs_prompt_ids(self) -> bool:
        return self.body.return_token_ids or self._has_running_usage

    def name_weights(self, fields: Json) -> None:
        self._head |= fields | {"metadata": {"weight_version": self.weight_version}}  # where SGLang has it

    def content(self, delta: Delta) -> Json:
        raise NotImplementedError

    def logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError

    def choice(self, delta: Delta) -> Json | None:
        """None when the delta has nothing to show, as while text is held back."""
        body, finish = self.body, delta.finish
        is_scored = self._has_logprobs or body.return_token_ids or delta.prompt_logprobs
        is_first = delta.index not in self._num_tokens
        self._num_tokens[delta.index] = self._num_tokens.get(delta.index, 0) + len(delta.token_ids)
        if not (delta.text or finish or delta.reasoning or delta.tool_calls or is_scored):
            return None
        choice = {
            "index": delta.index,
            **self.content(delta),
            "logprobs": self.logprobs(delta) if self._has_logprobs else None,
            "finish_reason": None,
        }
        prompt, sibling = divmod(delta.index, self.request.n)
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if is_first and sibling == 0:  # on every choice, a reply would hold n copies of the prompt
                choice["prompt_token_ids"] = self.prompt_ids[prompt]
        if delta.prompt_logprobs and body.prompt_logprobs is not None:
            if prompt not in self._prompt_scores:
                self._prompt_scores[prompt] = prompt_logprobs(delta.prompt_logprobs, body.prompt_logprobs)
            choice["prompt_logprobs"] = self._prompt_scores[prompt]
        if finish:
            self._finishes[delta.index] = finish
            choice |= {"finish_reason": finish.vllm_reason, "stop_reason": finish.stop_reason}
            choice |= explanation_field(finish)
        return choice

    def usage(self) -> Json:
        """Of the finished choices. A prompt counts once, however many choices it has."""
        answers = self._finishes.values()
        prompts = [finish for index, finish in self._finishes.items() if index % self.request.n == 0]
        return {
            **_counts(
                sum(each.prompt_tokens for each in prompts), sum(each.completion_tokens for each in answers)
            ),
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in answers)},
        }

    def whole(self, answers: list[Delta]) -> Json:
        choices = [self.choice(answer) for answer in answers]
        return {**self._head, "choices": choices, "usage": self.usage()}

    def write(self, delta: Delta) -> bytes:
        if not (choice := self.choice(delta)):
            return b""
        chunk = {**self._head, "choices": (choice,)}
        if self._has_running_usage:
            prompt_ids = self.prompt_ids[delta.index // self.request.n]
            chunk["usage"] = _counts(len(prompt_ids), self._num_tokens[delta.index])
        return event(chunk)

    def last_events(self) -> bytes:
        usage = event({**self._head, "choices": [], "usage": self.usage()}) if self._streams_usage else b""
        return usage + b"data: [DONE]\n\n"

    def error_event(self, error: HttpError) -> bytes:
        return event(error_json(error))


class CompletionReply(ChoicesReply[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, request: Request, service: Service) -> None:
        super().__init__(body, request, service)
        self._scores = CompletionLogprobs(body.logprobs or 0, request.echo, request.n, self._spell)

    def content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def logprobs(self, delta: Delta) -> Json:
        return self._scores.feed(delta)


class ChatReply(ChoicesReply[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, request: Request, service: Service) -> None:
        super().__init__(body, request, service)
        self._begun: set[int] = set()
        self._calls: defaultdict[int, CallUnwrapper] = defaultdict(lambda: CallUnwrapper(body.toolbox))

    def content(self, delta: Delta) -> Json:
        message = self.reasoning_and_calls(delta)
        if not self.request.stream:
            text = delta.text or (None if delta.tool_calls else "")
            return {"message": {"role": "assistant", "content": text, "refusal": None, **message}}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            message |= {"role": "assistant", "content": delta.text}
        elif delta.text:
            message["content"] = delta.text
        return {"delta": message}

    def whole(self, answers: list[Delta]) -> Json:
        """vLLM's clients look for what concerns a chat's prompt beside the choices."""
        reply = super().whole(answers)
        for choice in reply["choices"]:
            reply |= {
                name: choice.pop(name) for name in ("prompt_logprobs", "prompt_token_ids") if name in choice
            }
        return reply

    def reasoning_and_calls(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.reasoning and self.body.shows_reasoning:
            fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            unwrapper = self._calls[delta.index]
            calls = unwrapper.unwrap(delta.tool_calls)
            fields["tool_calls"] = [self._call(call, unwrapper.is_free_form(call)) for call in calls]
        return fields

    def logprobs(self, delta: Delta) -> Json:
        return {"content": chat_logprobs(delta.logprobs or [], self._spell), "refusal": None}

    def _call(self, call: ToolCallDelta, is_free_form: bool) -> Json:
        kind, key = ("custom", "input") if is_free_form else ("function", "arguments")
        place = {"index": call.index} if self.request.stream else {}
        if call.id is None:
            return {**place, kind: {key: call.arguments}}
        return {**place, "id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}
