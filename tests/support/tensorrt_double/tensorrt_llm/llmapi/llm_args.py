from typing import Literal

from pydantic import BaseModel, ConfigDict, InstanceOf


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class KvCacheConfig(Strict):
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    max_gpu_total_bytes: int = 0
    max_tokens: int | None = None
    max_attention_window: list[int] | None = None
    tokens_per_block: int = 32
    dtype: str = "auto"
    host_cache_size: int | None = None
    event_buffer_max_size: int = 0


class SchedulerConfig(Strict):
    capacity_scheduler_policy: Literal["GUARANTEED_NO_EVICT", "MAX_UTILIZATION"] = "GUARANTEED_NO_EVICT"


class CudaGraphConfig(Strict):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False

    def has_graph(self, batch_size):
        most = self.max_batch_size or 128
        sizes = [1, 2, 4, *range(8, 129, 8)] if self.enable_padding else [*range(1, 33), 64, 128]
        sizes = self.batch_sizes or [*(size for size in sizes if size < most), most]
        return batch_size <= max(sizes) if self.enable_padding else batch_size in sizes


class DecodingBaseConfig(Strict):
    max_draft_len: int
    allow_advanced_sampling: bool = False


class NGramDecodingConfig(DecodingBaseConfig):
    max_matching_ngram_size: int
    is_public_pool: bool = True


class MTPDecodingConfig(DecodingBaseConfig):
    """A one-model mode: greedy unless `allow_advanced_sampling`."""


class LoraConfig(Strict):
    lora_target_modules: list[str] = []
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


class PeftCacheConfig(Strict):
    max_adapter_size: int = 64


class CacheTransceiverConfig(Strict):
    backend: Literal["DEFAULT", "UCX", "NIXL", "MPI", "MOONCAKE"] | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = None


class BaseLlmArgs(Strict):
    model: str
    tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    enable_attention_dp: bool = False
    gpus_per_node: int | None = None
    max_batch_size: int | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    cache_transceiver_config: CacheTransceiverConfig | None = None
    lora_config: LoraConfig | None = None
    peft_cache_config: PeftCacheConfig = PeftCacheConfig()
    speculative_config: InstanceOf[DecodingBaseConfig] | None = None


class TrtLlmArgs(BaseLlmArgs):
    pass


class TorchLlmArgs(BaseLlmArgs):
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False
    stream_interval: int = 1
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None


def update_llm_args_with_extra_dict(llm_args, llm_args_dict):
    """Alone in knowing how this release builds a `speculative_config`. None is not a value for it."""
    if "speculative_config" in llm_args_dict:
        data = llm_args_dict["speculative_config"]
        kind = {"NGram": NGramDecodingConfig, "MTP": MTPDecodingConfig}[data.pop("decoding_type")]
        llm_args_dict["speculative_config"] = kind(**data)
    return llm_args | llm_args_dict
