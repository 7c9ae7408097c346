"""The embedded engine as rank 0 runs it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial

import msgspec
import torch

from stopline.deployments.engine.backend import Backend
from stopline.deployments.engine.logits.rules import RuleFactory, Rules
from stopline.deployments.engine.lora.gate import AdapterGate
from stopline.deployments.engine.pytorch.config import PyTorchSpec
from stopline.deployments.engine.pytorch.images.store import ImageStore
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.runner import Runner
from stopline.deployments.engine.pytorch.runtime.background import Background
from stopline.deployments.engine.pytorch.steps import Steps
from stopline.deployments.engine.scheduling.flex import rest
from stopline.deployments.engine.scheduling.prompt_lookup import PromptLookup
from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.transfer.mover import Mover
from stopline.deployments.engine.transfer.rows import ImmovableError
from stopline.deployments.fleet.queues.fairness import FairQueue
from stopline.deployments.messages import Failure, Output, Sampling, SequenceRequest, Step
from stopline.deployments.messages.errors import ServingError, StartupError

logger = logging.getLogger(__name__)


def _can_afford_tables(model: Model) -> bool:
    """Grammars need about 1 KiB for each token of the vocabulary. Beside a small model that would count."""
    return model.weight_bytes + model.block_bytes * model.capacity.num_blocks > 2**30


def _open_mover(
    runner: Runner, scheduler: Scheduler, spec: PyTorchSpec, wake: Callable[[], None]
) -> Mover | None:
    """A model whose blocks cannot move does without, unless a setting depends on it."""
    engine = spec.engine
    needs = {"prefill_replicas": spec.role != "mixed", "kv_cache_host_memory": engine.kv_cache_host_memory}
    setting = next((name for name, is_set in needs.items() if is_set), None)
    if not (setting or spec.hosts):
        return None
    try:
        if not engine.prefix_caching:
            raise ImmovableError("prefix_caching is off")
        blocks = runner.open_blocks(spec.rank_hosts, engine.kv_cache_host_memory or 0)
    except ImmovableError as error:
        if setting:
            raise StartupError(f"{setting} cannot be used with {spec.model.model}: {error}.") from None
        return None
    return Mover(scheduler, blocks, runner.move_blocks, engine, wake)


class PyTorchBackend:
    def __init__(self, model: Model, spec: PyTorchSpec, rule_factory: RuleFactory | None = None) -> None:
        engine = spec.engine
        self.description = model.description
        lookup = PromptLookup(engine.prompt_lookup_tokens) if engine.prompt_lookup_tokens else None
        self.scheduler = Scheduler(
            capacity=model.capacity,
            max_batch_size=engine.max_batch_size,
            max_batch_tokens=max(engine.batch_tokens, model.capacity.min_batch_tokens),
            order=FairQueue(),
            prefix_caching=engine.prefix_caching,
            drafters=filter(None, (lookup, model.drafter)),  # the free guesses first
        )
        self._runner = Runner(model)
        self._has_news = asyncio.Event()
        self._mover = _open_mover(self._runner, self.scheduler, spec, self._has_news.set)
        self._steps = Steps(self._runner, self.scheduler, model.sampler, self._mover)
        if lookup and model.capacity.num_states:
            logger.warning("prompt_lookup_tokens is ignored: a recurrent state cannot forget a wrong guess.")
        self.max_seq_len = min(spec.max_seq_len, model.capacity.num_blocks * model.capacity.block_size)
        self._rule_factory = rule_factory or RuleFactory(spec.model, model.vocab_size)
        if _can_afford_tables(model):
            with contextlib.suppress(Exception):  # it will recur for the requests that need the tables
                self._rule_factory.prepare()
        # Two threads, so that one large schema does not hold up everyone else's.
        self._builders = Background(2, thread_name_prefix="rules")
        self._building: dict[int, asyncio.Future[Rules | None]] = {}
        self._refusals: dict[int, Output] = {}  # from builds, for the next step to report
        if self._mover:
            self._has_news.set()
        self._images = ImageStore(
            model.encode_image, engine.image_cache_memory, lambda: self.has_work, self._has_news.set
        )

    @property
    def has_work(self) -> bool:
        return self._steps.has_work

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        if request.is_lending:  # it draws nothing, so it needs no rules
            request = msgspec.structs.replace(request, grammar=None, reasoning=None, sampling=Sampling())
        sequence = Sequence(sequence_id, request)
        sequence.check_length(self.max_seq_len)
        if request.images or self._rule_factory.is_slow(request) or self._can_fill(sequence):
            build = asyncio.create_task(self._build(sequence))
            build.add_done_callback(partial(self._finish_build, sequence))
            self._building[sequence_id] = build
        else:
            sequence.rules = self._rule_factory.build(request)
            self.scheduler.add(sequence)
        self._has_news.set()

    def abort(self, sequence_id: int) -> None:
        if build := self._building.pop(sequence_id, None):
            build.cancel()
        self._refusals.pop(sequence_id, None)
        self._steps.abort(sequence_id)
        self._has_news.set()

    async def step(self) -> Step:
        """Runs the model on the event loop's own thread, so nothing can change a batch once it is planned."""
        if not self.has_work:
            await self._has_news.wait()
        elif rest_s := self._steps.rest_s:
            await rest(rest_s, self._has_news)
        elif self._mover:
            await self._mover.fills.make_way()
        self._has_news.clear()
        with torch.inference_mode():
            outputs = [*self._refusals.values(), *self._steps.run()]
        self._refusals.clear()
        stats = self.scheduler.stats()
        stats = msgspec.structs.replace(stats, waiting=stats.waiting + len(self._building))
        timings, cache = self._steps.take_timings(), self.scheduler.take_cache_changes()
        return Step(
            outputs, stats, timings, cache, lending=self._mover.take_lending() if self._mover else None
        )

    def close(self) -> None:
        self._builders.shutdown(wait=False, cancel_futures=True)
        self._images.close()
        if self._mover:
            self._mover.fills.close()
        self._runner.close()

    async def _build(self, sequence: Sequence) -> Rules | None:
        """The slow parts of a request, which are made beside the steps."""
        if sequence.request.images:
            sequence.images = await self._images.lay_out(sequence.request)
        if self._mover and self._can_fill(sequence):
            await self._mover.fills.fill(sequence)
        if not self._rule_factory.is_slow(sequence.request):
            return self._rule_factory.build(sequence.request)
        return await asyncio.wrap_future(self._builders.submit(self._rule_factory.build, sequence.request))

    def _can_fill(self, sequence: Sequence) -> bool:
        return self._mover is not None and self._mover.fills.would_help(sequence)

    def _finish_build(self, sequence: Sequence, build: "asyncio.Future[Rules | None]") -> None:
        error = None if build.cancelled() else build.exception()
        if self._building.pop(sequence.id, None) is None or build.cancelled():
            return
        if error is None:
            sequence.rules = build.result()
            self.scheduler.add(sequence)
        elif isinstance(error, ServingError):
            self._refusals[sequence.id] = Output(sequence.id, [], failure=error.failure)
        else:
            logger.error("Could not prepare a request", exc_info=error)
            failure = Failure("internal", "The engine could not prepare the request.")
            self._refusals[sequence.id] = Output(sequence.id, [], failure=failure)
        self._has_news.set()


def open_backend(model: Model, spec: PyTorchSpec, rule_factory: RuleFactory | None = None) -> Backend:
    backend = PyTorchBackend(model, spec, rule_factory)
    return AdapterGate(backend, Runner(model), spec.engine) if model.adapters else backend
