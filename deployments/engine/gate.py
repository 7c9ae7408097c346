"""Where a replica's calls wait while its group is paused, asleep or loading weights."""

import asyncio

from stopline.deployments.messages.control import GroupActivity
from stopline.deployments.messages.errors import ServingError


class CallGate:
    def __init__(self) -> None:
        self.state: GroupActivity = "serving"
        self.is_open = True
        self.refusal: str | None = None
        self._changed = asyncio.Event()

    def set(self, state: GroupActivity, refusal: str | None = None) -> None:
        """With a `refusal`, calls are sent to look for another group rather than held."""
        self.state, self.is_open, self.refusal = state, state == "serving", refusal
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self) -> None:
        """Raises an "overloaded" `ServingError`."""
        while not self.is_open:
            if self.refusal:
                raise ServingError("overloaded", self.refusal)
            await self._changed.wait()
