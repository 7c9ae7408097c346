"""A response that is stored before its client learns that it has finished."""

import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec

from stopline.app.api.generation.reply import Json, Result
from stopline.app.api.http.keys import name_tenant
from stopline.app.api.http.responses import encode_json
from stopline.app.api.openai.responses.reply import ResponsesReply
from stopline.app.api.openai.responses.stored.context import Asked, ResolvedBody, make_turn
from stopline.app.api.openai.responses.stored.items import from_stored, to_stored
from stopline.app.store.client import Store
from stopline.app.store.sql import responses
from stopline.app.store.sql.responses import StoredResponse
from stopline.app.store.sql.transaction import Transaction
from stopline.deployments.messages import Delta
from stopline.deployments.messages.notices import warn


def new_key() -> str:
    """Never the request's id, which a client may choose, and so repeat."""
    return uuid.uuid4().hex


def to_record(response: Json) -> StoredResponse:
    body = encode_json(response | {"output": []})
    return StoredResponse(response["id"], response["status"], body, to_stored(response["output"]))


def from_record(record: StoredResponse) -> Json:
    return msgspec.json.decode(record.body) | {"status": record.status, "output": from_stored(record.output)}


def make_reply(asked: Asked, context: ResolvedBody, store: Store) -> ResponsesReply:
    """For a response in the foreground."""
    body = asked.body
    if store.is_on and (body.store or body.conversation):
        return StoredReply(asked, context, store)
    if body.store and "store" in body.model_fields_set:
        warn("store is ignored: this server has store_url=none")
    return ResponsesReply(*asked)


class StoredReply(ResponsesReply):
    def __init__(self, asked: Asked, context: ResolvedBody, store: Store) -> None:
        super().__init__(*asked, key=new_key(), is_stored=asked.body.store)
        self._context = context
        self._store = store
        self._tenant = name_tenant()

    async def generate(self) -> AsyncGenerator[Delta, None]:
        """An answer that could not be kept is refused before it is made."""
        self._turn = await make_turn(self._context, self.body)
        num_bytes = sum(len(item.body) for item in self._turn.input)
        await self._store.run(self._tenant, Transaction.check_room, num_bytes)
        return await super().generate()

    async def collect(self, wrap: Callable[[Json], Result]) -> Result:
        response, result = await super().collect(lambda response: (response, wrap(response)))
        await self._save(response)
        return result

    async def _events(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[bytes, None]:
        async with aclosing(deltas):
            async for delta in deltas:
                events = list(self.events(delta))
                if delta.finish:
                    last = events.pop()
                yield b"".join(map(self.encode, events))
        await self._save(last["response"])
        yield self.encode(last)

    async def _save(self, response: Json) -> None:
        await self._store.run(self._tenant, responses.save, self._turn, to_record(response), self.body.store)
