"""Runs the TensorRT-LLM backend in this process, with the double's engine as a thread."""

import asyncio

from stopline.deployments.messages import EngineStats, Output, Step
from stopline.deployments.messages.errors import ServingError
from tests.support import tensorrt_double

library = tensorrt_double.load()

from tensorrt_llm.llmapi import memory as gpu  # noqa: E402
from tensorrt_llm.llmapi.executor import Executor  # noqa: E402
from tensorrt_llm.llmapi.request import Request as LibraryRequest  # noqa: E402
from tensorrt_llm.llmapi.reuse import ReuseTree  # noqa: E402

from stopline.deployments.engine.tensorrt.backend import open_backend  # noqa: E402
from stopline.deployments.engine.tensorrt.sampling.processor import RulesProcessor  # noqa: E402

__all__ = [
    "NEWEST",
    "OLDEST",
    "RELEASES",
    "Executor",
    "Host",
    "LibraryRequest",
    "ReuseTree",
    "gpu",
    "library",
]

OLDEST, NEWEST = "1.2.1", "1.3.0rc29"
RELEASES = [OLDEST, "1.3.0rc24", NEWEST]  # 1.3 with each of its two cache managers


class Host:
    """Drives a backend as a group's rank 0 does."""

    def __init__(self, spec, driver):
        self.backend, self._driver = open_backend(spec), driver
        self.client = getattr(self.backend, "_backend", self.backend)._shared.library
        self.library = self.client._llm
        self.calls = self.library.calls
        self.calls.clear()
        self._stepping = asyncio.create_task(self._step_forever())

    async def _step_forever(self):
        try:
            while True:
                self._driver.on_step(await self.backend.step())
        except Exception as error:
            self._driver.on_broken(str(error))

    @property
    def had_processor(self):
        """For each call to the library so far, whether it had the processor."""
        return [isinstance(parameters.logits_processor, RulesProcessor) for _, parameters in self.calls]

    def submit(self, sequences):
        for sequence_id, request in sequences.items():
            try:
                self.backend.submit(sequence_id, request)
            except ServingError as error:
                self._driver.on_step(Step([Output(sequence_id, [], failure=error.failure)], EngineStats()))

    def abort(self, sequence_ids):
        for sequence_id in sequence_ids:
            self.backend.abort(sequence_id)

    def close(self):
        self._stepping.cancel()
        self.backend.close()
