"""Who may be inside the library. It plans its own steps, so flex work can only be kept few."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from stopline.deployments.fleet.queues.fairness import FairSemaphore
from stopline.deployments.fleet.queues.tiers import TieredSemaphore
from stopline.deployments.fleet.timing.spare_time import SpareTime
from stopline.deployments.messages import QueueKey


class Places:
    """Flex sequences never fill the batch. While other requests are expected, they get a sixteenth."""

    def __init__(self, num_places: int, max_batch_size: int) -> None:
        few = max(1, max_batch_size // 16)
        self._all = TieredSemaphore(num_places, max(1, max_batch_size - few))
        self._few = FairSemaphore(few)
        self._spare = SpareTime(time.monotonic)

    @asynccontextmanager
    async def enter(self, queue_key: QueueKey) -> AsyncIterator[None]:
        if not queue_key.is_flex:
            self._spare.note_first_token(queue_key.tenant, waited_s=0)
        async with self._all.enter(queue_key):
            is_kept_few = queue_key.is_flex and self._spare.allowed_delay_s < math.inf
            async with self._few.enter(queue_key) if is_kept_few else nullcontext():
                yield
