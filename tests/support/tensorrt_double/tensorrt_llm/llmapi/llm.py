"""The caller's side. Everything that it sends the engine is pickled, even when that is a thread."""

import itertools
import json
import multiprocessing
import os
import threading
import time
from multiprocessing.connection import Client
from pathlib import Path

import tensorrt_llm

from .llm_args import TorchLlmArgs
from .result import RequestError, RequestOutput
from .sampler import Era


def launcher_address():
    return os.environ["TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"].removeprefix("ipc://")


def _connect():
    if os.environ.get("TLLM_SPAWN_PROXY_PROCESS") != "1":
        from .executor import serve

        ours, theirs = multiprocessing.Pipe()
        threading.Thread(target=lambda: serve(theirs, theirs.recv()), daemon=True).start()
        return ours
    while True:
        try:
            return Client(launcher_address())
        except OSError:
            time.sleep(0.05)


class Tokenizer:
    def __init__(self, folder):
        self.text = Path(folder, "tokenizer.json").read_text()
        eos = json.loads(Path(folder, "tokenizer_config.json").read_text())["eos_token"]
        self.eos_token_id = next(
            each["id"] for each in json.loads(self.text)["added_tokens"] if each["content"] == eos
        )

    def __len__(self):
        """Upstream's wrapper inherits this from transformers' base class."""
        raise NotImplementedError


class LLM:
    args_class = TorchLlmArgs

    def __init__(self, **arguments):
        if unknown := arguments.keys() - self.args_class.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {min(unknown)}")
        self.args = self.args_class(**arguments)
        self.tokenizer = None if self.args.skip_tokenizer_init else Tokenizer(self.args.tokenizer)
        self.calls = []  # for tests: the ids and parameters of every request
        self.num_aborts = 0  # likewise
        self._results = {}
        self._ids = itertools.count()
        self._stats, self._events = [], []
        self._is_shut_down = False
        self._connection = _connect()
        self._connection.send((tensorrt_llm.__version__, self.args, self.tokenizer))
        if error := self._connection.recv():
            raise RuntimeError("Executor worker returned error") from error
        self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
        self._dispatcher.start()

    def generate_async(
        self,
        inputs,
        sampling_params,
        lora_request=None,
        *,
        streaming=False,
        cache_salt=None,
        disaggregated_params=None,
    ):
        if self._is_shut_down:
            raise RuntimeError("LLM is shutting down")
        if sampling_params.end_id is None:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if not self.args.enable_chunked_prefill and len(inputs) > self.args.max_num_tokens:
            raise RequestError("The prompt length should not exceed max_num_tokens")
        if params := disaggregated_params:
            era = Era(tensorrt_llm.__version__)
            if params.disagg_request_id is not None and not era.splits_under_overlap:
                raise TypeError("unexpected keyword argument 'disagg_request_id'")
            is_context = params.request_type == "context_only"
            if is_context and not (era.splits_under_overlap or self.args.disable_overlap_scheduler):
                raise RequestError("Context only requests are not supported when overlap is enabled")
        request_id = next(self._ids)
        result = self._results[request_id] = RequestOutput(lambda: self._abort(request_id))
        if cache_salt is not None and not 0 < len(cache_salt) <= 256:
            raise ValueError("cache_salt has a wrong length")
        self.calls.append((inputs, sampling_params))
        self._connection.send(
            ("submit", request_id, inputs, sampling_params, streaming, cache_salt, lora_request, params)
        )
        return result

    def _abort(self, request_id):
        self.num_aborts += 1
        self._connection.send(("abort", request_id))

    def _dispatch(self):
        while message := self._connection.recv():
            responses, stats, events = message
            self._events += events
            self._stats += stats
            by_loop = {}
            for response in responses:
                result = self._results[response.id]
                by_loop.setdefault(result.loop, []).append((result.queue, response))
            for loop, deliveries in by_loop.items():
                if loop is None:
                    self._deliver(deliveries)
                elif not loop.is_closed():
                    loop.call_soon_threadsafe(self._deliver, deliveries)

    @staticmethod
    def _deliver(deliveries):
        for queue, response in deliveries:
            queue.put_nowait(response)

    def get_stats(self, timeout=2):
        if not self._stats:
            time.sleep(min(timeout, 0.05))
        return [self._stats.pop(0) for _ in range(len(self._stats))]

    def get_kv_cache_events(self, timeout=2):
        """The oldest beyond the buffer's size are lost."""
        if not self._events:
            time.sleep(timeout)
        events = [self._events.pop(0) for _ in range(len(self._events))]
        return events[-self.args.kv_cache_config.event_buffer_max_size :]

    def shutdown(self):
        """Waits for ever on a hung engine."""
        self._is_shut_down = True
        self._connection.send(None)
        self._dispatcher.join()
