"""An answer as a run of blocks: reasoning, text and tool calls. Anthropic's API and Responses show it so."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from stopline.app.api.generation.reply import BaseReply, Json
from stopline.app.api.generation.translation import BodyType
from stopline.app.api.http.responses import event
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Delta, Finish, Request, ToolCallDelta

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    call: ToolCallDelta | None = None  # its first part, which has the id and the name
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(BaseReply[BodyType]):
    """Opens, grows and closes one block at a time. A subclass gives the events for each of these."""

    def __init__(self, body: BodyType, request: Request, service: Service) -> None:
        super().__init__(body, request, service)
        self.blocks: list[Block] = []
        self.is_prewarming = request.max_tokens == 0
        self._has_started = False

    def started(self) -> Iterator[Json]:
        raise NotImplementedError

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grown(self, block: Block, part: str) -> Iterator[Json]:
        raise NotImplementedError

    def closed(self, block: Block, is_cut_short: bool) -> Iterator[Json]:
        raise NotImplementedError

    def finished(self, finish: Finish) -> Iterator[Json]:
        raise NotImplementedError

    def encode(self, data: Json) -> bytes:
        return event(data, data["type"])

    def feed(self, delta: Delta) -> Iterator[Json]:
        # A delta does not order its text and its calls, but a call under way must end before any text.
        for call in delta.tool_calls:
            if call.id is None:
                yield from self._add("call", call.arguments)
        if delta.reasoning:
            yield from self._add("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add("text", delta.text)
        for call in delta.tool_calls:
            if call.id is not None:
                yield from self._add("call", call.arguments, call)
        if delta.finish:
            if not self.blocks and not self.is_prewarming:
                yield from self._add("text", "")  # clients take a first block for granted
            if self.blocks:
                yield from self.closed(self.blocks[-1], delta.finish.reason == "length")
            yield from self.finished(delta.finish)

    def events(self, delta: Delta) -> Iterator[Json]:
        self.note_admission(delta.admission)
        opening = () if self._has_started else self.started()
        self._has_started = True
        return chain(opening, self.feed(delta))

    def write(self, delta: Delta) -> bytes:
        return b"".join(map(self.encode, self.events(delta)))

    def _add(self, kind: BlockKind, part: str, new_call: ToolCallDelta | None = None) -> Iterator[Json]:
        if new_call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.closed(self.blocks[-1], is_cut_short=False)
            self.blocks.append(Block(len(self.blocks), kind, new_call))
            yield from self.opened(self.blocks[-1])
        if part:
            self.blocks[-1].parts.append(part)
            yield from self.grown(self.blocks[-1], part)
