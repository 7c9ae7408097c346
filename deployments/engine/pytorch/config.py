"""The settings that only the PyTorch backend has."""

from typing import Literal

from pydantic import ByteSize, Field

from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.messages.config import EngineConfig, ModelConfig

_DEFAULT_BATCH_TOKENS = {"cpu": 256, "cuda": 8192}


class PyTorchConfig(EngineConfig):
    quantization: Literal["none", "bfloat16", "int8", "int4"] = "none"
    """On CPU, products in `bfloat16`, `int8` or `int4` trade accuracy for speed."""
    gpu_path: Literal["auto", "triton", "plain"] = "auto"
    """On GPUs, `triton` kernels or `plain` torch. `auto` takes Triton if it can, and otherwise logs why."""
    cuda_graphs: bool = True
    """On the Triton path, replay small steps as CUDA graphs."""
    image_cache_memory: ByteSize = Field(ByteSize(2 * 2**30), ge=0)
    """Main memory in which a group keeps encoded images for later requests."""
    draft_model: str | None = Field(None, min_length=1)
    """A hub id or folder of a small model with the same tokenizer, which guesses the next tokens."""
    draft_tokens: int = Field(6, ge=1, le=16)
    """Most tokens that `draft_model` guesses for a sequence in one step."""

    @property
    def loads_in_place(self) -> bool:
        return self.engine == "pytorch"

    @property
    def batch_tokens(self) -> int:
        """`max_batch_tokens`, or the device's default."""
        return self.max_batch_tokens or _DEFAULT_BATCH_TOKENS[self.device]

    @property
    def max_draft_tokens(self) -> int:
        """Of one sequence in one step."""
        return max(self.prompt_lookup_tokens, self.draft_tokens if self.draft_model else 0)

    def describe_draft(self, target: ModelConfig) -> ModelConfig | None:
        if self.draft_model is None:
            return None
        return ModelConfig(
            model=self.draft_model, trust_remote_code=target.trust_remote_code, language_model_only=True
        )


PyTorchSpec = GroupSpec[PyTorchConfig]
