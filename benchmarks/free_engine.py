"""A backend and launcher for an engine that costs nothing: each step gives every sequence the same token."""

import asyncio
import os
import time

from stopline.deployments.engine.mpi import worker
from stopline.deployments.engine.pytorch.config import PyTorchSpec
from stopline.deployments.messages import Admission, EngineStats, ModelInfo, Output, SequenceRequest, Step
from stopline.deployments.messages.config import EngineConfig, ModelConfig

STEP_VARIABLE = "FREE_ENGINE_STEP_MS"
STEP_S = float(os.environ.get(STEP_VARIABLE, 0)) / 1000
TOKEN_ID = 260  # " the" in SmolLM2's vocabulary


def check(model: ModelConfig, engine: EngineConfig, info: ModelInfo) -> None:
    """It serves anything."""


def fetch_weights(model: ModelConfig, engine: EngineConfig) -> str:
    return "none"


def command(python: str, engine: EngineConfig) -> list[str]:
    return [python, "-m", "benchmarks.free_engine"]


def environment(engine: EngineConfig) -> dict[str, str]:
    return {}


class FreeBackend:
    description = "free"
    max_seq_len = 2**31

    def __init__(self) -> None:
        self._tokens_left: dict[int, int] = {}
        self._unstarted: set[int] = set()
        self._has_work = asyncio.Event()
        self._next_step_at = 0.0

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        self._tokens_left[sequence_id] = request.max_tokens
        self._unstarted.add(sequence_id)
        self._has_work.set()

    def abort(self, sequence_id: int) -> None:
        self._tokens_left.pop(sequence_id, None)

    async def step(self) -> Step:
        if self._tokens_left:
            await asyncio.sleep(self._next_step_at - time.monotonic())
        else:
            self._has_work.clear()
            await self._has_work.wait()
        self._next_step_at = time.monotonic() + STEP_S
        outputs = [
            Output(key, [TOKEN_ID], left == 1, admission=Admission() if key in self._unstarted else None)
            for key, left in self._tokens_left.items()
        ]
        self._unstarted.clear()
        self._tokens_left = {key: left - 1 for key, left in self._tokens_left.items() if left > 1}
        return Step(outputs, EngineStats(running=len(self._tokens_left)))

    def close(self) -> None:
        """There is no other rank."""


if __name__ == "__main__":
    worker.serve(worker.read_spec(PyTorchSpec), FreeBackend)
