"""A sequence on the library's own features, and the check of each token that they give it.

The library's bad words are token sequences, and ours are text. So it is told only of the tokens that are
always banned, and the sequence turns to the processor if a token completes a word all the same.
"""

from typing import Any

import torch
from msgspec.structs import replace

from stopline.deployments.engine.logits.rules import RuleFactory
from stopline.deployments.engine.tensorrt.llm.client import GuidedDecodingParams, LibraryClient
from stopline.deployments.engine.tensorrt.sampling.support import PENALTIES, list_fields
from stopline.deployments.messages import Sampling, SequenceRequest

_MAX_BAD_IDS = 256  # the library goes through them in Python at every step


class NativeSampling:
    def __init__(self, request: SequenceRequest, library: LibraryClient, factory: RuleFactory) -> None:
        """Slow for a new grammar or list of words."""
        self._request, sampling, fields = request, request.sampling, list_fields(request)
        extra: dict[str, Any] = {n: getattr(sampling, n) for n in (*PENALTIES, "min_p") if n in fields}
        self.parameters = extra
        if extra.keys() & PENALTIES:
            extra["prompt_ignore_length"] = len(request.prompt_ids)  # for presence and frequency
        if "seed" in fields:
            extra["seed"] = (sampling.seed or 0) % 2**63
        if sampling.logprobs is not None:
            extra["logprobs"] = max(1, sampling.logprobs)  # 0 may mean none at all

        bare = replace(request, grammar=None)
        shifts = Sampling(logit_bias=sampling.logit_bias, allowed_token_ids=sampling.allowed_token_ids)
        if fields and (rules := factory.build(replace(bare, sampling=shifts, reasoning=None))):
            rules.apply(extra.setdefault("embedding_bias", torch.zeros(library.vocab_size)))

        bans = Sampling(bad_words=sampling.bad_words, bad_token_sequences=sampling.bad_token_sequences)
        self._bans = factory.build(replace(bare, sampling=bans)) if fields else None
        is_plain = not (
            request.output_ids or request.reasoning or request.grammar or shifts.allowed_token_ids
        )
        if self._bans and is_plain and "bad_token_ids" in library.native:
            token_ids = [int(each) for ids in self._bans.describe().banned for each in ids[:_MAX_BAD_IDS]]
            extra["bad_token_ids"] = token_ids[:_MAX_BAD_IDS]

        self._matcher = None
        if request.grammar is not None and library.guided and (grammar := library.guided.write(request)):
            self._matcher = library.guided.compile(grammar, request.queue_key.tenant).deep_copy()
            extra["guided_decoding"] = GuidedDecodingParams(grammar=grammar)
        self.lacks_grammar = request.grammar is not None and (not self._matcher or self._matcher.is_error())

    def advance(self, token_id: int, position: int) -> str | None:
        """The field that forbids this token, if any."""
        is_ending, matcher = token_id in self._request.ending_ids, self._matcher
        if is_ending and position < self._request.sampling.min_tokens:
            return "min_tokens"
        if matcher and not (matcher.is_accepting() if is_ending else matcher.consume_token(token_id)):
            return "grammar"
        if self._bans:
            if self._bans.describe().forbids(token_id):
                return "bad_words"
            self._bans.advance(token_id)
        return None
