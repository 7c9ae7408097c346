"""The one place that imports TensorRT-LLM: its `LLM`, and what we know about the one that we started."""

import contextlib
import secrets
import threading
from copy import deepcopy
from typing import Any

import tensorrt_llm
import torch
from tensorrt_llm.executor.request import LoRARequest
from tensorrt_llm.llmapi import DisaggregatedParams, GuidedDecodingParams
from tensorrt_llm.llmapi import RequestError as LibraryRequestError
from tensorrt_llm.llmapi.llm_args import DecodingBaseConfig, update_llm_args_with_extra_dict

from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.engine.tensorrt.llm.arguments import build_arguments
from stopline.deployments.engine.tensorrt.llm.cache_events import CacheEvents
from stopline.deployments.engine.tensorrt.llm.cache_size import count_token_bytes
from stopline.deployments.engine.tensorrt.sampling.guided import GuidedDecoding, read_tokenizer
from stopline.deployments.engine.tensorrt.sampling.support import find_obstacle, is_greedy
from stopline.deployments.engine.tensorrt.versions import Release
from stopline.deployments.messages import Adapter, Sampling
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError, StartupError, one_line
from stopline.deployments.model.files.locating import locate

__all__ = [
    "GREEDY",
    "DisaggregatedParams",
    "GuidedDecodingParams",
    "LibraryClient",
    "LibraryRequestError",
    "LoRARequest",
    "start_llm",
]

GREEDY = Sampling(temperature=0)
_STATS_WAIT_S = 0.5
_EVENTS_WAIT_S = 0.1
_STATS_TRIES = 6
_ASSUMED_BYTES_PER_S = 1e10  # into each rank, over RDMA
_MAX_TEMPERATURE = 1e6  # as good as uniform, yet finite in single precision


def start_llm(spec: TensorRTSpec) -> Any:
    arguments = deepcopy(build_arguments(spec, Release(tensorrt_llm.__version__)))
    llm_class = tensorrt_llm.LLM
    if spec.engine.prebuilt_folder is not None:
        from tensorrt_llm._tensorrt_engine import LLM as PrebuiltLLM

        llm_class = PrebuiltLLM
    if spec.engine.is_speculative and "allow_advanced_sampling" in DecodingBaseConfig.model_fields:
        arguments["speculative_config"]["allow_advanced_sampling"] = True  # or some modes are always greedy
    try:  # each release has its own classes for nested arguments; this is how `trtllm-serve` finds them
        return llm_class(**update_llm_args_with_extra_dict({}, arguments))
    except Exception as error:
        reason = one_line(error.__cause__ or error)  # a rank's own error, under a general one
        raise StartupError(f"TensorRT-LLM did not start: {reason}") from error


def _count_gpu_bytes() -> int:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


