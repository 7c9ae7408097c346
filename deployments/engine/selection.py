"""Settles the engine settings that were left on `auto`, and checks that the GPUs are there."""

import os
import shutil
import subprocess

from stopline.deployments.engine.backend import BackendConfig
from stopline.deployments.engine.tensorrt import launch as tensorrt
from stopline.deployments.messages.config import EngineConfig
from stopline.deployments.messages.errors import StartupError

# A GPU's decode step is bound by reading the weights up to about this many sequences. It is only a limit:
# a smaller cache runs fewer. So it need not depend on the kind of GPU, which a head node cannot see.
GPU_BATCH_SIZE = 256

# A simulated group's profile stands for all of these.
_NOT_SIMULATED = (
    *("tensor_parallel_size", "ranks_per_node", "dtype", "prompt_lookup_tokens"),
    *("kv_cache_memory", "kv_cache_fraction", "kv_cache_dtype", "lora_adapters", "lora_root"),
)


def count_local_gpus() -> int:
    """Asks the driver's own tool, since importing torch would take seconds."""
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(
        ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False
    ).stdout
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in visible.split(",")))


def select_engine(engine: BackendConfig, has_gpus: bool) -> BackendConfig:
    if engine.ranks_per_node and engine.num_ranks % engine.ranks_per_node:
        raise StartupError(
            f"ranks_per_node={engine.ranks_per_node} must divide the {engine.num_ranks} rank(s)"
        )
    if engine.engine == "tensorrt" and engine.device == "cpu":
        raise StartupError("engine=tensorrt cannot run with device=cpu; use engine=pytorch")
    device, backend = engine.device, engine.engine
    if backend == "simulated":
        _check_simulated(engine)
        device = "cpu"
    if device == "auto":
        device = "cuda" if has_gpus or backend == "tensorrt" else "cpu"
    if device == "cpu" and engine.kv_cache_dtype == "fp8":
        raise StartupError("kv_cache_dtype=fp8 needs a GPU: remove it, or set it to float16")
    if device == "cuda" and engine.kv_cache_dtype == "float16":
        raise StartupError("kv_cache_dtype=float16 is for CPUs, since a GPU's cache follows dtype: remove it")
    if backend == "auto":
        backend = "tensorrt" if device == "cuda" and tensorrt.is_available(engine) else "pytorch"
    settled: dict[str, object] = {"engine": backend, "device": device}
    if (device == "cuda" or backend == "simulated") and "max_batch_size" not in engine.model_fields_set:
        settled["max_batch_size"] = GPU_BATCH_SIZE
    return engine.model_copy(update=settled)


def _check_simulated(engine: EngineConfig) -> None:
    if engine.device == "cuda":
        raise StartupError("engine=simulated uses no GPU: remove device")
    for name in _NOT_SIMULATED:
        if getattr(engine, name) != EngineConfig.model_fields[name].default:
            raise StartupError(f"{name} is not a setting of engine=simulated: use simulated_profile")


def select_pooling(engine: BackendConfig, asked_for: str, task: str) -> BackendConfig:
    """For an embedder or a reranker. `asked_for` is the setting `engine` as the user gave it."""
    if asked_for in ("tensorrt", "simulated"):
        raise StartupError(
            f"engine={asked_for} cannot serve a model with task={task}: set engine=pytorch for this model"
        )
    if engine.kv_cache_dtype != "auto":
        raise StartupError(f"a model with task={task} has no KV cache: remove kv_cache_dtype")
    return engine.model_copy(update={"engine": "pooling", "prefix_caching": False})


def check_gpus(engine: EngineConfig, num_gpus: int) -> None:
    if engine.device == "cuda" and num_gpus < engine.num_ranks:
        remedy = "lower tensor_parallel_size" if num_gpus else "use engine=pytorch device=cpu"
        raise StartupError(
            f"engine={engine.engine} needs {engine.num_ranks} NVIDIA GPU(s) and found {num_gpus}: {remedy}, "
            "or set wait_for_gpus=true if the cluster adds GPU nodes on demand"
        )
