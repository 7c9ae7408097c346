"""Which adapters a group holds, on a backend and a loader that do as the test says."""

import asyncio
import random

import pytest

from stopline.deployments.engine.lora.files import AdapterError
from stopline.deployments.engine.lora.gate import AdapterGate
from stopline.deployments.messages import Adapter, EngineStats, Output, SequenceRequest, Step
from stopline.deployments.messages.config import LoraConfig
from stopline.deployments.messages.errors import RequestError


class Rig:
    """The backend and the loader. An adapter's digest is its name; `bad` cannot load, and `slow` waits."""

    description = ""
    max_seq_len = 512

    def __init__(self, **config):
        self.gate = AdapterGate(self, self, LoraConfig(**config))
        self.running, self.loaded, self.loads, self.failures = {}, set(), [], {}
        self.slow = asyncio.Event()
        self._outputs = asyncio.Queue()
        self._stepping = asyncio.create_task(self._step_forever())

    async def ask(self, sequence_id, name, num_bytes=1):
        adapter = name and Adapter(name, "", name, num_bytes)
        self.gate.submit(sequence_id, SequenceRequest(prompt_ids=[0], max_tokens=1, adapter=adapter))
        await self.settle()

    async def finish(self, sequence_id):
        del self.running[sequence_id]
        self._outputs.put_nowait(Output(sequence_id, [], finished=True))
        await self.settle()

    async def settle(self):
        for _ in range(20):
            await asyncio.sleep(0)
        assert not self._stepping.done(), self._stepping.exception()

    def submit(self, sequence_id, request):
        self.running[sequence_id] = request.adapter and request.adapter.digest
        assert self.running[sequence_id] in (None, *self.loaded)

    def abort(self, sequence_id):
        self.running.pop(sequence_id, None)

    async def step(self):
        return Step([await self._outputs.get()], EngineStats())

    def close(self):
        self._stepping.cancel()

    async def load(self, adapter):
        self.loads.append(adapter.name)
        await (self.slow.wait() if adapter.name == "slow" else asyncio.sleep(0))
        if adapter.name == "bad":
            raise AdapterError("it is bad")
        self.loaded.add(adapter.digest)

    def drop(self, digest):
        assert digest not in self.running.values()
        self.loaded.remove(digest)

    async def _step_forever(self):
        while True:
            outputs = (await self.gate.step()).outputs
            self.failures |= {each.sequence: each.failure for each in outputs if each.failure}


@pytest.fixture
async def rig():
    rig = Rig(max_loras=2, lora_memory=10)
    yield rig
    rig.gate.close()


async def test_the_least_recently_used_makes_room(rig):
    for sequence_id, name in enumerate("abac"):
        await rig.ask(sequence_id, name)
        await rig.finish(sequence_id)
    assert (rig.loads, rig.loaded) == (list("abc"), set("ac"))
    await rig.ask(4, "large", num_bytes=10)
    assert rig.loaded == {"large"}


async def test_busy_adapters_cannot_keep_another_out(rig):
    for sequence_id, name in enumerate(["a", "b", "c", "a", "b", None]):
        await rig.ask(sequence_id, name)
    assert list(rig.running) == [0, 1, 4, 5]
    await rig.finish(0)
    assert rig.running[2] == "c"
    await rig.finish(2)
    assert rig.running[3] == "a"


async def test_a_load_holds_up_only_its_own_sequences(rig):
    for sequence_id, name in enumerate(["slow", "slow", None, "a"]):
        await rig.ask(sequence_id, name)
    assert list(rig.running) == [2, 3]
    rig.gate.abort(0)
    rig.slow.set()
    await rig.settle()
    assert (list(rig.running), rig.loads) == ([2, 3, 1], ["slow", "a"])


async def test_a_bad_adapter_is_tried_once(rig):
    await rig.ask(0, "bad")
    assert rig.failures[0].message == "adapter 'bad' cannot be used: it is bad"
    with pytest.raises(RequestError, match="it is bad"):
        await rig.ask(1, "bad")
    assert rig.loads == ["bad"]


@pytest.mark.parametrize("seed", range(5))
async def test_every_sequence_runs_in_the_end(rig, seed):
    draw, unseen = random.Random(seed), set()
    for sequence_id in range(100):
        name = draw.choice("abcde")
        unseen.add(sequence_id)
        await rig.ask(sequence_id, name, num_bytes=" abcde".index(name) + 2)
        if draw.random() < 0.2:
            unseen.discard(victim := draw.randrange(sequence_id + 1))
            rig.gate.abort(victim)
        while rig.running and (draw.random() < 0.4 or sequence_id == 99):
            unseen.discard(ended := draw.choice(list(rig.running)))
            await rig.finish(ended)
        assert len(rig.loaded) <= 2
    assert not unseen
