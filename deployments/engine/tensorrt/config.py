"""The settings that only the TensorRT-LLM backend has."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from stopline.deployments.config import EngineConfig, FromJson
from stopline.deployments.engine.backend import GroupSpec


class TensorRTConfig(EngineConfig):
    pipeline_parallel_size: int = Field(1, ge=1)
    """Stages that split the layers."""
    speculative_config: Annotated[dict[str, Any] | None, FromJson] = None
    """Its speculative decoding settings, as a JSON object with a `decoding_type`."""
    tensorrt_engine_dir: str | None = None
    """On 1.2, a folder of prebuilt engines. `model` still gives the tokenizer."""
    tensorrt_args: Annotated[dict[str, Any], FromJson] = Field({})
    """Further arguments of `LLM`, as a JSON object."""

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def prebuilt_folder(self) -> Path | None:
        folder = self.tensorrt_engine_dir
        return None if folder is None else Path(folder).expanduser().absolute()


TensorRTSpec = GroupSpec[TensorRTConfig]
