"""One `ModelStreamInfer` stream: many requests at once, whose responses interleave."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial

from tritonclient.grpc import service_pb2 as pb

from stopline.app.api.http.body import run_sized
from stopline.app.api.http.errors import HttpError, to_http_error
from stopline.app.api.http.middleware import Arrival, arrive
from stopline.app.api.triton.grpc import protobuf
from stopline.app.api.triton.models.base import Response, Responses
from stopline.app.api.triton.repository import Repository, StopRequestError
from stopline.app.graph.settings import Settings
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import collecting

OUTBOX_SIZE = 32  # beyond it a slow reader holds its requests' deltas back, and they merge


class InferStream:
    def __init__(self, repository: Repository, settings: Settings, *, errors_end_it: bool) -> None:
        self._repository = repository
        self._settings = settings
        self._errors_end_it = errors_end_it
        # An exception ends the stream with a status, and None ends it well.
        self._outbox: asyncio.Queue[pb.ModelStreamInferResponse | Exception | None] = asyncio.Queue(
            OUTBOX_SIZE
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self._unfinished: dict[str, dict[asyncio.Task[None], pb.ModelInferRequest]] = {}  # ids may repeat

    async def run(self, messages: AsyncIterator[bytes]) -> AsyncGenerator[pb.ModelStreamInferResponse, None]:
        """Ends once the client has sent its last request and all are answered. Closing it cancels them."""
        reader = asyncio.create_task(self._read(messages))
        try:
            while (item := await self._outbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            tasks = [reader, *self._tasks]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        try:
            async for data in messages:
                await self._accept(data)
            await asyncio.gather(*self._tasks, return_exceptions=True)
        except Exception as error:
            await self._outbox.put(error)
        else:
            await self._outbox.put(None)

    async def _accept(self, data: bytes) -> None:
        # A message that cannot be parsed has no id to answer under, so it ends the stream.
        parse = partial(protobuf.parse_message, pb.ModelInferRequest, data, self._settings)
        request = await run_sized(len(data), parse)
        arrival = arrive()

        def start() -> Responses:
            invocation = protobuf.read_invocation(request, self._settings)
            return self._repository.start(invocation, arrival, can_stream=True)

        try:
            with collecting(arrival.id) as warnings:
                responses = await run_sized(len(data), start)
                if len(self._tasks) >= (limit := self._settings.max_open_requests):
                    message = f"the stream has {limit} open requests (max_open_requests); retry later"
                    raise HttpError(429, message)
                task = asyncio.create_task(self._answer(request, responses, arrival, warnings))
        except StopRequestError:
            await self._stop(request, arrival)
        except Exception as error:
            await self._fail(request, error, arrival)
        else:
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            self._unfinished.setdefault(request.id, {})[task] = request

    async def _answer(
        self, request: pb.ModelInferRequest, responses: Responses, arrival: Arrival, warnings: list[str]
    ) -> None:
        try:
            async with aclosing(responses):
                async for response in responses:
                    if response.is_final:
                        self._mark_finished(request)
                    await self._send(request, response, warnings)
                    warnings = []
        except Exception as error:
            self._mark_finished(request)
            await self._fail(request, error, arrival)

    def _mark_finished(self, request: pb.ModelInferRequest) -> None:
        """Puts the running task beyond a stop's reach, so that its request gets one final response."""
        others = self._unfinished.get(request.id, {})
        others.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
        if not others:
            self._unfinished.pop(request.id, None)

    async def _stop(self, request: pb.ModelInferRequest, arrival: Arrival) -> None:
        """Each cancelled request gets an empty final response, and so does the stop request itself."""
        if not request.id:
            error = RequestError("a stop request needs the id of the request to cancel", "id")
            await self._fail(request, error, arrival)
            return
        cancelled = self._unfinished.pop(request.id, {})
        for task in cancelled:
            task.cancel()
        for ended in (*cancelled.values(), request):
            await self._send(ended, Response({}))

    async def _send(
        self, request: pb.ModelInferRequest, response: Response, warnings: Sequence[str] = ()
    ) -> None:
        message = await protobuf.write_response(request, response, warnings)
        await self._outbox.put(pb.ModelStreamInferResponse(infer_response=message))

    async def _fail(self, request: pb.ModelInferRequest, error: Exception, arrival: Arrival) -> None:
        failure = to_http_error(error, arrival.id)
        if self._errors_end_it:
            await self._outbox.put(failure)
        else:
            final = await protobuf.write_response(request, Response({}))
            await self._outbox.put(
                pb.ModelStreamInferResponse(error_message=failure.message, infer_response=final)
            )
