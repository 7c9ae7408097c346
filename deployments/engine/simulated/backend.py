"""The simulated engine as its rank runs it, on the wall clock."""

import asyncio
import logging
import time

import msgspec

from stopline.deployments.engine.logits.rules import RuleFactory, Rules
from stopline.deployments.engine.scheduling.flex import rest
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.simulated.config import NOTICE, SimulatedSpec
from stopline.deployments.engine.simulated.core import SimulatedCore
from stopline.deployments.engine.simulated.memory import SimulatedMemory
from stopline.deployments.engine.simulated.sampler import WordSampler, refusal
from stopline.deployments.engine.simulated.words import NUM_CANDIDATES, WordModel
from stopline.deployments.engine.transfer.mover import Mover
from stopline.deployments.engine.transfer.rank import RankBlocks
from stopline.deployments.messages import Failure, Output, SequenceRequest, Step
from stopline.deployments.messages.errors import ServingError

logger = logging.getLogger(__name__)

# Steps that ran late are made up for, but a long pause must not be followed by a burst that no GPU makes.
_MAX_LAG_S = 0.1
# Load tools mean `max_tokens` as a length. Beyond this it is a mere cap, such as agents send every time.
_MAX_WANTED = 16_384


class SimulatedBackend:
    def __init__(self, spec: SimulatedSpec) -> None:
        kv_tokens = spec.engine.profile.kv_tokens
        self.description = f"simulated {spec.engine.profile_name}, {kv_tokens} tokens of KV cache; {NOTICE}"
        self.max_seq_len = min(spec.max_seq_len, kv_tokens)
        self._rule_factory = RuleFactory(spec.model, spec.vocab_size)
        self._model = WordModel(self._rule_factory.vocabulary, spec.vocab_size)
        self._core = SimulatedCore(spec.engine, time.monotonic)
        self._building: dict[int, asyncio.Task[None]] = {}
        self._refusals: dict[int, Output] = {}  # from builds, for the next step to report
        self._has_news = asyncio.Event()
        self._deadline = 0.0  # of the last step
        self._mover: Mover | None = None
        if spec.hosts and spec.engine.prefix_caching:
            token_s = spec.engine.profile.fetch_token_s
            self._blocks = blocks = RankBlocks(SimulatedMemory(token_s), spec.hosts[0])
            self._mover = Mover(
                self._core.scheduler, blocks, blocks.apply, spec.engine, self._has_news.set, token_s
            )
            self._has_news.set()

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        sequence = Sequence(sequence_id, request)
        sequence.check_length(self.max_seq_len)
        _check_fields(request)
        if self._rule_factory.is_slow(request) or (self._mover and self._mover.fills.would_help(sequence)):
            self._building[sequence_id] = asyncio.create_task(self._build(sequence))
        else:
            self._add(sequence, self._rule_factory.build(request))

    def abort(self, sequence_id: int) -> None:
        if build := self._building.pop(sequence_id, None):
            build.cancel()
        self._refusals.pop(sequence_id, None)
        self._core.remove(sequence_id)
        if self._mover:
            self._mover.abort(sequence_id)
        self._has_news.set()

    async def step(self) -> Step:
        """A step begins where the last was due to end, so neither our own work nor a late timer adds up."""
        if not self._core.scheduler.has_work:
            await self._has_news.wait()
        elif rest_s := self._core.scheduler.rest_s:
            await rest(rest_s, self._has_news)
            self._deadline = max(self._deadline, time.monotonic())
        elif self._mover:
            await self._mover.fills.make_way()
        self._has_news.clear()
        self._deadline = max(self._deadline, time.monotonic() - _MAX_LAG_S) + self._core.start_step()
        if self._mover:
            self._mover.before_step(self._core.batch)
        await asyncio.sleep(self._deadline - time.monotonic())
        step, refusals = self._core.finish_step(), list(self._refusals.values())
        self._refusals.clear()
        if self._mover:
            outputs = self._mover.after_step() + step.outputs
            step = msgspec.structs.replace(step, outputs=outputs, lending=self._mover.take_lending())
        stats = msgspec.structs.replace(step.stats, waiting=step.stats.waiting + len(self._building))
        return msgspec.structs.replace(step, outputs=refusals + step.outputs, stats=stats)

    def close(self) -> None:
        if self._mover:
            self._mover.fills.close()
            self._blocks.close()

    def _add(self, sequence: Sequence, rules: Rules | None) -> None:
        if not self._core.scheduler.has_work:  # idle time is not made up for
            self._deadline = max(self._deadline, time.monotonic())
        is_open_ended = sequence.max_length == self.max_seq_len or sequence.request.max_tokens > _MAX_WANTED
        self._core.add(sequence, WordSampler(self._model, sequence.request, rules, is_open_ended))
        self._has_news.set()

    async def _build(self, sequence: Sequence) -> None:
        """Fetches its blocks, and compiles a grammar or a word list, beside the steps."""
        try:
            if self._mover and self._mover.fills.would_help(sequence):
                await self._mover.fills.fill(sequence)
            self._add(sequence, await asyncio.to_thread(self._rule_factory.build, sequence.request))
        except ServingError as error:
            self._refusals[sequence.id] = Output(sequence.id, [], failure=error.failure)
        except Exception:
            logger.exception("Could not prepare a request")
            failure = Failure("internal", "The engine could not prepare the request.")
            self._refusals[sequence.id] = Output(sequence.id, [], failure=failure)
        del self._building[sequence.id]
        self._has_news.set()


def _check_fields(request: SequenceRequest) -> None:
    sampling = request.sampling
    for field, is_used in {
        "beam_width": sampling.logprobs_after_rules,
        "images": request.images,
        "adapter": request.adapter,
    }.items():
        if is_used:
            raise refusal(field, "it has no real model")
    for field, count in {"logprobs": sampling.logprobs, "prompt_logprobs": sampling.prompt_logprobs}.items():
        if (count or 0) > NUM_CANDIDATES:
            raise refusal(field, f"it has only {NUM_CANDIDATES} alternatives for a token")
