"""Turns our settings into the arguments of TensorRT-LLM's `LLM`, and refuses those that cannot work."""

from pathlib import Path
from typing import Any

from stopline.deployments.engine.tensorrt.config import TensorRTConfig, TensorRTSpec
from stopline.deployments.engine.tensorrt.llm.cache_size import count_token_bytes
from stopline.deployments.engine.tensorrt.sampling.guided import read_tokenizer
from stopline.deployments.engine.tensorrt.versions import Release
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate, locate_tokenizer, read_json

TRANSFER_TIMEOUT_S = 20  # for which a prefill group holds a prompt's blocks

_DEFAULT_BATCH_TOKENS = 8192
_TOKENS_PER_BLOCK = 32  # a chunk of a prompt is whole blocks
_MAX_CACHE_EVENTS = 16_384  # between two readings
_LORA_MODULES = ("attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_gate", "mlp_4h_to_h")

# Passed only if the setting is changed: whatever `LLM` is given overrides a model's own defaults.
_OPTIONAL = {
    "dtype": "dtype",
    "moe_expert_parallel_size": "expert_parallel_size",
    "enable_attention_dp": "attention_data_parallel",
    "kv_cache_config.enable_block_reuse": "prefix_caching",
    "kv_cache_config.free_gpu_memory_fraction": "kv_cache_fraction",
    "kv_cache_config.max_gpu_total_bytes": "kv_cache_memory",
    "kv_cache_config.host_cache_size": "kv_cache_host_memory",
    "kv_cache_config.dtype": "kv_cache_dtype",
}
# What `tensorrt_args` may never hold, with our setting for it if there is one.
_RESERVED = {
    **{name: name for name in ("model", "revision", "tokenizer", "trust_remote_code", "speculative_config")},
    **{n: n for n in ("tensor_parallel_size", "pipeline_parallel_size", "max_batch_size", "max_seq_len")},
    "gpus_per_node": "ranks_per_node",
    "max_num_tokens": "max_batch_tokens",
    "max_input_len": "max_seq_len",
    "enable_chunked_prefill": "chunked_prefill",
    "decoding_config": "speculative_config",
    **dict.fromkeys(("lora_config", "enable_lora"), "lora_adapters"),
    **dict.fromkeys(("_mpi_session", "mpi_session", "orchestrator_type", "backend", "sampler_type")),
    **dict.fromkeys(("context_parallel_size", "max_beam_width", "num_postprocess_workers")),
    **dict.fromkeys(("enable_iter_perf_stats", "iter_stats_max_iterations")),
    **dict.fromkeys(("generation_config", "skip_tokenizer_init")),
}


def _is_changed(engine: TensorRTConfig, setting: str) -> bool:
    return bool(getattr(engine, setting) != TensorRTConfig.model_fields[setting].default)


def check_settings(engine: TensorRTConfig, release: Release, max_seq_len: int) -> None:
    if engine.chunked_prefill and (engine.max_batch_tokens or _TOKENS_PER_BLOCK) < _TOKENS_PER_BLOCK:
        raise StartupError(f"max_batch_tokens must be at least {_TOKENS_PER_BLOCK} on TensorRT-LLM")
    if engine.prompt_lookup_tokens and engine.speculative_config is not None:
        raise StartupError("set prompt_lookup_tokens or speculative_config, not both")
    if engine.prompt_lookup_tokens and engine.pipeline_parallel_size > 1:
        raise StartupError("TensorRT-LLM cannot combine prompt_lookup_tokens with pipeline_parallel_size")
    if engine.speculative_config is not None and "decoding_type" not in engine.speculative_config:
        raise StartupError('speculative_config needs a "decoding_type", such as "Eagle" or "MTP"')
    if engine.tensor_parallel_size % (engine.expert_parallel_size or 1):
        raise StartupError("expert_parallel_size must divide tensor_parallel_size")
    _check_pass_through(engine)
    if engine.pauses_requests and not engine.prebuilt_folder:
        if release.cuts_paused_requests:
            raise StartupError(
                "remove MAX_UTILIZATION: TensorRT-LLM 1.2 cuts a paused request to 2048 tokens"
            )
        if engine.pipeline_parallel_size > 1:
            raise StartupError("remove MAX_UTILIZATION: pipeline stages never free a paused request's blocks")
    if engine.has_adapters:
        _check_adapters(engine, release)
    if engine.prebuilt_folder is not None:
        _check_prebuilt(engine.prebuilt_folder, engine, release, max_seq_len)


