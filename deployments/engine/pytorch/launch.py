"""The PyTorch backend's `Launcher`."""

import os

from deployments.config import EngineConfig, ModelConfig
from deployments.engine.pytorch.architectures import find_architecture
from deployments.errors import StartupError
from deployments.messages import ModelInfo
from deployments.model.files import locate, read_json

_TENSORRT_ONLY = ("pipeline_parallel_size", "speculative_config", "tensorrt_engine_dir", "tensorrt_args")

# Ranks may share their cores with the rest of the graph, so a thread that waits must soon make way.
# OpenMP spins for under a millisecond. Much less than a wake-up takes, and threads fall asleep in turns.
_POLITE_WAITING = {"GOMP_SPINCOUNT": "30000", "KMP_BLOCKTIME": "0", "OMPI_MCA_mpi_yield_when_idle": "1"}


def check(model: ModelConfig, engine: EngineConfig, info: ModelInfo) -> None:
    for name in _TENSORRT_ONLY:
        if getattr(engine, name) != EngineConfig.model_fields[name].default:
            raise StartupError(f"{name} is a setting of TensorRT-LLM: remove it, or set engine=tensorrt.")
    if engine.quantization != "none" and engine.device == "cuda":
        raise StartupError(
            f"quantization={engine.quantization} runs on CPU only: remove it, or set device=cpu."
        )
    config = read_json(locate(model, weights=False) / "config.json")
    find_architecture(config, engine.tensor_parallel_size, info.max_seq_len)


def command(python: str, engine: EngineConfig) -> list[str]:
    # Under mpi4py, a rank that raises aborts the job. Otherwise it would wait at exit for the others.
    return [python, "-m", "mpi4py", "-m", "deployments.engine.pytorch"]


def environment(engine: EngineConfig) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in _POLITE_WAITING.items()}