class LibraryClient:
    def __init__(self, spec: TensorRTSpec) -> None:
        self.release = Release(tensorrt_llm.__version__)
        self.config, self.vocab_size, self.max_seq_len = spec.engine, spec.vocab_size, spec.max_seq_len
        self.role, self.fetch_token_s = spec.role, 0.0
        if spec.role != "mixed":
            with contextlib.suppress(StartupError):  # the config does not give the sizes
                token_bytes = count_token_bytes(locate(spec.model, weights=False), spec.engine)
                self.fetch_token_s = token_bytes / _ASSUMED_BYTES_PER_S
        self._llm = llm = start_llm(spec)
        # The library's tokenizer raises if asked for its truth.
        tokenizer = None if llm.tokenizer is None else read_tokenizer(spec, llm.tokenizer.eos_token_id)
        self.guided = GuidedDecoding(tokenizer) if tokenizer else None
        self.obstacle = find_obstacle(spec.engine)
        self.native: frozenset[str] = frozenset()  # the fields that it honours, once `warm_up` has seen
        self.lora_requests: dict[str, Any] = {}  # by digest
        self.max_prompt_len = spec.max_seq_len if self.config.chunked_prefill else llm.args.max_num_tokens
        # The library's queue has no order of fairness, so it gets just enough to fill each place at once.
        num_batches = max(self.config.num_batches, self.config.pipeline_parallel_size)
        self.num_places = num_batches * self.config.max_batch_size * 9 // 8
        self.may_pause = self.release.pauses_under_any_policy or self.config.pauses_requests
        self.kv_blocks_used = self.kv_blocks_total = 0
        self.cache_tokens = self.spare_bytes = 0  # stay 0 if the library does not tell
        self.block_size = llm.args.kv_cache_config.tokens_per_block
        self.has_cache_events = llm.args.kv_cache_config.event_buffer_max_size > 0
        self._cache_events = CacheEvents()

    def check_length(self, length: int) -> None:
        if length >= self.max_seq_len:
            reason = f"the KV cache holds {self.max_seq_len} for prompt and answer together"
        elif length > self.max_prompt_len:
            reason = f"without chunked_prefill this server takes {self.max_prompt_len} (max_batch_tokens)"
        else:
            return
        raise RequestError(f"The prompt has {length} tokens, but {reason}.", "prompt", CONTEXT_OVERFLOW)

    def generate(
        self,
        token_ids: list[int],
        max_tokens: int,
        sampling: Sampling = GREEDY,
        end_id: int | None = None,
        cache_salt: str | None = None,
        streaming: bool = False,
        adapter: Adapter | None = None,
        disaggregated: Any = None,
        **extra: Any,
    ) -> Any:
        """Starts a request on the basics of `sampling`. `extra` is more arguments of `SamplingParams`."""
        choice: dict[str, Any] = {"temperature": 1.0, "top_k": 1, "top_p": 1.0}
        if not is_greedy(sampling):  # always all three, since unset means greedy
            top_k = sampling.top_k if sampling.top_k < self.vocab_size else 0
            choice = {"temperature": min(sampling.temperature, _MAX_TEMPERATURE), "top_k": top_k}
            choice["top_p"] = sampling.top_p
            choice["seed"] = secrets.randbits(63)  # or else it has a fixed one
        try:
            ending = {"max_tokens": max_tokens, "end_id": end_id or 0, "ignore_eos": end_id is None}
            parameters = tensorrt_llm.SamplingParams(detokenize=False, **ending, **choice | extra)
            lora = self.lora_requests[adapter.digest] if adapter else None
            if self.has_cache_events:
                self._cache_events.expect(token_ids, cache_salt)
            return self._llm.generate_async(
                token_ids,
                parameters,
                lora_request=lora,
                streaming=streaming,
                cache_salt=cache_salt,
                disaggregated_params=disaggregated,
            )
        except (TypeError, ValueError, LibraryRequestError) as error:
            raise RequestError(f"TensorRT-LLM refused the request: {one_line(error)}") from error

    def measure_memory(self) -> None:
        """Call it after a lone short request. The library sizes its cache, and tells only its log."""
        tries = (self._llm.get_stats(timeout=_STATS_WAIT_S) for _ in range(_STATS_TRIES))
        iterations: list[dict[str, Any]] = next(filter(None, tries), [{}])
        last = iterations[-1]
        if (used := last.get("gpuMemUsage")) and (total := _count_gpu_bytes()):
            self.spare_bytes = max(1, total - used)
        if not (cache := last.get("kvCacheStats")) or not cache["maxNumBlocks"]:
            return
        # Its total counts the host's blocks too, whereas free ones are the GPU's. That request may hold one.
        most_free = max(each["kvCacheStats"]["freeNumBlocks"] for each in iterations)
        self.kv_blocks_total = max(self.kv_blocks_total, min(cache["maxNumBlocks"], most_free + 1))
        # Padding keeps a block for each draft length, and a request that needs one of those never starts.
        num_kept = 2 + (getattr(self._llm.args.speculative_config, "max_draft_len", None) or 0)
        if (num_tokens := (self.kv_blocks_total - num_kept) * cache["tokensPerBlock"]) <= 0:
            raise StartupError("the KV cache is too small to use: raise kv_cache_memory or kv_cache_fraction")
        self.block_size = cache["tokensPerBlock"]
        self.cache_tokens = self.config.num_batches * num_tokens
        if max(self._llm.args.kv_cache_config.max_attention_window or [self.max_seq_len]) > num_tokens:
            self.max_seq_len = min(self.max_seq_len, num_tokens)

    def read_stats(self) -> list[dict[str, Any]]:
        """A row for each batch since the last call. Blocks, on a hung engine perhaps for ever."""
        iterations = self._llm.get_stats(timeout=_STATS_WAIT_S)
        if iterations and (cache := iterations[-1].get("kvCacheStats")):
            self.kv_blocks_used = max(0, self.kv_blocks_total - cache["freeNumBlocks"])
        return [
            row for row in iterations if (row.get("inflightBatchingStats") or {}).get("numScheduledRequests")
        ]

    def read_cache_changes(self) -> dict[int, bool]:
        """As `Step.cache`. It blocks too."""
        return self._cache_events.read(self._llm.get_kv_cache_events(timeout=_EVENTS_WAIT_S), self.block_size)

    def shut_down(self) -> None:
        thread = threading.Thread(target=self._llm.shutdown, daemon=True)  # it hangs if a rank has
        thread.start()
        thread.join(self.config.shutdown_timeout_s / 2)