def _check_pass_through(engine: TensorRTConfig) -> None:
    extra = engine.tensorrt_args
    for name in ("kv_cache_config", "scheduler_config"):
        if not isinstance(extra.get(name, {}), dict):
            raise StartupError(f"tensorrt_args: {name} must be a JSON object")
    if extra.get("guided_decoding_backend") not in (None, "llguidance"):
        raise StartupError("tensorrt_args cannot set guided_decoding_backend: our grammars are llguidance's")
    for name in (*extra, *(f"kv_cache_config.{name}" for name in extra.get("kv_cache_config", ()))):
        if name in _RESERVED:
            advice = f"use the setting {_RESERVED[name]}" if _RESERVED[name] else "Stopline depends on it"
            raise StartupError(f"tensorrt_args cannot set {name}: {advice}")
        if name in _OPTIONAL and _is_changed(engine, _OPTIONAL[name]):
            raise StartupError(f"tensorrt_args cannot set {name} beside the setting {_OPTIONAL[name]}")


def _check_adapters(engine: TensorRTConfig, release: Release) -> None:
    wants_graphs = engine.tensorrt_args.get("cuda_graph_config") is not None
    obstacles = {
        "tensorrt_engine_dir": engine.prebuilt_folder,
        "attention_data_parallel": engine.has_attention_dp,
        "a group on several nodes": engine.ranks_per_node not in (None, engine.num_ranks),
        "speculation before 1.3": engine.is_speculative and not release.has_lora_in_speculation,
        "cuda_graph_config before 1.3": wants_graphs and not release.has_lora_in_graphs,
    }
    if name := next((name for name, is_there in obstacles.items() if is_there), None):
        raise StartupError(f"TensorRT-LLM cannot combine LoRA adapters with {name}")


def _lora_arguments(engine: TensorRTConfig, release: Release) -> dict[str, Any]:
    count = engine.max_loras if engine.lora_root else min(engine.max_loras, len(engine.lora_adapters))
    lora = {"max_lora_rank": engine.max_lora_rank, "max_loras": count, "max_cpu_loras": 2 * count}
    arguments: dict[str, Any] = {
        "lora_config": {**lora, "lora_target_modules": list(_LORA_MODULES)},
        "peft_cache_config": {"max_adapter_size": engine.max_lora_rank},
    }
    return arguments if release.has_lora_in_graphs else arguments | {"cuda_graph_config": None}


def _is_hybrid(config: dict[str, Any]) -> bool:
    return any(key.startswith(("mamba_", "linear_conv_")) for key in config)


def _split_arguments(spec: TensorRTSpec, release: Release, config: dict[str, Any]) -> dict[str, Any]:
    """For both sides of separate prefill."""
    extra = spec.engine.tensorrt_args
    transceiver = {"backend": "NIXL", "kv_transfer_timeout_ms": TRANSFER_TIMEOUT_S * 1000}
    arguments: dict[str, Any] = {"cache_transceiver_config": transceiver}
    if not release.sizes_transfer_buffers:  # a longer prompt would hang
        transceiver["max_tokens_in_buffer"] = spec.max_seq_len
    if spec.role == "prefill" and not release.overlaps_context_requests:
        arguments["disable_overlap_scheduler"] = True
    given = extra.get("cache_transceiver_config", {})
    obstacles = {
        "tensorrt_engine_dir": spec.engine.prebuilt_folder,
        f"{spec.model.model}: it has recurrent layers, whose state cannot move": _is_hybrid(config),
        "a cache_transceiver_config that is not a JSON object": not isinstance(given, dict),
        "your own kv_transfer_timeout_ms": isinstance(given, dict) and "kv_transfer_timeout_ms" in given,
        "disable_overlap_scheduler=false before 1.3": (
            extra.get("disable_overlap_scheduler") is False and not release.overlaps_context_requests
        ),
    }
    if name := next((name for name, is_there in obstacles.items() if is_there), None):
        raise StartupError(f"prefill_replicas cannot be used with {name}")
    return arguments


def _check_prebuilt(folder: Path, engine: TensorRTConfig, release: Release, max_seq_len: int) -> None:
    if not release.runs_prebuilt_engines:
        raise StartupError(
            f"TensorRT-LLM {release.version} runs no prebuilt engines: remove tensorrt_engine_dir"
        )
    for name in ("dtype", "kv_cache_memory", "kv_cache_dtype", "prompt_lookup_tokens"):
        if _is_changed(engine, name):
            raise StartupError(f"{name} does not apply to a prebuilt engine: remove it")
    config = read_json(folder / "config.json")
    if not {"pretrained_config", "build_config"} <= config.keys():
        raise StartupError(f"tensorrt_engine_dir: {folder} is not a folder that trtllm-build wrote")
    mapping = config["pretrained_config"].get("mapping", {})
    for name, key in (("tensor_parallel_size", "tp_size"), ("pipeline_parallel_size", "pp_size")):
        if getattr(engine, name) != (built := mapping.get(key, 1)):
            raise StartupError(f"the prebuilt engine needs {name}={built}: set that")
    if max_seq_len > (built := config["build_config"].get("max_seq_len") or max_seq_len):
        raise StartupError(f"the prebuilt engine takes {built} tokens: set max_seq_len={built} or less")


