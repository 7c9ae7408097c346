"""Says what some keywords mean with others that llguidance has. Every value that then fits, fitted before."""

import re
from collections.abc import Mapping
from copy import deepcopy
from itertools import combinations
from typing import Any

from stopline.deployments.preprocess.schemas.tidy import DEFS, Schema

Defs = Mapping[str, Schema]

_SAFE_INTEGER = 2**53 - 1
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def resolve(node: Schema, defs: Defs) -> dict[str, Any]:
    """With the keywords of what it refers to; its own win."""
    found: dict[str, Any] = {}
    for _ in range(len(defs) + 1):
        if not isinstance(node, dict):
            break
        found = node | found
        node = defs[node["$ref"].removeprefix(DEFS)] if "$ref" in node else True
    return {keyword: value for keyword, value in found.items() if keyword != "$ref"}


def rewrite(node: dict[str, Any], defs: Defs) -> Schema:
    """Edits `node`, and returns what takes its place."""
    if node.get("not") in ({}, True) or node.get("enum") == []:  # the first is zod's way to say "never"
        return False
    for keyword, neutral in (("uniqueItems", False), ("dependentRequired", {}), ("dependentSchemas", {})):
        if node.get(keyword) == neutral:
            del node[keyword]
    for keyword, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
        if keyword in node and not _COMBINERS & node.keys():
            node.setdefault(plain, node.pop(keyword))
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if sign * node.get(keyword, 0) > _SAFE_INTEGER:  # a type's own bounds, which overflow the compiler
            node[keyword] = sign * _SAFE_INTEGER
    if "propertyNames" in node and _rewrite_names(node, resolve(node["propertyNames"], defs)):
        del node["propertyNames"]
    if "oneOf" in node and "anyOf" not in node and _are_disjoint(node, defs):
        node["anyOf"] = node.pop("oneOf")
    return node


def fold_patterns(node: dict[str, Any], patterns: dict[str, Schema]) -> None:
    """Gives each listed name what these `patternProperties` ask of it."""
    listed = node.setdefault("properties", {})
    for name in dict.fromkeys((*listed, *node.get("required", ()))):
        if matching := [schema for pattern, schema in patterns.items() if _may_match(pattern, name)]:
            listed[name] = {"allOf": [listed.get(name, True), *matching]}


def _may_match(pattern: str, name: str) -> bool:
    try:
        return bool(re.search(pattern, name))
    except re.error:
        return False


def _rewrite_names(node: dict[str, Any], names: dict[str, Any]) -> bool:
    rules = names.keys() - {"type"}
    if not rules:
        return node["propertyNames"] is not False
    if "patternProperties" in node:
        return False
    others, listed = node.get("additionalProperties", True), node.get("properties", {})
    if rules in ({"enum"}, {"const"}):
        allowed = [name for name in _values(names) or () if isinstance(name, str)]
        node |= {"properties": {name: listed.get(name, deepcopy(others)) for name in allowed}}
    elif rules == {"pattern"} and not listed:
        node["patternProperties"] = {names["pattern"]: others}
    elif rules <= {"minLength", "maxLength"} and not listed:
        length = f"{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}"
        node["patternProperties"] = {rf"^[\s\S]{length}$": others}
    else:
        return False
    node["additionalProperties"] = False
    return True


def _are_disjoint(node: dict[str, Any], defs: Defs) -> bool:
    """Whether types, constants or a discriminating property tell every two of `oneOf` apart."""
    shared = {keyword: node[keyword] for keyword in ("type", "required") if keyword in node}
    options = [shared | resolve(option, defs) for option in node["oneOf"]]

    def differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
        ours, theirs = _values(one), _values(other)
        if ours is not None and theirs is not None:
            return not any(value in theirs for value in ours)
        return not _kinds(one) & _kinds(other)

    def tag(option: dict[str, Any], name: str) -> dict[str, Any]:
        return resolve(option.get("properties", {}).get(name, True), defs)

    def are_tagged(one: dict[str, Any], other: dict[str, Any]) -> bool:
        names = (*one.get("required", ()), *other.get("required", ()))
        is_object = _kinds(one) & _kinds(other) == {"object"}
        return is_object and any(differ(tag(one, name), tag(other, name)) for name in names)

    return all(differ(*pair) or are_tagged(*pair) for pair in combinations(options, 2))


def _values(node: dict[str, Any]) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _kinds(node: dict[str, Any]) -> set[str]:
    if (values := _values(node)) is not None:
        return {_KINDS.get(type(value), "number") for value in values}
    names = node.get("type", [*_KINDS.values(), "number"])
    return {
        "number" if name == "integer" else name for name in ([names] if isinstance(names, str) else names)
    }
