"""Schemas as zod, pydantic and MCP servers write them, walked with llguidance's own matcher."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from stopline.deployments.preprocess.schemas.loosen import loosen_each
from stopline.deployments.preprocess.schemas.patterns import without_look_around
from stopline.deployments.preprocess.schemas.tidy import Tidy
from stopline.deployments.preprocess.schemas.validate import find_violation

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def closed(**properties):
    return record(properties, **properties) | {"additionalProperties": False}


def mapping(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": WHOLE, **more}


def pattern(text, **more):
    return {"type": "string", "pattern": text, **more}


def loosen(schema):
    tidy = Tidy(schema)
    (result,) = loosen_each([(tidy.schema, tidy.places)])
    return result._asdict() | {"faults": [*tidy.faults, *result.faults]}


def allows(schema, value):
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    text = list(json.dumps(value, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


PETS = {
    "oneOf": [{"$ref": "#/components/Cat"}, {"$ref": "#/components/Dog"}],
    "discriminator": {"propertyName": "kind"},
    "components": {"Cat": closed(kind={"const": "cat"}), "Dog": closed(kind={"enum": ["dog"]})},
}
TREE = {"$ref": "#/$defs/T", "$defs": {"T": record(left={"$ref": "#/$defs/T", "type": "object"}, n=WHOLE)}}
ENFORCED = {
    "a record": (mapping(TEXT), {"a": 1}, {"a": "b"}),
    "a record by enum": (
        mapping({"$ref": "#/$defs/K"}, **{"$defs": {"K": {"enum": ["a"]}}}),
        {"a": 1},
        {"b": 1},
    ),
    "a record by pattern": (mapping(pattern("^x")), {"xa": 1}, {"a": 1}),
    "a record by length": (mapping({"minLength": 2}), {"ab": 1}, {"a": 1}),
    "zod's optional": ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
    "a pointer to a sibling": (record(a=WHOLE, b={"$ref": "#/properties/a"}), {"b": 1}, {"b": "c"}),
    "an anchor": (record(a={"$anchor": "n", **WHOLE}, b={"$ref": "#n"}), {"b": 1}, {"b": "c"}),
    "a tagged union": (PETS, {"kind": "dog"}, {"kind": "cow"}),
    "a typed recursion": (TREE, {"left": {"n": 1}}, {"left": {"n": "a"}}),
    "an endless option": (
        record(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": closed(a={"$ref": "#/$defs/A"})}},
        {},
        {"a": {}},
    ),
    "a tuple of draft 7": ({"type": "array", "items": [WHOLE], "additionalItems": False}, [1], [1, 2]),
    "a bound of draft 4": ({**WHOLE, "minimum": 0, "exclusiveMinimum": True}, 1, 0),
    "nullable": ({**TEXT, "nullable": True, "maxLength": None}, None, 1),
    "64-bit bounds": ({**WHOLE, "minimum": 0, "maximum": 2**63 - 1, "format": "int64"}, 7, -1),
    "a foreign draft": ({"$schema": "https://example.com/s", "$id": "a b", **TEXT, "format": "path"}, "a", 1),
    "a password": (pattern(r"^(?=.*[a-z])(?=.*\d).{3,}$"), "ab1", "abc"),
    "no leading dot": (pattern(r"^(?!\.)[a-z.]+$"), "a.b", ".a"),
    "JavaScript's classes": (pattern(r"^[[a][^\0][^]$"), "[b\n", "bbb"),
    "a dash beside a class": (pattern(r"^[\w-\.]+\u{e9}$"), "a-.é", "a+é"),
    "used-up patterns": (
        closed(v=WHOLE) | {"patternProperties": {"^v$": {"multipleOf": 5}}},
        {"v": 10},
        {"v": 11},
    ),
    "unevaluated": (record(a=WHOLE) | {"unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    "a property named as a keyword": (record(uniqueItems=WHOLE), {"uniqueItems": 1}, {"uniqueItems": "a"}),
}
LOOSENED = {
    "uniqueItems": ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
    "pattern": (pattern(r"^(?!.*\.\.)[a-z.]+$"), "a.b", "a..b"),
    "format": ({**TEXT, "format": "json-pointer"}, "/a", "a"),
    "not": ({**TEXT, "not": {"const": "a"}}, "b", "a"),
    "oneOf": ({"oneOf": [WHOLE, {"type": "number"}]}, 1.5, 1),
    "contains": ({"type": "array", "contains": WHOLE}, [1], ["a"]),
    "dependentRequired": (record() | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    "minProperties": (record(a=WHOLE, b=WHOLE) | {"minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}),
    "multipleOf": ({**WHOLE, "multipleOf": 1000003}, 1000003, 1),
    "patternProperties": (record() | {"patternProperties": {"^a": WHOLE, "b": TEXT}}, {"a": 1}, {"a": "b"}),
}


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED.values(), ids=ENFORCED)
def test_what_can_be_enforced_is(schema, good, bad):
    result = loosen(schema)
    assert (result["notes"], result["faults"], result["problem"]) == ([], [], None)
    assert allows(result["loose"], good) and not allows(result["loose"], bad)


@pytest.mark.parametrize("keyword", LOOSENED)
def test_the_rest_is_named_and_left_to_the_check(keyword):
    schema, good, bad = LOOSENED[keyword]
    result = loosen(closed(rows={"type": "array", "items": closed(v=schema)}))
    assert (result["notes"], result["problem"]) == ([("rows[].v", keyword)], None)
    good, bad = ({"rows": [{"v": value}]} for value in (good, bad))
    assert allows(result["loose"], good) and not allows(result["loose"], {"rows": 1})
    assert find_violation(result["whole"], json.dumps(good)) is None
    assert find_violation(result["whole"], json.dumps(bad)).startswith("at 'rows[0].v")


@pytest.mark.parametrize(
    "schema",
    [closed(a={"$ref": "#"}), {"$ref": "#"}, record(["a"]) | {"additionalProperties": False}, {"not": {}}],
)
def test_a_schema_that_nothing_fits_is_found_before_generating(schema):
    assert "Unsatisfiable" in loosen(schema)["problem"]


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [({"type": "str"}, "type"), ({"$ref": "http://127.0.0.1:9/a"}, "$ref"), (pattern("("), "pattern")],
)
def test_nonsense_is_named(schema, keyword):
    (fault,) = loosen(record(a=schema))["faults"]
    assert (fault.place, fault.keyword.split()[0]) == ("a", keyword)


@pytest.mark.parametrize(
    ("text", "patterns", "is_exact"),
    [
        (r"^\b[a-z]{1,5}\b$", ["^[a-z]{1,5}$"], False),
        (r"^(?=a)a|b", ["^a|b"], False),
        (r"(?<!(a|[)]))b\(?=", [r"b\(?="], False),
        (r"^(a)\1$", [r"^(a)(?:[\s\S]*)$"], False),
        (r"\A(?![ab])\w+\Z", [r"^\w+$", r"^(?:[^ab][\s\S]*)?$"], True),
    ],
)
def test_look_around_is_taken_out(text, patterns, is_exact):
    assert without_look_around(text) == (patterns, is_exact)
