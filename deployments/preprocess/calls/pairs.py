"""The grammar of arguments that are written one by one, as in XML or Python."""

import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from stopline.deployments.messages.dialect import Pairs
from stopline.deployments.model.dialect.writing import write_value
from stopline.deployments.preprocess.calls.lark import ANY_TEXT, Lark, Part, Terminal, json_rule, without
from stopline.deployments.preprocess.calls.schema import Schema, ToolSchema
from stopline.deployments.preprocess.schemas.tidy import Note, children

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:\/?#@!$&'()*+,;=%-]*",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_STRING_KEYWORDS = ("enum", "pattern", "format", "minLength", "maxLength")
_OBJECT_KEYWORDS = ("minProperties", "maxProperties", "patternProperties")
_ANCHOR = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|([$^])")
_FREE_KEY = Terminal(r"/[\p{L}\p{N}_$@\/.-][\p{L}\p{N}_$@\/. -]{0,127}/")
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_ANY: Schema = {}


class PairRules:
    def __init__(self, lark: Lark, pairs: Pairs, schema: ToolSchema) -> None:
        self._lark = lark
        self._pairs = pairs
        self._schema = schema
        self._rules: dict[int, str] = {}  # by the schema's identity

    def arguments(self) -> str:
        objects = [each for each in self._schema.alternatives(self._schema.root) if each["type"] == "object"]
        rules = [self._members(each, self._pair) for each in objects or [_ANY]]
        if self._pairs.nothing and not all(each.get("required") for each in objects or [_ANY]):
            rules.append(self._lark.spell(self._pairs.nothing))
        return self._lark.rule(rules)

    def _members(self, schema: Schema, pair: Callable[[str, Part, Any], str]) -> str:
        """The properties that the schema names, or any if it names none."""
        lark, separator = self._lark, self._pairs.separator
        required, others = schema.get("required", ()), schema.get("additionalProperties", _ANY)
        properties = schema.get("properties", {})
        properties = properties | {key: others or _ANY for key in required if key not in properties}
        if not properties:
            if not self._schema.alternatives(others):
                return ""
            return f"({pair('', _FREE_KEY, others)} {pair(separator, _FREE_KEY, others)}*)?"
        keys = [key for key, each in properties.items() if self._schema.alternatives(each)]
        orders = []
        for order in [keys, sorted(keys, key=str.lower)] if self._pairs.sorts_keys else [keys]:
            first = later = ""  # the rest of the pairs, if none has been written yet and if one has
            for key in reversed(order):
                is_optional, next_pair = key not in required, pair(separator, key, properties[key])
                first = lark.rule([f"{pair('', key, properties[key])} {later}", *[first] * is_optional])
                later = lark.rule([f"{next_pair}{'?' * is_optional} {later}"])
            orders.append(first)
        return lark.rule(orders)

    def _pair(self, separator: str, key: Part, schema: Any) -> str:
        pairs, lark = self._pairs, self._lark
        groups: dict[str, list[Schema]] = {}
        for each in self._schema.alternatives(schema):
            groups.setdefault(pairs.after_key(each["type"]), []).append(each)
        return lark.rule(
            f"{lark.spell(separator, pairs.before_key, key, after_key)} {self._value(schema, group)}"
            for after_key, group in groups.items()
        )

    def _value(self, schema: Any, alternatives: list[Schema]) -> str:
        """With what closes it."""
        pairs, lark = self._pairs, self._lark
        closing = lark.spell(pairs.after_value)
        if pairs.quote and not pairs.has_escapes:
            return f"{self._quoted_value(schema)} {closing}"
        strings = [each for each in alternatives if each["type"] == "string"]
        is_any_string = any(not any(map(each.__contains__, _STRING_KEYWORDS)) for each in strings)
        rules = []
        if not pairs.quote:
            for each in strings:
                rules += self._string(each, "", pairs.after_value)
            alternatives = [] if is_any_string else [each for each in alternatives if each not in strings]
        elif is_any_string and pairs.quote == "'":
            rules.append(f"{_SINGLE_QUOTED} {closing}")
        if alternatives:
            is_whole = isinstance(schema, dict) and alternatives == self._schema.alternatives(schema)
            value = json_rule(self._schema.standalone(schema if is_whole else {"anyOf": alternatives}))
            rules.append(f"{lark.rule([value])} {closing}")
        for each in alternatives:  # Python's spelling, where the template has it
            for constant, spelled in zip((True, False, None), pairs.constants, strict=True):
                is_allowed = each["type"] == ("null" if constant is None else "boolean")
                if is_allowed and spelled.istitle() and constant in each.get("enum", [constant]):
                    rules.append(lark.spell(spelled, pairs.after_value))
        return lark.rule(rules)

    def _string(self, schema: Schema, opening: str, closing: str) -> list[str]:
        """A string without escapes, which therefore cannot hold what closes it."""
        lark = self._lark
        if "enum" in schema:
            return [lark.spell(opening, value, closing) for value in schema["enum"]]
        sources = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        if "pattern" in schema:
            sources.append(_search_regex(schema["pattern"]))
        if schema.get("format") in _FORMATS:
            sources.append(f"/{_FORMATS[schema['format']]}/")
        return [lark.spell(opening, lark.terminal(" & ".join([*sources, without(closing.strip())])), closing)]

    def _quoted_value(self, schema: Any) -> str:
        """In a notation like JSON with bare keys, whose strings have a quote of the dialect's own."""
        schema = schema if isinstance(schema, dict) else _ANY
        if id(schema) not in self._rules:
            self._rules[id(schema)] = name = self._lark.declare()
            alternatives = self._schema.alternatives(schema) or self._schema.alternatives(_ANY)
            self._lark.define(name, [rule for each in alternatives for rule in self._quoted_rules(each)])
        return self._rules[id(schema)]

    def _quoted_rules(self, schema: Schema) -> list[str]:
        lark, pairs = self._lark, self._pairs
        if schema["type"] == "string":
            return self._string(schema, pairs.quote, pairs.quote)
        if "enum" in schema:
            return [lark.spell(write_value(pairs, value)) for value in schema["enum"]]
        if schema["type"] == "object":
            return [f'"{{" {self._members(schema, self._quoted_pair)} "}}"']
        if schema["type"] == "array":
            return [f'"[" {self._quoted_items(schema)} "]"']
        if schema["type"] == "null":
            return ['"null"', lark.spell(pairs.constants[2])]
        return [lark.rule([json_rule(self._schema.standalone(schema))])]

    def _quoted_pair(self, separator: str, key: Part, schema: Any) -> str:
        return self._lark.rule([f"{self._lark.spell(separator, key, ':')} {self._quoted_value(schema)}"])

    def _quoted_items(self, schema: Schema) -> str:
        if "prefixItems" in schema:
            return ' "," '.join(map(self._quoted_value, schema["prefixItems"]))
        items = schema.get("items", _ANY)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or items is False:
            return ""
        item = self._quoted_value(items)
        more = "" if most == 1 else f'("," {item}){{{max(0, least - 1)},{"" if most is None else most - 1}}}'
        return f"({item} {more})" + "?" * (not least)


