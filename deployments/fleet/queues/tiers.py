"""Two tiers of work: interactive, and flex, which gets only what the first leaves. Each is fair in itself."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Generic

from stopline.deployments.fleet.queues.fairness import FairQueue, FairSemaphore, Item
from stopline.deployments.messages import QueueKey


class TieredQueue(Generic[Item]):
    """A `FairQueue` for each tier. Flex items give way before any other, whoever their tenants are."""

    def __init__(self, interactive: FairQueue[Item], clock: Callable[[], float] = time.monotonic) -> None:
        self.interactive = interactive
        self.flex: FairQueue[Item] = FairQueue(clock)
        self.flex_items: set[Item] = set()
        self.running_flex: dict[Item, None] = {}  # oldest first

    def add(self, item: Item, queue_key: QueueKey, *, has_had_turn: bool = False) -> None:
        if queue_key.is_flex:
            self.flex_items.add(item)
        self._tier(item).add(item, queue_key, has_had_turn=has_had_turn)

    def start(self, item: Item) -> None:
        self._tier(item).start(item)
        if item in self.flex_items:
            self.running_flex[item] = None

    def set_aside(self, item: Item) -> None:
        self._tier(item).set_aside(item)
        self.running_flex.pop(item, None)

    def remove(self, item: Item) -> None:
        self._tier(item).remove(item)
        self.running_flex.pop(item, None)
        self.flex_items.discard(item)

    def last(self) -> Item:
        """The running item that is first to give way. There must be one."""
        return (self.flex if self.running_flex else self.interactive).last()

    def _tier(self, item: Item) -> FairQueue[Item]:
        return self.flex if item in self.flex_items else self.interactive


class TieredSemaphore:
    """Flex work has places of its own, so no other work ever waits behind it."""

    def __init__(self, capacity: int, flex_capacity: int) -> None:
        self._interactive = FairSemaphore(capacity)
        self._flex = FairSemaphore(flex_capacity)

    @property
    def num_waiting(self) -> int:
        """Interactive work only."""
        return self._interactive.num_waiting

    def enter(self, queue_key: QueueKey) -> AbstractAsyncContextManager[None]:
        return (self._flex if queue_key.is_flex else self._interactive).enter(queue_key)

    def turn_away(self, reason: str) -> None:
        self._interactive.turn_away(reason)
        self._flex.turn_away(reason)
