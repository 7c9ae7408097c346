"""The settings that only the TensorRT-LLM backend has."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.messages.config import EngineConfig, FromJson, FromJsonOrFile


class TensorRTConfig(EngineConfig):
    pipeline_parallel_size: int = Field(1, ge=1)
    """Pipeline stages, each of which holds some of the layers."""
    expert_parallel_size: int | None = Field(None, ge=1)
    """Divide an MoE model's experts among this many of the `tensor_parallel_size` ranks."""
    attention_data_parallel: bool = False
    """Give each rank sequences of its own in attention, up to `max_batch_size`."""
    speculative_config: Annotated[dict[str, Any] | None, FromJson] = None
    """TensorRT-LLM's speculative decoding settings, as a JSON object with a `decoding_type`."""
    max_lora_rank: int = Field(64, ge=1)
    """Highest rank of a LoRA adapter. The library reserves GPU memory for `max_loras` of this rank."""
    tensorrt_engine_dir: str | None = None
    """On 1.2, a folder of prebuilt engines. `model` still gives the tokenizer."""
    tensorrt_args: Annotated[dict[str, Any], FromJsonOrFile] = Field({})
    """Further arguments of `LLM`: a JSON object, or a YAML file like `trtllm-serve`'s."""

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_attention_dp(self) -> bool:
        return bool(self.attention_data_parallel or self.tensorrt_args.get("enable_attention_dp"))

    @property
    def num_batches(self) -> int:
        return self.num_ranks if self.has_attention_dp else 1

    @property
    def is_speculative(self) -> bool:
        return bool(self.prompt_lookup_tokens or self.speculative_config)

    @property
    def pauses_requests(self) -> bool:
        policy = self.tensorrt_args.get("scheduler_config", {}).get("capacity_scheduler_policy")
        return bool(policy == "MAX_UTILIZATION")

    @property
    def prebuilt_folder(self) -> Path | None:
        folder = self.tensorrt_engine_dir
        return None if folder is None else Path(folder).expanduser().absolute()


TensorRTSpec = GroupSpec[TensorRTConfig]
