"""The `Backend` on TensorRT-LLM: a task for each sequence, and one `Step` for all that they bring."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from stopline.deployments.engine.backend import Backend
from stopline.deployments.engine.lora.gate import AdapterGate
from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.engine.tensorrt.llm.client import LibraryClient, LibraryRequestError
from stopline.deployments.engine.tensorrt.llm.iterations import Iterations
from stopline.deployments.engine.tensorrt.llm.warm_up import warm_up
from stopline.deployments.engine.tensorrt.lora import LibraryLoader
from stopline.deployments.engine.tensorrt.requests.gate import Gate
from stopline.deployments.engine.tensorrt.requests.generation import Generation, Shared
from stopline.deployments.engine.tensorrt.requests.places import Places
from stopline.deployments.engine.tensorrt.sampling.processor import (
    ProcessorConfig,
    RulesProcessor,
    get_rule_factory,
)
from stopline.deployments.engine.tensorrt.sampling.reports import ReportReceiver
from stopline.deployments.engine.tensorrt.sampling.support import describe
from stopline.deployments.messages import (
    EngineStats,
    Failure,
    Lending,
    Output,
    QueueKey,
    Sampling,
    SequenceRequest,
    Step,
)
from stopline.deployments.messages.errors import ServingError, one_line
from stopline.deployments.messages.reports import Timing

logger = logging.getLogger(__name__)

_WATCH_EVERY_S = 0.1

# Has the ranks load the vocabulary's tables now. Later, every sequence would have to wait for that.
_WARM_UP = SequenceRequest(
    prompt_ids=[0], max_tokens=2, sampling=Sampling(seed=0, bad_words=("a",)), grammar="start: /.+/"
)


class TensorRTBackend:
    def __init__(self, shared: Shared) -> None:
        self._shared, library = shared, shared.library
        self.description = (
            f"TensorRT-LLM {library.release.version} on {library.config.num_ranks} GPU(s), "
            f"{library.kv_blocks_total} KV blocks, sequences of up to {library.max_seq_len} tokens; "
            f"{describe(library.native, library.obstacle)}"
        )
        self.max_seq_len = library.max_seq_len
        self._places = Places(library.num_places, library.config.max_batch_size)

        self._sequences: dict[int, tuple[Generation, asyncio.Task[None]]] = {}
        self._outputs: list[Output] = []
        self._iterations = Iterations(shared.is_overlapped, library.config.num_batches)
        self._timings: list[Timing] = []
        self._cache_changes: dict[int, bool] = {}
        self._has_news = asyncio.Event()
        self._breakage: Exception | None = None
        self._looks_busy = False  # to the replica, going by the last step
        self._lending = None if library.role == "mixed" else Lending(None, library.fetch_token_s)
        if self._lending:
            self._has_news.set()

        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(shared.receiver, shared.receiver.collect)  # a full socket would block the ranks
        self._is_closed = threading.Event()
        self._watch("statistics", lambda: self._sequences and library.read_stats(), self._take_stats)
        if library.has_cache_events:
            self._watch("cache events", library.read_cache_changes, self._take_cache_changes)

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        generation = Generation(self._shared, request, partial(self._emit, sequence_id))
        task = asyncio.create_task(self._run(sequence_id, generation, request.queue_key))
        self._sequences[sequence_id] = (generation, task)

    def abort(self, sequence_id: int) -> None:
        if self._outputs:
            self._outputs = [output for output in self._outputs if output.sequence != sequence_id]
        if sequence_id in self._sequences:
            self._sequences.pop(sequence_id)[1].cancel()
            # A step counts as progress. Only a working engine can come to look busy, so a hung one
            # sends this at most once however many clients give up on it.
            if self._looks_busy and not self._sequences:
                self._has_news.set()

    async def step(self) -> Step:
        await self._has_news.wait()
        self._has_news.clear()
        if self._breakage is not None:
            raise self._breakage
        outputs, self._outputs = self._outputs, []
        self._looks_busy = bool(self._sequences)
        running = sum(generation.has_output for generation, _ in self._sequences.values())
        stats = EngineStats(
            running=running,
            waiting=len(self._sequences) - running,
            kv_blocks_used=self._shared.library.kv_blocks_used if self._sequences else 0,
            kv_blocks_total=self._shared.library.kv_blocks_total,
            block_size=self._shared.library.block_size,
        )
        timings, changes, self._timings, self._cache_changes = self._timings, self._cache_changes, [], {}
        lending, self._lending = self._lending, None
        return Step(outputs, stats, timings, changes, lending=lending)

    def close(self) -> None:
        self._is_closed.set()
        for _, task in self._sequences.values():
            task.cancel()
        self._loop.remove_reader(self._shared.receiver)
        self._shared.receiver.close()
        self._shared.library.shut_down()

    def _emit(self, sequence_id: int, output: Output) -> None:
        output.sequence = sequence_id
        if output.finished or output.failure:
            self._sequences.pop(output.sequence, None)
        self._outputs.append(output)
        self._has_news.set()

    async def _run(self, sequence_id: int, generation: Generation, queue_key: QueueKey) -> None:
        try:
            try:
                async with self._places.enter(queue_key):
                    await generation.run()
            except ServingError as error:
                self._emit(sequence_id, Output(0, [], failure=error.failure))
            except LibraryRequestError as error:
                await self._shared.gate.probe()  # a broken engine blames each request, and stays up
                failure = Failure("internal", f"TensorRT-LLM failed the request: {one_line(error)}")
                self._emit(sequence_id, Output(0, [], failure=failure))
        except Exception as error:
            self._breakage = error
            self._has_news.set()

    def _watch(self, what: str, read: Callable[[], Any], take: Callable[[Any], None]) -> None:
        """Has a thread `read` from the library, and the loop `take` whatever is not empty."""
        pause_s = min(_WATCH_EVERY_S, self._shared.library.config.stall_timeout_s / 4)

        def watch() -> None:
            while not self._is_closed.wait(pause_s):
                try:
                    if news := read():
                        self._loop.call_soon_threadsafe(take, news)
                except Exception as error:  # it costs only speed, and tokens still count as progress
                    logger.warning("No %s from TensorRT-LLM: %s", what, one_line(error))
                    self._is_closed.wait(10 * pause_s)

        threading.Thread(target=watch, daemon=True).start()

    def _take_stats(self, rows: list[dict[str, Any]]) -> None:
        """A long prompt brings no token for many batches. These show that they run."""
        self._has_news.set()
        generations = [generation for generation, _ in self._sequences.values()]
        prompts = [each.length for each in generations if not each.has_output]
        answers = [each.length for each in generations if each.has_output]
        self._timings += self._iterations.read(rows, prompts, answers)

    def _take_cache_changes(self, changes: dict[int, bool]) -> None:
        self._cache_changes |= changes
        if not self._sequences:  # or else they go with the next sign of progress
            self._has_news.set()


def open_backend(spec: TensorRTSpec) -> Backend:
    """Call it inside the event loop that will use it. No watchdog runs until it has returned."""
    library = LibraryClient(spec)
    with ThreadPoolExecutor(1) as outside_the_loop:  # where the library lets a caller block
        shared = outside_the_loop.submit(_prepare, library, spec).result()
        if not spec.engine.has_adapters:
            return TensorRTBackend(shared)
        loader = outside_the_loop.submit(LibraryLoader, library, shared.gate, spec).result()
    return AdapterGate(TensorRTBackend(shared), loader, spec.engine)


def _prepare(library: LibraryClient, spec: TensorRTSpec) -> Shared:
    library.native = warm_up(library)
    receiver, engine = ReportReceiver(str(Path(spec.link_path).with_name("reports"))), spec.engine
    reporting_rank = None if engine.has_attention_dp else engine.num_ranks - engine.tensor_parallel_size
    config = ProcessorConfig(spec.model, spec.vocab_size, receiver.path, reporting_rank)
    with receiver.open_run() as run:
        if library.obstacle is None:
            library.generate([0], 2, logits_processor=RulesProcessor(config, run, _WARM_UP)).result()
        is_overlapped = receiver.count_first_calls(run) > 1
    library.measure_memory()  # again, with all that the warm-up has taken
    if library.has_cache_events:
        library.read_cache_changes()  # the warm-up's prefixes are of no use
    if not library.cache_tokens:
        logger.warning("TensorRT-LLM gives no cache size, so each request reserves all its max_tokens")
    rule_factory = get_rule_factory(spec.model, spec.vocab_size)
    return Shared(library, rule_factory, config, receiver, Gate(library), is_overlapped)
