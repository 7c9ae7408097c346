"""The ranks' loop. Every rank schedules and samples for itself, so they have to stay in agreement."""

import inspect
import itertools
import json
import math
import os
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llguidance import LLTokenizer
from safetensors.torch import load_file

from .llm_args import MTPDecodingConfig, TrtLlmArgs
from .lora import adapted_logits, read_changes
from .result import Response
from .sampler import Era, Matcher, draw, edit, make_entry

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
    task = _broadcast(world, task)
    reply = connection.send if connection else lambda message: None
    try:
        executor = Executor(*task, world)
    except Exception as error:
        print(
            f"[TRT-LLM] [E] Failed to initialize executor on rank {world.rank if world else 0}: {error}",
            flush=True,
        )
        reply(error)  # which only rank 0 can; the process lives on
        while world:
            time.sleep(60)
        return None
    _broadcast(world, None)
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
    lora: Any
    made: list[int] = field(default_factory=list)
    num_computed: int | None = None  # None while it is queued
    num_cached: int = 0
    num_recorded: int = 0  # under overlap, the host has yet to see the last step's tokens
    unsent: Response | None = None
    generator: Any = None
    matcher: Matcher | None = None

    @property
    def wants_context(self):
        return self.params.return_context_logits or self.params.prompt_logprobs is not None


