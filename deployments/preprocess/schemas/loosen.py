"""Finds the part of a schema that llguidance enforces without error or dead end. Run it with `run_in_worker`.

What it takes differs between versions, so each constraint is tried on it rather than looked up.
"""

import copy
import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from stopline.deployments.preprocess.grammar.trial import find_fault, has_dead_end
from stopline.deployments.preprocess.schemas.patterns import respell, without_look_around
from stopline.deployments.preprocess.schemas.rewrites import fold_patterns, resolve, rewrite
from stopline.deployments.preprocess.schemas.tidy import DEFS, Note, Schema, children
from stopline.deployments.preprocess.schemas.validate import is_checked_format, is_pattern

PLAIN = frozenset(
    {"type", "enum", "const", "properties", "required", "additionalProperties", "items", "anyOf"}
)
_STRUCTURE = PLAIN | {"prefixItems", "allOf", "$ref"}
# Of those that fail only together, the later give way.
_TRIED = """pattern format minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    minItems maxItems patternProperties minProperties maxProperties""".split()  # noqa: SIM905
# Above these the grammar takes seconds to build.
_CEILINGS = {"multipleOf": 10_000, "minItems": 10_000, "maxItems": 10_000}
_UNSATISFIABLE = "Unsatisfiable"


class Loosened(NamedTuple):
    loose: dict[str, Any]  # for the grammar
    whole: dict[str, Any]
    notes: Sequence[Note] = ()  # what only `whole` has
    faults: Sequence[Note] = ()  # what neither has, since it makes no sense
    problem: str | None = None  # why even `loose` is of no use


def loosen_each(schemas: list[tuple[dict[str, Any], dict[str, str]]]) -> list[Loosened]:
    """Takes tidy schemas, each with the places of its definitions."""
    _works_alone.cache_clear()  # or its timing would tell of other tenants' schemas
    # Through JSON, so that no part stands in two places: parts are edited in place.
    return [_Loosener(schema, places).result() for schema, places in json.loads(json.dumps(schemas))]


