"""The ranks' loop. Every rank schedules and samples for itself, so they have to stay in agreement."""

import inspect
import json
import math
import os
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .llm_args import MTPDecodingConfig, TrtLlmArgs
from .result import Logprob, Response

PADDING = 3  # logits beyond the vocabulary, in a prebuilt engine


def _fault():
    path = Path(os.environ.get("TENSORRT_DOUBLE_FAULT", ""))
    return path.read_text() if path.is_file() else ""


@cache
def _load(folder):
    """The logits after each token. The reciter's layer adds nothing, so they depend on that token alone."""
    weights = load_file(Path(folder, "model.safetensors"))
    embeddings = weights["model.embed_tokens.weight"]
    return torch.rms_norm(embeddings, embeddings.shape[1:], eps=1e-6) @ weights["lm_head.weight"].T


def _broadcast(world, value):
    if world is None:
        return value
    barrier = world.Ibarrier()
    while not barrier.Test():  # a rank that blocks in MPI would take a whole core
        time.sleep(0.001)
    return world.bcast(value)


def serve(connection, task, world=None):
    version, args = _broadcast(world, task)
    reply = connection.send if connection else lambda message: None
    try:
        executor = Executor(version, args, world)
    except Exception as error:
        return reply(error)
    reply(None)
    while True:
        commands = []
        while connection and (connection.poll() or not (commands or executor.requests)):
            commands.append(connection.recv())
        commands, fault = _broadcast(world, (commands, _fault()))
        while fault == "hang":
            time.sleep(60)
        if None in commands:
            return reply(None)
        reply(executor.iterate(commands, fault))


@dataclass
class Request:
    id: int
    prompt: list[int]
    params: Any
    streaming: bool
    salt: str | None
    made: list[int] = field(default_factory=list)
    num_computed: int | None = None  # None while it is queued
    num_cached: int = 0
    unsent: Response | None = None
    generator: Any = None

    @property
    def wants_context(self):
        return self.params.return_context_logits or self.params.prompt_logprobs is not None


