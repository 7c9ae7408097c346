"""An engine group with no processes."""

import asyncio

import msgspec

from stopline.deployments.messages import EngineStats, Output, Step
from stopline.deployments.messages.errors import ServingError
from tests.support.waiting import eventually


class LocalGroup:
    """Runs a backend on the test's own loop. `step_s` paces it; assert on `stats` and `submitted`."""

    def __init__(self, backend, on_step):
        self.step_s = 0.001
        self.stats = EngineStats()
        self.submitted = []
        self.max_seq_len = backend.max_seq_len
        self._backend = backend
        self._on_step = on_step
        self._stepping = asyncio.create_task(self._step_forever())

    def submit(self, sequences):
        for sequence_id, request in sequences.items():
            self.submitted.append(request)
            try:
                self._backend.submit(sequence_id, request)
            except ServingError as error:
                self._on_step(Step([Output(sequence_id, [], failure=error.failure)], self.stats))

    def abort(self, sequence_ids):
        for sequence_id in sequence_ids:
            self._backend.abort(sequence_id)

    async def wait_until_idle(self):
        await eventually(lambda: not (self.stats.running or self.stats.waiting or self.stats.kv_blocks_used))

    def close(self):
        self._stepping.cancel()

    async def _step_forever(self):
        while True:
            step = await self._backend.step()
            self.stats = step.stats
            self._on_step(msgspec.msgpack.decode(msgspec.msgpack.encode(step), type=Step))
            await asyncio.sleep(self.step_s)
