"""Keeps a model's `DesiredState` through the loss of any one process.

The coordinator orders the changes. Every ingress replica and every group holds a copy and hands it in again
and again, so a new coordinator soon has it back. It ends when its last holder has said goodbye.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from stopline.deployments.messages.control import DesiredState
from stopline.deployments.messages.errors import ServingError

EXCHANGE_EVERY_S = 2.0
_SILENT_S = 5 * EXCHANGE_EVERY_S


@dataclass
class _Entry:
    state: DesiredState
    heard_at: dict[str, float] = field(default_factory=dict)  # by holder


class StateRegister:
    """The coordinator's side."""

    def __init__(self, warm_up_s: float = 1.5 * EXCHANGE_EVERY_S) -> None:
        self._entries: dict[str, _Entry] = {}
        self._warm_at = time.monotonic() + warm_up_s

    async def exchange(self, key: str, holder: str, state: DesiredState, is_deciding: bool) -> DesiredState:
        """The newest state. Of two with one serial, the first stays."""
        if is_deciding:  # until every holder has been heard, there may be a newer one
            await asyncio.sleep(self._warm_at - time.monotonic())
        entry, now = self._entries.setdefault(key, _Entry(state)), time.monotonic()
        if state.serial > entry.state.serial:
            entry.state = state
        entry.heard_at = {each: at for each, at in entry.heard_at.items() if now - at < _SILENT_S}
        entry.heard_at[holder] = now
        return entry.state

    def release(self, key: str, holder: str) -> None:
        if entry := self._entries.get(key):
            entry.heard_at.pop(holder, None)
            if not entry.heard_at:
                del self._entries[key]


class SharedState:
    """A holder's side. `call` reaches the coordinator, and raises `ServingError` while that is away."""

    def __init__(self, model_name: str, initial: DesiredState, call: Callable[..., Awaitable[Any]]) -> None:
        self.state = initial
        self.on_change: Callable[[], None] = lambda: None
        self._names = f"{model_name} {initial.base}", secrets.token_hex(8)
        self._call = call
        self._repeating = asyncio.create_task(self._repeat())

    def adopt(self, state: DesiredState) -> None:
        if state.serial >= self.state.serial and state != self.state:
            self.state = state
            self.on_change()

    async def refresh(self, *, is_deciding: bool = True) -> DesiredState:
        """If it `is_deciding`, the result has every change that was made before the call."""
        self.adopt(await self._call("exchange_state", *self._names, self.state, is_deciding))
        return self.state

    async def change(self, edit: Callable[[DesiredState], DesiredState]) -> DesiredState:
        """Edits the newest state, again if another holder has changed it meanwhile."""
        while True:
            before = await self.refresh()
            proposed = replace(edit(before), serial=before.serial + 1)
            self.adopt(newest := await self._call("exchange_state", *self._names, proposed, True))
            if newest == proposed:
                return proposed

    async def close(self) -> None:
        self._repeating.cancel()
        with contextlib.suppress(ServingError):
            await self._call("release_state", *self._names)

    async def _repeat(self) -> None:
        while True:
            try:
                await self.refresh(is_deciding=False)
            except ServingError:  # another coordinator may already be warming up
                await asyncio.sleep(EXCHANGE_EVERY_S / 8)
            else:
                await asyncio.sleep(EXCHANGE_EVERY_S)
