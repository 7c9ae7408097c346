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


class DecodingBaseConfig(Strict):
    max_draft_len: int
    allow_advanced_sampling: bool = False

    @classmethod
    def from_dict(cls, data):
        return {"NGram": NGramDecodingConfig, "MTP": MTPDecodingConfig}[data.pop("decoding_type")](**data)


class NGramDecodingConfig(DecodingBaseConfig):
    max_matching_ngram_size: int
    is_public_pool: bool = True


class MTPDecodingConfig(DecodingBaseConfig):
    """A one-model mode: greedy unless `allow_advanced_sampling`."""


class BaseLlmArgs(Strict):
    model: str
    skip_tokenizer_init: Literal[True]  # the double has no tokenizer
    trust_remote_code: bool = False
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    gpus_per_node: int | None = None
    max_batch_size: int | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    speculative_config: InstanceOf[DecodingBaseConfig] | None = None


class TrtLlmArgs(BaseLlmArgs):
    pass


class TorchLlmArgs(BaseLlmArgs):
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False
    stream_interval: int = 1
