"""The ranks' loop. Every rank schedules and samples for itself, so they have to stay in agreement."""

import inspect
import json
import math
import os
import time
from functools import cache
from pathlib import Path

import torch
from llguidance import LLTokenizer
from safetensors.torch import load_file

from .llm_args import MTPDecodingConfig, TrtLlmArgs
from .lora import adapted_logits, count_bytes, read_changes
from .memory import LOGITS_COPIES, Memory
from .request import GLOBAL_SEED, Request
from .result import Response
from .reuse import ReuseTree
from .sampler import Era, Matcher, draw, edit, make_entry
from .scheduler import CapacityScheduler
from .transceiver import Transceiver

PADDING = 3  # logits beyond the vocabulary, in a prebuilt engine


def _fault():
    name = os.environ.get("TENSORRT_DOUBLE_FAULT")
    return Path(name).read_text() if name and Path(name).is_file() else ""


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
        checkpoint = config["double_checkpoint"] if self.is_prebuilt else args.model
        self.logits = _load(checkpoint)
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
        self.memory = Memory(args, json.loads(Path(checkpoint, "config.json").read_text()), self.era)
        self.scheduler = CapacityScheduler(args, self.era, self.memory.num_blocks)
        asked = config["build_config"]["max_seq_len"] if self.is_prebuilt else args.max_seq_len
        self.max_seq_len = min(asked, self.memory.num_blocks * self.block)
        self.is_last_stage = not world or world.rank >= world.size - args.tensor_parallel_size
        self.generator = torch.Generator().manual_seed(GLOBAL_SEED)
        self.applies_lora = args.lora_config is not None and "double_ignores_lora" not in config
        self.adapted = {}  # logits by the adapter's number, whatever its folder holds later
        config = args.cache_transceiver_config
        self.transceiver = Transceiver(config) if config and config.backend else None
        self.requests = {}
        cache, levels = args.kv_cache_config, [self.memory.num_blocks, self.memory.num_host_blocks]
        has_events = cache.enable_block_reuse and cache.event_buffer_max_size > 0
        self.tree = ReuseTree(self.block, levels, self.max_seq_len, has_events)
        self.num_batches, self.last_batch_s = 0, 0.0
        self.compiled = set()
        self.last_batch = []
        self.aborts = []  # put off while nothing can be scheduled
        self.is_stuck = False
        self.death = None

    def iterate(self, commands, fault):
        self.aborts += [command for command in commands if command[0] == "abort"]
        commands = [command for command in commands if command[0] != "abort"]
        if not self.is_stuck:
            commands, self.aborts = commands + self.aborts, []
        responses, batch = [response for command in commands if (response := self._obey(*command))], []
        num_new, started_at = sum(command[0] == "submit" for command in commands), time.monotonic()
        num_active, chunks = len(self.requests), []
        try:
            responses += self._receive()
            batch = self._schedule()
            chunks = [(each.num_computed - each.chunk, each.chunk) for each in batch if each.is_context]
            self.is_stuck = (
                self.overlaps
                and bool(self.requests)
                and not (batch or self.last_batch or self._list_receiving())
            )
            time.sleep(0.05 if fault == "slow" or self.is_stuck else 0)
            if fault == "fail" or self.death:
                raise RuntimeError(self.death or "CUDA error: an illegal memory access was encountered")
            responses += self._run(batch)
        except Exception as error:
            responses += [Response(each, error=str(error)) for each in self.requests]
        for response in responses:
            if (response.error or response.finish_reason) and (ended := self.requests.pop(response.id, None)):
                self._store(ended, has_ended=True)
        earlier_s, self.last_batch_s = self.last_batch_s, (time.monotonic() - started_at) * bool(batch)
        self.num_batches += bool(batch)
        has_stats = batch and getattr(self.args, "enable_iter_perf_stats", True)
        row = {
            "iter": self.num_batches,
            "iterLatencyMS": 1000 * (self.last_batch_s + earlier_s * self.overlaps),
            "numActiveRequests": num_active,
            "numNewActiveRequests": num_new,
            "inflightBatchingStats": self._count_batch(batch, chunks),
        }
        return responses, [row | self._measure_memory()] if has_stats else [], self.tree.flush()

    def _count_batch(self, batch, chunks):
        counts = {
            "numScheduledRequests": len(batch),
            "numContextRequests": len(chunks),
            "numGenRequests": len(batch) - len(chunks),
            "numCtxTokens": sum(count for _, count in chunks),
        }
        if self.era.counts_context:
            counts["numCtxKvTokens"] = sum(start for start, _ in chunks)
            counts["numGenKvTokens"] = sum(len(each.tokens) for each in batch[len(chunks) :])
        return counts

    def _measure_memory(self):
        """The host's blocks count in the total, and never as free."""
        num_free = self.scheduler.count_free(self.requests.values())
        num_blocks = self.memory.num_blocks + self.memory.num_host_blocks
        return {
            "gpuMemUsage": self.memory.used,
            "kvCacheStats": {
                "maxNumBlocks": num_blocks,
                "freeNumBlocks": num_free,
                "usedNumBlocks": num_blocks - num_free,
                "tokensPerBlock": self.block,
            },
        }

    def _obey(self, verb, request_id, *details):
        if verb == "abort":
            request = self.requests.pop(request_id, None)
            is_running = request is not None and request.num_computed is not None
            return Response(request_id, finish_reason="cancelled") if is_running else None
        request = Request(request_id, *details)
        if request.kind and not self.transceiver:
            self.death = "kv_cache_transceiver is disabled, please set cache_transceiver_config"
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
            self.memory.used += 0 if self.era.frees_adapters else count_bytes(request.lora.lora_path)
        request.room = min(request.params.max_tokens, self.max_seq_len - len(request.prompt))
        self.requests[request_id] = request
        return None

    def _receive(self):
        """A generation-only request runs no prompt. Its first response repeats the other engine's token."""
        responses = []
        for request in self._list_receiving():
            try:
                if not self.transceiver.receive(request):
                    time.sleep(0.001)
                    continue
            except ConnectionError as error:
                responses.append(Response(self.requests.pop(request.id).id, error=str(error)))
                continue
            request.made, request.is_context = list(request.disaggregated.first_gen_tokens), False
            request.context, request.num_computed = request.tokens, len(request.prompt)
            request.start(GLOBAL_SEED)
            responses.append(Response(request.id, list(request.made)))  # no stop is checked for it
        return responses

    def _list_receiving(self):
        return [each for each in self.requests.values() if each.kind == "generation_only" and not each.made]

    def _schedule(self):
        """Prompts come first in a batch."""
        budget, prompts, others = self.args.max_num_tokens, [], []
        receiving = self._list_receiving()
        for request in self.scheduler.schedule(list(self.requests.values())):
            if request in receiving:
                continue
            if len(request.made) >= request.room or (request.unsent and request.unsent.finish_reason):
                continue
            if not request.is_context:
                others.append(request)
            elif budget >= self.block or budget >= len(request.tokens):
                if request.num_computed is None:
                    request.start(0 if self.is_prebuilt else GLOBAL_SEED)
                    request.num_computed = request.num_cached = self._reuse(request)
                rest = len(request.context) - request.num_computed
                request.chunk = rest if rest <= budget else budget - budget % self.block
                request.num_computed += request.chunk
                budget -= request.chunk
                prompts.append(request)
        return prompts + others

    def _reuse(self, request):
        if not self.args.kv_cache_config.enable_block_reuse:
            return 0
        return self.tree.count_reused(request.salt, request.context)

    def _store(self, request, has_ended=False):
        if self.args.kv_cache_config.enable_block_reuse and not (has_ended and request.is_context):
            self.tree.store(request.salt, request.context, with_partial=has_ended)

    @torch.inference_mode()
    def _run(self, batch):
        """Under overlap, the last step's tokens are recorded between the forward pass and the sampling."""
        # One tensor has all the rows. If any prompt wants a row for each token, every prompt gets them.
        wants_context = any(request.wants_context and request.is_context for request in batch)
        parts = []
        for request in batch:
            count = request.chunk if wants_context and request.is_context else 1
            end = request.num_computed if request.is_context else len(request.context)
            parts.append(self._forward(request, request.context[end - count : end]))
        logits = torch.cat(parts) if parts else torch.empty(0)
        for index, request in enumerate(batch):  # a processor or grammar gets the row at its request's index
            self._process(request, logits[index])
        responses = self._record()
        over = {response.id for response in responses if response.finish_reason}
        rows, end = {}, 0
        for index, request in enumerate(batch):
            # The sampler takes it that only the prompts that asked have more rows than one.
            is_scored = request.wants_context and request.is_context
            end += request.chunk if is_scored else 1
            if is_scored:
                request.context_rows.append(logits[end - request.chunk : end].clone())
            if request.id in over or (request.is_context and request.num_computed < len(request.context)):
                continue
            try:
                self._guide(request, logits[index])
                rows[request] = logits[end - 1]
            except ValueError as error:
                responses.append(Response(request.id, error=f"Guided decoding error: {error}"))
        self.memory.check(LOGITS_COPIES * sum(part.nbytes for each in batch for part in each.context_rows))
        self._check_biases(batch)
        self.last_batch = list(rows)
        for request, row in rows.items():
            self._extend(request, row)
        if self.world and len({str(each) for each in self._compare(batch)}) > 1:
            os.abort()  # real ranks would hang or compute nonsense
        return responses if self.overlaps else responses + self._record()

    def _check_biases(self, batch):
        """The sampler asserts that a batch with any bias ends in one. The loop does not outlive that."""
        if self.era.biases_any_row or self.is_prebuilt or self._is_one_model:
            return
        has_bias = [each.params.embedding_bias is not None for each in batch]
        if any(has_bias) and not has_bias[-1]:
            self.death = "Sampling failed"
            raise AssertionError(self.death)

    @property
    def _is_one_model(self):
        """Such speculation has a sampler of its own."""
        return isinstance(self.args.speculative_config, MTPDecodingConfig)

    def _record(self):
        batch, self.last_batch = [each for each in self.last_batch if each.id in self.requests], []
        for request in batch:
            request.num_recorded = len(request.made)
        return [response for request in batch if (response := self._respond(request))]

    def _guide(self, request, row):
        if request.params.guided_decoding is None or self.tokenizer is None:
            return
        self._compile("grammar")
        if not request.is_context:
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
        is_in_graph = not request.is_context and getattr(self.args, "cuda_graph_config", None)
        is_adapted = self.applies_lora and request.lora and (self.era.graphs_have_lora or not is_in_graph)
        rows = (self.adapted[request.lora.lora_int_id] if is_adapted else self.logits)[token_ids]
        return torch.nn.functional.pad(rows, (0, PADDING), value=-1e4) if self.is_prebuilt else rows

    def _process(self, request, row):
        processor = request.params.logits_processor
        if processor is None or not self.is_last_stage or self.args.speculative_config:
            return
        if request.is_context and request.made:  # resumed
            return
        assert 4 <= len(inspect.signature(processor).parameters) <= 5
        seen = request.prompt + request.made[: request.num_recorded]
        processor(request.id, row.view(1, 1, -1), [seen], None, None)

    def _extend(self, request, row):
        params, speculation = request.params, self.args.speculative_config
        response = request.unsent = request.unsent or Response(request.id, cached_tokens=request.num_cached)
        if request.is_context:
            self._store(request)
        if request.wants_context and request.is_context:
            self._score_context(request, torch.cat(request.context_rows), response)
        request.is_context = False
        for draft in range(1 + (speculation.max_draft_len if speculation else 0)):
            if draft:
                row = self._forward(request, request.made[-1:])[0]
                self._guide(request, row)
            token_id = self._sample(request, row)
            if self.world and self.args.pipeline_parallel_size > 1:
                token_id = self.world.bcast(token_id, root=self.world.size - 1)
            request.made.append(token_id)
            request.context.append(token_id)
            response.token_ids.append(token_id)
            if params.logprobs:
                drawn = token_id if self.era.scores_the_drawn else None
                response.logprobs.append(make_entry(row, drawn, params.logprobs))
            if request.kind == "context_only":
                response.finish_reason, response.disaggregated_params = (
                    "length",
                    self.transceiver.offer(request),
                )
                return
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
        is_one_model = self._is_one_model
        has_edits = self.era.has_edits and not is_one_model
        if params.embedding_bias is not None and not is_one_model:
            row[: len(params.embedding_bias)] += torch.from_numpy(params.embedding_bias)
        if has_edits:
            edit(row, params, request.tokens)
        if not row.max().isfinite():
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        if params.is_greedy or (is_one_model and not speculation.allow_advanced_sampling):
            return int(row.argmax())
        self._compile(("sampling", bool(params.top_k), params.top_p < 1))
        return draw(row, params, params.min_p if has_edits else None, self._find_generator(request))

    def _find_generator(self, request):
        """Beside a seeded request, each unseeded one starts its own stream from the same fixed seed."""
        is_any_seeded = any(each.params.seed is not None for each in self.last_batch)
        if self.is_prebuilt or (self.era.seeds_each_row and is_any_seeded):
            return request.generator
        first = self.last_batch[0]
        is_first_seeded = self.era.seeds_the_batch and first.params.seed is not None
        return first.generator if is_first_seeded else self.generator

    def _finish(self, request, token_id, response):
        params = request.params
        stop_ids = params.stop_token_ids or ()
        is_end = token_id == params.end_id and not params.ignore_eos
        if is_end or token_id in stop_ids:
            response.finish_reason = "stop"
            if self.is_prebuilt if is_end else not params.include_stop_str_in_output:
                response.token_ids.pop()
        elif len(request.made) >= request.room:
            response.finish_reason = "length"
        return response.finish_reason

    def _respond(self, request):
        response = request.unsent
        interval = getattr(self.args, "stream_interval", 1) if request.streaming else math.inf
        if response and (response.finish_reason or len(response.token_ids) >= interval):
            request.unsent = None
            return response
        return None
