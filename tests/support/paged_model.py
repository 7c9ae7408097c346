"""The PyTorch backend on a model with no weights, and a way to run any backend to its end."""

import asyncio
import math
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch

from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.scheduling.batch import NO_STATE, Capacity
from stopline.deployments.messages import Admission, Failure, Sampling, SequenceRequest
from stopline.deployments.messages.config import ModelConfig


class PagedModel(Model):
    """ "Layers" over a paged cache. Logits hash all that a token reads, so one wrong slot changes them.

    Two layers see the whole context. `extras`, which go to `Capacity`, add one for each window and a state.
    """

    description = "a hash of the context"

    def __init__(self, num_blocks=64, block_size=4, vocab_size=6, **extras):
        self.capacity = Capacity(num_blocks, block_size=block_size, **extras)
        self.vocab_size = vocab_size
        self.steps = []  # the chunks of each
        self._tokens, self._hidden = ([-1] * (num_blocks * block_size) for _ in range(2))
        self._windows = {
            window: [-1] * (count * block_size) for window, count in self.capacity.window_blocks.items()
        }
        self._states = [None] * self.capacity.num_states

    def logits_after(self, token_ids, length=None):
        """What `forward` gives for this context if the cache is right. `length` is the whole sequence's."""
        is_long = (length or len(token_ids)) > (self.capacity.rotary_limit or math.inf)
        keys = tuple((token_id, is_long) for token_id in token_ids)
        hidden = tuple(hash(keys[: end + 1]) for end in range(len(keys)))
        return self._logits(
            hidden, *(hidden[-window:] for window in self._windows), keys if self._states else ()
        )

    def forward(self, chunks):
        self.steps.append(chunks)
        for chunk in chunks:
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                self._tokens[self._slot(chunk, position)] = (token_id, chunk.is_long)
        for chunk in chunks:
            for position in self._last_positions(chunk, len(chunk.token_ids)):
                hidden = hash(self._read(self._tokens, chunk, position))
                for window, layer in {None: self._hidden, **self._windows}.items():
                    layer[self._slot(chunk, position, window)] = hidden
        rows = []
        for chunk in chunks:
            state = self._advance_state(chunk)
            for position in self._last_positions(chunk, chunk.num_logits):
                near = (self._read(layer, chunk, position, window) for window, layer in self._windows.items())
                rows.append(
                    self._logits(self._read(self._hidden, chunk, position), *near, state[: position + 1])
                )
        return torch.stack(rows) if rows else torch.empty(0, self.vocab_size)

    def _advance_state(self, chunk):
        if not self._states:
            return ()
        read, write = chunk.state
        before = () if read == NO_STATE else self._states[read]
        assert len(before) == chunk.start
        self._states[write] = (*before, *((token_id, chunk.is_long) for token_id in chunk.token_ids))
        return self._states[write]

    def _logits(self, *contexts):
        generator = np.random.default_rng(hash(contexts) % 2**64)
        return torch.from_numpy(generator.standard_normal(self.vocab_size, np.float32))

    def _last_positions(self, chunk, count):
        end = chunk.start + len(chunk.token_ids)
        return range(end - count, end)

    def _slot(self, chunk, position, window=None):
        size = self.capacity.block_size
        return chunk.table(window)[position // size] * size + position % size

    def _read(self, layer, chunk, position, window=None):
        first = max(0, position + 1 - window) if window else 0
        size, table = self.capacity.block_size, chunk.table(window)
        blocks = table[first // size : position // size + 1]
        slots = chain.from_iterable(layer[block * size : (block + 1) * size] for block in blocks)
        return tuple(slots)[first % size :][: position + 1 - first]


def make_spec(model="unused", max_seq_len=1024, **engine):
    return PyTorchSpec(
        model=ModelConfig(model=model),
        engine=PyTorchConfig(engine="pytorch", device="cpu", **engine),
        max_seq_len=max_seq_len,
        link_path="",
    )


def make_backend(model=None, **engine):
    return PyTorchBackend(model or PagedModel(), make_spec(**engine))


def make_request(prompt_ids, max_tokens=8, **fields):
    """Greedy unless told otherwise. Takes the fields of `Sampling` beside those of the request."""
    sampling = {name: fields.pop(name) for name in list(fields) if name in Sampling.__struct_fields__}
    return SequenceRequest(
        prompt_ids=list(prompt_ids),
        max_tokens=max_tokens,
        sampling=Sampling(**{"temperature": 0, **sampling}),
        **fields,
    )


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    admission: Admission | None = None
    failure: Failure | None = None
    has_ended: bool = False

    def add(self, output):
        assert not self.has_ended
        assert output.failure or (output.admission is None) == (self.admission is not None)
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs or []
        self.admission = self.admission or output.admission
        self.failure = output.failure
        self.has_ended = output.finished or output.failure is not None


async def advance(backend, answers):
    """Runs one step and adds its outputs to `answers`, by sequence id."""
    await asyncio.sleep(0)
    step = await backend.step()
    backend.scheduler.check_integrity()
    for output in step.outputs:
        answers[output.sequence].add(output)
    return step


async def generate(backend, *requests):
    answers = [Answer() for _ in requests]
    for sequence_id, request in enumerate(requests):
        backend.submit(sequence_id, request)
    while not all(answer.has_ended for answer in answers):
        step = await advance(backend, answers)
    assert step.stats.kv_blocks_used == 0
    return answers
