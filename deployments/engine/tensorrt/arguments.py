"""Turns our settings into the arguments of TensorRT-LLM's `LLM`, and refuses those that cannot work."""

from pathlib import Path
from typing import Any

from stopline.deployments.engine.tensorrt.config import TensorRTConfig, TensorRTSpec
from stopline.deployments.engine.tensorrt.releases import Release
from stopline.deployments.errors import StartupError
from stopline.deployments.model.files import locate, read_json

_DEFAULT_BATCH_TOKENS = 8192
_TOKENS_PER_BLOCK = 32  # a chunk of a prompt is whole blocks

# What `tensorrt_args` may not hold, with our setting for it if there is one.
_RESERVED = {
    "model": "model",
    "revision": "revision",
    "tokenizer": "tokenizer",
    "trust_remote_code": "trust_remote_code",
    "dtype": "dtype",
    "tensor_parallel_size": "tensor_parallel_size",
    "pipeline_parallel_size": "pipeline_parallel_size",
    "gpus_per_node": "ranks_per_node",
    "max_batch_size": "max_batch_size",
    "max_num_tokens": "max_batch_tokens",
    "max_seq_len": "max_seq_len",
    "max_input_len": "max_seq_len",
    "enable_chunked_prefill": "chunked_prefill",
    "speculative_config": "speculative_config",
    "decoding_config": "speculative_config",
    "kv_cache_config.enable_block_reuse": "prefix_caching",
    "kv_cache_config.free_gpu_memory_fraction": "kv_cache_fraction",
    "kv_cache_config.max_gpu_total_bytes": "kv_cache_memory",
    "_mpi_session": None,
    "backend": None,
    "context_parallel_size": None,
    "enable_iter_perf_stats": None,
    "generation_config": None,
    "iter_stats_max_iterations": None,
    "max_beam_width": None,
    "mpi_session": None,
    "num_postprocess_workers": None,
    "orchestrator_type": None,
    "sampler_type": None,
    "skip_tokenizer_init": None,
}


def check_settings(engine: TensorRTConfig, release: Release, max_seq_len: int) -> None:
    if engine.chunked_prefill and (engine.max_batch_tokens or _TOKENS_PER_BLOCK) < _TOKENS_PER_BLOCK:
        raise StartupError(f"max_batch_tokens must be at least {_TOKENS_PER_BLOCK} on TensorRT-LLM")
    if engine.prompt_lookup_tokens and engine.speculative_config is not None:
        raise StartupError("set prompt_lookup_tokens or speculative_config, not both")
    if engine.prompt_lookup_tokens and engine.pipeline_parallel_size > 1:
        raise StartupError("TensorRT-LLM cannot combine prompt_lookup_tokens with pipeline_parallel_size")
    if engine.speculative_config is not None and "decoding_type" not in engine.speculative_config:
        raise StartupError('speculative_config needs a "decoding_type", such as "Eagle" or "MTP"')
    _check_pass_through(engine.tensorrt_args)
    if engine.prebuilt_folder is not None:
        _check_prebuilt(engine.prebuilt_folder, engine, release, max_seq_len)


def _check_pass_through(arguments: dict[str, Any]) -> None:
    cache = arguments.get("kv_cache_config", {})
    if not isinstance(cache, dict):
        raise StartupError("tensorrt_args: kv_cache_config must be a JSON object")
    for name in (*arguments, *(f"kv_cache_config.{name}" for name in cache)):
        if name in _RESERVED:
            advice = f"use the setting {_RESERVED[name]}" if _RESERVED[name] else "Stopline depends on it"
            raise StartupError(f"tensorrt_args cannot set {name}: {advice}")


def _check_prebuilt(folder: Path, engine: TensorRTConfig, release: Release, max_seq_len: int) -> None:
    if not release.runs_prebuilt_engines:
        raise StartupError(
            f"TensorRT-LLM {release.name} runs no prebuilt engines: remove tensorrt_engine_dir, or use 1.2.1"
        )
    for name in ("dtype", "kv_cache_memory", "prompt_lookup_tokens"):
        if getattr(engine, name) != TensorRTConfig.model_fields[name].default:
            raise StartupError(f"{name} does not apply to a prebuilt engine: remove it")
    config = _read_prebuilt(folder)
    mapping = config["pretrained_config"].get("mapping", {})
    for name, key in (("tensor_parallel_size", "tp_size"), ("pipeline_parallel_size", "pp_size")):
        if getattr(engine, name) != (built := mapping.get(key, 1)):
            raise StartupError(f"the prebuilt engine needs {name}={built}: set that")
    if max_seq_len > (built := config["build_config"].get("max_seq_len") or max_seq_len):
        raise StartupError(f"the prebuilt engine takes {built} tokens: set max_seq_len={built} or less")


def _read_prebuilt(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not {"pretrained_config", "build_config"} <= config.keys():
        raise StartupError(f"tensorrt_engine_dir: {folder} is not a folder that trtllm-build wrote")
    return config


def build_arguments(spec: TensorRTSpec) -> dict[str, Any]:
    """Plain data. Downloads the weights if they are not here yet."""
    engine = spec.engine
    cache: dict[str, Any] = {
        "enable_block_reuse": engine.prefix_caching,
        "free_gpu_memory_fraction": engine.kv_cache_fraction,
    }
    if engine.kv_cache_memory is not None:
        cache["max_gpu_total_bytes"] = int(engine.kv_cache_memory)
    whole_prompt = 0 if engine.chunked_prefill else spec.max_seq_len
    arguments: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "trust_remote_code": spec.model.trust_remote_code,
        "tensor_parallel_size": engine.tensor_parallel_size,
        "pipeline_parallel_size": engine.pipeline_parallel_size,
        "gpus_per_node": engine.ranks_per_node,
        "max_batch_size": engine.max_batch_size,
        "max_num_tokens": engine.max_batch_tokens or max(_DEFAULT_BATCH_TOKENS, whole_prompt),
        "enable_chunked_prefill": engine.chunked_prefill,
        "speculative_config": _speculative_settings(engine),
    }
    if engine.prebuilt_folder is None:
        arguments |= {
            "model": str(locate(spec.model, weights=True)),
            "dtype": engine.dtype,
            "max_seq_len": spec.max_seq_len,
            "max_input_len": spec.max_seq_len,
            "enable_iter_perf_stats": True,
            # With overlap, a logits processor is not shown the newest token. The modes of
            # `speculative_config` rule out the processor anyway, so they may as well keep it.
            "disable_overlap_scheduler": engine.speculative_config is None,
        }
    else:
        arguments["model"] = str(engine.prebuilt_folder)
        built = _read_prebuilt(engine.prebuilt_folder)["build_config"]
        for name in ("max_batch_size", "max_num_tokens"):
            arguments[name] = min(arguments[name], built.get(name) or arguments[name])
    extra = engine.tensorrt_args
    return {**arguments, **extra, "kv_cache_config": {**cache, **extra.get("kv_cache_config", {})}}


def _speculative_settings(engine: TensorRTConfig) -> dict[str, Any] | None:
    if not engine.prompt_lookup_tokens:
        return engine.speculative_config
    return {
        "decoding_type": "NGram",
        "max_draft_len": engine.prompt_lookup_tokens,
        "max_matching_ngram_size": 3,
        "is_public_pool": False,  # a shared pool grows for ever, and drafts from other users' text
    }
