"""All there is to run on a GPU: the PyTorch backend's tests, then its speed on random weights.

python -m benchmarks.gpu
python -m benchmarks.gpu --parts engine --profile
python -m benchmarks.gpu --smoke

It needs no Ray and no download. Each part is a process with a time limit, and together they end
within 8 minutes. `--smoke` tries the command itself, in a tiny shape, under the interpreter if need be.
"""

import argparse
import asyncio
import importlib.util
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.engine import generate, make_config, measure_bandwidth, random_checkpoint
from stopline.deployments.engine.pytorch.backend import PyTorchBackend
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages.config import ModelConfig

# By when each part must have ended, so that one which is quick leaves its time to the next.
_DEADLINES_S = {"tests": 210, "engine": 360, "transformers": 465}
_SUITE = ("tests/deployments/engine/test_backends.py", "tests/deployments/engine/pytorch/cuda")
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Workload(NamedTuple):
    shape: str
    batch_size: int
    prompt_tokens: int
    output_tokens: int
    long_batch_size: int  # or as many as the cache holds
    long_prompt_tokens: int

    def draw_prompts(self, count: int, length: int) -> list[list[int]]:
        return [random.choices(range(make_config(self.shape)["vocab_size"]), k=length) for _ in range(count)]


FULL = Workload("llama3-8b", 64, 128, 128, 32, 8000)
SMOKE = Workload("tiny", 2, 4, 4, 2, 20)


def measure_engine(workload: Workload, profiles: bool) -> dict[str, float]:
    bandwidth = measure_bandwidth(_DEVICE)
    engine = PyTorchConfig(
        engine="pytorch",
        device=_DEVICE,
        gpu_path="triton",
        max_batch_size=workload.batch_size,
        prefix_caching=False,
    )
    max_seq_len = workload.long_prompt_tokens + workload.output_tokens
    started = time.perf_counter()
    with random_checkpoint(workload.shape) as folder:
        spec = PyTorchSpec(
            model=ModelConfig(model=folder), engine=engine, max_seq_len=max_seq_len, link_path=""
        )
        model = load_model(spec)
    print(f"{model.description}; loaded in {time.perf_counter() - started:.0f} s", flush=True)
    backend = PyTorchBackend(model, spec)
    # A step reads only its own tokens' rows of the embedding table.
    weight_bytes = model.weight_bytes - model.network.module.get_input_embeddings().weight.nbytes

    def run(count: int, length: int) -> tuple[float, float, float]:
        """The whole time, a decode step's, and what that step's bytes need."""
        prompts = workload.draw_prompts(count, length)
        total_s, steps_s = asyncio.run(generate(backend, prompts, workload.output_tokens))
        num_blocks = count * (length + workload.output_tokens / 2) / model.capacity.block_size
        return (
            total_s,
            statistics.median(steps_s),
            (weight_bytes + num_blocks * model.block_bytes) / bandwidth,
        )

    num_fitting = model.capacity.num_blocks // math.ceil(max_seq_len / model.capacity.block_size)
    cases = {
        "alone": (1, workload.prompt_tokens),
        "batch": (workload.batch_size, workload.prompt_tokens),
        "long": (min(workload.long_batch_size, num_fitting), workload.long_prompt_tokens),
    }
    run(*cases["batch"])  # warms up
    results = {"bandwidth": bandwidth, "long_batch_size": cases["long"][0]}
    for name, case in cases.items():
        results |= zip((f"{name}_s", f"{name}_step_s", f"{name}_limit_s"), run(*case), strict=True)
        if profiles:
            with torch.profiler.profile() as profile:
                run(*case)
            print(name, profile.key_averages().table("self_device_time_total", row_limit=16), sep="\n")
    backend.close()
    return results


