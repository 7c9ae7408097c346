"""Our grammars, as the library's guided decoding takes them. Both are llguidance."""

import json
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.messages import SequenceRequest
from stopline.deployments.model.files import locate_tokenizer, read_json

_SPACE = r"/\s{1,2}/?"


def read_tokenizer(spec: TensorRTSpec, eos_id: int = 0) -> LLTokenizer | None:
    """The one that the library makes for guided decoding. None if trying would stop its start."""
    folder = locate_tokenizer(spec.model)
    if "auto_map" in read_json(folder / "tokenizer_config.json"):
        return None
    try:
        text = (folder / "tokenizer.json").read_text("utf-8")
        return LLTokenizer(text, n_vocab=spec.vocab_size, eos_token=eos_id)
    except (OSError, ValueError):
        return None


class Guide:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self.compile = lru_cache(32)(self._compile)

    def write(self, request: SequenceRequest) -> str | None:
        """The whole answer's grammar, with its reasoning and ending ids. None if there can be none."""
        eos_id = self._tokenizer.eos_token  # the only end that the library knows
        if request.output_ids or request.grammar_prefix or eos_id not in request.ending_ids:
            return None
        if request.reasoning and request.reasoning.markers.answer_opens:  # left to the processor
            return None
        start, rules = "answer", f"answer: %lark {{\n{request.grammar}\n}}"
        if others := [f"<[{each}]>" for each in request.ending_ids if each != eos_id]:
            start += f" ({' | '.join(others)})?"
        if (reasoning := request.reasoning) and not reasoning.is_past:
            markers = reasoning.markers
            opening, closing = self._spell(markers.reasoning_open), self._spell(markers.reasoning_close)
            thought = f"thought {_SPACE if request.strips_leading_space else ''}"
            start = f"{thought} {start}" if reasoning.is_open else f"({_SPACE} {opening} {thought})? {start}"
            rules += f"\nthought{'' if closing.startswith('<') else '[lazy]'}: /(?s:.*)/ {closing}"
        return f"start: {start}\n{rules}"

    def _spell(self, marker: str) -> str:
        token_id, *more = self._tokenizer.tokenize_str(marker)
        is_token = not more and self._tokenizer.is_special_token(token_id)
        return f"<[{token_id}]>" if is_token else json.dumps(marker)

    def _compile(self, grammar: str) -> LLMatcher:
        """Under the library's limits, which are lower than ours. Copy it before use."""
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        matcher.compute_bitmask()
        return matcher
