"""The default sampler, with the fields that each era of it ignores."""

import math

import torch
from llguidance import LLMatcher
from packaging.version import Version

from .result import Logprob


class Era:
    """The order of these changes is upstream's. The candidates' numbers only stand for it."""

    def __init__(self, version):
        version = Version(version)
        self.has_model_defaults = self.scores_the_drawn = version >= Version("1.3.0rc3")
        self.graphs_have_lora = version >= Version("1.3.0rc1")
        self.splits_under_overlap = version >= Version("1.3.0rc1")
        self.max_resumed_length = None if version >= Version("1.3.0rc1") else 2048
        self.counts_context = version >= Version("1.3.0rc14")  # in its statistics
        self.frees_adapters = version >= Version("1.3.0rc13")  # from the GPU
        self.pads_from_the_start = version >= Version("1.3.0rc22")
        self.biases_any_row = self.has_second_manager = version >= Version("1.3.0rc27")
        self.scores_the_prompts_tokens = version >= Version("1.3.0rc11")
        self.has_edits = version >= Version("1.3.0rc23")  # penalties, bad ids and min_p
        self.seeds_the_batch = version >= Version("1.3.0rc24")  # from its first row
        self.seeds_each_row = version >= Version("1.3.0rc29")


def edit(row, params, token_ids):
    """In place, so logprobs count the edits."""
    counts = torch.bincount(torch.tensor([*token_ids[params.prompt_ignore_length or 0 :], len(row)]))[:-1]
    seen, penalty = list(set(token_ids)), params.repetition_penalty or 1
    row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    row -= counts * (params.frequency_penalty or 0) + (counts > 0) * (params.presence_penalty or 0)
    row[params.bad_token_ids or []] = -math.inf


def draw(row, params, min_p, generator):
    weights, order = (row / (params.temperature or 1)).softmax(-1).sort(descending=True)
    weights = (weights * (weights >= (min_p or 0) * weights[0]))[: params.top_k or None]
    weights = weights * (weights.cumsum(0) - weights < (params.top_p or 1) * weights.sum())
    return int(order[torch.multinomial(weights, 1, generator=generator)])


def make_entry(row, token_id, count):
    logprobs = row.log_softmax(-1)
    token_ids = logprobs.topk(count).indices.tolist() + ([] if token_id is None else [token_id])
    ranks = {each: int((logprobs > logprobs[each]).sum()) + 1 for each in reversed(token_ids)}
    return {each: Logprob(float(logprobs[each]), rank) for each, rank in ranks.items()}


class Matcher:
    """Guided decoding on the real llguidance, with its default limits."""

    def __init__(self, tokenizer, grammar):
        self._matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        self._eos_id, self._is_terminated = tokenizer.eos_token, False

    def accept(self, token_id):
        if self._matcher.is_stopped() and token_id == self._eos_id:
            self._is_terminated = True
        elif not self._is_terminated and not self._matcher.try_consume_tokens([token_id]):
            raise ValueError(f"failed to accept last new token: {token_id}")

    def mask(self, row):
        if not self._is_terminated:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            if self._matcher.is_error():
                raise ValueError(f"LLGuidance matcher error: {self._matcher.get_error()}")
            row[allowed[: len(row)] == 0] = -math.inf