class Executor:
    def __init__(self, version, args, world):
        self.args, self.world = args, world
        self.is_old = version.startswith("1.2")
        self.is_prebuilt = isinstance(args, TrtLlmArgs)
        if world and world.size != args.tensor_parallel_size * args.pipeline_parallel_size:
            raise ValueError("The MPI world does not have the model's size")
        config = json.loads(Path(args.model, "config.json").read_text())
        self.logits = _load(config["double_checkpoint"] if self.is_prebuilt else args.model)
        self.block = args.kv_cache_config.tokens_per_block
        self.num_blocks = (args.kv_cache_config.max_tokens or 2**16) // self.block
        asked = config["build_config"]["max_seq_len"] if self.is_prebuilt else args.max_seq_len
        self.max_seq_len = min(asked, self.num_blocks * self.block)
        self.is_last_stage = not world or world.rank >= world.size - args.tensor_parallel_size
        self.generator = torch.Generator().manual_seed(42)
        self.requests = {}
        self.prefixes = set()

    def iterate(self, commands, fault):
        responses = [response for command in commands if (response := self._obey(*command))]
        batch = self._schedule()
        time.sleep(0.05 if fault == "slow" else 0)
        try:
            if fault == "fail":
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            responses += self._run(batch)
        except Exception as error:
            responses += [Response(request.id, error=str(error)) for request in batch]
        for response in responses:
            if response.error or response.finish_reason:
                self.requests.pop(response.id, None)
        used = sum(math.ceil((each.num_computed or 0) / self.block) for each in self.requests.values())
        stats = {
            "inflightBatchingStats": {"numScheduledRequests": len(batch)},
            "kvCacheStats": {
                "maxNumBlocks": self.num_blocks,
                "usedNumBlocks": used,
                "tokensPerBlock": self.block,
            },
        }
        return responses, [stats] if batch and getattr(self.args, "enable_iter_perf_stats", True) else []

    def _obey(self, verb, request_id, *details):
        if verb == "abort":
            request = self.requests.pop(request_id, None)
            is_running = request is not None and request.num_computed is not None
            return Response(request_id, finish_reason="cancelled") if is_running else None
        request = Request(request_id, *details)
        if request.params.max_tokens <= 0 or len(request.prompt) >= self.max_seq_len:
            return Response(request_id, error="`max_tokens` must be greater than 0")
        if max(request.prompt) >= len(self.logits):
            return Response(request_id, error="Token ID out of range")
        seeded = torch.Generator().manual_seed(request.params.seed or 0)
        request.generator = seeded if self.is_prebuilt else self.generator
        self.requests[request_id] = request
        return None

    def _schedule(self):
        """Prompts come first in a batch."""
        budget, prompts, others = self.args.max_num_tokens, [], []
        for request in list(self.requests.values())[: self.args.max_batch_size]:
            if request.made:
                others.append(request)
            elif budget > 0:
                if request.num_computed is None:
                    request.num_computed = request.num_cached = self._reuse(request)
                chunk = min(budget, len(request.prompt) - request.num_computed)
                request.num_computed += chunk
                budget -= chunk
                prompts.append(request)
        return prompts + others

    def _reuse(self, request):
        if not self.args.kv_cache_config.enable_block_reuse:
            return 0
        ends = range(self.block, len(request.prompt), self.block)
        prefixes = [(request.salt, *request.prompt[:end]) for end in ends]
        num_known = sum(prefix in self.prefixes for prefix in prefixes)
        self.prefixes.update(prefixes)
        return num_known * self.block

    @torch.inference_mode()
    def _run(self, batch):
        """One tensor has all the rows. A processor gets the row at its request's index, right or wrong."""
        if not batch:
            return []
        wants_context = any(request.wants_context and not request.made for request in batch)
        parts = []
        for request in batch:
            rows = self._forward((request.prompt + request.made)[: request.num_computed])
            parts.append(rows[request.num_cached :] if wants_context and not request.made else rows[-1:])
        logits = torch.cat(parts)
        for index, request in enumerate(batch):
            self._process(request, logits[index])
        for request, rows in zip(batch, logits.split([len(part) for part in parts]), strict=True):
            if request.num_computed >= len(request.prompt):
                self._extend(request, rows)
        if self.world and len({str(each) for each in self._compare(batch)}) > 1:
            os.abort()  # real ranks would hang or compute nonsense
        return [response for request in batch if (response := self._respond(request))]

    def _compare(self, batch):
        return self.world.allgather([request.made for request in batch])

    def _forward(self, token_ids):
        rows = self.logits[token_ids]
        return torch.nn.functional.pad(rows, (0, PADDING), value=-1e4) if self.is_prebuilt else rows

    def _process(self, request, row):
        processor = request.params.logits_processor
        if processor is None or not self.is_last_stage or self.args.speculative_config:
            return
        assert 4 <= len(inspect.signature(processor).parameters) <= 5
        lags = not getattr(self.args, "disable_overlap_scheduler", True)
        seen = request.prompt + (request.made[:-1] if lags else request.made)
        processor(request.id, row.view(1, 1, -1), [seen], None, None)

    def _extend(self, request, rows):
        params, speculation = request.params, self.args.speculative_config
        response = request.unsent = request.unsent or Response(request.id, cached_tokens=request.num_cached)
        if request.wants_context and not request.made:
            self._score_context(request, rows, response)
        row = rows[-1]
        for _ in range(1 + (speculation.max_draft_len if speculation else 0)):
            token_id = self._sample(request, row)
            if self.world and self.args.pipeline_parallel_size > 1:
                token_id = self.world.bcast(token_id, root=self.world.size - 1)
            request.made.append(token_id)
            request.num_computed += 1
            response.token_ids.append(token_id)
            if params.logprobs is not None and (params.logprobs or not self.is_old):
                response.logprobs.append(self._entry(row, token_id, params.logprobs))
            if self._finish(request, token_id, response) or not speculation:
                return
            row = self._forward(request.prompt + request.made)[-1]

    def _score_context(self, request, rows, response):
        if request.params.return_context_logits:
            response.context_logits = rows.numpy().copy()  # a tensor would travel as shared memory
        elif self.is_old:
            response.prompt_logprobs = [
                self._entry(row, None, request.params.prompt_logprobs) for row in rows
            ]
        else:
            pairs = zip(rows, [*request.prompt[1:], 0], strict=False)
            response.prompt_logprobs = [self._entry(*pair, request.params.prompt_logprobs) for pair in pairs]

    def _entry(self, row, token_id, count):
        logprobs = row.log_softmax(-1)
        token_ids = logprobs.topk(count).indices.tolist() + ([] if self.is_old else [token_id])
        return {each: Logprob(float(logprobs[each])) for each in reversed(token_ids)}

    def _sample(self, request, row):
        params, speculation = request.params, self.args.speculative_config
        if not row.max().isfinite():
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        if params.is_greedy or (
            isinstance(speculation, MTPDecodingConfig) and not speculation.allow_advanced_sampling
        ):
            return int(row.argmax())
        weights, order = (row / (params.temperature or 1)).softmax(-1).sort(descending=True)
        weights = weights[: params.top_k or None]
        weights = weights * (weights.cumsum(0) - weights < (params.top_p or 1) * weights.sum())
        return int(order[torch.multinomial(weights, 1, generator=request.generator)])

    def _finish(self, request, token_id, response):
        params = request.params
        stop_ids = () if params.ignore_eos and not self.is_old else params.stop_token_ids or ()
        is_end = token_id == params.end_id and not params.ignore_eos
        if is_end or token_id in stop_ids:
            response.finish_reason = "stop"
            if self.is_prebuilt if is_end else not params.include_stop_str_in_output:
                response.token_ids.pop()
        elif len(request.made) >= min(params.max_tokens, self.max_seq_len - len(request.prompt)):
            response.finish_reason = "length"
        return response.finish_reason

    def _respond(self, request):
        response = request.unsent
        interval = getattr(self.args, "stream_interval", 1) if request.streaming else math.inf
        if response and (response.finish_reason or len(response.token_ids) >= interval):
            request.unsent = None
            return response
        return None
