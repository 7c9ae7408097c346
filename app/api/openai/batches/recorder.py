"""Gathers a batch's results, and commits them a part at a time."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator

from stopline.app.api.openai.batches.upload import PART_BYTES
from stopline.app.batch.results import LineResult, TokenCounts
from stopline.app.store.client import Store
from stopline.app.store.sql import batches
from stopline.app.store.sql.batches import Advance, BatchProgress
from stopline.app.store.sql.files import Parts
from stopline.app.store.sql.tasks import Task

# Commits come less often as a batch goes on, or a long one would have a part for each second.
_SHARE_AT_RISK = 0.02
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.5, 30.0


class ResultWriter:
    """If a commit raises, start over from what the store has: it may or may not have happened."""

    def __init__(self, store: Store, task: Task, checkpoint: BatchProgress, num_lines: int) -> None:
        self._store = store
        self._task = task
        self._checkpoint = checkpoint
        checkpoint.done = checkpoint.done or bytearray(-(-num_lines // 8))
        # A replica that has lost its lease may still write, so no two attempts share a number.
        self._part_numbers = itertools.count(task.attempt << 32)
        self._results: list[LineResult] = []
        self._num_bytes = 0
        self._began_at = self._committed_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        pause_s = min(max((now - self._began_at) * _SHARE_AT_RISK, _MIN_PAUSE_S), _MAX_PAUSE_S)
        return self._num_bytes >= PART_BYTES or now - self._committed_at >= pause_s

    def list_done(self) -> Iterator[int]:
        """The ordinals of the lines whose results are committed."""
        done = self._checkpoint.done
        return (ordinal for ordinal in range(8 * len(done)) if done[ordinal >> 3] >> (ordinal & 7) & 1)

    def add(self, result: LineResult) -> None:
        self._results.append(result)
        self._num_bytes += len(result.text)

    async def commit(self) -> None:
        results, self._results, self._num_bytes = self._results, [], 0
        self._committed_at = time.monotonic()
        if not results:
            return
        checkpoint, tenant = self._checkpoint, self._task.tenant
        texts: defaultdict[str, list[bytes]] = defaultdict(list)
        for result in results:
            texts["error" if result.is_error else "output"].append(result.text)
            checkpoint.done[result.ordinal >> 3] |= 1 << (result.ordinal & 7)
        for kind, lines in texts.items():
            number, data = next(self._part_numbers), b"".join(lines)
            await self._store.write(tenant, checkpoint.blob_ids[kind], number, data, may_exceed=True)
            checkpoint.results[kind] = checkpoint.results.get(kind, Parts()).plus(number, len(data))
        tokens = TokenCounts(*map(sum, zip(*(result.tokens for result in results), strict=True)))
        advance = Advance(len(texts["output"]), len(texts["error"]), tokens)
        await self._store.run(tenant, batches.record, self._task, checkpoint, advance)
