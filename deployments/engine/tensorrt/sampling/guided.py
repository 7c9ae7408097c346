"""Our grammars, as the library's guided decoding takes them. Both are llguidance.

The library's structural tags need xgrammar. Here the reasoning and the markers are written in Lark.
"""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.messages import Reasoning, SequenceRequest
from stopline.deployments.model.files.locating import locate_tokenizer, read_json

_SPACE, _TEXT = r"/\s{1,2}/?", "/(?s:.*)/"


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


class GuidedDecoding:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        special_ids = filter(tokenizer.is_special_token, range(tokenizer.vocab_size))
        self._special = {text: each for each in special_ids if (text := tokenizer.decode_str([each]))}
        self._split = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, key=len)[::-1]))})").split
        # Tenants share no entry, since a hit shows in timing.
        self.compile = lru_cache(32)(lambda grammar, tenant="": self._compile(grammar))
        # llguidance 0.7 puts SentencePiece's leading space before text that it forces, and then fails on it.
        adds_space = tokenizer.decode_str(tokenizer.tokenize_str("a")) != "a"
        self._options = '%llguidance {"no_forcing": true}\n' if adds_space else ""

    def write(self, request: SequenceRequest) -> str | None:
        """The whole answer's grammar, with its reasoning and ending ids. None if there can be none."""
        eos_id = self._tokenizer.eos_token  # the only end that the library knows
        if request.output_ids or request.grammar_prefix or eos_id not in request.ending_ids:
            return None
        rules = {"start": "answer", "answer": f"%lark {{\n{request.grammar}\n}}"}
        if request.reasoning and not request.reasoning.is_past:
            gap = _SPACE if request.strips_leading_space else ""
            rules |= self._surround(request.reasoning, gap, rules, request.queue_key.tenant)
        if others := [f"<[{each}]>" for each in request.ending_ids if each != eos_id]:
            rules["start"] += f" ({' | '.join(others)})?"
        return self._options + _write(rules)

    def _surround(self, reasoning: Reasoning, gap: str, bare: dict[str, str], tenant: str) -> dict[str, str]:
        """Rules that put the reasoning, and the markers that open an answer, before the `bare` answer."""
        markers = reasoning.markers
        closer, thought = self._spell(markers.reasoning_close), f"thought {gap}"
        before = [f"{_SPACE} {self._spell(markers.reasoning_open)} {thought}"]
        opener = " | ".join(map(self._spell, () if reasoning.must_call else markers.answer_opens))
        for each in markers.answer_closes if opener else ():  # where the answer is free text, so are these
            token_ids = self._tokenizer.tokenize_str(each)
            if self.compile(_write(bare), tenant).deep_copy().validate_tokens(token_ids) == len(token_ids):
                before.append(f"({opener}) {_TEXT} {self._spell(each)}")
        start = [thought] * reasoning.is_open
        if markers.answer_opens or not reasoning.is_open:
            start.append(f"({' | '.join(before)}){'*' if markers.answer_opens else '?'}")
        start += [f"(({opener}) {gap})?"] * bool(opener)
        name = "thought" if closer.startswith("<") else "thought[lazy]"
        return {"start": f"{' '.join(start)} answer", name: f"{_TEXT} {closer}"}

    def _spell(self, marker: str) -> str:
        """Text in a grammar never matches a special token."""
        parts = filter(None, self._split(marker))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else json.dumps(p) for p in parts)

    def _compile(self, grammar: str) -> LLMatcher:
        """Under the library's limits, which are lower than ours. Copy it before use."""
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        matcher.compute_bitmask()
        return matcher


def _write(rules: dict[str, str]) -> str:
    return "\n".join(f"{name}: {body}" for name, body in rules.items())
