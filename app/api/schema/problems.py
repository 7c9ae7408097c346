"""Pydantic's list of problems as one line that names the first wrong field."""

import re
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from pydantic_core import ErrorDetails

from stopline.deployments.messages.errors import RequestError


def describe(problems: list[ErrorDetails], data: Mapping[str, Any]) -> RequestError:
    located = [
        (_locate(data, problem), problem)
        for problem in islice(problems, 32)
        if problem["loc"][:1] == problems[0]["loc"][:1]
    ]
    # Each branch of a union reports. The one that got furthest is the one that was meant.
    path = max((path for path, _ in located), key=_progress)
    deepest = [problem for other, problem in located if other == path]
    reasons = list(dict.fromkeys(_reword(problem["msg"]) for problem in deepest))
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path).lstrip(".")
    reason = _join_reasons(reasons)
    if deepest[0]["type"] in ("literal_error", "wrong_type") and isinstance(sent := _sent(deepest[0]), str):
        reason += f", not {sent[:40]!r}"
    return RequestError(f"{field or 'the body'} {reason[:300]}", field or None)


def _sent(problem: ErrorDetails) -> Any:
    return problem["input"].get("type") if problem["type"] == "wrong_type" else problem["input"]


def _join_reasons(reasons: list[str]) -> str:
    """What the branches of a union say of one value. A branch that took its type knows best."""
    if particular := [reason for reason in reasons if not reason.startswith(("must be a", "must be '"))]:
        return particular[0]
    options = [re.split(", | or ", reason.removeprefix("must be ")) for reason in reasons]
    return f"must be {either(list(dict.fromkeys(chain(*options))))}" if len(reasons) > 1 else reasons[0]


def either(options: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(options[:-1]), options[-1])))


def _locate(data: Any, problem: ErrorDetails) -> list[int | str]:
    """The steps that lead through the user's data, without pydantic's names for a union's branches."""
    path: list[int | str] = []
    steps, is_missing = problem["loc"], problem["type"] == "missing"
    if problem["type"] == "wrong_type":
        steps = (*steps, "type")
    for step in steps[:-1] if is_missing else steps:
        is_index = isinstance(data, list) and isinstance(step, int) and step < len(data)
        if is_index or (isinstance(data, dict) and step in data):
            data = data[step]
            path.append(step)
    return [*path, steps[-1]] if is_missing else path


def _progress(path: list[int | str]) -> tuple[int, list[int]]:
    return len(path), [step for step in path if isinstance(step, int)]


def _reword(message: str) -> str:
    if message.startswith("Input should be a valid dictionary"):
        return "must be an object"
    for pydantic_words, ours in (
        ("Value error, ", ""),
        ("Field required", "is required"),
        ("Extra inputs are not permitted", "is not supported"),
        ("Input should be a valid integer", "must be an integer"),
        ("Input should be a valid", "must be a"),
        ("Input should", "must"),
        ("List should", "must"),
        ("String should", "must"),
        ("Dictionary should", "must"),
        (" after validation", ""),
    ):
        message = message.replace(pydantic_words, ours)
    return message
