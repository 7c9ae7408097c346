"""What adapters cost: sixteen clients over four of them, against the same clients on the base model.

python -m benchmarks.lora                  the PyTorch engine alone, where they cost the largest share
python -m benchmarks.lora --model gpt2     on transformers' layers, not the fused model
python -m benchmarks.lora --served         through `stopline serve`

The adapters are random, in float32 as peft saves them, and change every linear layer but the head.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import load, servers
from stopline.deployments.engine.backend import Backend
from stopline.deployments.engine.lora.files import CONFIG, WEIGHTS
from stopline.deployments.engine.pytorch.backend import open_backend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.network.checkpoint import open_tensors
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages import Adapter, Sampling, SequenceRequest
from stopline.deployments.messages.cache_seed import mix_seed
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.files.locating import locate
from tests.support.adapters import describe

NUM_CLIENTS, NUM_ADAPTERS = 16, 4
Round = Callable[[], Awaitable[float]]  # gives tokens a second


def write_adapter(model: Path, folder: Path, rank: int) -> None:
    tensors = {}
    for name, entry in open_tensors(model).items():
        if len(entry.shape) == 2 and any(part.isdecimal() for part in name.split(".")):
            is_conv1d = ".c_" in name  # GPT-2 stores its matrices transposed
            outputs, inputs = reversed(entry.shape) if is_conv1d else entry.shape
            path = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{path}.lora_A.weight"] = torch.randn(rank, inputs) * 0.01
            tensors[f"{path}.lora_B.weight"] = torch.randn(outputs, rank) * 0.01
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))


def make_request(adapter: Adapter | None, prompt_tokens: int, output_tokens: int) -> SequenceRequest:
    return SequenceRequest(
        prompt_ids=random.choices(range(1000), k=prompt_tokens),
        max_tokens=output_tokens,
        sampling=Sampling(temperature=0),
        adapter=adapter,
        cache_seed=mix_seed(adapter=adapter.digest if adapter else None),
    )


async def run_engine(backend: Backend, requests: list[SequenceRequest]) -> list[float]:
    """When it began, and when each step with tokens ended."""
    times, num_open = [time.perf_counter()], len(requests)
    for index, request in enumerate(requests):
        backend.submit(index, request)
    while num_open:
        if outputs := (await backend.step()).outputs:
            times.append(time.perf_counter())
        for output in outputs:
            assert output.failure is None, output.failure
            num_open -= output.finished
    return times


async def compare(rounds: dict[str, Round], num_rounds: int) -> None:
    """In turns, so that a change in the machine's speed meets all alike."""
    rates: dict[str, list[float]] = {name: [] for name in rounds}
    for _, (name, run) in itertools.product(range(num_rounds), rounds.items()):
        rates[name].append(await run())
    print("| Sixteen clients on | Output tokens/s | Against the first |\n|---|---|---|")
    first = next(iter(rates.values()))
    for name, own in rates.items():
        print(f"| {name} | {load.spread(own, 0)} | {load.spread(load.ratios(own, first))} |")


async def measure_engine(root: Path, arguments: argparse.Namespace) -> None:
    sizes = arguments.prompt_tokens, arguments.output_tokens

    def start(**lora: str) -> Backend:
        engine = PyTorchConfig(engine="pytorch", device=arguments.device, max_batch_size=NUM_CLIENTS, **lora)
        model = ModelConfig(model=arguments.model)
        spec = PyTorchSpec(model=model, engine=engine, max_seq_len=512, link_path="")
        return open_backend(load_model(spec), spec)

    def make_round(backend: Backend, choices: list[Adapter | None]) -> Round:
        async def run() -> float:
            requests = [make_request(choices[i % len(choices)], *sizes) for i in range(NUM_CLIENTS)]
            times = await run_engine(backend, requests)
            return NUM_CLIENTS * arguments.output_tokens / (times[-1] - times[0])

        return run

    plain, adapted = start(), start(lora_root=str(root))
    adapters: list[Adapter | None] = [describe(folder) for folder in sorted(root.iterdir())]
    print(adapted.description, flush=True)
    await run_engine(plain, [make_request(None, 8, 2)])
    await run_engine(adapted, [make_request(each, 8, 2) for each in adapters[1:]])
    times = await run_engine(adapted, [make_request(None, 1, 40), make_request(adapters[0], 1, 1)])
    gaps = [1e3 * (after - before) for before, after in itertools.pairwise(times)]
    print(f"Between a stream's tokens during a load: {load.spread(gaps, 0)} ms\n")
    rounds = {
        "the model, with no adapters set": make_round(plain, [None]),
        "the model, with adapters loaded": make_round(adapted, [None]),
        "four adapters": make_round(adapted, adapters),
    }
    await compare(rounds, arguments.rounds)


async def measure_server(root: Path, arguments: argparse.Namespace) -> None:
    def make_round(names: list[str], max_tokens: int) -> Round:
        async def run() -> float:
            fields = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
            bodies = [
                {
                    "model": names[i % len(names)],
                    "prompt": load.fresh_words(arguments.prompt_tokens),
                    **fields,
                }
                for i in range(NUM_CLIENTS)
            ]
            _, took_s = await load.run_clients(f"{server.url}/v1/completions", bodies, NUM_CLIENTS)
            return NUM_CLIENTS * max_tokens / took_s

        return run

    adapters = [folder.name for folder in root.iterdir()]
    with servers.running(
        servers.stopline(arguments.model, "--lora-root", str(root)), arguments.model
    ) as server:
        await make_round(adapters, 1)()
        rounds = {
            "the model": make_round([arguments.model], arguments.output_tokens),
            "four adapters": make_round(adapters, arguments.output_tokens),
        }
        await compare(rounds, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--served", action="store_true")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = locate(ModelConfig(model=arguments.model), weights=True)
    with tempfile.TemporaryDirectory() as root:
        for number in range(NUM_ADAPTERS):
            write_adapter(model, Path(root, f"adapter{number}"), arguments.rank)
        asyncio.run((measure_server if arguments.served else measure_engine)(Path(root), arguments))


if __name__ == "__main__":
    main()
