"""Which replicas each stage has, as they say themselves. A new directory learns it all within seconds."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

ANNOUNCE_EVERY_S = 4.0
_EXPIRES_S = 5 * ANNOUNCE_EVERY_S
_WATCH_S = 6.0

Listings = dict[str, dict[str, Any]]  # by stage, then by replica


class Directory:
    def __init__(self, as_successor: Callable[[Any], Any] = lambda listing: listing) -> None:
        """`as_successor` makes of a listing the one for the stage that its own replaces, or None."""
        self._as_successor = as_successor
        self._successors: Mapping[str, str] = {}
        self._entries: dict[tuple[str, str], tuple[Any, float]] = {}
        self._version = secrets.token_hex(8)
        self._changed = asyncio.Event()

    def announce(self, stage: str, replica: str, listing: Any) -> None:
        """A replica repeats this while it takes calls, and gives None once it is leaving."""
        before, _ = self._entries.pop((stage, replica), (None, 0))
        if listing is not None:
            self._entries[stage, replica] = listing, time.monotonic()
        if listing != before:
            self._note_change()

    def set_successors(self, successors: Mapping[str, str]) -> None:
        """Each stage that is being replaced also lists the replicas of the one that replaces it."""
        if successors != self._successors:
            self._successors = successors
            self._note_change()

    async def watch(self, known_version: str) -> tuple[str, Listings | None]:
        """Waits a while for a version other than the known one. Without one, the listings are None."""
        for (stage, replica), (_, heard_at) in list(self._entries.items()):
            if time.monotonic() - heard_at > _EXPIRES_S:
                self.announce(stage, replica, None)
        if known_version == self._version:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WATCH_S)
        if known_version == self._version:
            return known_version, None
        listings: Listings = defaultdict(dict)
        for (stage, replica), (listing, _) in self._entries.items():
            listings[stage][replica] = listing
        for stage, successor in self._successors.items():
            lent = {replica: self._as_successor(each) for replica, each in listings[successor].items()}
            listings[stage] |= {replica: each for replica, each in lent.items() if each is not None}
        return self._version, dict(listings)

    def _note_change(self) -> None:
        self._version = secrets.token_hex(8)
        self._changed.set()
        self._changed = asyncio.Event()