def build_arguments(spec: TensorRTSpec, release: Release) -> dict[str, Any]:
    """Plain data, as in `trtllm-serve`'s options file."""
    engine = spec.engine
    whole_prompt = 0 if engine.chunked_prefill else spec.max_seq_len
    arguments: dict[str, Any] = {
        "model": str(engine.prebuilt_folder or locate(spec.model, weights=False)),
        "skip_tokenizer_init": True,
        "trust_remote_code": spec.model.trust_remote_code,
        "tensor_parallel_size": engine.tensor_parallel_size,
        "pipeline_parallel_size": engine.pipeline_parallel_size,
        "gpus_per_node": engine.ranks_per_node,
        "max_batch_size": engine.max_batch_size,
        "max_num_tokens": engine.max_batch_tokens or max(_DEFAULT_BATCH_TOKENS, whole_prompt),
        "enable_chunked_prefill": engine.chunked_prefill,
        "speculative_config": engine.speculative_config,
        "kv_cache_config": {},
    }
    config = read_json(Path(arguments["model"], "config.json"))
    if engine.prebuilt_folder is not None:
        for name in ("max_batch_size", "max_num_tokens"):
            arguments[name] = min(arguments[name], config["build_config"].get(name) or arguments[name])
    else:
        arguments |= dict.fromkeys(("max_seq_len", "max_input_len"), spec.max_seq_len)
        arguments["enable_iter_perf_stats"] = True
        # Without padding, only a few batch sizes above 32 have a graph.
        arguments["cuda_graph_config"] = {"enable_padding": True, "max_batch_size": engine.max_batch_size}
        if "batch_sizes" in (engine.tensorrt_args.get("cuda_graph_config") or {}):
            del arguments["cuda_graph_config"]["max_batch_size"]
        if engine.tensorrt_args.get("guided_decoding_backend", True) and read_tokenizer(spec):
            arguments |= {"guided_decoding_backend": "llguidance", "skip_tokenizer_init": False}
            arguments["tokenizer"] = str(locate_tokenizer(spec.model))
        if _is_hybrid(config) and not release.knows_hybrid_models:
            arguments["kv_cache_config"]["enable_block_reuse"] = False
    if engine.prompt_lookup_tokens:
        arguments["speculative_config"] = {
            "decoding_type": "NGram",
            "max_draft_len": engine.prompt_lookup_tokens,
            "max_matching_ngram_size": 3,
            "is_public_pool": False,  # a shared pool grows for ever, and drafts from other users' text
        }
    settings = engine.model_dump(mode="json")
    for path, setting in _OPTIONAL.items():
        section, _, name = path.rpartition(".")
        if _is_changed(engine, setting):
            arguments.get(section, arguments)[name] = settings[setting]
    arguments = {name: value for name, value in arguments.items() if value not in (None, {})}
    if engine.has_adapters:
        arguments |= _lora_arguments(engine, release)
    if spec.role != "mixed":
        arguments |= _split_arguments(spec, release, config)
    for name, value in engine.tensorrt_args.items():
        arguments[name] = {**(arguments.get(name) or {}), **value} if isinstance(value, dict) else value
    cache = arguments.get("kv_cache_config", {})
    # The second cache manager's early versions refuse events.
    if cache.get("enable_block_reuse", True) and not cache.get("use_kv_cache_manager_v2"):
        arguments["kv_cache_config"] = {"event_buffer_max_size": _MAX_CACHE_EVENTS, **cache}
    if engine.kv_cache_memory:
        _cap_tokens(arguments["kv_cache_config"], count_token_bytes(Path(arguments["model"]), engine))
    return arguments


def _cap_tokens(cache: dict[str, Any], token_bytes: int) -> None:
    """With one attention window, the library sizes its pool by `max_tokens` and overlooks the bytes."""
    if len(set(cache.get("max_attention_window") or ())) <= 1:
        block = cache.get("tokens_per_block", _TOKENS_PER_BLOCK)
        most = max(1, cache["max_gpu_total_bytes"] // token_bytes // block) * block  # it would round up
        cache["max_tokens"] = min(cache.get("max_tokens") or most, most)
