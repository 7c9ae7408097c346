"""Runs sequences on an engine group or a backend, and gathers what comes back."""

import asyncio
import itertools
from dataclasses import dataclass, field

from stopline.deployments.engine.launchers import CONFIGS
from stopline.deployments.engine.mpi.group import EngineGroup
from stopline.deployments.messages import Output, Sampling, SequenceRequest
from stopline.deployments.messages.config import ModelConfig
from tests.support.local_group import LocalGroup
from tests.support.reciter import BOS, END_OF_TURN, EOS, IDS, PIECES

TIMEOUT_S = 30


def ids(*pieces):
    return [IDS[piece] for piece in pieces]


def spell(token_ids):
    return "".join(PIECES[each] for each in token_ids).replace("▁", " ")


def recite(cue, max_tokens=20, *, ending_ids=(EOS, END_OF_TURN), padding=0, sampling=None, **fields):
    """A request for one of the reciter's scripts, greedy unless `sampling` says otherwise."""
    return SequenceRequest(
        prompt_ids=[BOS, *ids("x") * padding, IDS[cue]],
        max_tokens=max_tokens,
        ending_ids=ending_ids,
        sampling=Sampling(**{"temperature": 0, **(sampling or {})}),
        **fields,
    )


@dataclass
class Answer:
    id: int
    outputs: list[Output] = field(default_factory=list)

    @property
    def token_ids(self):
        return [token_id for output in self.outputs for token_id in output.token_ids]

    @property
    def logprobs(self):
        return [logprob for output in self.outputs for logprob in output.logprobs]

    @property
    def admission(self):
        return self.outputs[0].admission

    @property
    def failure(self):
        return self.outputs[-1].failure

    @property
    def is_over(self):
        return any(output.finished or output.failure for output in self.outputs)


class Driver:
    """`engine` has the `submit` and `abort` of an `EngineGroup`, and calls `on_step` and `on_broken`."""

    def __init__(self):
        self.engine = None
        self.steps = []
        self.breakage = None
        self._answers = {}
        self._ids = itertools.count()

    def on_step(self, step):
        self.steps.append(step)
        for output in step.outputs:
            self._answers[output.sequence].outputs.append(output)

    def on_broken(self, reason):
        self.breakage = reason

    def submit(self, *requests):
        answers = [Answer(next(self._ids)) for _ in requests]
        self._answers.update({answer.id: answer for answer in answers})
        self.engine.submit({answer.id: request for answer, request in zip(answers, requests, strict=True)})
        return answers

    def abort(self, *answers):
        self.engine.abort([answer.id for answer in answers])

    async def until(self, condition):
        for _ in range(TIMEOUT_S * 200):
            if condition():
                return
            assert self.breakage is None, self.breakage
            await asyncio.sleep(0.005)
        raise TimeoutError

    async def run_all(self, *requests):
        answers = self.submit(*requests)
        await self.until(lambda: all(answer.is_over for answer in answers))
        for answer in answers:
            *earlier, _ = answer.outputs
            assert not any(output.finished or output.failure for output in earlier)
            assert not any(output.admission for output in answer.outputs[1:])
        return answers

    async def run(self, request):
        [answer] = await self.run_all(request)
        return answer


async def start_group(model, max_seq_len=512, address=None, **settings):
    driver = Driver()
    driver.engine = await EngineGroup.start(
        ModelConfig(model=str(model)),
        CONFIGS[settings["engine"]](**settings),
        max_seq_len,
        driver.on_step,
        driver.on_broken,
        vocab_size=len(PIECES),
        address=address,
    )
    return driver


class _InProcessGroup(LocalGroup):
    def __init__(self, backend, on_step):
        super().__init__(backend, on_step)
        self.description = backend.description

    async def close(self):
        super().close()
        self._backend.close()


async def start_in_process(model, max_seq_len=512, **settings):
    """The PyTorch backend on one rank, with no MPI."""
    from stopline.deployments.engine.pytorch.backend import PyTorchBackend
    from stopline.deployments.engine.pytorch.runner import load_model
    from tests.support.tiny_models import make_spec

    driver, spec = Driver(), make_spec(model, max_seq_len, **settings)
    driver.engine = _InProcessGroup(PyTorchBackend(load_model(spec), spec), driver.on_step)
    return driver
