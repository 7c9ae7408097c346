"""The pooling backend's `Launcher`."""

from stopline.deployments.engine.pooling.config import PoolingConfig
from stopline.deployments.engine.pytorch.launch import environment as environment
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate, read_json


def check(model: ModelConfig, engine: PoolingConfig, info: ModelInfo) -> None:
    if engine.num_ranks > 1:
        raise StartupError(
            f"a model with task={info.task} runs on one rank: set tensor_parallel_size=1, and add replicas"
        )
    if engine.kv_cache_host_memory:
        raise StartupError("kv_cache_host_memory is not a setting of an embedder or a reranker: remove it")
    if "quantization_config" in read_json(locate(model, weights=False) / "config.json"):
        raise StartupError(f"a checkpoint with a quantization_config is not supported for task={info.task}")


def fetch_weights(model: ModelConfig, engine: PoolingConfig) -> None:
    locate(model, weights=True)


def command(python: str, engine: PoolingConfig) -> list[str]:
    return [python, "-m", "stopline.deployments.engine.pooling"]
