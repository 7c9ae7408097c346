"""Reads the `response_template` that a tokenizer may ship for transformers' own parser."""

import re
from typing import Any

from stopline.deployments.messages.dialect import JSON_TYPES, CallSyntax, Envelope, Markers, Pairs

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_GROUP = re.compile(r"\(\?P<(\w+)>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*\)")
_OPTIONAL_SPACE = re.compile(r"(?:\\[sn]|[ \n])[*?]")


def read_markers(template: dict[str, Any]) -> Markers | None:
    fields = template.get("fields", {})
    field: dict[str, Any] = next((fields[name] for name in _REASONING_FIELDS if name in fields), {})
    opener, closer = _anchor(field, "open").strip(), _anchor(field, "close").strip()
    if not (opener and closer):
        return None
    opens, closes = (_anchor(fields.get("content", {}), side).strip() for side in ("open", "close"))
    return Markers(opener, closer, (opens,), (closes,) * bool(closes)) if opens else Markers(opener, closer)


def read_syntax(template: dict[str, Any]) -> CallSyntax | None:
    """None if it has no calls, or spells them in a way that a syntax cannot hold."""
    field = template.get("fields", {}).get("tool_calls", {})
    opening, closing = _anchor(field, "open").lstrip(), _anchor(field, "close")
    kind, options = field.get("content"), field.get("content_args", {})
    separator = closing + opening if field.get("repeats") else None
    envelope = pairs = None
    if not opening:
        return None
    if kind == "python-call-list":
        opening, separator, closing = opening + "[{name}(", "), {name}(", ")]" + closing
        pairs = Pairs(after_keys=("=",) * len(JSON_TYPES), separator=", ", quote='"')
    elif kind == "xml-inline":
        parts = re.fullmatch(
            r"(.*)\{key\}(.+)\{value\}(.+)", _spell(options.get("tag_pattern", "")), re.DOTALL
        )
        if not (parts and closing):
            return None
        pairs = Pairs(before_key=parts[1], after_keys=(parts[2],) * len(JSON_TYPES), after_value=parts[3])
    elif kind != "json":
        return None
    elif quotes := options.get("string_delims"):
        opening, separator, closing = opening + "{", separator and f"}}{separator}{{", "}" + closing
        pairs = Pairs(after_keys=(":",) * len(JSON_TYPES), separator=",", quote=quotes[0][0])
    elif "{name}" not in opening:
        envelope = _read_envelope(field.get("transform") or {})
        if field.get("transform_each"):
            opening, separator, closing = opening + "[", ", ", "]" + closing
    if not envelope and "{name}" not in opening:
        return None
    return CallSyntax(
        openings=(opening,), separator=separator, closing=closing, envelope=envelope, pairs=pairs
    )


def _read_envelope(transform: dict[str, Any]) -> Envelope:
    function = transform.get("function")
    places = function if isinstance(function, dict) else {}
    name, arguments = (
        str(places.get(key, key)).strip("{}").rpartition(".")[2] for key in ("name", "arguments")
    )
    return Envelope(f'{{"{name}": "{{name}}", "{arguments}": ', "}", name, arguments)


def _anchor(field: dict[str, Any], side: str) -> str:
    literal = field.get(side) or _spell(field.get(f"{side}_pattern", ""))
    return literal if isinstance(literal, str) else literal[0]


def _spell(pattern: str) -> str:
    """The text that a plain regular expression stands for, with its named groups as slots. Else empty."""
    parts = _GROUP.split(_OPTIONAL_SPACE.sub("", pattern).replace(r"\s+", " "))
    for i, part in enumerate(parts):
        if i % 2:
            parts[i] = f"{{{part}}}"
        elif re.fullmatch(r"(?:\\[\Wn]|[^\\.*+?|()\[{^$])*", part):
            parts[i] = re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], part)
        else:
            return ""
    return "".join(parts)
