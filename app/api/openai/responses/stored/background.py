"""Runs background responses, so that any replica can go on with one from wherever it stopped.

An event reaches no client until it is in the store, together with the delta that it was made from. Those
deltas are all that exact continuation needs, so no event is ever lost, repeated or contradicted.
"""

import asyncio
import random
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from stopline.app.api.generation.refusals import in_senders_words
from stopline.app.api.generation.reply import Json
from stopline.app.api.http.errors import HttpError, to_http_error
from stopline.app.api.http.keys import Keys, act_for
from stopline.app.api.http.middleware import Arrival
from stopline.app.api.http.responses import event
from stopline.app.api.openai.responses.reply import ResponsesReply, failed
from stopline.app.api.openai.responses.stored.context import Asked, ResolvedBody, make_turn, translate_context
from stopline.app.api.openai.responses.stored.items import from_stored
from stopline.app.api.openai.responses.stored.log import EventLog
from stopline.app.api.openai.responses.stored.reply import new_key, to_record
from stopline.app.api.registry import ModelRegistry, name_origin
from stopline.app.store.errors import LEASE_LOST, STORE_UNAVAILABLE
from stopline.app.store.sql import background
from stopline.app.store.sql.background import LogEntry, ResumePoint
from stopline.app.store.sql.responses import ResponseInput
from stopline.app.store.sql.tasks import Task
from stopline.app.store.worker import Worker
from stopline.deployments.messages import Delta
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.notices import collecting

_WRITE_EVERY_S = 0.05  # the deltas that come meanwhile are merged
_MAX_ATTEMPTS = 20  # one that kills its replicas must not go on doing so
_MAX_PAUSE_S = 8.0


class _StoredRequest(msgspec.Struct):
    """The request, as it is stored. Its input is the end of the response's history."""

    fields: Json
    request_id: str
    arrived_at: float
    num_inherited: int
    model_files: str


class BackgroundResponses:
    def __init__(self, models: ModelRegistry, keys: Keys, worker: Worker, log: EventLog) -> None:
        self._models = models
        self._keys = keys
        self._worker = worker
        self._log = log
        worker.register(background.KIND, self._work)

    async def begin(self, tenant: str, asked: Asked, context: ResolvedBody) -> Json:
        """Returns the response as it is queued."""
        _, request, service = asked
        reply = ResponsesReply(*asked, key=new_key(), is_stored=True)
        queued = reply.response | {"status": "queued"}
        events = [
            reply.encode({"type": f"response.{kind}", "response": queued}) for kind in ("created", "queued")
        ]
        fields = context.fields | {"input": None, "model": reply.model_name}
        stored = _StoredRequest(
            fields, request.id, request.arrived_at, len(context.inherited), _name_files(asked)
        )
        task = await self._worker.store.run(
            tenant,
            background.begin,
            await make_turn(context, asked.body),
            to_record(queued),
            msgspec.json.encode(stored),
            LogEntry(reply.num_events - 1, b"".join(events)),
            name_origin(service),
            self._models.settings.max_open_requests,
        )
        self._worker.start(task)
        return queued

    async def _work(self, task: Task) -> None:
        attempt = _Attempt(task, await self._worker.store.run(task.tenant, background.load, task), self._log)
        try:
            if task.attempt > _MAX_ATTEMPTS:
                raise HttpError(500, f"gave up after {_MAX_ATTEMPTS} attempts; see the server's log")
            act_for(self._keys, task.tenant)
            await attempt.restore(self._models)
            await attempt.complete()
        except Exception as error:
            failure = to_http_error(error, attempt.stored.request_id)
            if failure.code in (LEASE_LOST, STORE_UNAVAILABLE):
                raise
            await attempt.fail(failure)


class _Attempt:
    """One replica's part of one response."""

    def __init__(self, task: Task, point: ResumePoint, log: EventLog) -> None:
        self.stored = msgspec.json.decode(point.request, type=_StoredRequest)
        self._task = task
        self._point = point
        self._log = log
        self._num_logged = point.last_number + 1
        self._delivered: Delta | None = None  # all that the reply has taken, as one
        self._unlogged: list[bytes] = []

    async def restore(self, models: ModelRegistry) -> None:
        stored, history = self.stored, self._point.history
        inherited, own = history[: stored.num_inherited], history[stored.num_inherited :]
        num_bytes = sum(len(item.body) for item in history) + len(self._point.request)
        context = ResolvedBody(stored.fields | {"input": from_stored(own) or None}, inherited, num_bytes)
        with collecting():  # its warnings went out with the reply that queued it
            asked = await translate_context(context, Arrival(stored.request_id, stored.arrived_at), models)
        if name_origin(asked.service) != self._point.model:
            raise HttpError(503, "the model that this response was asked of is no longer served")
        if self._point.deltas and _name_files(asked) != stored.model_files:
            raise HttpError(503, "the model's files have changed since this response began")
        self._turn = ResponseInput([], own, asked.body.conversation_id)
        self._reply = ResponsesReply(*asked, key=self._task.id.removeprefix("resp_"), is_stored=True)
        for made_from in self._point.deltas:
            for encoded in msgspec.msgpack.decode(made_from):
                self._take(encoded)
            await asyncio.sleep(0)

    async def complete(self) -> None:
        """Where a request in the foreground would get a 429, this one waits."""
        pause_s = _WRITE_EVERY_S
        while True:
            try:
                return await self._generate()
            except (HttpError, ServingError) as error:
                if to_http_error(error, self.stored.request_id).status != 429:
                    raise
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
            await asyncio.sleep(random.uniform(0.5, 1) * pause_s)

    async def fail(self, error: HttpError) -> None:
        last = failed(msgspec.json.decode(self._point.body), error)
        await self._log.write(
            background.finish, self._task, self._entry([last]), to_record(last["response"]), None
        )

    async def _generate(self) -> None:
        reply, task = self._reply, self._task
        request = replace(reply.request, stream=reply.request.beams is None)
        deltas = in_senders_words(reply.service.generate(request, self._delivered), reply.body.sent_names)
        async with aclosing(deltas):
            async for delta in deltas:
                self._unlogged.append(encoded := msgspec.msgpack.encode(delta))
                events = self._take(encoded)
                if delta.finish:
                    continue
                if events:  # hidden reasoning makes none
                    made_from, self._unlogged = msgspec.msgpack.encode(self._unlogged), []
                    await self._log.write(background.advance, task, self._entry(events, made_from))
                await asyncio.sleep(_WRITE_EVERY_S)
        record = to_record(events[-1]["response"])
        await self._log.write(background.finish, task, self._entry(events), record, self._turn)

    def _take(self, encoded: bytes) -> list[Json]:
        """Both the reply and `Delta.extend` change a delta, so each decodes its own."""
        events = list(self._reply.events(_decode_delta(encoded)))
        if self._delivered:
            self._delivered.extend(_decode_delta(encoded))
        else:
            self._delivered = _decode_delta(encoded)
        return events

    def _entry(self, events: list[Json], delta: bytes | None = None) -> LogEntry:
        numbered = enumerate(events, self._num_logged)
        data = b"".join(event(each | {"sequence_number": number}, each["type"]) for number, each in numbered)
        self._num_logged += len(events)
        return LogEntry(self._num_logged - 1, data, delta)


_decode_delta = msgspec.msgpack.Decoder(Delta).decode


def _name_files(asked: Asked) -> str:
    adapter = asked.request.adapter
    return f"{asked.service.model.identity} {adapter.digest if adapter else ''}"
