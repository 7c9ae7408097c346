"""Tries grammars out on llguidance. Call these through `run_in_worker`.

llguidance recurses along a chain of rules until the stack overflows, and its GBNF converter is quadratic.
"""

import random
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

# An error's position and excerpt refer to our Lark, which the user has not seen.
_SOURCE_EXCERPT = re.compile(r"^at \d+\(\d+\): |^ .*$", re.MULTILINE)
_NUM_WALKS, _NUM_STEPS = 4, 200


def to_lark(text: str) -> str:
    """Lark or GBNF to Lark that is known to compile. Raises `ValueError` with the reason."""
    try:
        lark = any_to_lark(text)
    except Exception as error:  # the converter raises plain `Exception`
        raise ValueError(f"it is neither Lark with a `start` rule nor GBNF: {error}") from None
    if fault := find_fault(lark):
        raise ValueError(fault)
    return lark


def find_fault(lark: str) -> str | None:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark)
    return " ".join(_SOURCE_EXCERPT.sub("", messages[0]).split()) if is_error else None


def count_fitting_bytes(lark: str, text: str) -> int:
    """How much of `text` can begin one of the grammar's sentences."""
    return _matcher(lark).try_consume_tokens(list(text.encode()))


def has_dead_end(lark: str) -> bool:
    """Writes a few JSON texts at random, with short values and many of them, to see if one gets stuck."""
    start = _matcher(lark)
    for seed in range(_NUM_WALKS):
        chance, matcher = random.Random(seed), start.deep_copy()
        for _ in range(_NUM_STEPS):
            if matcher.is_stopped():
                break
            allowed = matcher.compute_logit_bias()
            choices = [byte for byte in b'",' if allowed[byte] and (not seed or chance.random() < 0.7)]
            if choices := choices or [byte for byte in range(256) if allowed[byte]]:
                matcher.consume_token(chance.choice(choices))
            elif not matcher.is_accepting():
                return True
        if matcher.is_error():
            return True
    return False


def _matcher(lark: str) -> LLMatcher:
    limits = LLParserLimits(max_items_in_row=20_000)
    return LLMatcher(LLTokenizer("byte"), lark, log_level=0, limits=limits)
