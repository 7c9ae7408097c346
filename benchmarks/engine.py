"""The PyTorch engine alone, with no Ray and no download: speed, share of the memory bandwidth, and memory.

python -m benchmarks.engine --device cuda
python -m benchmarks.engine --shape smollm2-135m --quantization int8
OMP_NUM_THREADS=1 mpirun -n 2 python -m mpi4py -m benchmarks.engine --shape smollm2-135m
"""

import argparse
import asyncio
import json
import math
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.loading import network
from stopline.deployments.engine.pytorch.loading.pretrained import build_skeleton
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.network.checkpoint import LazyTensor
from stopline.deployments.engine.pytorch.runner import Runner, load_model
from stopline.deployments.messages import Sampling, SequenceRequest
from stopline.deployments.messages.config import ModelConfig

_DIMENSIONS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
SHAPES = {
    "llama3-8b": (128256, 4096, 14336, 32, 32, 8, False),
    "llama3-1b": (128256, 2048, 8192, 16, 32, 8, True),
    "smollm2-360m": (49152, 960, 2560, 32, 15, 5, True),
    "smollm2-135m": (49152, 576, 1536, 30, 9, 3, True),
    "tiny": (300, 32, 64, 1, 2, 1, False),
}


@contextmanager
def random_checkpoint(shape: str) -> Iterator[str]:
    """The folder of a model whose weights are drawn as they are read, and so take no disk."""

    def draw(size: torch.Size) -> torch.Tensor:
        """Overlapping windows of one random vector, which is far quicker than drawing every weight."""
        if len(size) == 1:
            return torch.ones(size)
        return (torch.randn(sum(size)) * 0.02).bfloat16().as_strided(size, (1, 1))

    def open_tensors(folder: Path) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(each.shape, torch.bfloat16, partial(draw, each.shape))
            for name, each in build_skeleton(folder).named_parameters()
        }

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(network, "open_tensors", open_tensors):
        Path(folder, "config.json").write_text(json.dumps(make_config(shape)))
        Path(folder, "model.safetensors").touch()
        yield folder


async def generate(
    backend: PyTorchBackend, prompts: list[list[int]], max_tokens: int
) -> tuple[float, list[float]]:
    """The time for the whole batch, and that of each step in which it all decoded."""
    for index, prompt in enumerate(prompts):
        backend.submit(
            index, SequenceRequest(prompt_ids=prompt, max_tokens=max_tokens, sampling=Sampling(temperature=0))
        )
    started = time.perf_counter()
    decode_s = []
    while backend.has_work:
        before = time.perf_counter()
        step = await backend.step()
        if sum(output.admission is None for output in step.outputs) == len(prompts):
            decode_s.append(time.perf_counter() - before)
    return time.perf_counter() - started, decode_s


def measure_bandwidth(device: str) -> float:
    """Bytes a second at which this rank sums a vector too large for any cache."""
    vector = torch.ones(2**30 if device == "cuda" else 2**27, device=device)  # enough to hide a launch
    times_s = []
    for _ in range(15):
        before = time.perf_counter()
        vector.sum().item()
        times_s.append(time.perf_counter() - before)
    return vector.nbytes / statistics.median(times_s)


def measure_bare_torch() -> int:
    code = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    return int(subprocess.check_output([sys.executable, "-c", code]))


async def report(model: Model, spec: PyTorchSpec, arguments: argparse.Namespace) -> None:
    backend = PyTorchBackend(model, spec)
    draw = random.Random(0)
    results = []
    for size in [1, *arguments.batch_sizes]:  # the first warms up
        prompts = [draw.choices(range(model.vocab_size), k=arguments.prompt_tokens) for _ in range(size)]
        results.append((size, *await generate(backend, prompts, arguments.output_tokens)))
    backend.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    bandwidth = measure_bandwidth(arguments.device)
    token_bytes = model.block_bytes / model.capacity.block_size
    print(f"Memory bandwidth: {bandwidth / 1e9:.0f} GB/s\n")
    print("| Batch | Output tokens/s | Decode step, ms | Share of the bandwidth limit |\n|---|---|---|---|")
    for size, total_s, decode_s in results[1:]:
        step_s = statistics.median(decode_s or [math.nan])
        read = (
            model.weight_bytes + size * (arguments.prompt_tokens + arguments.output_tokens / 2) * token_bytes
        )
        rate = size * arguments.output_tokens / total_s
        print(f"| {size} | {rate:.0f} | {step_s * 1e3:.1f} | {read / step_s / bandwidth:.0%} |")
    if arguments.device == "cpu":
        held = model.weight_bytes + model.capacity.num_blocks * model.block_bytes
        above = peak - measure_bare_torch()
        print(
            f"\nPeak memory above bare torch: {above / 2**20:.0f} MiB, "
            f"{above / held:.2f} times the rank's weights and full cache ({held / 2**20:.0f} MiB)"
        )


def make_config(shape: str) -> dict[str, Any]:
    return {"model_type": "llama", **dict(zip(_DIMENSIONS, SHAPES[shape], strict=True))}


def main() -> None:
    from mpi4py import MPI  # importing it starts MPI

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    parser.add_argument("--model", help="a real checkpoint, in place of random weights")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--quantization", choices=["none", "bfloat16", "int8", "int4"], default="none")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--prompt-tokens", type=int, default=70)
    parser.add_argument("--output-tokens", type=int, default=64)
    arguments = parser.parse_args()
    # Without prefix caching the cache is just large enough for the largest batch, which then fills it.
    engine = PyTorchConfig(
        engine="pytorch",
        device=arguments.device,
        quantization=arguments.quantization,
        max_batch_size=max(arguments.batch_sizes),
        prefix_caching=False,
    )
    world = MPI.COMM_WORLD
    with nullcontext(arguments.model) if arguments.model else random_checkpoint(arguments.shape) as name:
        spec = PyTorchSpec(
            model=ModelConfig(model=name),
            engine=engine,
            max_seq_len=arguments.prompt_tokens + arguments.output_tokens,
            link_path="",
        )
        started = time.perf_counter()
        model = load_model(spec, world)
        if world.rank > 0:
            Runner(model).follow()
            return
        print(f"{model.description}; loaded in {time.perf_counter() - started:.1f} s")
        asyncio.run(report(model, spec, arguments))


if __name__ == "__main__":
    main()
