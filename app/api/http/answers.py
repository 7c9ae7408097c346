"""Answers a generation request in any API's form, whole or streamed."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from starlette.responses import Response

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import EventStream, JsonResponse
from stopline.deployments.messages import Delta, Request

Result = TypeVar("Result")


class Reply(Protocol):
    """How an API writes one request's deltas."""

    def whole(self, answers: list[Delta]) -> dict[str, Any]: ...

    def events(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[bytes, None]:
        """Yields nothing before the first delta, and closes `deltas`."""

    def error_event(self, error: HttpError) -> bytes: ...


async def answer(deltas: AsyncGenerator[Delta, None], request: Request, reply: Reply) -> Response:
    if request.stream:
        return EventStream(reply.events(deltas), reply.error_event)
    return await write_whole(deltas, request, lambda answers: JsonResponse(reply.whole(answers)))


async def write_whole(
    deltas: AsyncGenerator[Delta, None], request: Request, write: Callable[[list[Delta]], Result]
) -> Result:
    async with aclosing(deltas):
        answers = [delta async for delta in deltas]
    # Scores and explanations take an object a token, and a batch of long prompts has many.
    is_heavy = request.explain or {request.sampling.logprobs, request.sampling.prompt_logprobs} != {None}
    return await asyncio.to_thread(write, answers) if is_heavy else write(answers)
