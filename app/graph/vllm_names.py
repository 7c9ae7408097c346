"""vLLM's common options, for people who type them out of habit."""

import difflib
from collections.abc import Callable, Collection

# These mean the same as a setting of ours. The command line takes them as aliases.
ALIASES = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_batch_tokens",
    "served_model_name": "served_model_names",
    "enable_prefix_caching": "prefix_caching",
    "enable_chunked_prefill": "chunked_prefill",
    "enable_log_requests": "log_prompts",
    "kv_cache_memory_bytes": "kv_cache_memory",
    "data_parallel_size": "min_replicas",
}
DTYPES = {"half": "float16", "float": "float32"}
SHORT_FLAGS = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "min_replicas": "-dp"}

_DIALECT = "leave it out: tool calls and reasoning are read as the chat template writes them"
_EDIT_CONFIG = "edit config.json in a copy of the model's folder"
# What to do instead. A name in braces is a setting, which `no_` turns off.
_ADVICE = {
    "gpu_memory_utilization": "use {kv_cache_fraction}, a share of the memory that the weights leave free",
    "num_gpu_blocks_override": "use {kv_cache_memory}",
    "enforce_eager": "use {no_cuda_graphs}; on TensorRT-LLM, a null cuda_graph_config in {tensorrt_args}",
    "enable_auto_tool_choice": _DIALECT,
    "tool_call_parser": _DIALECT,
    "reasoning_parser": _DIALECT,
    "enable_reasoning": _DIALECT,
    "download_dir": "set the environment variable HF_HUB_CACHE",
    "hf_token": "set the environment variable HF_TOKEN",
    "seed": "send seed with each request",
    "default_chat_template_kwargs": "send chat_template_kwargs with each request",
    "api_server_count": "use {min_stage_replicas}",
    "nnodes": "use {ranks_per_node}",
    "distributed_executor_backend": "leave it out: ranks run under MPI, and {ranks_per_node} spreads them",
    "num_speculative_tokens": "use {draft_tokens} beside {draft_model}, or else {prompt_lookup_tokens}",
    "enable_lora": "leave it out: {lora_adapters} or {lora_root} is enough",
    "lora_modules": "use {lora_adapters}, a JSON object from each name to its folder or hub id",
    "max_cpu_loras": "use {max_loras}",
    "limit_mm_per_prompt": "use {max_images}, or {language_model_only}",
    "allowed_media_domains": "use {image_hosts}",
    "mm_processor_kwargs": "use {image_processor_args}",
    "mm_processor_cache_gb": "use {image_cache_memory}",
    "speculative_model": "use {draft_model}",
    "generation_config": "set {use_generation_config} for vLLM's default, auto; leave it out for vllm",
    "override_generation_config": "send the sampling fields with each request",
    "hf_overrides": _EDIT_CONFIG,
    "rope_scaling": _EDIT_CONFIG,
    "enable_prompt_tokens_details": "leave it out: usage always counts the cached tokens",
    "swap_space": "leave it out: nothing is swapped, and preempted work is recomputed",
    "cpu_offload_gb": "weights stay on the GPUs: raise {tensor_parallel_size}, or use a quantized checkpoint",
    "kv_offloading_size": "use {kv_cache_host_memory}",
    "runner": "use {task}",
    "convert": "use {task}",
    "tokenizer_revision": "give {tokenizer} as id@revision",
    "scheduling_policy": "leave it out: a request's priority always counts",
    "uvicorn_log_level": "leave it out: {log_prompts} and stopline serve's --verbose log more",
    **dict.fromkeys(
        ("ssl_keyfile", "ssl_certfile", "allowed_origins", "root_path"), "put a reverse proxy in front"
    ),
    **dict.fromkeys(
        ("max_log_len", "disable_log_requests"), "leave it out: prompts are logged only with {log_prompts}"
    ),
    **dict.fromkeys(
        ("guided_decoding_backend", "structured_outputs_config"),
        "leave it out: formats always use llguidance",
    ),
    **dict.fromkeys(
        (
            *("async_scheduling", "block_size", "compilation_config"),
            *("disable_log_stats", "load_format"),
            *("tokenizer_mode", "chat_template_content_format", "disable_custom_all_reduce"),
            *("disable_uvicorn_access_log", "max_seq_len_to_capture"),
        ),
        "leave it out: it is vLLM's, and has no counterpart here",
    ),
}


def advise(name: str, known: Collection[str], spell: Callable[[str], str]) -> str | None:
    """What to do about an unknown option. `spell` writes a setting's name as the user would."""
    if name in _ADVICE:
        spelled = {each: spell(each) for each in known}
        for each in known:
            spelled[f"no_{each}"] = spell(f"no_{each}") if spell(each).startswith("--") else f"{each}=false"
        return _ADVICE[name].format_map(spelled)
    names = {each: each for each in known} | ALIASES
    guesses = difflib.get_close_matches(name, names, n=1, cutoff=0.75)
    return f"did you mean {spell(names[guesses[0]])}?" if guesses else None
