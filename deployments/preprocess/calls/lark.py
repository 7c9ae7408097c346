"""Builds a grammar in llguidance's Lark.

Its lexer is greedy and never goes back. So all the text between two tokens or values is one lexeme: were
"\\n" and "\\n</a>" both possible, "\\n<b>" could not be written as "\\n" and "<b>".
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from stopline.deployments.messages.dialect import SLOT

ANY_TEXT = "/(?s:.*)/"


class Terminal(NamedTuple):
    source: str


Part = str | Terminal

_SLOTS = {"id": Terminal("/[A-Za-z0-9_-]{1,40}/"), "index": Terminal("/[0-9]{1,4}/")}


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` go by their ids, since text in a grammar never matches a special token."""
        self._tokens = tokens
        self._token = re.compile(
            "(" + ("|".join(map(re.escape, sorted(tokens, key=len)[::-1])) or "(?!)") + ")"
        )
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def __str__(self) -> str:
        return "\n".join(f"{name}: {body}" for name, body in self._bodies.items())

    def declare(self) -> str:
        """Names a rule that may then refer to itself."""
        self._bodies[name := f"r{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._bodies[name] = " | ".join(each.strip() or '""' for each in dict.fromkeys(alternatives))

    def rule(self, alternatives: Iterable[str]) -> str:
        return self._name("r", " | ".join(each.strip() or '""' for each in dict.fromkeys(alternatives)))

    def terminal(self, source: str) -> Terminal:
        return Terminal(self._name("T", source))

    def has_token(self, text: str) -> bool:
        return self._token.search(text) is not None

    def spell(self, *parts: Part) -> str:
        """The parts in a row, for a rule."""
        items: list[Part | int] = []
        for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                pieces = enumerate(self._token.split("".join(map(str, group))))
                items += [self._tokens[piece] if i % 2 else piece for i, piece in pieces if piece]
            else:
                items += group
        row = []
        for is_token, run in itertools.groupby(items, lambda item: isinstance(item, int)):
            if is_token:
                row += [f"<[{token_id}]>" for token_id in run]
            else:
                sources = [each.source if isinstance(each, Terminal) else literal(str(each)) for each in run]
                row.append(sources[0] if len(sources) == 1 else self.terminal(" ".join(sources)).source)
        return " ".join(row)

    def _name(self, prefix: str, body: str) -> str:
        name = self._names.setdefault((prefix, body), f"{prefix}{len(self._bodies)}")
        self._bodies[name] = body
        return name


def fill(pattern: str, name: str) -> list[Part]:
    return [_SLOTS.get(each, name) if i % 2 else each for i, each in enumerate(SLOT.split(pattern))]


def without(text: str) -> str:
    """To intersect with: whatever does not hold the text."""
    return f"~({ANY_TEXT} {literal(text)} {ANY_TEXT})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": json_spacing()})


@functools.cache
def json_spacing() -> dict[str, Any]:
    """Given free white space a small model pads until `max_tokens`, so allow one space or one indented line.

    The llguidance that TensorRT-LLM pins lets that pattern repeat. There the spacing is fixed instead.
    """
    bounded = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
    probe = LLMatcher(
        LLTokenizer("byte"), LLMatcher.grammar_from_json_schema({"x-guidance": bounded}), log_level=0
    )
    if probe.validate_tokens(list(b"[  ")) < 3:
        return bounded
    return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