def measure_transformers(workload: Workload) -> dict[str, float]:
    """Its continuous batching with its own defaults, on the second of two batches."""
    from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    config = AutoConfig.for_model(**make_config(workload.shape))
    with torch.device(_DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    greedy = GenerationConfig(do_sample=False, max_new_tokens=workload.output_tokens, eos_token_id=-1)
    sizes = None if _DEVICE == "cuda" else ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=sizes) as manager:
        for _ in range(2):
            prompts = workload.draw_prompts(workload.batch_size, workload.prompt_tokens)
            started = time.perf_counter()
            manager.add_requests(prompts, max_new_tokens=workload.output_tokens)
            answers = [manager.get_result(timeout=60) for _ in prompts]
            total_s = time.perf_counter() - started
    if any(answer is None or len(answer.generated_tokens) != workload.output_tokens for answer in answers):
        raise RuntimeError("transformers did not finish every answer.")
    return {"transformers_s": total_s}


def make_test_command(is_smoke: bool) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *_SUITE, "-k"]
    if is_smoke:
        return [*command, "pytorch-triton and repeated_prompt"]
    command.append("pytorch-triton or pytorch-nccl or (cuda and not compiles)")
    if importlib.util.find_spec("xdist"):  # most of the time goes to compiling, which takes one core
        command += ["-n", str(min(8, os.cpu_count() or 1)), "--dist", "load"]
    return command


def run_part(name: str, command: list[str], limit_s: float | None) -> bool:
    print(f"\n=== {name}", flush=True)
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "STOPLINE_INTERPRET_SUITE": "1",
        "TRITON_INTERPRET": str(int(_DEVICE == "cpu")),
    }
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, env=environment, start_new_session=True) as process:
        try:
            return process.wait(limit_s) == 0
        except subprocess.TimeoutExpired:
            print(f"{name} ran out of time")
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def report(workload: Workload, found: dict[str, Any]) -> None:
    if "bandwidth" not in found:
        return
    device = torch.cuda.get_device_name() if _DEVICE == "cuda" else "the interpreter"
    num_tokens = workload.batch_size * workload.output_tokens
    peer_s = found.get("transformers_s", math.nan)
    print(
        f"\n{workload.shape} on {device}, torch {torch.__version__}, {found['bandwidth'] / 1e9:.0f} GB/s\n",
        "| Measure | Ratio | From |\n|---|---|---|",
        f"| Batch 1, share of the bandwidth limit | {found['alone_limit_s'] / found['alone_step_s']:.0%} "
        f"| {found['alone_step_s'] * 1e3:.2f} ms a step |",
        f"| Batch {workload.batch_size}, over transformers' continuous batching "
        f"| {peer_s / found['batch_s']:.2f} "
        f"| {num_tokens / found['batch_s']:.0f} and {num_tokens / peer_s:.0f} tokens/s |",
        f"| Step at {workload.long_prompt_tokens} tokens of context, over the time that its bytes need "
        f"| {found['long_step_s'] / found['long_limit_s']:.2f} "
        f"| {found['long_step_s'] * 1e3:.2f} ms at batch {found['long_batch_size']} |",
        sep="\n",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=_DEADLINES_S, default=list(_DEADLINES_S))
    parser.add_argument("--profile", action="store_true", help="list the engine's costliest kernels")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)  # be one part, and put its figures here
    arguments = parser.parse_args()
    workload = SMOKE if arguments.smoke else FULL
    if _DEVICE == "cpu" and not arguments.smoke:
        sys.exit("PyTorch finds no GPU. --smoke runs without one.")
    if arguments.write:
        is_ours = arguments.parts == ["engine"]
        figures = measure_engine(workload, arguments.profile) if is_ours else measure_transformers(workload)
        arguments.write.write_text(json.dumps(figures))
        return

    started, failed, found = time.monotonic(), [], {}
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(arguments.parts.__contains__, _DEADLINES_S):
            path = Path(folder, name)
            own = [
                sys.executable,
                "-m",
                "benchmarks.gpu",
                *sys.argv[1:],
                "--parts",
                name,
                "--write",
                str(path),
            ]
            limit_s = None if arguments.smoke else started + _DEADLINES_S[name] - time.monotonic()
            if not run_part(name, make_test_command(arguments.smoke) if name == "tests" else own, limit_s):
                failed.append(name)
            found |= json.loads(path.read_text()) if path.exists() else {}
    report(workload, found)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
