"""PyTorch groups that lend each other blocks, on the test's own loop."""

import asyncio
import random

from msgspec.structs import replace

from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.fleet.routing.sources import reading
from stopline.deployments.messages import Loan
from tests.support.local_group import LocalGroup
from tests.support.paged_model import make_request
from tests.support.sequences import Driver
from tests.support.tiny_models import VOCAB_SIZE, make_spec


def ask(length, seed=0, max_tokens=6, **fields):
    """Its logprobs show any wrong key or value."""
    generator = random.Random(seed)
    prompt_ids = [generator.randrange(VOCAB_SIZE) for _ in range(length)]
    return make_request(prompt_ids, max_tokens, logprobs=1, **fields)


def borrowing(request, loan, patience_s=20):
    return replace(request, loan=replace(loan, patience_s=patience_s))


async def start_reading(driver, request):
    """The loan, which comes with the first chunk, and the answer that ends with the last."""
    [answer] = driver.submit(reading(request))
    await driver.until(lambda: answer.outputs)
    return answer.outputs[0].loan, answer


async def read(driver, request):
    loan, answer = await start_reading(driver, request)
    await driver.until(lambda: answer.is_over)
    return loan


class Member(Driver):
    def __init__(self, folder, max_seq_len=256, model=None, role="mixed", **engine):
        super().__init__()
        spec = make_spec(folder, max_seq_len, **{"kv_cache_memory": "8MiB", **engine})
        spec.hosts, spec.role = ["127.0.0.1"], role
        self.backend = PyTorchBackend(model or load_model(spec), spec)
        self.blocks = self.backend._runner._blocks
        self.engine = LocalGroup(self.backend, self.on_step)

    def lend(self, num_tokens):
        return Loan(next(step.lending.terms for step in self.steps if step.lending), num_tokens)

    def pause(self):
        """Its steps; its blocks are still served."""
        self.engine.close()

    def resume(self):
        self.engine = LocalGroup(self.backend, self.on_step)

    async def check_idle(self):
        await asyncio.sleep(0.01)
        self.backend.scheduler.check_integrity()  # which knows of no fill's blocks
        assert not self.backend.scheduler.has_work
        assert not self.blocks._pulls

    def close(self):
        self.engine.close()
        self.backend.close()
