"""Runs a request, and answers it whole or streamed."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from starlette.responses import Response

from stopline.app.api.generation.refusals import in_senders_words
from stopline.app.api.generation.translation import BodyType
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import EventStream, JsonResponse
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Admission, Delta, Prompt, Request, TokenPrompt
from stopline.deployments.messages.errors import RequestError

Json = dict[str, Any]
Result = TypeVar("Result")


class BaseReply(Generic[BodyType]):
    """A subclass writes one request's deltas in its API's form."""

    def __init__(self, body: BodyType, request: Request, service: Service) -> None:
        self.body = body
        self.request = request
        self.service = service
        self.prompt_ids: list[list[int]] = []  # by prompt, from the first delta on, if they are needed
        self.weight_version: str | None = None
        self._weights: str | None = None

    @property
    def needs_prompt_ids(self) -> bool:
        """For a reply that lists them, or states their number before the answer has ended."""
        return False

    def whole(self, answers: list[Delta]) -> Json:
        raise NotImplementedError

    def write(self, delta: Delta) -> bytes:
        """The events of a stream's next delta."""
        raise NotImplementedError

    def last_events(self) -> bytes:
        return b""

    def error_event(self, error: HttpError) -> bytes:
        raise NotImplementedError

    @property
    def model_name(self) -> str:
        return self.service.settings.model_names[0]

    @property
    def fingerprint(self) -> str | None:
        base, adapter = self._weights or self.service.model.fingerprint, self.request.adapter
        return f"{base}_{adapter.digest[:16]}" if adapter else base or None

    def name_weights(self, fields: Json) -> None:
        """Adds them to all that is written from now on."""
        raise NotImplementedError

    def note_admission(self, admission: Admission | None) -> None:
        """Where weights can be updated, only the group that answers knows which it has."""
        if admission and admission.weight_version is not None and self.weight_version is None:
            self._weights, self.weight_version = admission.weights, admission.weight_version
            self.name_weights({"system_fingerprint": self.fingerprint, "weight_version": self.weight_version})

    async def respond(self) -> Response:
        if self.request.stream:
            return EventStream(self._events(await self.generate()), self.error_event)
        return await self.collect(JsonResponse)

    async def generate(self) -> AsyncGenerator[Delta, None]:
        if self.needs_prompt_ids:
            self.prompt_ids = [await self._tokenize(prompt) for prompt in self.request.prompts]
        return in_senders_words(self.service.generate(self.request), self.body.sent_names)

    async def collect(self, wrap: Callable[[Json], Result]) -> Result:
        async with aclosing(await self.generate()) as deltas:
            answers = [delta async for delta in deltas]
        for answer in answers:
            self.note_admission(answer.admission)

        def write() -> Result:
            return wrap(self.whole(answers))

        # Scores and explanations take an object a token, and a batch of long prompts has many.
        sampling = self.request.sampling
        is_heavy = self.request.explain or {sampling.logprobs, sampling.prompt_logprobs} != {None}
        return await asyncio.to_thread(write) if is_heavy else write()

    async def _events(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[bytes, None]:
        async with aclosing(deltas):
            async for delta in deltas:
                if delta.admission:
                    self.note_admission(delta.admission)
                # A prompt's scores come all at once, and would hold up the other streams.
                yield (
                    await asyncio.to_thread(self.write, delta) if delta.prompt_logprobs else self.write(delta)
                )
        yield self.last_events()

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        try:
            if isinstance(prompt, TokenPrompt):
                ids = prompt.token_ids
            else:
                ids = [token.id for token in await self.service.tokenize(prompt)]
        except RequestError:  # generating refuses it too, and in the words of any other reply
            return []
        if (kept := self.request.truncate_prompt_tokens) == -1:
            kept = max(1, self.service.model.max_seq_len - (self.request.max_tokens or 1))
        return ids[-kept:] if kept else ids
