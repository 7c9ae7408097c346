"""The one place that imports TensorRT-LLM: its `LLM`, and what we know about the one that we started."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorrt_llm
from tensorrt_llm.llmapi import RequestError as LibraryRequestError
from tensorrt_llm.llmapi.llm_args import DecodingBaseConfig

from stopline.deployments.engine.tensorrt.arguments import build_arguments
from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.engine.tensorrt.releases import find_release, speculative_argument
from stopline.deployments.engine.tensorrt.support import Setup, is_greedy
from stopline.deployments.errors import RequestError, StartupError
from stopline.deployments.messages import Sampling
from stopline.deployments.model.files import locate, one_line, read_json
from stopline.deployments.model.vocabulary import load_vocabulary

__all__ = ["GREEDY", "Engine", "LibraryRequestError"]

GREEDY = Sampling(temperature=0)
_STATS_WAIT_S = 0.5
_MAX_TEMPERATURE = 1e6  # as good as uniform, yet finite in single precision


def _read_vocab_size(spec: TensorRTSpec) -> int:
    config = read_json(locate(spec.model, weights=False) / "config.json")
    config |= config.get("text_config") or {}
    return (
        config.get("padded_vocab_size") or config.get("vocab_size") or len(load_vocabulary(spec.model).pieces)
    )


class Engine:
    def __init__(self, spec: TensorRTSpec) -> None:
        """Returns once the model has made a token."""
        self.version = tensorrt_llm.__version__
        self.setup = Setup.of(spec.engine, find_release(self.version))
        self.vocab_size = _read_vocab_size(spec)
        arguments = build_arguments(spec)
        self._llm = self._start(arguments)
        self.warm_up()

        self.max_prompt_tokens = None if spec.engine.chunked_prefill else arguments["max_num_tokens"]
        self.kv_blocks_used = self.kv_blocks_total = self._kv_tokens = 0
        self.refresh_stats()
        # The library shortens sequences to fit its cache, and tells only its log.
        is_bound_by_cache = self._kv_tokens and not arguments["kv_cache_config"].get("max_attention_window")
        self.max_seq_len = min(spec.max_seq_len, self._kv_tokens) if is_bound_by_cache else spec.max_seq_len

    def _start(self, arguments: dict[str, Any]) -> Any:
        llm_class = tensorrt_llm.LLM
        if self.setup.is_prebuilt:
            from tensorrt_llm._tensorrt_engine import LLM as PrebuiltLLM

            llm_class = PrebuiltLLM
        try:
            settings = arguments["speculative_config"]
            speculation = settings and speculative_argument(settings, DecodingBaseConfig)
            return llm_class(**{**arguments, "speculative_config": speculation})
        except Exception as error:
            cause = error.__cause__  # a rank's own error, under a general one
            reason = one_line(cause if isinstance(cause, Exception) else error)
            raise StartupError(f"TensorRT-LLM did not start: {reason}") from error

    def generate(
        self,
        token_ids: list[int],
        max_tokens: int,
        sampling: Sampling = GREEDY,
        ending_ids: tuple[int, ...] = (),
        *,
        streaming: bool = False,
        cache_salt: str | None = None,
        **extra: Any,
    ) -> Any:
        """Starts a request on the basics of `sampling`. `extra` is more arguments of `SamplingParams`."""
        if is_greedy(sampling):
            choice: dict[str, Any] = {"temperature": 1.0, "top_k": 1, "top_p": 1.0}
        else:  # always all three, since unset means greedy
            choice = {
                "temperature": min(sampling.temperature, _MAX_TEMPERATURE),
                "top_k": sampling.top_k if sampling.top_k < self.vocab_size else 0,
                "top_p": sampling.top_p,
            }
            if self.setup.is_prebuilt:
                choice["seed"] = secrets.randbits(63)  # or else every request has the seed 0
        try:
            parameters = tensorrt_llm.SamplingParams(
                max_tokens=max_tokens,
                end_id=ending_ids[0] if ending_ids else 0,
                ignore_eos=not ending_ids,  # never beside stop ids, which 1.3 would ignore too
                stop_token_ids=list(ending_ids[1:]) or None,
                include_stop_str_in_output=True,
                detokenize=False,
                **choice,
                **extra,
            )
            return self._llm.generate_async(token_ids, parameters, streaming=streaming, cache_salt=cache_salt)
        except (ValueError, LibraryRequestError) as error:
            raise RequestError(f"TensorRT-LLM refused the request: {one_line(error)}") from error

    def probe(self, **extra: Any) -> Any:
        """The smallest request. Only a broken engine fails it."""
        return self.generate([0], 1, **extra)

    def warm_up(self, **extra: Any) -> None:
        with ThreadPoolExecutor(1) as outside_the_loop:  # where the library lets a caller block
            outside_the_loop.submit(lambda: self.probe(**extra).result()).result()

    def refresh_stats(self) -> bool:
        """Whether any batch has run since the last call. Blocks, on a hung engine perhaps for ever."""
        iterations = self._llm.get_stats(timeout=_STATS_WAIT_S)
        if iterations and (cache := iterations[-1].get("kvCacheStats")):
            self.kv_blocks_used, self.kv_blocks_total = cache["usedNumBlocks"], cache["maxNumBlocks"]
            self._kv_tokens = cache["maxNumBlocks"] * cache["tokensPerBlock"]
        return any(
            (each.get("inflightBatchingStats") or {}).get("numScheduledRequests") for each in iterations
        )

    def shut_down(self, timeout_s: float) -> None:
        thread = threading.Thread(target=self._llm.shutdown, daemon=True)  # it hangs if a rank has
        thread.start()
        thread.join(timeout_s)