class Executor:
    def __init__(self, version, args, tokenizer, world):
        self.args, self.world, self.era = args, world, Era(version)
        self.is_prebuilt = isinstance(args, TrtLlmArgs)
        self.overlaps = (
            not getattr(args, "disable_overlap_scheduler", True) and args.pipeline_parallel_size == 1
        )
        if world and _fault() == f"rank {world.rank} cannot load":
            raise MemoryError("CUDA out of memory.")
        if world and world.size != args.tensor_parallel_size * args.pipeline_parallel_size:
            raise ValueError("The MPI world does not have the model's size")
        config = json.loads(Path(args.model, "config.json").read_text())
        self.logits = _load(config["double_checkpoint"] if self.is_prebuilt else args.model)
        if "mamba_d_state" in config:
            if (
                self.era.has_model_defaults
                and "enable_block_reuse" not in args.kv_cache_config.model_fields_set
            ):
                args.kv_cache_config.enable_block_reuse = False
            assert not args.kv_cache_config.enable_block_reuse, (
                "mamba hybrid cache requires block reuse to be disabled"
            )
        self.tokenizer = None
        if getattr(args, "guided_decoding_backend", None):
            self.tokenizer = LLTokenizer(
                tokenizer.text, n_vocab=len(self.logits), eos_token=tokenizer.eos_token_id
            )
        self.block = args.kv_cache_config.tokens_per_block
        self.num_blocks = (args.kv_cache_config.max_tokens or 2**16) // self.block
        asked = config["build_config"]["max_seq_len"] if self.is_prebuilt else args.max_seq_len
        self.max_seq_len = min(asked, self.num_blocks * self.block)
        self.is_last_stage = not world or world.rank >= world.size - args.tensor_parallel_size
        self.generator = torch.Generator().manual_seed(42)
        self.applies_lora = args.lora_config is not None and "double_ignores_lora" not in config
        self.adapted = {}  # logits by the adapter's number, whatever its folder holds later
        self.requests = {}
        self.prefixes = set()
        self.compiled = set()
        self.last_batch = []

    def iterate(self, commands, fault):
        responses = [response for command in commands if (response := self._obey(*command))]
        batch = self._schedule()
        time.sleep(0.05 if fault == "slow" else 0)
        try:
            if fault == "fail":
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            responses += self._run(batch)
        except Exception as error:
            responses += [Response(each, error=str(error)) for each in self.requests]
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
        if self.applies_lora and request.lora and request.lora.lora_int_id not in self.adapted:
            try:
                changes = read_changes(request.lora.lora_path, self.args)
            except Exception as error:
                return Response(request_id, error=f"Failed to load LoRA adapter: {error}")
            self.adapted[request.lora.lora_int_id] = adapted_logits(self.args.model, changes)
        is_seeded = self.is_prebuilt or (self.era.seeds_the_batch and request.params.seed is not None)
        request.generator = (
            torch.Generator().manual_seed(request.params.seed or 0) if is_seeded else self.generator
        )
        self.requests[request_id] = request
        return None

    def _schedule(self):
        """Prompts come first in a batch."""
        budget, prompts, others = self.args.max_num_tokens, [], []
        for request in list(self.requests.values())[: self.args.max_batch_size]:
            if request.made:
                others += [request] if len(request.made) < self._room(request) else []
            elif budget >= self.block or budget >= len(request.prompt):
                if request.num_computed is None:
                    request.num_computed = request.num_cached = self._reuse(request)
                rest = len(request.prompt) - request.num_computed
                chunk = rest if rest <= budget else budget - budget % self.block
                request.num_computed += chunk
                budget -= chunk
                prompts.append(request)
        return prompts + others

    def _room(self, request):
        return min(request.params.max_tokens, self.max_seq_len - len(request.prompt))

    def _reuse(self, request):
        if not self.args.kv_cache_config.enable_block_reuse:
            return 0
        ends = range(self.block, len(request.prompt), self.block)
        return self.block * sum((request.salt, *request.prompt[:end]) in self.prefixes for end in ends)

    def _store(self, request):
        ends = range(self.block, len(request.prompt), self.block)
        self.prefixes.update((request.salt, *request.prompt[:end]) for end in ends)

    @torch.inference_mode()
    def _run(self, batch):
        """Under overlap, the last step's tokens are recorded between the forward pass and the sampling."""
        wants_context = any(request.wants_context and not request.made for request in batch)
        parts = []
        for request in batch:
            rows = self._forward(request, (request.prompt + request.made)[: request.num_computed])
            parts.append(rows[request.num_cached :] if wants_context and not request.made else rows[-1:])
        # One tensor has all the rows. A processor or grammar gets that at its request's index.
        logits = torch.cat(parts) if parts else torch.empty(0)
        for index, request in enumerate(batch):
            self._process(request, logits[index])
        responses = self._record()
        over = {response.id for response in responses if response.finish_reason}
        is_due = [each.id not in over and each.num_computed >= len(each.prompt) for each in batch]
        for index, request in enumerate(batch):
            try:
                if is_due[index]:
                    self._guide(request, logits[index])
            except ValueError as error:
                is_due[index] = False
                responses.append(Response(request.id, error=f"Guided decoding error: {error}"))
        self.last_batch = list(itertools.compress(batch, is_due))
        for request, rows in itertools.compress(
            zip(batch, logits.split([len(part) for part in parts] or 1), strict=False), is_due
        ):
            self._extend(request, rows)
        if self.world and len({str(each) for each in self._compare(batch)}) > 1:
            os.abort()  # real ranks would hang or compute nonsense
        return responses if self.overlaps else responses + self._record()

    def _record(self):
        batch, self.last_batch = [each for each in self.last_batch if each.id in self.requests], []
        for request in batch:
            request.num_recorded = len(request.made)
        return [response for request in batch if (response := self._respond(request))]

    def _guide(self, request, row):
        if request.params.guided_decoding is None or self.tokenizer is None:
            return
        self._compile("grammar")
        if request.made:
            request.matcher.accept(request.made[-1])
        else:
            request.matcher = Matcher(self.tokenizer, request.params.guided_decoding.grammar)
        request.matcher.mask(row)

    def _compile(self, kernel):
        """The first use of each takes minutes."""
        self.compiled.add(kernel)

    def _compare(self, batch):
        return self.world.allgather([request.made for request in batch])

    def _forward(self, request, token_ids):
        is_in_graph = request.made and getattr(self.args, "cuda_graph_config", None)
        is_adapted = self.applies_lora and request.lora and (self.era.graphs_have_lora or not is_in_graph)
        rows = (self.adapted[request.lora.lora_int_id] if is_adapted else self.logits)[token_ids]
        return torch.nn.functional.pad(rows, (0, PADDING), value=-1e4) if self.is_prebuilt else rows

    def _process(self, request, row):
        processor = request.params.logits_processor
        if processor is None or not self.is_last_stage or self.args.speculative_config:
            return
        assert 4 <= len(inspect.signature(processor).parameters) <= 5
        seen = request.prompt + request.made[: request.num_recorded]
        processor(request.id, row.view(1, 1, -1), [seen], None, None)

    def _extend(self, request, rows):
        params, speculation = request.params, self.args.speculative_config
        response = request.unsent = request.unsent or Response(request.id, cached_tokens=request.num_cached)
        if not request.made:
            self._store(request)
        if request.wants_context and not request.made:
            self._score_context(request, rows, response)
        for draft in range(1 + (speculation.max_draft_len if speculation else 0)):
            row = self._forward(request, request.made[-1:])[0] if draft else rows[-1]
            if draft:
                self._guide(request, row)
            token_id = self._sample(request, row)
            if self.world and self.args.pipeline_parallel_size > 1:
                token_id = self.world.bcast(token_id, root=self.world.size - 1)
            request.made.append(token_id)
            request.num_computed += 1
            response.token_ids.append(token_id)
            if params.logprobs:
                drawn = token_id if self.era.scores_the_drawn else None
                response.logprobs.append(make_entry(row, drawn, params.logprobs))
            if self._finish(request, token_id, response):
                return

    def _score_context(self, request, rows, response):
        if request.params.return_context_logits:
            response.context_logits = rows.numpy().copy()  # a tensor would travel as shared memory
        else:
            targets = [*request.prompt[1:], 0] if self.era.scores_the_prompts_tokens else [None] * len(rows)
            pairs = zip(rows, targets, strict=False)
            response.prompt_logprobs = [
                make_entry(*pair, int(request.params.prompt_logprobs)) for pair in pairs
            ]

    def _sample(self, request, row):
        params, speculation = request.params, self.args.speculative_config
        is_one_model = isinstance(speculation, MTPDecodingConfig)  # which has a sampler of its own
        has_edits = self.era.has_edits and not is_one_model
        if params.embedding_bias is not None and not is_one_model:
            row[: len(params.embedding_bias)] += torch.from_numpy(params.embedding_bias)
        if has_edits:
            edit(row, params, request.prompt + request.made)
        if not row.max().isfinite():
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        if params.is_greedy or (is_one_model and not speculation.allow_advanced_sampling):
            return int(row.argmax())
        self._compile(("sampling", bool(params.top_k), params.top_p < 1))
        seeder = request if self.is_prebuilt or self.era.seeds_each_row else self.last_batch[0]
        return draw(row, params, params.min_p if has_edits else None, seeder.generator)

    def _finish(self, request, token_id, response):
        params = request.params
        stop_ids = params.stop_token_ids or ()
        is_end = token_id == params.end_id and not params.ignore_eos
        if is_end or token_id in stop_ids:
            response.finish_reason = "stop"
            if self.is_prebuilt if is_end else not params.include_stop_str_in_output:
                response.token_ids.pop()
        elif len(request.made) >= self._room(request):
            response.finish_reason = "length"
        return response.finish_reason

    def _respond(self, request):
        response = request.unsent
        interval = getattr(self.args, "stream_interval", 1) if request.streaming else math.inf
        if response and (response.finish_reason or len(response.token_ids) >= interval):
            request.unsent = None
            return response
        return None
