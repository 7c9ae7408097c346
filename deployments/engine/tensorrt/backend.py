"""The `Backend` on TensorRT-LLM: a task for each sequence, and one `Step` for all that they bring."""

import asyncio
import logging
import threading
from pathlib import Path

from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.engine.tensorrt.engine import Engine, LibraryRequestError
from stopline.deployments.engine.tensorrt.gate import Gate
from stopline.deployments.engine.tensorrt.generation import Generation, Shared
from stopline.deployments.engine.tensorrt.processor import Processor, Site
from stopline.deployments.engine.tensorrt.reports import Mailbox
from stopline.deployments.errors import ServingError
from stopline.deployments.messages import EngineStats, Failure, Output, Sampling, SequenceRequest, Step
from stopline.deployments.model.files import one_line

logger = logging.getLogger(__name__)

# Has the ranks load the vocabulary's tables now. Later, every sequence would have to wait for that.
_WARM_UP = SequenceRequest(
    prompt_ids=[0], max_tokens=1, sampling=Sampling(seed=0, bad_words=("a",)), grammar="start: /.+/"
)


class TensorRtBackend:
    def __init__(self, spec: TensorRTSpec) -> None:
        """Call it inside the event loop that will use it."""
        self._config = config = spec.engine
        self._engine = engine = Engine(spec)
        self.description = (
            f"TensorRT-LLM {engine.version} on {config.num_ranks} GPU(s), "
            f"{engine.kv_blocks_total} KV blocks, sequences of up to {engine.max_seq_len} tokens"
        )
        self._mailbox = Mailbox(str(Path(spec.link_path).with_name("reports")))
        first_of_last_stage = config.num_ranks - config.tensor_parallel_size
        reporting_rank = None if config.tensorrt_args.get("enable_attention_dp") else first_of_last_stage
        site = Site(spec.model, engine.vocab_size, self._mailbox.path, reporting_rank)
        self._shared = Shared(engine, site, self._mailbox, Gate(), asyncio.Lock(), self._emit)
        if engine.setup.obstacle is None:
            with self._mailbox.open_run() as run:
                engine.warm_up(logits_processor=Processor(site, run, _WARM_UP, draws=True))

        self._sequences: dict[int, tuple[Generation, asyncio.Task[None]]] = {}
        self._outputs: list[Output] = []
        self._has_news = asyncio.Event()
        self._breakage: Exception | None = None
        self._looks_busy = False  # to the replica, going by the last step

        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._mailbox, self._mailbox.collect)  # a full socket would block the ranks
        self._is_closed = threading.Event()
        threading.Thread(target=self._watch_batches, daemon=True).start()

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        generation = Generation(self._shared, sequence_id, request)
        self._sequences[sequence_id] = (generation, asyncio.create_task(self._run(sequence_id, generation)))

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
            kv_blocks_used=self._engine.kv_blocks_used if self._sequences else 0,
            kv_blocks_total=self._engine.kv_blocks_total,
        )
        return Step(outputs, stats)

    def close(self) -> None:
        self._is_closed.set()
        for _, task in self._sequences.values():
            task.cancel()
        self._loop.remove_reader(self._mailbox)
        self._mailbox.close()
        self._engine.shut_down(self._config.shutdown_timeout_s / 2)

    def _emit(self, output: Output) -> None:
        if output.finished or output.failure:
            self._sequences.pop(output.sequence, None)
        self._outputs.append(output)
        self._has_news.set()

    async def _run(self, sequence_id: int, generation: Generation) -> None:
        try:
            if failure := await self._run_to_failure(generation):
                self._emit(Output(sequence_id, [], failure=failure))
        except Exception as error:
            self._breakage = error
            self._has_news.set()

    async def _run_to_failure(self, generation: Generation) -> Failure | None:
        """Raises if the engine is at fault."""
        try:
            await generation.run()
        except ServingError as error:
            return error.failure
        except LibraryRequestError as error:
            # An engine that can no longer compute blames each request in turn, and stays up.
            await self._engine.probe().aresult()
            return Failure("internal", f"TensorRT-LLM failed the request: {one_line(error)}")
        return None

    def _watch_batches(self) -> None:
        """A long prompt brings no token for many batches. The library's statistics show that they run."""
        while not self._is_closed.wait(min(0.5, self._config.stall_timeout_s / 4)):
            try:
                if self._sequences and self._engine.refresh_stats():
                    self._loop.call_soon_threadsafe(self._has_news.set)
            except Exception as error:  # tokens still count as progress
                logger.warning("No statistics from TensorRT-LLM: %s", one_line(error))