class _Loosener:
    def __init__(self, schema: dict[str, Any], places: dict[str, str]) -> None:
        self._notes: list[Note] = []
        self._faults: list[Note] = []
        self._places = places
        self._whole = schema
        for node, place in self._nodes(schema):
            self._respell(node, place)

    def result(self) -> Loosened:
        root = copy.deepcopy(self._whole)
        defs = {name: self._loosen(each, self._places[name]) for name, each in root.pop("$defs", {}).items()}
        loose = _join(self._loosen(root, ""), defs)
        _cut_endless_references(loose)
        if (fault := _find_fault(loose)) and _UNSATISFIABLE not in fault:
            self._untangle(loose)
            fault = _find_fault(loose)
        return Loosened(loose, self._whole, self._notes, self._faults, fault)

    def _nodes(self, schema: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
        pending = [
            (schema, ""),
            *((each, self._places[name]) for name, each in schema.get("$defs", {}).items()),
        ]
        for node, place in pending:
            pending += [(container[key], inner) for container, key, inner in children(node, place)]
        return [(node, place) for node, place in pending if isinstance(node, dict)]

    def _respell(self, node: dict[str, Any], place: str) -> None:
        if "pattern" in node:
            node["pattern"] = respell(node["pattern"])
            if not is_pattern(node["pattern"]):
                self._faults.append(Note(place, f"pattern {node.pop('pattern')!r:.40}"))
        if "patternProperties" in node:
            node["patternProperties"] = {respell(k): v for k, v in node["patternProperties"].items()}
            if not all(map(is_pattern, node["patternProperties"])):
                self._faults.append(Note(place, "patternProperties"))
                del node["patternProperties"]
                node.pop("additionalProperties", None)
        if "format" in node and not is_checked_format(node["format"]):  # such as `int32`, it only describes
            del node["format"]

    def _loosen(self, node: Schema, place: str) -> Schema:
        if isinstance(node, dict):
            node = rewrite(node, self._whole.get("$defs", {}))
        if not isinstance(node, dict):
            return node
        for keyword in [each for each in node if each not in _STRUCTURE and each not in _TRIED]:
            self._notes.append(Note(place, keyword))
            if keyword == "oneOf":
                node.setdefault("allOf", []).append({"anyOf": node[keyword]})
            del node[keyword]
        for container, key, inner in list(children(node, place)):
            container[key] = self._loosen(container[key], inner)
        if any(keyword in node for keyword in _TRIED):
            self._keep_what_works(node, place)
        return node

    def _keep_what_works(self, node: dict[str, Any], place: str) -> None:
        asked = {keyword: node.pop(keyword) for keyword in _TRIED if keyword in node}
        if _are_small(asked) and _works(node | asked):
            node |= asked
            return
        conditions: list[dict[str, Any]] = []
        for keyword, value in asked.items():
            is_exact = True
            if keyword == "pattern":
                (value, *others), is_exact = without_look_around(value)
                conditions = [{"pattern": other} for other in others]
                if conditions and not _works(node | {keyword: value}, conditions):
                    conditions, is_exact = [], False
            if _are_small({keyword: value}) and _works(node | {keyword: value}, conditions):
                node[keyword] = value
            elif keyword == "patternProperties":
                is_exact = _simplify_patterns(node, value)
            else:
                is_exact = False
            if not is_exact:
                self._notes.append(Note(place, keyword))
        if conditions:
            node.setdefault("allOf", []).extend(conditions)

    def _untangle(self, schema: dict[str, Any]) -> None:
        """The compiler cannot intersect recursive schemas, nor some objects. Of each, one side stays."""
        defs = schema.get("$defs", {})
        for node, place in self._nodes(schema):
            parts: list[Any] = [{keyword: node[keyword]} for keyword in ("$ref", "anyOf") if keyword in node]
            parts += node.get("allOf", [])
            own = {k: v for k, v in node.items() if k not in ("$ref", "anyOf", "allOf", "$defs")}
            if not parts or (len(parts) == 1 and not own):
                continue
            kept = own if "properties" in own else parts[0] if isinstance(parts[0], dict) else own
            if len(parts) > 1 or not own.items() <= resolve(kept, defs).items() or kept is own:
                self._notes.append(Note(place, "the combination of schemas"))
            for keyword in node.keys() - {"$defs"}:
                del node[keyword]
            node |= kept


def _join(root: Schema, defs: dict[str, Schema]) -> dict[str, Any]:
    """A root that only refers becomes what it refers to, so that a call's properties can be seen."""
    if isinstance(root, dict) and "$ref" in root:
        target = defs[root["$ref"].removeprefix(DEFS)]
        if isinstance(target, dict) and root.keys() <= {"$ref", "type"}:
            root = root | copy.deepcopy(target)
            if "$ref" not in target:
                del root["$ref"]
    joined = root if isinstance(root, dict) else {"allOf": [root]}
    return joined | {"$defs": defs} if defs else joined


def _are_small(asked: dict[str, Any]) -> bool:
    return all(asked.get(keyword, 0) <= most for keyword, most in _CEILINGS.items())


def _simplify_patterns(node: dict[str, Any], patterns: dict[str, Schema]) -> bool:
    """For patterns that overlap, look around or have no names left. Says whether nothing was lost."""
    fold_patterns(node, patterns)
    others = node.get("additionalProperties", True)
    if left := [
        schema for pattern, schema in patterns.items() if _has_other_names(pattern, node["properties"])
    ]:
        node["additionalProperties"] = {"anyOf": [others, *left]}
    return not left


def _has_other_names(pattern: str, listed: dict[str, Schema]) -> bool:
    shape = {"type": "object", "additionalProperties": False, "patternProperties": {pattern: {"const": 0}}}
    lark = _lark(shape | {"properties": dict.fromkeys(listed, False), "minProperties": 1})
    return _UNSATISFIABLE not in fault if (fault := find_fault(lark)) else not has_dead_end(lark)


def _cut_endless_references(schema: dict[str, Any]) -> None:
    """A definition that requires itself has no value of finite size, which the compiler does not notice."""
    defs = schema.get("$defs", {})
    finite: set[str] = set()

    def can_end(node: Schema) -> bool:
        if not isinstance(node, dict):
            return node
        if "$ref" in node and node["$ref"].removeprefix(DEFS) not in finite:
            return False
        needed = list(node.get("allOf", ()))
        if node.get("type") == "object":
            needed += [node.get("properties", {}).get(name, True) for name in node.get("required", ())]
        if node.get("type") == "array":
            needed += [*node.get("prefixItems", ()), node.get("items", True)][: node.get("minItems", 0)]
        return all(map(can_end, needed)) and any(map(can_end, node.get("anyOf", [True])))

    while found := {name for name in defs.keys() - finite if can_end(defs[name])}:
        finite |= found
    pending = [schema, *defs.values()]
    for node in pending:
        if isinstance(node, dict) and "$ref" in node and node["$ref"].removeprefix(DEFS) not in finite:
            del node["$ref"]
            node["allOf"] = [False]
        pending += [container[key] for container, key, _ in children(node)]


def _works(node: dict[str, Any], conditions: list[dict[str, Any]] | None = None) -> bool:
    """Tries the node's own constraints, with a stand-in for each schema within it."""
    alone = {k: copy.copy(v) for k, v in node.items() if k not in ("allOf", "anyOf", "$ref")}
    for container, key, _ in list(children(alone)):
        container[key] = False if container[key] is False else {"const": 0}
    return _works_alone(_lark(alone | {"allOf": conditions} if conditions else alone))


@cache
def _works_alone(lark: str) -> bool:
    """One that no value fits does work: the compiler steers round it, or says so of the whole."""
    if fault := find_fault(lark):
        return _UNSATISFIABLE in fault
    return not (('"multipleOf"' in lark or 'Properties"' in lark) and has_dead_end(lark))


def _find_fault(schema: dict[str, Any]) -> str | None:
    lark = _lark(schema)
    return find_fault(lark) or ("it leads to a dead end" if has_dead_end(lark) else None)


def _lark(schema: dict[str, Any]) -> str:
    # With white space allowed, a dead end would look like a place to write more of it.
    return "start: value\nvalue: %json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