def find_unenforced(root: Schema, pairs: Pairs) -> list[Note]:
    """What `PairRules` passes over, though llguidance would enforce it in JSON."""
    schema, notes, seen = ToolSchema(root), [], set()
    is_all_ours = pairs.quote and not pairs.has_escapes  # else nested values are JSON
    pending = [(schema.root, "", 0)]
    for node, place, depth in pending:
        if id(node) in seen:
            continue
        seen.add(id(node))
        for each in schema.alternatives(node):
            if (
                each["type"] == "string"
                and not pairs.has_escapes
                and each.get("format", "date") not in _FORMATS
            ):
                notes.append(Note(place, "format"))
            if depth == 0 or is_all_ours:
                notes += [
                    Note(place, key) for key in _OBJECT_KEYWORDS if key in each and each["type"] == "object"
                ]
                pending += [(within[key], inner, depth + 1) for within, key, inner in children(each, place)]
    return notes


def _search_regex(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. Lark's must match the whole."""
    anchors = _ANCHOR.findall(pattern)
    body = _ANCHOR.sub(lambda found: "" if found[1] else found[0], pattern)
    parts = [
        ANY_TEXT * ("^" not in anchors),
        f"/(?:{regex_to_lark(body, 'dw')})/",
        ANY_TEXT * ("$" not in anchors),
    ]
    return f"({' '.join(parts).strip()})"
