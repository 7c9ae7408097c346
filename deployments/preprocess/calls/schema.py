"""Takes a JSON schema apart, for dialects that do not write their arguments as one JSON object."""

import json
import re
from typing import Any
from urllib.parse import unquote

from stopline.deployments.messages.dialect import JSON_TYPES
from stopline.deployments.model.dialect.reading.pairs import ANY_KEY, json_type

Schema = dict[str, Any]

_ANYTHING = [{"type": each} for each in JSON_TYPES]
_MAX_ALTERNATIVES, _MAX_DEPTH = 256, 64  # a union beyond either is taken for any value
_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')


class ToolSchema:
    """The schema may be malformed. What makes no sense in it constrains nothing."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._known: dict[int, tuple[Schema, list[Schema]]] = {}

    def alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Schemas of one `type` each, without references or unions at the top. `const` becomes `enum`."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return [] if schema is False else _ANYTHING
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, _ANYTHING  # for a reference to itself
            self._known[id(schema)] = schema, self._expand(schema, depth + 1)
        return self._known[id(schema)][1]

    def standalone(self, schema: Schema) -> Schema:
        """The part, with its own copy of whatever it refers to."""
        pointers: list[str] = []

        def rename(reference: re.Match[str]) -> str:
            if (pointer := json.loads(reference[1])) not in pointers:
                pointers.append(pointer)
            return f'"$ref": "#/$defs/{pointers.index(pointer)}"'

        def copy(part: Any) -> Any:
            if isinstance(part, dict):
                part = {
                    key: value for key, value in part.items() if key not in ("$defs", "definitions", "$id")
                }
            return json.loads(_REFERENCE.sub(rename, json.dumps(part)))

        result = copy(schema)
        definitions = {str(i): copy(self._resolve(each)) for i, each in enumerate(pointers)}  # which grows
        return result | {"$defs": definitions} if definitions else result

    def argument_types(self) -> dict[str, tuple[str, ...]]:
        types: dict[str, set[str]] = {}
        for each in self.alternatives(self.root):
            others = [*members(each, "patternProperties").values(), each.get("additionalProperties") or False]
            for key, schema in [
                *members(each, "properties").items(),
                *((ANY_KEY, other) for other in others),
            ]:
                found = (_broad(alternative["type"]) for alternative in self.alternatives(schema))
                types.setdefault(key, set()).update(found)
        return {key: tuple(sorted(found)) for key, found in types.items() if found}

    def _expand(self, schema: Schema, depth: int) -> list[Schema]:
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}
        result = _by_type(own)
        unions = [[each] for each in _items(schema, "allOf")] + [
            _items(schema, "anyOf"),
            _items(schema, "oneOf"),
        ]
        if isinstance(schema.get("$ref"), str):
            unions.append([self._resolve(schema["$ref"])])
        for union in filter(None, unions):
            options = [option for each in union for option in self.alternatives(each, depth)]
            if len(options) > _MAX_ALTERNATIVES:
                return _ANYTHING
            result = [both for first in result for second in options if (both := _intersect(first, second))]
            if len(result) > _MAX_ALTERNATIVES:
                return _ANYTHING
        return result

    def _resolve(self, pointer: str) -> Any:
        part: Any = self.root
        try:
            for step in unquote(pointer).split("/")[1:]:
                part = part[
                    int(step) if isinstance(part, list) else step.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            return {}
        return part


def members(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def required_keys(schema: Schema) -> list[str]:
    return [each for each in _items(schema, "required") if isinstance(each, str)]


def _items(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _broad(name: str) -> str:
    return "number" if name == "integer" else name


def _by_type(schema: Schema) -> list[Schema]:
    named = _items(schema, "type") or [schema.get("type")]
    types = [each for each in named if each in (*JSON_TYPES, "integer")] or list(JSON_TYPES)
    if schema.get("nullable") is True and "null" not in types:
        types.append("null")
    values = [schema["const"]] if "const" in schema else _items(schema, "enum")
    rest = {key: value for key, value in schema.items() if key not in ("const", "enum")}
    if not values:
        return [rest | {"type": each} for each in types]
    choices = {each: [value for value in values if json_type(value) == _broad(each)] for each in types}
    return [rest | {"type": each, "enum": choice} for each, choice in choices.items() if choice]


def _intersect(first: Schema, second: Schema) -> Schema | None:
    """Where both give one bound, the second's stands."""
    if _broad(first["type"]) != _broad(second["type"]):
        return None
    both = first | second | {"type": min(first["type"], second["type"])}  # an integer, if either says so
    if "enum" in first and "enum" in second:
        both["enum"] = [value for value in first["enum"] if value in second["enum"]]
    if "properties" in first and "properties" in second:
        ours, theirs = members(first, "properties"), members(second, "properties")
        both["properties"] = (
            ours | theirs | {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        )
    if "required" in both:
        both["required"] = list(dict.fromkeys(required_keys(first) + required_keys(second)))
    return None if both.get("enum") == [] else both
