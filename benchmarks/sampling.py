"""What sampling costs the PyTorch engine, and what prompt lookup gains: `python -m benchmarks.sampling`."""

import argparse
import asyncio
import statistics
import time
from typing import Any

import torch
from llguidance import LLMatcher

from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.messages import Sampling, SequenceRequest
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.tokenizer.loading import load_tokenizer

PROSE = "Once upon a time, in a village by the sea,"
PASSAGE = (
    "The harbour master keeps a ledger of every boat that leaves before dawn, noting its name, its crew and "
    "the weather. When a boat is late she walks to the end of the pier with a lamp, and she does not go home "
    "until the last line in the ledger has been crossed out."
)
COPYING = f"Original:\n{PASSAGE}\n\nExact copy:\nThe harbour master"
STORY = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 400}},
    "required": ["story"],
}


class StepTimer:
    """Times a model's last step."""

    def __init__(self, model: Model) -> None:
        self.forward_s = 0.0
        self._forward, model.forward = model.forward, self._time  # type: ignore[method-assign]

    def _time(self, chunks: list[Chunk]) -> torch.Tensor:
        start = time.perf_counter()
        logits = self._forward(chunks)
        self.forward_s = time.perf_counter() - start
        return logits


async def run(backend: PyTorchBackend, timer: StepTimer, requests: list[SequenceRequest]) -> list[float]:
    """For each step that made tokens, its time outside the model as a share of its time inside."""
    for sequence_id, request in enumerate(requests):
        backend.submit(sequence_id, request)
    shares, num_open = [], len(requests)
    while num_open:
        await asyncio.sleep(0)
        start = time.perf_counter()
        step = await backend.step()
        if step.outputs:
            shares.append((time.perf_counter() - start) / timer.forward_s - 1)
        for output in step.outputs:
            if output.failure:
                raise RuntimeError(output.failure.message)
            num_open -= output.finished
    return shares


async def main(name: str) -> None:
    def make_spec(**engine: Any) -> PyTorchSpec:
        config = PyTorchConfig(engine="pytorch", device="cpu", **engine)
        return PyTorchSpec(model=ModelConfig(model=name), engine=config, max_seq_len=512, link_path="")

    def make_request(
        text: str, max_tokens: int, grammar: str | None = None, **fields: Any
    ) -> SequenceRequest:
        return SequenceRequest(
            prompt_ids=tokenizer.encode(text),
            max_tokens=max_tokens,
            grammar=grammar,
            sampling=Sampling(**fields),
        )

    tokenizer = load_tokenizer(ModelConfig(model=name))
    model = load_model(make_spec())
    timer = StepTimer(model)
    backend = PyTorchBackend(model, make_spec())
    cases: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0},
        "temperature 1": {},
        "temperature 0.1": {"temperature": 0.1},
        "top_k 50": {"top_k": 50},
        "top_p 0.95": {"top_p": 0.95},
        "three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        "1,000 bad words": {"bad_words": tuple(tokenizer.decode([each]) for each in range(9000, 10000))},
        "JSON schema": {"grammar": LLMatcher.grammar_from_json_schema(STORY)},
        "5 logprobs": {"logprobs": 5},
    }
    print(f"{model.description}\nScheduling and sampling, as a share of the model's step, at batch 1 and 16:")
    for label, fields in cases.items():
        runs = [await run(backend, timer, [make_request(PROSE, 24, **fields)] * size) for size in (1, 16)]
        print(f"  {label:<16}", *(f"{statistics.median(shares):6.1%}" for shares in runs))

    print("Speed with prompt_lookup_tokens=8 over speed without, greedy, at batch 1:")
    speculating = PyTorchBackend(model, make_spec(prompt_lookup_tokens=8, prefix_caching=False))
    plain = PyTorchBackend(model, make_spec(prefix_caching=False))
    for label, text in (("copying", COPYING), ("prose", PROSE)):
        ratios = []
        for _ in range(3):
            marks = [time.perf_counter()]
            for each in (plain, speculating):
                await run(each, timer, [make_request(text, 56, temperature=0)])
                marks.append(time.perf_counter())
            ratios.append((marks[1] - marks[0]) / (marks[2] - marks[1]))
        print(f"  {label:<16} {statistics.median(ratios):5.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    asyncio.run(main(parser.parse_args().model))
