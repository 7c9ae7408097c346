"""Stands before a backend, and lets a sequence through once its adapter is loaded.

An adapter stays while any sequence uses it. After that, the least recently used makes room for the next.
If all are in use, the one that is to go takes no new sequences, so that nobody waits for ever.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from stopline.deployments.engine.backend import GROUP_SPENT, Backend
from stopline.deployments.engine.lora.files import AdapterError, Files, UnreadableError, locate, read_files
from stopline.deployments.messages import Adapter, EngineStats, Failure, Output, SequenceRequest, Step
from stopline.deployments.messages.config import LoraConfig
from stopline.deployments.messages.errors import ServingError

logger = logging.getLogger(__name__)

_MAX_REFUSED = 1024


class SpentError(Exception):
    """Only a new group can take another adapter."""


class Loader(Protocol):
    async def load(self, adapter: Adapter) -> None:
        """Leaves the event loop free for steps meanwhile. Raises `AdapterError` or `SpentError`."""

    def drop(self, digest: str) -> None: ...


def read_exactly(adapter: Adapter, config: LoraConfig) -> Files:
    """The files as the request saw them."""
    files = read_files(locate(adapter.source), config.lora_memory)
    if files.digest != adapter.digest:
        raise UnreadableError("it has changed on disk since the request began")
    return files


@dataclass
class _Held:
    num_bytes: int
    is_loaded: bool = False
    users: set[int] = field(default_factory=set)

    @property
    def is_idle(self) -> bool:
        return self.is_loaded and not self.users


class AdapterGate:
    """A `Backend` around another. Adapters are known by their digests, and sequences by their ids."""

    def __init__(self, backend: Backend, loader: Loader, config: LoraConfig) -> None:
        self.description = backend.description
        self.max_seq_len = backend.max_seq_len
        self._backend = backend
        self._loader = loader
        self._config = config
        self._held: dict[str, _Held] = {}  # least recently used first
        self._waiting: dict[str, tuple[Adapter, dict[int, SequenceRequest]]] = {}  # oldest first
        self._digests: dict[int, str] = {}  # of the sequences that wait or run
        self._refused: dict[str, str] = {}  # with the reason, so that a bad adapter evicts no other again
        self._loading: set[asyncio.Task[None]] = set()
        self._failures: dict[int, Failure] = {}  # for the next step to report
        self._stats = EngineStats()
        self._load_s = 0.0
        self._has_changed = False  # in what it holds, since the last step
        self._stepping: asyncio.Task[Step] | None = None
        self._breakage: BaseException | None = None
        self._has_news = asyncio.Event()

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        if (adapter := request.adapter) is None:
            self._backend.submit(sequence_id, request)
            return
        if reason := self._refused.get(adapter.digest):
            raise AdapterError(reason).refusal(adapter.name)
        self._digests[sequence_id] = adapter.digest
        self._waiting.setdefault(adapter.digest, (adapter, {}))[1][sequence_id] = request
        self._advance()

    def abort(self, sequence_id: int) -> None:
        self._backend.abort(sequence_id)
        self._failures.pop(sequence_id, None)
        if self._release(sequence_id):
            self._advance()

    async def step(self) -> Step:
        if self._stepping is None:
            self._stepping = asyncio.create_task(self._backend.step())
            self._stepping.add_done_callback(lambda _: self._has_news.set())
        await self._has_news.wait()
        self._has_news.clear()
        if self._breakage:
            raise self._breakage
        step = Step([], self._stats)
        if self._stepping.done():
            step, self._stepping = self._stepping.result(), None
            self._stats = step.stats
            if sum(self._release(each.sequence) for each in step.outputs if each.finished or each.failure):
                self._advance()
        step.outputs.extend(Output(key, [], failure=each) for key, each in self._failures.items())
        self._failures.clear()
        num_waiting = sum(len(requests) for _, requests in self._waiting.values())
        stats = replace(self._stats, waiting=self._stats.waiting + num_waiting)
        adapters = (tuple(self._held), self._load_s) if self._has_changed else None
        self._has_changed = False
        return replace(step, stats=stats, adapters=adapters)

    def close(self) -> None:
        for task in filter(None, (self._stepping, *self._loading)):
            task.cancel()
        self._backend.close()

    def _advance(self) -> None:
        """Passes on the sequences that can run, and starts the loads that have room."""
        leaving: list[str] = []
        for digest, (adapter, _) in list(self._waiting.items()):
            if digest in self._held:
                if self._held[digest].is_loaded and digest not in leaving:
                    self._pass_on(digest)
            elif not leaving and not (leaving := self._make_room(adapter)):
                self._held[digest] = _Held(adapter.num_bytes)
                self._loading.add(task := asyncio.create_task(self._load(adapter)))
                task.add_done_callback(self._end_load)

    def _make_room(self, adapter: Adapter) -> list[str]:
        """Drops others until it fits. If some that must go are in use, drops none and returns them all."""
        count, size = len(self._held) + 1, sum(each.num_bytes for each in self._held.values())
        leaving = []
        for digest in sorted(self._held, key=lambda digest: not self._held[digest].is_idle):
            if count <= self._config.max_loras and size + adapter.num_bytes <= self._config.lora_memory:
                break
            leaving.append(digest)
            count, size = count - 1, size - self._held[digest].num_bytes
        if not all(self._held[digest].is_idle for digest in leaving):
            return leaving
        for digest in leaving:
            del self._held[digest]
            self._loader.drop(digest)
        return []

    def _pass_on(self, digest: str) -> None:
        held = self._held[digest] = self._held.pop(digest)
        for sequence_id, request in self._waiting.pop(digest)[1].items():
            try:
                self._backend.submit(sequence_id, request)
                held.users.add(sequence_id)
            except ServingError as error:
                self._fail(sequence_id, error.failure)

    async def _load(self, adapter: Adapter) -> None:
        started_at, self._has_changed = time.monotonic(), True
        try:
            await self._loader.load(adapter)
        except AdapterError as error:
            logger.warning("%s", error.refusal(adapter.name))
            self._turn_away(adapter.digest, error)
        except SpentError as error:
            del self._held[adapter.digest]
            for sequence_id in self._waiting.pop(adapter.digest, (None, {}))[1]:
                self._fail(sequence_id, Failure("overloaded", str(error), code=GROUP_SPENT))
        else:
            logger.info("Loaded adapter %r.", adapter.name)
            self._held[adapter.digest].is_loaded = True
            took_s = time.monotonic() - started_at
            self._load_s = (self._load_s + took_s) / 2 if self._load_s else took_s
        self._has_changed = True
        self._advance()

    def _turn_away(self, digest: str, error: AdapterError) -> None:
        del self._held[digest]
        is_lasting = not isinstance(error, UnreadableError)
        if is_lasting:
            self._refused[digest] = str(error)
            if len(self._refused) > _MAX_REFUSED:
                del self._refused[next(iter(self._refused))]
        for sequence_id, request in self._waiting.pop(digest, (None, {}))[1].items():
            assert request.adapter is not None
            failure = error.refusal(request.adapter.name).failure
            self._fail(sequence_id, failure if is_lasting else Failure("unavailable", failure.message))

    def _end_load(self, task: "asyncio.Task[None]") -> None:
        self._loading.remove(task)
        if not task.cancelled() and task.exception():
            self._breakage = task.exception()
            self._has_news.set()

    def _fail(self, sequence_id: int, failure: Failure) -> None:
        del self._digests[sequence_id]
        self._failures[sequence_id] = failure
        self._has_news.set()

    def _release(self, sequence_id: int) -> bool:
        """Whether the sequence had an adapter."""
        if (digest := self._digests.pop(sequence_id, None)) is None:
            return False
        if digest in self._waiting and sequence_id in (waiting := self._waiting[digest][1]):
            del waiting[sequence_id]
            if not waiting:
                del self._waiting[digest]
        else:
            self._held[digest].users.remove(sequence_id)
        return True
