"""The GPU's memory, and how the KV cache's pools are sized from it."""

import math

GPU_BYTES = 2**28  # free once the model is loaded; tests change it
LOGITS_COPIES = 3.5  # that a prompt's logits cost at their peak


class Memory:
    def __init__(self, args, config, era):
        cache = args.kv_cache_config
        dtype = config.get("dtype") or config.get("torch_dtype") if args.dtype == "auto" else args.dtype
        width = 1 if cache.dtype == "fp8" else 4 if dtype == "float32" else 2
        num_shards = 1 if args.enable_attention_dp else args.tensor_parallel_size
        num_heads = math.ceil(config["num_key_value_heads"] / num_shards)
        token_bytes = 2 * config["num_hidden_layers"] * num_heads * config["head_dim"] * width
        self.block_bytes = token_bytes * cache.tokens_per_block
        self.total = GPU_BYTES
        limits = [self.total * cache.free_gpu_memory_fraction / token_bytes, cache.max_tokens]
        if era.has_second_manager:  # the first takes this argument, and sizes its pool without it
            limits.append(cache.max_gpu_total_bytes / token_bytes)
        self.num_blocks = math.ceil(min(filter(None, limits)) / cache.tokens_per_block)
        self.num_host_blocks = (cache.host_cache_size or 0) // self.block_bytes
        self.used = self.num_blocks * self.block_bytes

    def check(self, num_more=0):
        if self.used + num_more > self.total:
            raise MemoryError("CUDA out of memory.")
