"""A schema of any draft, or of OpenAPI, as a self-contained one of draft 2020-12 with the same meaning.

Annotations are left out, and every reference goes to the root's `$defs`, so that parts can be rewritten.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any] | bool
DEFS = "#/$defs/"

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_TYPES_OF: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_ONE = """items additionalProperties propertyNames contains not if then else unevaluatedItems
    unevaluatedProperties"""
_COUNTS = "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties"
# What each keyword that bears on validity holds.
SHAPES = {
    **dict.fromkeys(_ONE.split(), "schema"),
    **dict.fromkeys(("prefixItems", "allOf", "anyOf", "oneOf"), "schemas"),
    **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), "named schemas"),
    **dict.fromkeys(_COUNTS.split(), "count"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("pattern", "format", "$ref"), "text"),
    **{name: name for name in ("type", "required", "enum", "const", "uniqueItems", "dependentRequired")},
}


class Note(NamedTuple):
    place: str  # such as `items[].name`; empty at the root
    keyword: str

    def __str__(self) -> str:
        return f"{self.keyword} of {self.place[-80:]!r}" if self.place else self.keyword


def children(node: Schema, place: str = "") -> Iterator[tuple[Any, Any, str]]:
    """The container, the key and the place of each schema directly within a tidy one."""
    for keyword, value in node.items() if isinstance(node, dict) else ():
        inner = f"{place}[]" if keyword in ("items", "prefixItems") else place
        if (shape := SHAPES.get(keyword)) == "schema":
            yield node, keyword, inner
        elif shape == "schemas":
            yield from ((value, index, inner) for index in range(len(value)))
        elif shape == "named schemas":
            yield from ((value, name, f"{place}.{name}".removeprefix(".")) for name in value)


class Tidy:
    """`faults` are the keywords that made no sense, and are left out."""

    def __init__(self, source: dict[str, Any]) -> None:
        self.defs: dict[str, Schema] = {}
        self.places: dict[str, str] = {}  # where each definition is first used
        self.faults: list[Note] = []
        self.keywords: set[str] = set()
        self.has_contradiction = False  # a part that plainly no value fits
        self._source = source
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any]] = []
        self._anchors: dict[str, Any] | None = None
        self.root = self._node(source, "")
        while self._pending:
            name, target = self._pending.pop()
            self.defs[name] = self._node(target, self.places[name])

    @property
    def schema(self) -> dict[str, Any]:
        root = self.root if isinstance(self.root, dict) else {"allOf": [self.root]}
        return root | {"$defs": self.defs} if self.defs else root

    def _node(self, source: Any, place: str) -> Schema:
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            self.faults.append(Note(place, "the schema"))
            return True
        node: dict[str, Any] = {}
        for keyword, value in _modernize(source).items():
            if keyword not in SHAPES or (value is None and keyword != "const"):
                continue
            if not _fits(SHAPES[keyword], value) or (keyword == "multipleOf" and value <= 0):
                self.faults.append(Note(place, f"{keyword} {value!r:.40}"))
            elif keyword != "$ref":
                node[keyword] = int(value) if SHAPES[keyword] == "count" else _shallow_copy(value)
            elif (target := self._resolve(value)) is not None:
                node[keyword] = DEFS + self._define(target, place)
            else:
                self.faults.append(Note(place, f"$ref {value!r:.80}"))
        for container, key, inner in list(children(node, place)):
            container[key] = self._node(container[key], inner)
        self.has_contradiction |= _is_contradictory(node)
        if source.get("nullable") is True:
            node = {"anyOf": [node, {"type": "null"}]}
        self.keywords.update(node)
        return node

    def _define(self, target: Any, place: str) -> str:
        if id(target) not in self._names:
            name = self._names[id(target)] = f"d{len(self._names)}"
            self.places[name] = place
            self._pending.append((name, target))
        return self._names[id(target)]

    def _resolve(self, reference: str) -> Any:
        """Within the schema alone: nothing is fetched."""
        if self._anchors is None:
            self._anchors = {"": self._source} | dict(_find_anchors(self._source))
        if reference in self._anchors:
            return self._anchors[reference]
        base, _, pointer = reference.partition("#")
        target = self._anchors.get(base) if pointer.startswith("/") or not pointer else None
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            step = step.replace("~1", "/").replace("~0", "~")
            target = target.get(step) if isinstance(target, dict) else None
        return target


def _find_anchors(value: Any) -> Iterator[tuple[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            for keyword, prefix in (("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(name := value.get(keyword), str) and name.strip("#"):
                    yield prefix + name.removesuffix("#"), value


def _modernize(source: dict[str, Any]) -> dict[str, Any]:
    node = dict(source)
    if reference := node.get("$dynamicRef") or node.get("$recursiveRef"):
        node["$ref"] = reference
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems")
    for keyword in ("prefixItems", "allOf"):
        if node.get(keyword) == []:
            del node[keyword]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool):
            node[exclusive] = node.pop(bound, None) if node[exclusive] else None
    if isinstance(dependencies := node.get("dependencies"), dict):
        node["dependentRequired"] = {k: v for k, v in dependencies.items() if isinstance(v, list)}
        node["dependentSchemas"] = {k: v for k, v in dependencies.items() if not isinstance(v, list)}
    if isinstance(node.get("required"), bool):  # draft 3 says it in the property
        del node["required"]
    if isinstance(properties := node.get("properties"), dict) and "required" not in node:
        marked = [k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True]
        node["required"] = marked or None
    if node.get("type") == "any":
        del node["type"]
    return node


def _fits(shape: str, value: Any) -> bool:
    match shape:
        case "schemas" | "enum":
            return isinstance(value, list) and bool(value or shape == "enum")
        case "named schemas":
            return isinstance(value, dict)
        case "count":
            return type(value) in (int, float) and value >= 0 and value == int(value)
        case "number":
            return type(value) in (int, float)
        case "text":
            return isinstance(value, str)
        case "uniqueItems":
            return isinstance(value, bool)
        case "type":
            return all(name in _TYPES for name in (value if isinstance(value, list) and value else [value]))
        case "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "dependentRequired":
            return isinstance(value, dict) and all(_fits("required", names) for names in value.values())
    return True


def _is_contradictory(node: dict[str, Any]) -> bool:
    listed, others = node.get("properties", {}), node.get("additionalProperties")
    if any(listed.get(name, others) is False for name in node.get("required", ())):
        return True
    values = [node["const"]] if "const" in node else node.get("enum")
    if values is None:
        return False
    types = node.get("type", _TYPES)
    names = {types} if isinstance(types, str) else set(types)
    return not any(names.intersection(_TYPES_OF.get(type(value), _TYPES)) for value in values)


def _shallow_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, list | dict) else value
