"""Takes a JSON schema apart, for dialects that do not write their arguments as one JSON object."""

from typing import Any

from stopline.deployments.messages.dialect import JSON_TYPES
from stopline.deployments.model.dialect.reading.pairs import ANY_KEY, json_type
from stopline.deployments.preprocess.schemas.tidy import DEFS, children

Schema = dict[str, Any]

_ANYTHING = [{"type": each} for each in JSON_TYPES]
_MAX_ALTERNATIVES, _MAX_DEPTH = 256, 64  # a union beyond either is taken for any value


class ToolSchema:
    def __init__(self, tidy: Schema) -> None:
        self.root = dict(tidy)
        self._defs = self.root.pop("$defs", {})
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
        """The part, with the definitions that it needs."""
        needed: Schema = {}
        pending: list[Any] = [schema]
        for node in pending:
            pending += [container[key] for container, key, _ in children(node)]
            name = isinstance(node, dict) and node.get("$ref", "").removeprefix(DEFS)
            if name and name not in needed:
                needed[name] = self._defs[name]
                pending.append(needed[name])
        return schema | {"$defs": needed} if needed else schema

    def argument_types(self) -> dict[str, tuple[str, ...]]:
        types: dict[str, set[str]] = {}
        for each in self.alternatives(self.root):
            others = [*each.get("patternProperties", {}).values(), each.get("additionalProperties") or False]
            for key, schema in [*each.get("properties", {}).items(), *((ANY_KEY, other) for other in others)]:
                found = (_broad(alternative["type"]) for alternative in self.alternatives(schema))
                types.setdefault(key, set()).update(found)
        return {key: tuple(sorted(found)) for key, found in types.items() if found}

    def _expand(self, schema: Schema, depth: int) -> list[Schema]:
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}
        result = _by_type(own)
        unions = [*([each] for each in schema.get("allOf", ())), schema.get("anyOf"), schema.get("oneOf")]
        if "$ref" in schema:
            unions.append([self._defs[schema["$ref"].removeprefix(DEFS)]])
        for union in filter(None, unions):
            options = [option for each in union for option in self.alternatives(each, depth)]
            if len(options) > _MAX_ALTERNATIVES:
                return _ANYTHING
            result = [both for first in result for second in options if (both := _intersect(first, second))]
            if len(result) > _MAX_ALTERNATIVES:
                return _ANYTHING
        return result


def _broad(name: str) -> str:
    return "number" if name == "integer" else name


def _by_type(schema: Schema) -> list[Schema]:
    named = schema.get("type", JSON_TYPES)
    types = [named] if isinstance(named, str) else named
    values = [schema["const"]] if "const" in schema else schema.get("enum")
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
        ours, theirs = first["properties"], second["properties"]
        both["properties"] = (
            ours | theirs | {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        )
    if "required" in both:
        both["required"] = list(dict.fromkeys(first.get("required", []) + second.get("required", [])))
    return None if both.get("enum") == [] else both
