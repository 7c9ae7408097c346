"""Holds a finished value to a whole, tidy schema. Run `find_violation` with `run_in_worker`."""

import json
from typing import Any

from jsonschema_rs import Draft202012Validator, ValidationError


def find_violation(schema: dict[str, Any], text: str) -> str | None:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:  # one of the request's stops has cut it, and the reply says so
        return None
    try:
        Draft202012Validator(schema, validate_formats=True).validate(value)
    except ValidationError as error:
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
        return f"at {place.removeprefix('.')[-80:]!r}, " * bool(place) + error.message[-300:]
    return None


def is_pattern(pattern: str) -> bool:
    return _compiles({"pattern": pattern})


def is_checked_format(name: str) -> bool:
    return _compiles({"format": name}, validate_formats=True, ignore_unknown_formats=False)


def _compiles(schema: dict[str, Any], **options: Any) -> bool:
    try:
        Draft202012Validator(schema, **options)
    except ValueError:
        return False
    return True
